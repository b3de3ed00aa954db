#include "format/packed/packed.h"
