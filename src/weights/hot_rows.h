/* Gathers a layer's `hot` hottest neurons into the matrices of a dense FFN, a part at a time. */
#ifndef SNUG_WEIGHTS_HOT_ROWS_H
#define SNUG_WEIGHTS_HOT_ROWS_H

#include "weights/weights.h"

typedef struct HotLayer {
    const Weights *weights;
    const GraphNeurons *neurons;
    uint32_t hot;
} HotLayer;

/* Where all are hot they keep their order, so that their scores need no gathering. */
static inline uint32_t hot_layer_id(const HotLayer *layer, uint32_t index) {
    return layer->hot < neurons_count(layer->neurons) ? neurons_id_at(layer->neurons, index)
                                                      : index;
}

/* Rows [first, first + count) of the gate or the up, as they are stored. */
snug_status hot_rows_gather(const HotLayer *layer, size_t matrix, uint32_t first, uint32_t count,
                            uint8_t *out, snug_error *error);

/* Those rows of the down's transpose, in F16 or F32: at most TURNED_OUTPUTS, from a multiple of it.
 */
snug_status hot_rows_turn(const HotLayer *layer, WeightType type, uint32_t first, uint32_t count,
                          uint8_t *out, snug_error *error);

#endif
