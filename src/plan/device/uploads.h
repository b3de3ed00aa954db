#include "plan/device/offload.h"
