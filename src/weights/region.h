#ifndef SNUG_WEIGHTS_REGION_H
#define SNUG_WEIGHTS_REGION_H

#include "weights/memory.h"

#endif
