/* The code books, or grids, of the IQ1, IQ2 and IQ3 types.
 *
 * A grid point is stored as the level of each coordinate, first coordinate lowest: eight levels of
 * two bits in the IQ1 and IQ2 grids, and four levels of four bits in the IQ3 grids. */
#ifndef SNUG_QUANT_GRIDS_H
#define SNUG_QUANT_GRIDS_H

#include <stdint.h>

/* Levels 0 to 2 stand for −1, 0 and 1. */
extern const uint16_t iq1_grid[2048];

/* In the three IQ2 grids, levels 0 to 2 stand for 8, 25 and 43. */
extern const uint16_t iq2_xxs_grid[256];

extern const uint16_t iq2_xs_grid[512];

extern const uint16_t iq2_s_grid[1024];

/* Level n stands for 8n + 4, except that level 7 stands for 62. */
extern const uint16_t iq3_xxs_grid[256];

/* Level n stands for 2n + 1. */
extern const uint16_t iq3_s_grid[512];

#endif
