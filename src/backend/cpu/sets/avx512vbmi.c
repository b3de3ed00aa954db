/* The AVX-512 set with VNNI, VBMI and GFNI: Ice Lake, Zen 4 and later. */
#define SET_NAME "avx512vbmi"
#define SET_TABLE cpu_kernels_avx512vbmi

#include "backend/cpu/x86/vbmi.h"

#include "backend/cpu/kernels/table.h"
