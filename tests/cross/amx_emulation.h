/* Lets the AMX set run without tiles: a model of the instructions that it uses. It aborts wherever
 * a CPU would fault, and at the end of a program that never multiplied tiles. */
#ifndef SNUG_TESTS_AMX_EMULATION_H
#define SNUG_TESTS_AMX_EMULATION_H

#include <immintrin.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define UNEXPANDED_KERNELS

/* The limits of palette 1, and where LDTILECFG finds its fields. */
enum { MODEL_TILES = 8, MODEL_ROWS = 16, MODEL_ROW_BYTES = 64 };
enum { CONFIG_WIDTHS = 16, CONFIG_HEIGHTS = 48, CONFIG_SLOTS = 16 };

typedef struct ModelTile {
    uint32_t rows, row_bytes; /* both 0 unless the tile is configured */
    uint8_t bytes[MODEL_ROWS][MODEL_ROW_BYTES];
} ModelTile;

static _Thread_local ModelTile model_tiles[MODEL_TILES];
static atomic_bool model_has_multiplied;

static void model_require(bool holds, const char *rule) {
    if (!holds) {
        (void)fprintf(stderr, "AMX: %s\n", rule);
        abort();
    }
}

__attribute__((destructor)) static void model_check_use(void) {
    model_require(model_has_multiplied, "the test must reach the tiles");
}

static void model_release(void) {
    memset(model_tiles, 0, sizeof model_tiles);
}

static void model_configure(const uint8_t *config) {
    model_release();
    model_require(config[0] == 1, "only palette 1 has tiles");
    for (uint32_t i = 1; i < CONFIG_WIDTHS; i++) {
        model_require(config[i] == 0, "the start row and the reserved bytes must be 0");
    }
    for (uint32_t i = 0; i < CONFIG_SLOTS; i++) {
        const uint32_t width = CONFIG_WIDTHS + 2 * i, rows = config[CONFIG_HEIGHTS + i];
        const uint32_t row_bytes = config[width] + 256U * config[width + 1];
        model_require(rows <= MODEL_ROWS && row_bytes <= MODEL_ROW_BYTES, "a tile is too large");
        model_require((rows == 0) == (row_bytes == 0), "a tile needs both of its sizes or neither");
        model_require(rows == 0 || i < MODEL_TILES, "there are only eight tiles");
        if (rows > 0) {
            model_tiles[i] = (ModelTile){.rows = rows, .row_bytes = row_bytes};
        }
    }
}

static ModelTile *model_tile(uint32_t index) {
    model_require(index < MODEL_TILES && model_tiles[index].rows > 0, "a tile is not configured");
    model_require(model_tiles[index].row_bytes % 4 == 0, "a row must be whole words");
    return &model_tiles[index];
}

static void model_zero(ModelTile *tile) {
    memset(tile->bytes, 0, sizeof tile->bytes);
}

static void model_load(ModelTile *tile, const void *from, uint64_t stride) {
    for (uint32_t row = 0; row < tile->rows; row++) {
        memcpy(tile->bytes[row], (const uint8_t *)from + row * stride, tile->row_bytes);
    }
}

static void model_store(const ModelTile *tile, void *to, uint64_t stride) {
    for (uint32_t row = 0; row < tile->rows; row++) {
        memcpy((uint8_t *)to + row * stride, tile->bytes[row], tile->row_bytes);
    }
}

/* TDPBSUD: word n of row m gains, for each k, the dot product of the signed bytes in word k of
 * `left`'s row m with the unsigned bytes in word n of `right`'s row k. The sums wrap. */
static void model_multiply(ModelTile *sums, const ModelTile *left, const ModelTile *right) {
    model_require(sums != left && sums != right && left != right, "the operands must differ");
    model_require(sums->rows == left->rows && sums->row_bytes == right->row_bytes &&
                      left->row_bytes / 4 == right->rows,
                  "the operands' shapes must agree");
    for (uint32_t row = 0; row < sums->rows; row++) {
        for (uint32_t at = 0; at < sums->row_bytes; at += 4) {
            uint32_t sum;
            memcpy(&sum, &sums->bytes[row][at], sizeof sum);
            for (uint32_t i = 0; i < left->row_bytes; i++) {
                sum += (uint32_t)((int8_t)left->bytes[row][i] * right->bytes[i / 4][at + i % 4]);
            }
            memcpy(&sums->bytes[row][at], &sum, sizeof sum);
        }
    }
    model_has_multiplied = true;
}

/* NOLINTBEGIN(bugprone-reserved-identifier) */
#undef _tile_zero
#undef _tile_loadd
#undef _tile_stored
#undef _tile_dpbsud
#define _tile_loadconfig(config) model_configure((const uint8_t *)(config))
#define _tile_release() model_release()
#define _tile_zero(tile) model_zero(model_tile(tile))
#define _tile_loadd(tile, from, stride) model_load(model_tile(tile), from, stride)
#define _tile_stored(tile, to, stride) model_store(model_tile(tile), to, stride)
#define _tile_dpbsud(sums, left, right)                                                            \
    model_multiply(model_tile(sums), model_tile(left), model_tile(right))
/* NOLINTEND(bugprone-reserved-identifier) */

#endif
