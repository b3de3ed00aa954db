/* Repacks quantised integers (codes) into rows. A model streamed from disk needs this per token, so
 * it is done in tiles that stay in cache. A vector holds the same word of four adjacent rows. */
#include "base/size.h"
#include "format/packed/packed.h"
#include "quant/grouped.h"

typedef uint32_t Lanes __attribute__((vector_size(16), may_alias));

#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (Lanes){__VA_ARGS__})
#endif

#define LANES 4

#define TILE_VECTORS 8
#define TILE_ROWS (LANES * TILE_VECTORS)
#define TILE_WORDS 32
/* Rows are repacked in panels of this many, whose AWQ codes for one column fill a cache line. */
#define PANEL_ROWS 128
#define AWQ_LINES_AHEAD 32
/* Reordering columns needs a strip of whole rows in memory. At most 64 KiB goes on the stack. */
#define STACK_STRIP_VECTORS 4096

/* A tile is words [word, word + words) of rows [row, row + rows). In memory, word w of rows 4v to
 * 4v + 3 is vector w × vectors + v. */
typedef struct Tile {
    size_t row, rows, word, words, vectors;
} Tile;

static inline Lanes lanes_load(const uint8_t *bytes) {
    Lanes loaded;
    memcpy(&loaded, bytes, sizeof loaded);
    return loaded;
}

ALWAYS_INLINE void transpose_words(Lanes square[LANES]) {
    const Lanes low_01 = SHUFFLE(square[0], square[1], 0, 4, 1, 5);
    const Lanes low_23 = SHUFFLE(square[2], square[3], 0, 4, 1, 5);
    const Lanes high_01 = SHUFFLE(square[0], square[1], 2, 6, 3, 7);
    const Lanes high_23 = SHUFFLE(square[2], square[3], 2, 6, 3, 7);
    square[0] = SHUFFLE(low_01, low_23, 0, 1, 4, 5);
    square[1] = SHUFFLE(low_01, low_23, 2, 3, 6, 7);
    square[2] = SHUFFLE(high_01, high_23, 0, 1, 4, 5);
    square[3] = SHUFFLE(high_01, high_23, 2, 3, 6, 7);
}

/* Treats each word of `count` vectors as `count` bit fields. In each lane, field j of word i trades
 * places with field i of word j. */
ALWAYS_INLINE void transpose_fields(Lanes *square, size_t count) {
#pragma GCC unroll 3
    for (size_t step = 1; step < count; step *= 2) {
        const uint32_t shift = (uint32_t)(32 / count * step);
        const uint32_t even_fields = UINT32_MAX / ((1U << shift) + 1);
#pragma GCC unroll 8
        for (size_t i = 0; i < count; i++) {
            if (!(i & step)) {
                const Lanes change = (square[i] >> shift ^ square[i + step]) & even_fields;
                square[i + step] ^= change;
                square[i] ^= change << shift;
            }
        }
    }
}

/* Locates a row's word in GPTQ or compressed-tensors, where a word holds codes of one row only. */
static inline const uint8_t *word_address(const StoredCodes *codes, size_t row, size_t word) {
    return codes->kind == PACKING_COMPRESSED ? codes->start + row * codes->pitch + word * 4
                                             : codes->start + word * codes->pitch + row * 4;
}

static void load_word_by_word(const StoredCodes *codes, Tile tile, Lanes *out) {
    memset(out, 0, tile.words * tile.vectors * sizeof *out);
    for (size_t word = 0; word < tile.words; word++) {
        for (size_t row = 0; row < tile.rows; row++) {
            out[word * tile.vectors + row / LANES][row % LANES] =
                load_u32(word_address(codes, tile.row + row, tile.word + word));
        }
    }
}

/* The lines of a stored matrix lie too far apart for the hardware prefetcher to predict. */
static inline void prefetch_line(const uint8_t *line, uint64_t distance) {
    __builtin_prefetch((const void *)((uintptr_t)line + distance), 0, 2); // NOLINT(*-int-to-ptr)
}

