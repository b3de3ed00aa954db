/* Decoders of the types in quant/grouped.h, for regular rows, two blocks at a time.
 *
 * A mask and a shift take every second 4-bit code from a word, or every fourth 2-bit one. The codes
 * stay in that order, and the activations are prepared to match. */
#ifndef SNUG_BACKEND_CPU_KERNELS_DECODE_GROUPED_H
#define SNUG_BACKEND_CPU_KERNELS_DECODE_GROUPED_H

#include "backend/cpu/kernels/forms.h"
#include "quant/grouped.h"

/* Up to 4 bits, a group's zero is taken from its codes, which spares every token the offset. The
 * form's zero then keeps them unsigned. */
/* clang-format off */
#define FORM_INT2      ((InputForm){.zero = 3})
#define FORM_INT4      ((InputForm){.zero = 15})
#define FORM_INT4_WIDE ((InputForm){.offsets = true, .zero = 8})
#define FORM_INT8      ((InputForm){.wide = true, .offsets = true, .zero = WIDE_ZERO})
/* clang-format on */

INLINE void prepare_interleaved(InputForm form, uint32_t bits, const float *values,
                                uint32_t columns, InputGroup *slice) {
    const size_t per_byte = 8 / bits;
    float interleaved[PANEL_COLUMNS];
    for (size_t word = 0; word < columns; word += 4 * per_byte) {
        UNROLLED for (size_t i = 0; i < 4 * per_byte; i++) {
            interleaved[word + i] = values[word + i % 4 * per_byte + i / 4];
        }
    }
    coded_prepare(form, interleaved, columns, slice);
}

#define INTERLEAVED_FORM(name, bits)                                                               \
    static void name##_prepare(const float *values, uint32_t columns, void *slice) {               \
        prepare_interleaved(name, bits, values, columns, slice);                                   \
    }

INTERLEAVED_FORM(FORM_INT2, 2)
INTERLEAVED_FORM(FORM_INT4, 4)
INTERLEAVED_FORM(FORM_INT4_WIDE, 4)
CODED_FORM(FORM_INT8)

/* The product depends neither on the order of columns nor on the value of a form's zero. */
#define FORM_INT2_multiply FORM_CENTRED_5_multiply
#define FORM_INT4_multiply FORM_CENTRED_5_multiply
#define FORM_INT4_WIDE_multiply FORM_5_BITS_multiply

/* The 12 bits from `bit` on, of three words, as four bytes. */
INLINE vu spread_triples(const vu words[3], uint32_t bit) {
    vu triples = words[bit / 32] >> bit % 32;
    if (bit % 32 > 20) {
        triples |= words[bit / 32 + 1] << (32 - bit % 32);
    }
    triples = (triples & 0x3F) | (triples << 10 & 0x003F0000);
    return (triples | triples << 5) & EACH_BYTE(7);
}

/* The codes of block `half` of the pair at byte `at`. */
INLINE void read_grouped_codes(const RowSet *rows, uint32_t bits, uint64_t at, uint64_t half,
                               CodedGroup *group) {
    vu words[GROUP_WORDS];
    /* Short blocks are read together with a part of the other, never past the pair's end. */
    const uint64_t skipped = bits < 4 ? half * (4 - bits) : 0;
    read_words(rows, at + 4 * (half * bits - skipped), bits < 4 ? 4 : bits, words);
    UNROLLED for (uint32_t i = 0; i < GROUP_WORDS; i++) {
        const uint32_t per_byte = 8 / bits;
        group->codes[i] =
            bits == 3 ? spread_triples(words + skipped, 12 * i)
                      : byte_bits(words[skipped + i / per_byte], i % per_byte * bits, bits, 0);
    }
}

INLINE void apply_record(InputForm form, vu record, CodedGroup *group) {
    group->scales[0] = (vf)(record & ~GROUP_ZERO_MASK);
    if (form.wide) {
        group->offsets[0] = group->scales[0] * (128.0F - word_bits(record, 0, 8));
    }
    const vu change = EACH_BYTE(form.zero) - vu_repeat_byte(record, 0);
    UNROLLED for (uint32_t i = 0; i < GROUP_WORDS; i++) {
        group->codes[i] =
            form.wide ? group->codes[i] ^ EACH_BYTE(128 - WIDE_ZERO) : group->codes[i] + change;
    }
}

/* dot_finish takes scales of 22 significant bits. */
INLINE void apply_wide_record(InputForm form, vu scale, vu offset, CodedGroup *group) {
    group->scales[0] = (vf)(scale & ~3U);
    group->offsets[0] = vf_fma((vf)scale, vf_splat(form.zero), (vf)offset);
}

INLINE void decode_grouped(const RowSet *rows, uint32_t bits, uint64_t record_bytes, uint64_t pair,
                           GroupSink *sink) {
    const RowFormat *format = rows->format;
    const uint32_t column = (uint32_t)pair * GROUPED_PAIR_VALUES;
    const uint64_t codes = format->bytes - (uint64_t)(format->columns - column) / 8 * bits;
    const bool parts = column % format->group + BLOCK_VALUES == format->group;
    vu records[4];
    read_words(rows, column / format->group * record_bytes, 4, records);
    UNROLLED for (uint64_t half = 0; half < 2; half++) {
        const bool next = half == 1 && parts;
        CodedGroup group;
        read_grouped_codes(rows, bits, codes, half, &group);
        if (record_bytes == WIDE_RECORD_BYTES) {
            apply_wide_record(sink->form, next ? records[2] : records[0],
                              next ? records[3] : records[1], &group);
        } else {
            apply_record(sink->form, next ? records[1] : records[0], &group);
        }
        sink_emit(sink, &group);
    }
}

#define GROUPED_DECODER(name, bits, record_bytes)                                                  \
    INLINE void decode_##name(const RowSet *rows, uint64_t pair, GroupSink *sink) {                \
        decode_grouped(rows, bits, record_bytes, pair, sink);                                      \
    }

GROUPED_DECODER(int2, 2, 4)
GROUPED_DECODER(int3, 3, 4)
GROUPED_DECODER(int4, 4, 4)
GROUPED_DECODER(int8, 8, 4)
GROUPED_DECODER(int4_wide, 4, WIDE_RECORD_BYTES)

CODED_KERNEL(int2, FORM_INT2, GROUPED_PAIR_VALUES);
CODED_KERNEL(int3, FORM_CENTRED_4, GROUPED_PAIR_VALUES);
CODED_KERNEL(int4, FORM_INT4, GROUPED_PAIR_VALUES);
CODED_KERNEL(int8, FORM_INT8, GROUPED_PAIR_VALUES);
CODED_KERNEL(int4_wide, FORM_INT4_WIDE, GROUPED_PAIR_VALUES);

#endif
