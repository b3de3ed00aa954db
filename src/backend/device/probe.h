#include "backend/device/link.h"
