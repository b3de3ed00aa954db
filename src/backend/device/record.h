#include "backend/device/facts.h"
