/* Gathers the hottest neurons of a layer into the matrices of a dense FFN, a few rows at a time,
 * for a device to run. */
#ifndef SNUG_WEIGHTS_HOT_ROWS_H
#define SNUG_WEIGHTS_HOT_ROWS_H

#include "weights/store.h"

typedef struct HotLayer {
    const WeightStore *weights;
    const GraphNeurons *neurons;
    uint32_t hot; /* how many neurons go to the device */
} HotLayer;

/* The neuron at `index` on the device. If all neurons are hot they keep their order, so that the
 * predictor's scores need no gathering. */
static inline uint32_t hot_layer_id(const HotLayer *layer, uint32_t index) {
    return layer->hot < neurons_count(layer->neurons) ? neurons_id_at(layer->neurons, index)
                                                      : index;
}

/* Writes rows [first, first + count) of the dense gate or up matrix, in their stored type. */
snug_status hot_rows_gather(const HotLayer *layer, size_t matrix, uint32_t first, uint32_t count,
                            uint8_t *out, snug_error *error);

/* Writes rows [first, first + count) of the dense down matrix, which is the transpose of the stored
 * one, as F16 or F32. `first` is a multiple of TURNED_OUTPUTS, and `count` is at most that. */
snug_status hot_rows_turn(const HotLayer *layer, WeightType type, uint32_t first, uint32_t count,
                          uint8_t *out, snug_error *error);

snug_status rows_read_stored(const Checkpoint *checkpoint, const Weight *weight, uint32_t first,
                             uint32_t count, uint8_t *staging, StoredRows *stored,
                             snug_error *error);

#endif
