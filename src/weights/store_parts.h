/* What the files of the weight store share. A resize shrinks every buffer first, then grows the
 * owned ones, and then loads the missing rows. */
#ifndef SNUG_WEIGHTS_STORE_PARTS_H
#define SNUG_WEIGHTS_STORE_PARTS_H

#include "base/error.h"
#include "weights/store.h"

static inline snug_status store_fail_if_shed(const WeightStore *store, snug_error *error) {
    return weight_store_was_shed(store)
               ? FAIL(error, SNUG_NO_FIT,
                      "the machine ran short of memory while the weights were loading. Free some "
                      "memory, or lower --mem")
               : SNUG_OK;
}

/* A resize calls this after each small step, so that it soon gives way to weight_store_shed. */
static inline snug_status store_check_shed(const WeightStore *store, snug_error *error) {
    if (store->on_load_step != NULL) {
        store->on_load_step(store->user);
    }
    return store_fail_if_shed(store, error);
}

static inline snug_status store_report_loaded(WeightStore *store, uint64_t bytes,
                                              snug_error *error) {
    TRY(store_check_shed(store, error));
    store->loaded_bytes += bytes;
    return progress_report(store->progress, "loading", store->loaded_bytes, store->bytes_to_load,
                           error);
}

static inline CachedLayer *store_find_layer(const WeightStore *store, const Op *op) {
    CachedLayer *layer = store->layers;
    while (layer->op != op) {
        layer++;
    }
    return layer;
}

static inline uint8_t *layer_slot(const CachedLayer *layer, size_t buffer, uint32_t slot) {
    return layer->buffers[buffer].data + slot * layer->slot_bytes[buffer];
}

/* Extends a buffer's mapping to `range`, and reads in the part that is new. */
snug_status store_map_range(WeightStore *store, RowBuffer *buffer, FileRange range,
                            snug_error *error);

/* Frees the rows that the plan has no room for, and all owned rows if they were shed. */
void matrices_shrink(WeightStore *store, bool was_shed);
/* Grows the matrices' owned buffers, and adds the missing rows' size to `bytes_to_load`. */
snug_status matrices_grow(WeightStore *store, snug_error *error);
snug_status matrices_load(WeightStore *store, snug_error *error);

/* experts_load and neurons_load fill all empty slots of a layer from the disk. */
snug_status experts_load(WeightStore *store, CachedLayer *layer, snug_error *error);
snug_status neurons_load(WeightStore *store, CachedLayer *layer, snug_error *error);

/* Completes the reads of experts that a pass has left in transit. */
snug_status experts_settle(WeightStore *store, snug_error *error);

/* Sets the first scores of a layer's new policy from the model's statistics. */
void neurons_seed_policy(const GraphNeurons *neurons, CachedLayer *layer);

#endif
