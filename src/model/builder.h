/* Builds an op list, one op a call.
 *
 * The first error sticks in `settings`. From then on every call does nothing and returns NO_ID, so
 * an architecture never checks. */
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

    uint32_t layer;        /* whose weights the roles mean */
    uint32_t next_layer;   /* for builder_next_layer */
    float attention_scale; /* starts as 1 / sqrt(head size) */
    MatrixId token_table;
    /* These two are for layers without the window, then for those with it. */
    uint32_t last_state[2]; /* of the last attention that stored keys, counted from 1 */
    ValueId angles[2];      /* NO_ID until the first attention needs them */
    const float *slopes;    /* likewise NULL */
    GraphExpert *experts;   /* NULL until the first layer that has some */
    bool *used;             /* for each tensor of the source */

    Buffer ops, values, matrices, vectors;
    Buffer bindings; /* see binding.h */
} Builder;

/* Reads the settings and runs the architecture. Call builder_release afterwards in any case; it
 * frees `b->model` too, unless the caller has taken that and set it to NULL. */
snug_status builder_run(Builder *builder, Ledger *ledger, const Checkpoint *checkpoint,
                        snug_error *error);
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

/* Steps through the layers: while (builder_next_layer(b)) { ... } */
bool builder_next_layer(Builder *builder);

#endif
