/* Reading stored rows as 32-bit words with a row in each lane, and taking bit fields from them. */
#ifndef SNUG_BACKEND_CPU_KERNELS_WORDS_H
#define SNUG_BACKEND_CPU_KERNELS_WORDS_H

#include "backend/cpu/kernels/vector_math.h"

/* The same place in LANES rows. */
typedef struct RowCursor {
    const uint8_t *const *rows;
    uint64_t at;
} RowCursor;

/* Loads `count` words, a multiple of 4, from `offset` bytes past the cursor. */
INLINE void read_words(RowCursor from, uint64_t offset, uint32_t count, vu *words) {
    IN_MEMORY(from.rows);
    uint64_t done = 0;
#ifdef HAS_READ_8
    UNROLLED for (; done + 8 <= count; done += 8) {
        vu_read_8(from.rows, from.at + offset + 4 * done, words + done);
    }
#endif
    UNROLLED for (; done < count; done += 4) {
        vu_read_4(from.rows, from.at + offset + 4 * done, words + done);
    }
}

/* Returns the word at `offset`. The 16 bytes from there on must be readable. */
INLINE vu read_word(RowCursor from, uint64_t offset) {
    vu words[4];
    read_words(from, offset, 4, words);
    return words[0];
}

/* Returns the word that ends at `end`, without reading past it. */
INLINE vu read_last_word(RowCursor from, uint64_t end) {
    vu words[4];
    read_words(from, end - 16, 4, words);
    return words[3];
}

/* For `blocks` blocks of `bytes` that are read in turn into `words`, loads what block `block` still
 * lacks. Reading them as one stream is cheaper than reading each field where it lies. */
INLINE void read_next_block(RowCursor from, uint32_t bytes, uint32_t block, uint32_t blocks,
                            vu *words) {
    const uint32_t total = blocks * bytes;
    UNROLLED for (uint32_t at = (block * bytes + 31) / 32 * 32; at < (block + 1) * bytes;
                  at += 32) {
        const uint32_t length = total - at > 16 ? 32 : 16;
        const uint32_t start = at + length > total ? total - length : at;
        read_words(from, start, length / 4, words + start / 4);
    }
}

/* Returns a word whose lowest `count` bytes are those from byte `at` of `words` on. */
INLINE vu bytes_at(const vu *words, uint32_t at, uint32_t count) {
    const vu low = words[at / 4] >> at % 4 * 8;
    return at % 4 + count <= 4 ? low : low | words[at / 4 + 1] << (32 - at % 4 * 8);
}

INLINE vu move_bits(vu words, uint32_t from, uint32_t to) {
    return from >= to ? words >> (from - to) : words << (to - from);
}

/* Takes `count` bits of each byte from bit `from` on, and puts them at bit `to`. */
INLINE vu byte_bits(vu words, uint32_t from, uint32_t count, uint32_t to) {
#ifdef HAS_BYTE_MATRICES
    if (from != to) {
        const uint64_t ones = UINT64_C(0x0102040810204080) >> 8 * (8 - count) << 8 * (8 - count);
        return vu_transform_bytes(words, ones << from >> 8 * to);
    }
#endif
    return move_bits(words, from, to) & EACH_BYTE(((1U << count) - 1) << to);
}

/* Extracts `count` bits of each lane from bit `from` on, and converts them to float. */
INLINE vf word_bits(vu words, uint32_t from, uint32_t count) {
    return vf_from_ints((vi)(words >> from & ((1U << count) - 1)));
}

/* Takes the bits that `mask` has from `set`, and the others from `clear`. */
INLINE vu merge_bits(uint32_t mask, vu set, vu clear) {
    return ((set ^ clear) & mask) ^ clear;
}

/* Transposes LANES vectors, so that adding up the results gives each one's sum in its own lane. */
INLINE void transpose_square(const vu vectors[LANES], vu words[LANES]) {
    const uint8_t *rows[LANES];
    UNROLLED for (uint32_t i = 0; i < LANES; i++) {
        rows[i] = (const uint8_t *)&vectors[i];
    }
#if LANES == 1
    memcpy(words, rows[0], sizeof *words);
#else
    read_words((RowCursor){rows, 0}, 0, LANES, words);
#endif
}

/* Spreads four fields of `bits` bits, from bit `from` of each lane on, into its four bytes. */
INLINE vu spread_fields(vu words, uint32_t from, uint32_t bits) {
#ifdef HAS_BYTE_MATRICES
    const vu spread = vu_pick_fields(words, EACH_BYTE(from) + 0x03020100 * bits);
#else
    const vu pairs = merge_bits(0xFFFF, words >> from, move_bits(words, from + 2 * bits, 16));
    const vu spread = merge_bits(0x00FF00FF, pairs, pairs << (8 - bits));
#endif
    return spread & EACH_BYTE((1U << bits) - 1);
}

#endif
