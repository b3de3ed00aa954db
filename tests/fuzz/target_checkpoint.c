/* Opens a bundle as a checkpoint, describes its model, and reads weights as loading would. */
#include "harness.h"

#include "format/gguf/gguf.h"
#include "model/export.h"
#include "model/model.h"

#define MAX_READ_BYTES (256 * KIB)
#define MAX_WEIGHTS_READ 12

static const unsigned bad_model = ALLOW(SNUG_BAD_MODEL);

static snug_status check_item(void *user, uint32_t index, const value *item, snug_error *error) {
    (void)user, (void)index, (void)error;
    EXPECT(item->kind != VALUE_STRING || item->string[item->count] == '\0');
    return SNUG_OK;
}

static void visit_arrays(ledger *book, const value *settings) {
    for (uint32_t i = 0; i < settings->count; i++) {
        snug_error error;
        if (settings->items[i].kind == VALUE_STORED_ARRAY) {
            (void)succeeded(gguf_visit_array(book, &settings->items[i], check_item, NULL, &error),
                            bad_model, &error);
        }
    }
}

/* NULL if it is too large to be worth the time. */
static uint8_t *read_extent(ledger *book, const checkpoint *source, extent stored) {
    EXPECT(stored.file < source->file_count);
    if (size_mul(stored.runs, size_max(stored.run_bytes, 64)) > MAX_READ_BYTES) {
        return NULL;
    }
    uint8_t *bytes = ledger_alloc(book, stored.runs * stored.run_bytes);
    for (uint64_t run = 0; run < stored.runs; run++) {
        EXPECT(file_read(source->files[stored.file], stored.offset + run * stored.pitch,
                         bytes + run * stored.run_bytes, stored.run_bytes, NULL) == SNUG_OK);
    }
    return bytes;
}

/* NULL if the columns stay as they are, or if their groups are refused. */
static uint32_t *read_order(ledger *book, const checkpoint *source, const weight *view) {
    const tensor *groups = view->column_groups;
    uint8_t *bytes =
        groups
            ? read_extent(book, source, (extent){groups->file, groups->offset, groups->bytes, 1, 0})
            : NULL;
    if (bytes == NULL) {
        return NULL;
    }
    uint32_t *order = ledger_alloc(book, sizeof *order * view->format.columns);
    bool reordered = false;
    snug_error error;
    if (!succeeded(weight_order_columns(book, view, bytes, order, &reordered, &error), bad_model,
                   &error) ||
        !reordered) {
        ledger_free(order);
        order = NULL;
    }
    ledger_free(bytes);
    return order;
}

/* The last rows are those most likely to lie outside the file. */
static void read_last_rows(ledger *book, const checkpoint *source, const weight *view) {
    const uint32_t first = (uint32_t)size_round_down(view->rows - 1, WEIGHT_ROW_STEP);
    stored_rows stored = {.first = first, .count = view->rows - first};
    extent extents[WEIGHT_MAX_PARTS];
    const uint32_t parts = weight_extents(view, first, stored.count, extents);
    bool complete = view->format.bytes <= MAX_READ_BYTES / WEIGHT_ROW_STEP;
    for (uint32_t i = 0; i < parts && complete; i++) {
        stored.parts[i] = read_extent(book, source, extents[i]);
        complete = stored.parts[i] != NULL;
    }
    if (complete) {
        uint32_t *order = read_order(book, source, view);
        void *row = ledger_alloc(book, view->format.bytes);
        weight_repack(view, &stored, order, view->rows - 1, 1, row);
        ledger_free(row);
        ledger_free(order);
    }
    for (uint32_t i = 0; i < parts; i++) {
        ledger_free((void *)stored.parts[i]);
    }
}

/* For files that are no whole model. */
static void read_as_matrix(ledger *book, const checkpoint *source, const tensor *entry) {
    weight view;
    snug_error error;
    if (entry->rank == 2 && size_min(entry->shape[0], entry->shape[1]) > 0 &&
        size_max(entry->shape[0], entry->shape[1]) <= INT32_MAX &&
        succeeded(weight_bind_cut(source, entry->name, (uint32_t)entry->shape[0],
                                  (uint32_t)entry->shape[1], &(tensor_cut){0}, &view, &error),
                  bad_model, &error)) {
        read_last_rows(book, source, &view);
    }
}

static void check_directory(const checkpoint *source) {
    for (uint32_t i = 0; i < source->tensor_count; i++) {
        const tensor *entry = &source->tensors[i];
        EXPECT(entry->rank <= TENSOR_MAX_RANK && entry->file < source->file_count);
        EXPECT(size_add(entry->offset, entry->bytes) <= source->files[entry->file]->size);
        EXPECT(checkpoint_find(source, entry->name) == entry);
    }
}

static void use_model(ledger *book, const checkpoint *source, const graph *model) {
    for (uint32_t i = 0; i < size_min(model->matrix_count, MAX_WEIGHTS_READ); i++) {
        if (model->matrices[i].layout != NULL) {
            read_last_rows(book, source, &model->matrices[i]);
        }
    }
    for (size_t i = 0; i < EXPERT_MATRICES && model->expert_count > 0; i++) {
        read_last_rows(book, source, &model->experts[model->expert_count - 1].matrices[i]);
    }
    model_export *contents = NULL;
    snug_error error;
    (void)succeeded(model_export_create(book, source, &contents, &error), bad_model, &error);
    model_export_free(contents);
}

static void use_checkpoint(ledger *book, const checkpoint *source) {
    check_directory(source);
    if (source->format == FORMAT_GGUF) {
        visit_arrays(book, source->settings);
    }
    graph *model = NULL;
    snug_error error;
    if (succeeded(model_describe(book, source, (prediction_choice){0}, &model, &error), bad_model,
                  &error)) {
        use_model(book, source, model);
    } else {
        for (uint32_t i = 0; i < size_min(source->tensor_count, 3); i++) {
            read_as_matrix(book, source, &source->tensors[i]);
        }
    }
    graph_free(model);
}

void fuzz_checkpoint(text_view input) {
    ledger book;
    ledger_init(&book, FUZZ_MEMORY_BYTES);
    checkpoint *source;
    snug_error error;
    const location where = {.home = bundle_open(&book, input)};
    if (succeeded(checkpoint_open(&book, &where, false, &source, &error), bad_model, &error)) {
        use_checkpoint(&book, source);
    }
    checkpoint_close(source);
    EXPECT(book.used == 0);
}
