#include "tools/sparsify/predictor.h"
