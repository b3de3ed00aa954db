#include "format/torch/firing_counts.h"
