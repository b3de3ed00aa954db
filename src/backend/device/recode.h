#include "backend/device/weights.h"
