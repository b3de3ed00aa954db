/* weight_rows CHECKPOINT MODULE ROWS COLUMNS READ_ROWS REPACK_ROWS: binds a packed weight, reads
 * and repacks it in ranges of those sizes, and writes its values as f32. Prints its row format, or
 * the error, to standard error. */
#include "base/size.h"
#include "format/weight.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct Reading {
    Ledger ledger;
    Checkpoint *checkpoint;
    Weight weight;
    uint32_t *order;
    bool reordered;
    snug_error error;
} Reading;

/* The memory has the exact size and is full of junk, so that stray and missing accesses show. */
static void *allocate(uint64_t bytes) {
    void *memory = malloc(bytes);
    if (!memory) {
        abort();
    }
    return memset(memory, 0xA5, bytes);
}

static snug_status read_extent(Reading *reading, Extent stored, uint8_t *out) {
    for (uint64_t run = 0; run < stored.runs; run++) {
        TRY(file_read(reading->checkpoint->files[stored.file], stored.offset + run * stored.pitch,
                      out + run * stored.run_bytes, stored.run_bytes, &reading->error));
    }
    return SNUG_OK;
}

static snug_status read_order(Reading *reading) {
    const Tensor *groups = reading->weight.column_groups;
    uint8_t *bytes = allocate(groups->bytes);
    reading->order = allocate(sizeof *reading->order * reading->weight.format.columns);
    snug_status status =
        read_extent(reading, (Extent){groups->file, groups->offset, groups->bytes, 1, 0}, bytes);
    if (status == SNUG_OK) {
        status = weight_order_columns(&reading->ledger, &reading->weight, bytes, reading->order,
                                      &reading->reordered, &reading->error);
    }
    free(bytes);
    return status;
}

static void print_rows(const Reading *reading, const StoredRows *stored, uint32_t first,
                       uint32_t count) {
    const RowFormat *format = &reading->weight.format;
    uint8_t *rows = allocate(count * format->bytes + 1);
    float *sorted = allocate(sizeof(float) * format->columns);
    float *values = allocate(sizeof(float) * format->columns);
    weight_repack(&reading->weight, stored, reading->reordered ? reading->order : NULL, first,
                  count, rows + 1);
    for (uint32_t row = 0; row < count; row++) {
        for (uint32_t at = 0; at < format->columns; at += 512) {
            type_find(format->type)
                ->unpack(format, rows + 1 + row * format->bytes, at,
                         (uint32_t)size_min(512, format->columns - at), sorted + at);
        }
        for (uint32_t i = 0; i < format->columns; i++) {
            values[reading->reordered ? reading->order[i] : i] = sorted[i];
        }
        (void)fwrite(values, sizeof *values, format->columns, stdout);
    }
    free(rows);
    free(sorted);
    free(values);
}

static snug_status print_range(Reading *reading, uint32_t first, uint32_t count, uint32_t step) {
    Extent extents[WEIGHT_MAX_PARTS];
    uint8_t *memory[WEIGHT_MAX_PARTS] = {0};
    StoredRows stored = {.first = first, .count = count};
    snug_status status = SNUG_OK;
    const uint32_t parts = weight_extents(&reading->weight, first, count, extents);
    for (uint32_t i = 0; i < parts && status == SNUG_OK; i++) {
        memory[i] = allocate(extents[i].runs * extents[i].run_bytes + 1);
        stored.parts[i] = memory[i] + 1;
        status = read_extent(reading, extents[i], memory[i] + 1);
    }
    for (uint32_t done = 0; done < count && status == SNUG_OK; done += step) {
        print_rows(reading, &stored, first + done, (uint32_t)size_min(step, count - done));
    }
    for (uint32_t i = 0; i < parts; i++) {
        free(memory[i]);
    }
    return status;
}

static uint32_t number(const char *text) {
    return (uint32_t)strtoul(text, NULL, 10);
}

static snug_status print_weight(Reading *reading, char **argv) {
    const uint32_t rows = number(argv[3]);
    const uint32_t read_rows = number(argv[5]);
    Location where;
    TRY(location_open(&reading->ledger, argv[1], &where, &reading->error));
    TRY(checkpoint_open(&reading->ledger, &where, false, &reading->checkpoint, &reading->error));
    TRY(weight_bind(reading->checkpoint, argv[2], rows, number(argv[4]), 0, &reading->weight,
                    &reading->error));
    if (reading->weight.column_groups) {
        TRY(read_order(reading));
    }
    for (uint32_t first = 0; first < rows; first += read_rows) {
        TRY(print_range(reading, first, (uint32_t)size_min(read_rows, rows - first),
                        number(argv[6])));
    }
    return SNUG_OK;
}

int main(int argc, char **argv) {
    if (argc != 7) {
        return SNUG_BAD_USAGE;
    }
    Reading reading = {0};
    ledger_init(&reading.ledger, SIZE_HUGE);
    const snug_status status = print_weight(&reading, argv);
    if (status == SNUG_OK) {
        (void)fprintf(stderr, "%s %llu\n", type_find(reading.weight.format.type)->name,
                      (unsigned long long)reading.weight.format.bytes);
    } else {
        (void)fprintf(stderr, "%s\n", reading.error.message);
    }
    checkpoint_close(reading.checkpoint);
    free(reading.order);
    return (int)status;
}
