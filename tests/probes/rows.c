/* rows unpack|quantize TYPE_NAME COLUMNS: converts rows between a stored type and f32, from
 * standard input to standard output. Stored rows lie at an odd address. Exits with 1 if a row is
 * refused. */
#include "quant/types.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static bool format_by_name(const char *name, uint32_t columns, RowFormat *format) {
    for (uint32_t id = 0; id < TYPE_COUNT; id++) {
        if (type_find(id) && strcmp(type_find(id)->name, name) == 0) {
            return row_format_make(id, columns, 0, format);
        }
    }
    return false;
}

/* Unpacks 512 columns at a time, as the kernels do. */
static bool unpack_rows(const RowFormat *format, uint8_t *row, float *values) {
    while (fread(row, format->bytes, 1, stdin) == 1) {
        for (uint32_t first = 0; first < format->columns; first += 512) {
            const uint32_t left = format->columns - first;
            type_find(format->type)
                ->unpack(format, row, first, left < 512 ? left : 512, values + first);
        }
        if (fwrite(values, sizeof *values * format->columns, 1, stdout) != 1) {
            return false;
        }
    }
    return true;
}

static bool quantize_rows(const RowFormat *format, uint8_t *row, float *values) {
    while (fread(values, sizeof *values * format->columns, 1, stdin) == 1) {
        if (!row_quantize(format, values, row) || fwrite(row, format->bytes, 1, stdout) != 1) {
            return false;
        }
    }
    return true;
}

int main(int argc, char **argv) {
    RowFormat format;
    if (argc != 4 || !format_by_name(argv[2], (uint32_t)strtoul(argv[3], NULL, 10), &format)) {
        return 2;
    }
    uint8_t *memory = malloc(format.bytes + 1);
    float *values = malloc(sizeof *values * format.columns);
    const bool unpacks = strcmp(argv[1], "unpack") == 0;
    const bool done =
        memory && values && (unpacks ? unpack_rows : quantize_rows)(&format, memory + 1, values);
    free(memory);
    free(values);
    return done ? 0 : 1;
}