ALWAYS_INLINE void load_gptq(const StoredCodes *codes, Tile tile, Lanes *out) {
    const uint64_t pitch = codes->pitch;
    const uint8_t *line = word_address(codes, tile.row, tile.word);
    for (size_t word = 0; word < tile.words; word++, line += pitch) {
        for (size_t at = 0; at < tile.vectors * sizeof *out; at += 64) {
            prefetch_line(line + at, TILE_WORDS * pitch);
        }
        memcpy(out + word * tile.vectors, line, tile.vectors * sizeof *out);
    }
}

ALWAYS_INLINE void load_compressed(const StoredCodes *codes, Tile tile, Lanes *out) {
    const uint64_t pitch = codes->pitch;
    for (size_t vector = 0; vector < tile.vectors; vector++) {
        const uint8_t *line = word_address(codes, tile.row + vector * LANES, tile.word);
        for (size_t word = 0; word < tile.words; word += LANES, line += sizeof *out) {
            Lanes square[LANES] = {lanes_load(line), lanes_load(line + pitch),
                                   lanes_load(line + 2 * pitch), lanes_load(line + 3 * pitch)};
            transpose_words(square);
#pragma GCC unroll 4
            for (size_t i = 0; i < LANES; i++) {
                out[(word + i) * tile.vectors + vector] = square[i];
            }
        }
    }
}

/* AWQ stores a line for each column, so eight lines yield one word of each of the tile's rows. */
ALWAYS_INLINE void load_awq(const StoredCodes *codes, Tile tile, Lanes *out) {
    const uint64_t pitch = codes->pitch;
    const uint8_t *line = codes->start + tile.word * 8 * pitch + tile.row / 2;
    for (size_t word = 0; word < tile.words; word++, out += TILE_VECTORS) {
        Lanes square[8] = {{0}};
#pragma GCC unroll 8
        for (size_t i = 0; i < 8; i++, line += pitch) {
            prefetch_line(line, AWQ_LINES_AHEAD * pitch);
            memcpy(&square[i], line, tile.rows / 2);
        }
        transpose_fields(square, 8);
#pragma GCC unroll 2
        for (uint32_t half = 0; half < 2; half++) {
            Lanes rows[LANES] = {square[awq_nibble(4 * half)], square[awq_nibble(4 * half + 1)],
                                 square[awq_nibble(4 * half + 2)],
                                 square[awq_nibble(4 * half + 3)]};
            transpose_words(rows);
#pragma GCC unroll 4
            for (size_t i = 0; i < LANES; i++) {
                out[2 * i + half] = rows[i];
            }
        }
    }
}

ALWAYS_INLINE void load_tile(const StoredCodes *codes, Tile tile, Lanes *out) {
    const bool whole = tile.rows == tile.vectors * LANES;
    if (codes->kind != PACKING_COMPRESSED && whole) {
        load_gptq(codes, tile, out);
    } else if (whole && tile.words % LANES == 0) {
        load_compressed(codes, tile, out);
    } else {
        load_word_by_word(codes, tile, out);
    }
}

ALWAYS_INLINE void store_tile(const Lanes *in, Tile tile, uint8_t *out, uint64_t pitch) {
    out += tile.row * pitch + tile.word * 4;
    for (size_t row = 0; row < tile.rows; row += LANES, in++) {
        size_t word = 0;
        for (; row + LANES <= tile.rows && word + LANES <= tile.words; word += LANES) {
            const Lanes *first = in + word * tile.vectors;
            Lanes square[LANES] = {first[0], first[tile.vectors], first[2 * tile.vectors],
                                   first[3 * tile.vectors]};
            transpose_words(square);
#pragma GCC unroll 4
            for (size_t i = 0; i < LANES; i++) {
                memcpy(out + (row + i) * pitch + word * 4, &square[i], sizeof *square);
            }
        }
        for (; word < tile.words; word++) {
            for (size_t i = 0; i < LANES && row + i < tile.rows; i++) {
                store_u32(out + (row + i) * pitch + word * 4, in[word * tile.vectors][i]);
            }
        }
    }
}

static size_t words_in_row(const StoredCodes *codes) {
    return size_div_up((uint64_t)codes->columns * codes->bits, 32);
}

