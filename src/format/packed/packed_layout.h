#include "format/packed/layout.h"
