/* The K types. Each keeps a code's bits in one or two planes, in runs of 32 codes. */
#include "quant/unpack.h"

/* Adds a field of each of 32 bytes to the codes, `position` bits up. */
static inline void add_field(const uint8_t *restrict bytes, size_t shift, unsigned mask,
                             unsigned position, int8_t *restrict codes) {
    for (int i = 0; i < 32; i++) {
        codes[i] = (int8_t)(codes[i] + (int8_t)((bytes[i] >> shift & mask) << position));
    }
}

static inline void decode_q2_k(const block_q2_k *block, float *out) {
    const float scale = load_f16(block->scale);
    const float min_scale = load_f16(block->min_scale);
#pragma GCC unroll 8
    for (size_t run = 0; run < 8; run++) {
        int8_t codes[32] = {0};
        add_field(block->codes + run / 4 * 32, run % 4 * 2, 3, 0, codes);
        for (size_t half = 0; half < 2; half++) {
            const uint8_t group = block->groups[2 * run + half];
            expand_offset(codes + 16 * half, scale * (float)(group & 15),
                          -(min_scale * (float)(group >> 4)), out + 32 * run + 16 * half);
        }
    }
}

static inline void decode_q3_k(const block_q3_k *block, float *out) {
    const float scale = load_f16(block->scale);
#pragma GCC unroll 8
    for (size_t run = 0; run < 8; run++) {
        int8_t codes[32];
        memset(codes, -4, sizeof codes);
        add_field(block->codes + run / 4 * 32, run % 4 * 2, 3, 0, codes);
        add_field(block->high, run, 1, 2, codes);
        for (size_t half = 0; half < 2; half++) {
            const int group = q3_k_group_scale(block, (unsigned)(2 * run + half));
            expand_scaled(codes + 16 * half, scale * (float)group, out + 32 * run + 16 * half);
        }
    }
}

/* Q4_K, or with `high` Q5_K, whose first three fields are the same. */
static inline void decode_nibble_runs(const block_q4_k *head, const uint8_t *nibbles,
                                      const uint8_t *high, float *out) {
    const float scale = load_f16(head->scale);
    const float min_scale = load_f16(head->min_scale);
    uint8_t scales[8];
    uint8_t mins[8];
    q4_k_groups(head->groups, scales, mins);
#pragma GCC unroll 8
    for (size_t run = 0; run < 8; run++) {
        int8_t codes[32] = {0};
        add_field(nibbles + run / 2 * 32, run % 2 * 4, 15, 0, codes);
        if (high) {
            add_field(high, run, 1, 4, codes);
        }
        for (size_t half = 0; half < 2; half++) {
            expand_offset(codes + 16 * half, scale * (float)scales[run],
                          -(min_scale * (float)mins[run]), out + 32 * run + 16 * half);
        }
    }
}

static inline void decode_q4_k(const block_q4_k *block, float *out) {
    decode_nibble_runs(block, block->codes, NULL, out);
}

static inline void decode_q5_k(const block_q5_k *block, float *out) {
    decode_nibble_runs((const block_q4_k *)block, block->codes, block->high, out);
}

static inline void decode_q6_k(const block_q6_k *block, float *out) {
    const float scale = load_f16(block->scale);
#pragma GCC unroll 8
    for (size_t run = 0; run < 8; run++) {
        int8_t codes[32];
        memset(codes, -32, sizeof codes);
        add_field(block->codes + run / 4 * 64 + run % 2 * 32, run % 4 / 2 * 4, 15, 0, codes);
        add_field(block->high + run / 4 * 32, run % 4 * 2, 3, 4, codes);
        for (size_t half = 0; half < 2; half++) {
            expand_scaled(codes + 16 * half, scale * (float)block->groups[2 * run + half],
                          out + 32 * run + 16 * half);
        }
    }
}

DEFINE_BLOCK_UNPACKER(q2_k, SUPER_BLOCK_VALUES)
DEFINE_BLOCK_UNPACKER(q3_k, SUPER_BLOCK_VALUES)
DEFINE_BLOCK_UNPACKER(q4_k, SUPER_BLOCK_VALUES)
DEFINE_BLOCK_UNPACKER(q5_k, SUPER_BLOCK_VALUES)
DEFINE_BLOCK_UNPACKER(q6_k, SUPER_BLOCK_VALUES)
