/* Reads rows of a weight through the page cache, and repacks them into the form that kernels take.
 * These calls serve vectors, embedding rows and uploads to devices, which need no Reader. */
#ifndef SNUG_WEIGHTS_ROWS_H
#define SNUG_WEIGHTS_ROWS_H

#include "base/pool.h"
#include "graph/graph.h"

/* Reads and repacks rows to the start of `staging`, which must also hold their stored form. */
snug_status rows_load(const Checkpoint *checkpoint, Pool *pool, const Weight *weight,
                      const uint32_t *column_order, uint32_t first, uint32_t count,
                      uint8_t *staging, snug_error *error);

/* Copies or repacks rows [first, first + count) of `stored` to `out`, on every thread. */
void rows_repack(Pool *pool, const Weight *weight, const StoredRows *stored,
                 const uint32_t *column_order, uint32_t first, uint32_t count, uint8_t *out);

/* The hottest neurons of a layer, which a device runs as a dense FFN. */
typedef struct HotNeurons {
    const Checkpoint *checkpoint;
    Pool *pool;
    const GraphNeurons *neurons;
    uint32_t hot; /* how many neurons go to the device */
} HotNeurons;

/* The neuron at `index` on the device. If all neurons are hot they keep their order, so that the
 * predictor's scores need no gathering. */
static inline uint32_t hot_neuron_id(const HotNeurons *layer, uint32_t index) {
    return layer->hot < neurons_count(layer->neurons) ? neurons_id_at(layer->neurons, index)
                                                      : index;
}

/* Writes rows [first, first + count) of the dense gate or up matrix, in their stored type. */
snug_status rows_gather_hot(const HotNeurons *layer, size_t matrix, uint32_t first, uint32_t count,
                            uint8_t *out, snug_error *error);

/* Writes rows [first, first + count) of the dense down matrix, which is the transpose of the stored
 * one, as F16 or F32. `first` is a multiple of TRANSPOSED_OUTPUTS, and `count` is at most that. */
snug_status rows_transpose_hot(const HotNeurons *layer, WeightType type, uint32_t first,
                               uint32_t count, uint8_t *out, snug_error *error);

#endif