static void move_in_order(const StoredCodes *codes, size_t rows, uint8_t *out, uint64_t pitch) {
    const size_t words = words_in_row(codes);
    Lanes staged[TILE_WORDS * TILE_VECTORS];
    for (size_t panel = 0; panel < rows; panel += PANEL_ROWS) {
        for (size_t word = 0; word < words; word += TILE_WORDS) {
            for (size_t row = panel; row < size_min(rows, panel + PANEL_ROWS); row += TILE_ROWS) {
                const Tile tile = {row, size_min(TILE_ROWS, rows - row), word,
                                   size_min(TILE_WORDS, words - word), TILE_VECTORS};
                if (codes->kind != PACKING_AWQ) {
                    load_tile(codes, tile, staged);
                } else if (tile.rows == TILE_ROWS) { /* a constant size makes faster copies */
                    load_awq(codes, (Tile){row, TILE_ROWS, word, tile.words, TILE_VECTORS}, staged);
                } else {
                    load_awq(codes, tile, staged);
                }
                store_tile(staged, tile, out, pitch);
            }
        }
    }
}

typedef struct Reordering {
    const StoredCodes *codes;
    const uint32_t *order;
    size_t rows;
    uint8_t *out;
    uint64_t pitch;
} Reordering;

/* Transposes the bit fields of a strip (a few whole rows) of 4- or 8-bit codes. A vector then holds
 * few columns of many rows, so one shift moves a column for all those rows. */
ALWAYS_INLINE void transpose_strip(Lanes *strip, size_t words, size_t vectors) {
    for (size_t word = 0; word < words; word++) {
        transpose_fields(strip + word * vectors, vectors);
    }
}

/* Gathers one word of the reordered rows from a transposed strip. `order` starts at the word's
 * first column. */
ALWAYS_INLINE void gather_word(const Lanes *strip, size_t vectors, uint32_t bits,
                               const uint32_t *order, Lanes *out) {
    const uint32_t field_bits = (uint32_t)(32 / vectors);
    const uint32_t per_field = field_bits / bits;
    const uint32_t first_codes =
        UINT32_MAX / (UINT32_MAX >> (32 - field_bits)) * ((1U << bits) - 1);
    const uint32_t per_word = 32 / bits;
    Lanes fields[LANES] = {{0}};
#pragma GCC unroll 8
    for (uint32_t i = 0; i < per_word; i++) {
        const Lanes code = strip[order[i] / per_field] >> order[i] % per_field * bits & first_codes;
        fields[i / per_field] |= code << i % per_field * bits;
    }
    transpose_fields(fields, vectors);
#pragma GCC unroll 4
    for (size_t v = 0; v < vectors; v++) {
        out[v] = fields[v];
    }
}

/* Gathers word `index` of the reordered rows, where codes may straddle words or end early. */
ALWAYS_INLINE void gather_any_word(const Lanes *strip, size_t vectors, const StoredCodes *codes,
                                   const uint32_t *order, size_t index, Lanes *out) {
    const uint32_t bits = codes->bits;
    const size_t end = size_min(codes->columns, size_div_up(32 * (index + 1), bits));
    Lanes word[LANES] = {{0}};
    for (size_t column = 32 * index / bits; column < end; column++) {
        const size_t from = (size_t)order[column] * bits;
        const Lanes *source = strip + from / 32 * vectors;
        const int to = (int)((int64_t)(column * bits) - (int64_t)(32 * index));
#pragma GCC unroll 4
        for (size_t v = 0; v < vectors; v++) {
            Lanes code = source[v] >> from % 32;
            if (from % 32 + bits > 32) {
                code |= source[vectors + v] << (32 - from % 32);
            }
            code &= (1U << bits) - 1;
            word[v] |= to < 0 ? code >> -to : code << to;
        }
    }
    memcpy(out, word, vectors * sizeof *out);
}

