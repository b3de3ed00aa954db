/* The AVX-512 set with VNNI, VBMI and GFNI: Ice Lake, Zen 4 and later. The `amx` set is the same
 * code, except that it multiplies int8 panels in tiles. */
#define SET_NAME "avx512vbmi"
#define SET_TABLE cpu_kernels_avx512vbmi
#ifndef WITHOUT_TILES /* SIMDe has none */
#define HAS_TILE_UNIT
#endif

#include "backend/cpu/x86/vbmi.h"

#include "backend/cpu/kernels/table.h"

const CpuKernels cpu_kernels_amx = {.name = "amx", .uses_tiles = true, SET_KERNELS};
