#include "base/text_view.h"
