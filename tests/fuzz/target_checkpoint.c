/* Opens a bundle as a checkpoint, describes its model, and reads weights as loading would. */
#include "harness.h"

#include "format/gguf/gguf.h"
#include "model/export.h"
#include "model/model.h"

#define MAX_READ_BYTES (256 * KIB)
#define MAX_WEIGHTS_READ 12

static const unsigned bad_model = ALLOW(SNUG_BAD_MODEL);

static snug_status check_item(void *user, uint32_t index, const Value *item, snug_error *error) {
    (void)user, (void)index, (void)error;
    EXPECT(item->kind != VALUE_STRING || item->string[item->count] == '\0');
    return SNUG_OK;
}

static void visit_arrays(Ledger *ledger, const Value *settings) {
    for (uint32_t i = 0; i < settings->count; i++) {
        snug_error error;
        if (settings->items[i].kind == VALUE_STORED_ARRAY) {
            (void)succeeded(gguf_visit_array(ledger, &settings->items[i], check_item, NULL, &error),
                            bad_model, &error);
        }
    }
}

/* Returns NULL for an extent that is too large to be worth the fuzzer's time. */
static uint8_t *read_extent(Ledger *ledger, const Checkpoint *checkpoint, Extent stored) {
    EXPECT(stored.file < checkpoint->file_count);
    if (size_mul(stored.runs, size_max(stored.run_bytes, 64)) > MAX_READ_BYTES) {
        return NULL;
    }
    uint8_t *bytes = ledger_alloc(ledger, stored.runs * stored.run_bytes);
    for (uint64_t run = 0; run < stored.runs; run++) {
        EXPECT(file_read(checkpoint->files[stored.file], stored.offset + run * stored.pitch,
                         bytes + run * stored.run_bytes, stored.run_bytes, NULL) == SNUG_OK);
    }
    return bytes;
}

/* Returns the order of the columns, or NULL if they stay as they are or g_idx is refused. */
static uint32_t *read_order(Ledger *ledger, const Checkpoint *checkpoint, const Weight *weight) {
    const Tensor *groups = weight->column_groups;
    uint8_t *bytes = groups
                         ? read_extent(ledger, checkpoint,
                                       (Extent){groups->file, groups->offset, groups->bytes, 1, 0})
                         : NULL;
    if (bytes == NULL) {
        return NULL;
    }
    uint32_t *order = ledger_alloc(ledger, sizeof *order * weight->format.columns);
    bool reordered = false;
    snug_error error;
    if (!succeeded(weight_order_columns(ledger, weight, bytes, order, &reordered, &error),
                   bad_model, &error) ||
        !reordered) {
        ledger_free(order);
        order = NULL;
    }
    ledger_free(bytes);
    return order;
}

/* The last rows are those most likely to lie outside the file. */
static void read_last_rows(Ledger *ledger, const Checkpoint *checkpoint, const Weight *weight) {
    const uint32_t first = (uint32_t)size_round_down(weight->rows - 1, WEIGHT_ROW_STEP);
    StoredRows stored = {.first = first, .count = weight->rows - first};
    Extent extents[WEIGHT_MAX_PARTS];
    const uint32_t parts = weight_extents(weight, first, stored.count, extents);
    bool complete = weight->format.bytes <= MAX_READ_BYTES / WEIGHT_ROW_STEP;
    for (uint32_t i = 0; i < parts && complete; i++) {
        stored.parts[i] = read_extent(ledger, checkpoint, extents[i]);
        complete = stored.parts[i] != NULL;
    }
    if (complete) {
        uint32_t *order = read_order(ledger, checkpoint, weight);
        void *row = ledger_alloc(ledger, weight->format.bytes);
        weight_repack(weight, &stored, order, weight->rows - 1, 1, row);
        ledger_free(row);
        ledger_free(order);
    }
    for (uint32_t i = 0; i < parts; i++) {
        ledger_free((void *)stored.parts[i]);
    }
}

/* Exercises a tensor of a file that is not a whole model. */
static void read_as_matrix(Ledger *ledger, const Checkpoint *checkpoint, const Tensor *tensor) {
    Weight weight;
    snug_error error;
    if (tensor->rank == 2 && size_min(tensor->shape[0], tensor->shape[1]) > 0 &&
        size_max(tensor->shape[0], tensor->shape[1]) <= INT32_MAX &&
        succeeded(weight_bind_cut(checkpoint, tensor->name, (uint32_t)tensor->shape[0],
                                  (uint32_t)tensor->shape[1], &(TensorCut){0}, &weight, &error),
                  bad_model, &error)) {
        read_last_rows(ledger, checkpoint, &weight);
    }
}

static void check_directory(const Checkpoint *checkpoint) {
    for (uint32_t i = 0; i < checkpoint->tensor_count; i++) {
        const Tensor *tensor = &checkpoint->tensors[i];
        EXPECT(tensor->rank <= TENSOR_MAX_RANK && tensor->file < checkpoint->file_count);
        EXPECT(size_add(tensor->offset, tensor->bytes) <= checkpoint->files[tensor->file]->size);
        EXPECT(checkpoint_find(checkpoint, tensor->name) == tensor);
    }
}

static void use_model(Ledger *ledger, const Checkpoint *checkpoint, const Graph *graph) {
    for (uint32_t i = 0; i < size_min(graph->matrix_count, MAX_WEIGHTS_READ); i++) {
        if (graph->matrices[i].layout != NULL) {
            read_last_rows(ledger, checkpoint, &graph->matrices[i]);
        }
    }
    for (size_t i = 0; i < EXPERT_MATRICES && graph->expert_count > 0; i++) {
        read_last_rows(ledger, checkpoint, &graph->experts[graph->expert_count - 1].matrices[i]);
    }
    ModelExport *contents = NULL;
    snug_error error;
    (void)succeeded(model_export_create(ledger, checkpoint, &contents, &error), bad_model, &error);
    model_export_free(contents);
}

static void use_checkpoint(Ledger *ledger, const Checkpoint *checkpoint) {
    check_directory(checkpoint);
    if (checkpoint->format == FORMAT_GGUF) {
        visit_arrays(ledger, checkpoint->settings);
    }
    Graph *graph = NULL;
    snug_error error;
    if (succeeded(model_describe(ledger, checkpoint, (PredictionChoice){0}, &graph, &error),
                  bad_model, &error)) {
        use_model(ledger, checkpoint, graph);
    } else {
        for (uint32_t i = 0; i < size_min(checkpoint->tensor_count, 3); i++) {
            read_as_matrix(ledger, checkpoint, &checkpoint->tensors[i]);
        }
    }
    graph_free(graph);
}

void fuzz_checkpoint(TextView input) {
    Ledger ledger;
    ledger_init(&ledger, FUZZ_MEMORY_BYTES);
    Checkpoint *checkpoint;
    snug_error error;
    const Location where = {.folder = bundle_open(&ledger, input)};
    if (succeeded(checkpoint_open(&ledger, &where, false, &checkpoint, &error), bad_model,
                  &error)) {
        use_checkpoint(&ledger, checkpoint);
    }
    checkpoint_close(checkpoint);
    EXPECT(ledger.used == 0);
}
