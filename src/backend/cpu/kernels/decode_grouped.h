/* Decoders of GPTQ and AWQ rows (quant/grouped.h), which go 64 columns at a time.
 *
 * One mask and shift extracts every second 4-bit code of a word, or every fourth 2-bit code. The
 * codes stay in that order, and the activations are permuted to match.
 *
 * For TYPE_INT2, TYPE_INT3 and TYPE_INT4, each code becomes code − the group's zero point + the
 * form's. The result is never negative and needs no offset. TYPE_INT4_WIDE and TYPE_INT8 do use
 * offsets, which cost one more term per token. */
#ifndef SNUG_BACKEND_CPU_KERNELS_DECODE_GROUPED_H
#define SNUG_BACKEND_CPU_KERNELS_DECODE_GROUPED_H

#include "backend/cpu/kernels/forms.h"
#include "quant/grouped.h"

/* Spreads the four 3-bit codes at bit `bit` of `words` into the four bytes of each lane. */
INLINE vu spread_triples(const vu *words, uint32_t bit) {
    return spread_fields(bytes_at(words, bit / 8, 2), bit % 8, 3);
}

/* Reads the 2 × `bits` words of a pair of blocks. */
INLINE void read_pair(RowCursor from, uint32_t bits, vu *words) {
    read_words(from, 0, bits == 3 ? 4 : 2 * bits, words);
    if (bits == 3) {
        read_words(from, 8, 4, words + 2);
    }
}

INLINE void apply_record(InputForm form, vu record, WeightGroup *group) {
    group->scales[0] = (vf)(record & ~GROUP_ZERO_MASK);
    if (form.wide) {
        group->offset = group->scales[0] * (128.0F - word_bits(record, 0, 8));
    }
    const vu change = EACH_BYTE(form.zero) - vu_pick_bytes(record, 0);
    UNROLLED for (uint32_t i = 0; i < GROUP_WORDS; i++) {
        group->codes[i] =
            form.wide ? group->codes[i] ^ EACH_BYTE(128 - WIDE_ZERO) : group->codes[i] + change;
    }
}

/* The scale's two lowest bits are cleared, since scaled_origin allows only 22 significant bits. */
INLINE void apply_wide_record(InputForm form, vu scale, vu offset, WeightGroup *group) {
    group->scales[0] = (vf)(scale & ~3U);
    group->offset = vf_fma((vf)scale, vf_splat(form.zero), (vf)offset);
}

INLINE void decode_grouped(uint32_t bits, uint64_t record_bytes, const GroupSink *sink) {
    const RowFormat *format = sink->set->format;
    RowCursor codes = {sink->set->rows,
                       format->bytes - (uint64_t)(format->columns - sink->column) / 8 * bits};
    RowCursor next_record = {sink->set->rows, sink->column / format->group * record_bytes};
    uint32_t left = format->group - sink->column % format->group; /* columns under the record */
    vu records[4];
    vu words[2 * GROUP_WORDS];
    read_words(next_record, 0, 4, records);
    UNROLLED for (uint32_t g = 0; g < SLICE_GROUPS; g++) {
        if (g % 2 == 0) {
            if (g >= sink->groups) {
                break;
            }
            read_pair(codes, bits, words);
            codes.at += 8UL * bits;
        }
        if (left == 0) {
            left = format->group;
            next_record.at += record_bytes;
            read_words(next_record, 0, 4, records);
        }
        left -= BLOCK_VALUES;
        WeightGroup group;
        const vu *own = words + (uint64_t)g % 2 * bits;
        UNROLLED for (uint32_t i = 0; i < GROUP_WORDS; i++) {
            const uint32_t per_byte = 8 / bits;
            group.codes[i] = bits == 3 ? spread_triples(own, 12 * i)
                                       : byte_bits(own[i / per_byte], i % per_byte * bits, bits, 0);
        }
        if (record_bytes == WIDE_RECORD_BYTES) {
            apply_wide_record(sink->form, records[0], records[1], &group);
        } else {
            apply_record(sink->form, records[0], &group);
        }
        sink_emit(sink, g, &group);
    }
    sink_finish(sink, NULL);
}

/* The stored bytes of a slice only steer prefetching. They assume the usual groups of 128. */
#define GROUPED_KERNEL(name, form, bits, record_bytes)                                             \
    INLINE void decode_##name(RowCursor from, const GroupSink *sink) {                             \
        (void)from;                                                                                \
        decode_grouped(bits, record_bytes, sink);                                                  \
    }                                                                                              \
    QGEMM_KERNEL(name, form, PANEL_COLUMNS / 8 * (bits) + 2 * (record_bytes), 0)

GROUPED_KERNEL(int2, FORM_INT2, 2, 4);
GROUPED_KERNEL(int3, FORM_Q4_0, 3, 4);
GROUPED_KERNEL(int4, FORM_INT4, 4, 4);
GROUPED_KERNEL(int8, FORM_INT8, 8, 4);
GROUPED_KERNEL(int4_wide, FORM_INT4_WIDE, 4, WIDE_RECORD_BYTES);

#endif
