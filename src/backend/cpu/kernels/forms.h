/* The forms that decoders emit, and the pieces that most of them are built from. */
#ifndef SNUG_BACKEND_CPU_KERNELS_FORMS_H
#define SNUG_BACKEND_CPU_KERNELS_FORMS_H

#include "backend/cpu/kernels/coded.h"

#include <stddef.h>

/* clang-format off */
#define FORM_4_BITS        ((InputForm){.offsets = true})
#define FORM_5_BITS        ((InputForm){.offsets = true, .zero = 16})
#define FORM_CENTRED_4     ((InputForm){.zero = 8})
#define FORM_CENTRED_5     ((InputForm){.zero = 16})
#define FORM_HALVES        ((InputForm){.halves = true, .offsets = true})
#define FORM_CENTRED_HALVES ((InputForm){.halves = true, .zero = 32})
#define FORM_WIDE          ((InputForm){.wide = true, .zero = WIDE_ZERO})
/* clang-format on */

CODED_FORM(FORM_4_BITS)
CODED_FORM(FORM_5_BITS)
CODED_FORM(FORM_CENTRED_4)
CODED_FORM(FORM_CENTRED_5)
CODED_FORM(FORM_HALVES)
CODED_FORM(FORM_CENTRED_HALVES)
CODED_FORM(FORM_WIDE)

/* A byte in each place of a word. */
#define EACH_BYTE(byte) ((uint32_t)(byte)*0x01010101U)

/* Where a field of block number `block` lies in a row. */
#define FIELD_AT(type, block, field) ((block) * sizeof(type) + offsetof(type, field))

/* `count` words, a multiple of 4, from byte `at` of each row. */
INLINE void read_words(const RowSet *rows, uint64_t at, uint32_t count, vu *words) {
    UNROLLED for (uint64_t i = 0; i < count; i += 4) {
        vu_gather_4(rows->first + at + 4 * i, rows->stride, words + i);
    }
}

/* The first word of 16 bytes. */
INLINE vu read_word(const RowSet *rows, uint64_t at) {
    vu words[4];
    read_words(rows, at, 4, words);
    return words[0];
}

/* Takes `count` bits of each byte from bit `from` on, and puts them at bit `to`. */
INLINE vu byte_bits(vu words, uint32_t from, uint32_t count, uint32_t to) {
    const vu moved = from >= to ? words >> (from - to) : words << (to - from);
    return moved & EACH_BYTE(((1U << count) - 1) << to);
}

/* `count` bits of each word from bit `from` on, as a number. */
INLINE vf word_bits(vu words, uint32_t from, uint32_t count) {
    return vf_from_ints((vi)(words >> from & ((1U << count) - 1)));
}

/* 16 bytes whose low nibbles are the first 16 codes of a group, and whose high ones the rest. */
INLINE void read_nibbles(const RowSet *rows, uint64_t at, CodedGroup *group) {
    vu words[4];
    read_words(rows, at, 4, words);
    UNROLLED for (uint32_t i = 0; i < GROUP_WORDS; i++) {
        group->codes[i] = byte_bits(words[i % 4], i / 4 * 4, 4, 0);
    }
}

/* Replaces each code of 4 bits with its level, as a code whose zero is `zero`. */
INLINE void map_levels(CodedGroup *group, const int8_t levels[16], uint8_t zero) {
    uint8_t __attribute__((vector_size(16))) table;
    memcpy(&table, levels, sizeof table);
    table += zero;
    UNROLLED for (uint32_t i = 0; i < GROUP_WORDS; i++) {
        group->codes[i] = vu_look_up(&table, group->codes[i]);
    }
}

#endif
