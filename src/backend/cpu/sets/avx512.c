/* The AVX-512 set, with BW, DQ, VL and VNNI. */
#define SET_NAME "avx512"
#define SET_TABLE cpu_kernels_avx512

#include "backend/cpu/x86/vnni_512.h"

#include "backend/cpu/kernels/table.h"
