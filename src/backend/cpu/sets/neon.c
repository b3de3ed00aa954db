/* The NEON set, with the dot product extension. */
#define SET_NAME "neon"
#define SET_TABLE cpu_kernels_neon
#define QGEMM_VECTORS 4
#define QGEMM_TOKENS 3

#include "backend/cpu/arm/lanes_128.h"

#include "backend/cpu/kernels/table.h"
