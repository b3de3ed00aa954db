#include "sampling/sampling_settings.h"