/* Reorders the columns of up to `vectors` × 4 rows from `row` on. Returns the number of rows. */
ALWAYS_INLINE size_t move_strip(const Reordering *reordering, size_t row, size_t vectors,
                                Lanes *strip) {
    const StoredCodes *codes = reordering->codes;
    const uint32_t *order = reordering->order;
    const size_t words = words_in_row(codes);
    const uint32_t even_bits = codes->columns % 8 == 0 ? codes->bits : 0;
    Tile tile = {row, size_min(vectors * LANES, reordering->rows - row), 0, words, vectors};
    load_tile(codes, tile, strip);
    if (even_bits == 4 || even_bits == 8) {
        transpose_strip(strip, words, vectors);
    }
    const uint8_t *next_strip = word_address(codes, row + tile.rows, 0);
    const uint64_t word_step = codes->kind == PACKING_COMPRESSED ? 4 * tile.rows : codes->pitch;
    Lanes staged[TILE_WORDS * LANES];
    for (; tile.word < words; tile.word += TILE_WORDS) {
        tile.words = size_min(TILE_WORDS, words - tile.word);
        for (size_t i = 0; i < tile.words; i++) {
            const size_t index = tile.word + i;
            prefetch_line(next_strip, index * word_step);
            if (even_bits == 4) {
                gather_word(strip, vectors, 4, order + 8 * index, staged + i * vectors);
            } else if (even_bits == 8) {
                gather_word(strip, vectors, 8, order + 4 * index, staged + i * vectors);
            } else {
                gather_any_word(strip, vectors, codes, order, index, staged + i * vectors);
            }
        }
        store_tile(staged, tile, reordering->out, reordering->pitch);
    }
    return tile.rows;
}

/* Reorders one row's columns. This slow path is for rows too long for the stack buffer. */
static void move_code_by_code(const StoredCodes *codes, const uint32_t *order, size_t row,
                              uint8_t *out) {
    const uint32_t bits = codes->bits;
    uint64_t pending = 0;
    uint32_t pending_bits = 0;
    for (size_t column = 0; column < codes->columns; column++) {
        const size_t from = (size_t)order[column] * bits;
        uint64_t pair = load_u32(word_address(codes, row, from / 32));
        if (from % 32 + bits > 32) {
            pair |= (uint64_t)load_u32(word_address(codes, row, from / 32 + 1)) << 32;
        }
        pending |= (pair >> from % 32 & ((1U << bits) - 1)) << pending_bits;
        pending_bits += bits;
        if (pending_bits >= 32) {
            store_u32(out, (uint32_t)pending);
            out += 4;
            pending >>= 32;
            pending_bits -= 32;
        }
    }
    if (pending_bits > 0) {
        store_u32(out, (uint32_t)pending);
    }
}

/* This is not inlined, so that only models with reordered columns touch this much stack. */
__attribute__((noinline)) static void move_reordered(const Reordering *reordering) {
    Lanes on_stack[STACK_STRIP_VECTORS];
    const size_t stack_room = STACK_STRIP_VECTORS / words_in_row(reordering->codes);
    for (size_t row = 0; row < reordering->rows;) {
        Lanes *strip = on_stack;
        size_t room = stack_room;
        const size_t widest_rows = (size_t)4 * LANES;
        if (room < 4 && row + 2 * widest_rows <= reordering->rows) {
            /* Rows too long for the stack buffer are staged in the output's unwritten part. */
            uint8_t *unwritten = reordering->out + (row + widest_rows) * reordering->pitch;
            strip = (Lanes *)(unwritten + (0 - (uintptr_t)unwritten) % sizeof *strip);
            room = 4;
        }
        if (room >= 4) {
            row += move_strip(reordering, row, 4, strip);
        } else if (room >= 2) {
            row += move_strip(reordering, row, 2, strip);
        } else if (room == 1) {
            row += move_strip(reordering, row, 1, strip);
        } else {
            move_code_by_code(reordering->codes, reordering->order, row,
                              reordering->out + row * reordering->pitch);
            row++;
        }
    }
}

void packed_move_codes(const StoredCodes *codes, const uint32_t *order, uint32_t rows, uint8_t *out,
                       uint64_t out_pitch) {
    if (order) {
        move_reordered(&(Reordering){codes, order, rows, out, out_pitch});
    } else if (codes->kind == PACKING_COMPRESSED || codes->kind == PACKING_FP8) {
        for (size_t row = 0; row < rows; row++) {
            memcpy(out + row * out_pitch, codes->start + row * codes->pitch, codes->pitch);
        }
    } else {
        move_in_order(codes, rows, out, out_pitch);
    }
}
