#include "base/whole_file.h"
