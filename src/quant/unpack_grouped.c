#include "base/size.h"
#include "quant/grouped.h"
#include "quant/unpack.h"

/* Two bits of each of 8 bytes at a time. */
static inline void split_pairs(const uint8_t *restrict packed, uint8_t *restrict codes) {
    for (size_t i = 0; i < 8; i++) {
        uint32_t spread = packed[i];
        spread = (spread | spread << 12) & 0x000F000F;
        store_u32(codes + 4 * i, (spread | spread << 6) & 0x03030303);
    }
}

static inline void split_triples(const uint8_t *restrict packed, uint8_t *restrict codes) {
    for (size_t i = 0; i < 4; i++) {
        uint64_t spread = load_u16(packed + 3 * i) | (uint64_t)packed[3 * i + 2] << 16;
        spread = (spread | spread << 20) & UINT64_C(0x00000FFF00000FFF);
        spread = (spread | spread << 10) & UINT64_C(0x003F003F003F003F);
        spread = (spread | spread << 5) & UINT64_C(0x0707070707070707);
        memcpy(codes + 8 * i, &spread, sizeof spread);
    }
}

static inline void split_block(const uint8_t *restrict packed, uint32_t bits,
                               uint8_t *restrict codes) {
    if (bits == 2) {
        split_pairs(packed, codes);
    } else if (bits == 3) {
        split_triples(packed, codes);
    } else if (bits == 4) {
        for (size_t i = 0; i < 16; i++) {
            codes[2 * i] = packed[i] & 15;
            codes[2 * i + 1] = packed[i] >> 4;
        }
    } else {
        memcpy(codes, packed, BLOCK_VALUES);
    }
}

static inline void expand_run(const uint8_t *restrict codes, size_t count, GroupLine line,
                              float *restrict out) {
    size_t done = 0;
    for (; done + 16 <= count; done += 16) {
        for (size_t i = 0; i < 16; i++) {
            out[done + i] = line.scale * (float)codes[done + i] + line.offset;
        }
    }
    for (; done < count; done++) {
        out[done] = line.scale * (float)codes[done] + line.offset;
    }
}

/* The columns from `column` to the end of its group, or to `end` if that comes first. */
static inline uint32_t run_length(const RowFormat *format, uint32_t column, uint32_t end) {
    return (uint32_t)size_min(format->group - column % format->group, end - column);
}

void unpack_grouped(const RowFormat *format, const void *row, uint32_t first, uint32_t count,
                    float *out) {
    const GroupedLayout layout = grouped_layout_of(format);
    const uint8_t *records = row;
    for (uint32_t start = first, end; start < first + count; start = end) {
        end = start + (uint32_t)size_min(SUPER_BLOCK_VALUES, first + count - start);
        uint8_t codes[SUPER_BLOCK_VALUES] = {0};
        for (size_t i = 0; i < end - start; i += BLOCK_VALUES) {
            split_block(records + layout.codes_offset + (start + i) / 8 * layout.bits, layout.bits,
                        codes + i);
        }
        for (uint32_t column = start, run; column < end; column += run) {
            run = run_length(format, column, end);
            const uint8_t *record =
                records + (size_t)(column / format->group) * layout.record_bytes;
            expand_run(codes + (column - start), run, group_read(record, layout.record_bytes),
                       out + (column - first));
        }
    }
}

static inline void scale_run(float scale, size_t count, float *values) {
    size_t done = 0;
    for (; done + 16 <= count; done += 16) {
        for (size_t i = 0; i < 16; i++) {
            values[done + i] *= scale;
        }
    }
    for (; done < count; done++) {
        values[done] *= scale;
    }
}

void unpack_f8_scaled(const RowFormat *format, const void *row, uint32_t first, uint32_t count,
                      float *out) {
    const uint8_t *records = row;
    unpack_f8_e4m3(format, records + grouped_layout_of(format).codes_offset, first, count, out);
    for (uint32_t column = first, run; column < first + count; column += run) {
        run = run_length(format, column, first + count);
        scale_run(load_f32(records + sizeof(float) * (column / format->group)), run,
                  out + (column - first));
    }
}
