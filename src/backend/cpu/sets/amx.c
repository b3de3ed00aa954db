/* The avx512vbmi set, with AMX tiles for the int8 panels. It gives the same bits. */
#define SET_NAME "amx"
#define SET_TABLE cpu_kernels_amx
#define HAS_TILE_UNIT

#include "backend/cpu/x86/vbmi.h"

#include "backend/cpu/kernels/table.h"
