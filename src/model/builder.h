/* The builder makes a graph, one op at a time. The first error is kept in `settings`. From then on
 * every call does nothing and returns NO_ID, so an architecture need not check for errors. */
#ifndef SNUG_MODEL_BUILDER_H
#define SNUG_MODEL_BUILDER_H

#include "base/buffer.h"
#include "model/architecture.h"
#include "model/model.h"

typedef struct Builder {
    const Checkpoint *checkpoint;
    const Architecture *architecture;
    SettingsReader settings;
    ModelConfig config;
    TensorNames names;
    Graph *graph;
    PredictionChoice prediction;

    uint32_t layer; /* the layer that new ops and weight roles belong to, or NO_LAYER */
    uint32_t next_layer;

    MatrixId token_table;
    /* The first layer that needs one of these makes it. Until then they are NO_ID or NULL. */
    ValueId angles[2];    /* RoPE's angles for ModelConfig.rope, and for ModelConfig.local.rope */
    const float *slopes;  /* ALiBi's slope for each head */
    GraphExpert *experts; /* NULL until the first layer with experts */
    bool *used;           /* for each tensor of the checkpoint, whether it has been bound */

    Buffer ops, values, matrices, vectors;
    Buffer bindings; /* a Binding for each use of a tensor */
} Builder;

/* Call builder_release afterwards in any case. It frees `builder->graph` too, unless the caller has
 * taken the graph and set the pointer to NULL. */
snug_status builder_start(Builder *builder, Ledger *ledger, const Checkpoint *checkpoint,
                          snug_error *error);
/* Narrows the last ops to the rows whose logits are wanted, and copies the lists into the graph. */
void builder_finish(Builder *builder);
void builder_release(Builder *builder);

static inline bool builder_ok(const Builder *builder) {
    return settings_ok(&builder->settings);
}

static inline bool builder_reads_gguf(const Builder *builder) {
    return builder->checkpoint->format == FORMAT_GGUF;
}

/* Adds a record to one of the builder's lists, and returns its index. */
int32_t builder_append(Builder *builder, Buffer *list, const void *record, size_t bytes);

/* Adds an op with the given inputs, and a new value for its output. */
ValueId builder_emit(Builder *builder, Op op, ValueId first, ValueId second, ValueId third,
                     uint32_t width);

/* Returns the op that writes `x`, or NULL after an error. */
Op *builder_writer(const Builder *builder, ValueId x);
/* Makes `x` one of the graph's named outputs. */
void builder_name_output(Builder *builder, ValueId x, GraphOutput name);
uint32_t builder_width(const Builder *builder, ValueId x);

/* Steps to the next layer, and returns its settings. Returns NULL after the last or an error. */
const LayerConfig *builder_next_layer(Builder *builder);

/* The settings of the layer that is being built. */
static inline const LayerConfig *builder_layer(const Builder *builder) {
    return &builder->config.layer[builder->layer];
}

#endif
