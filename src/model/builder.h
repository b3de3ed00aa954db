/* The builder makes a graph, one op at a time. The first error is kept in Builder.settings. Later
 * calls then do nothing and return NO_ID, so an architecture need not check for errors. */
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
    uint32_t first_named_layer; /* the layer that tensor names call 0 */

    MatrixId token_table;
    ValueId hidden;         /* the input of the model's output matrix */
    uint32_t first_head_op; /* where the ops of a drafting head start, or 0 */
    /* The next three fields are made by the first layer that needs each, and serve all layers. */
    ValueId angles[2];    /* RoPE's angles for ModelConfig.rope, and for ModelConfig.local.rope */
    const float *slopes;  /* ALiBi's slope for each head */
    GraphExpert *experts; /* NULL until the first layer with experts */
    bool *used;           /* for each tensor of the checkpoint, whether it has been bound */
    bool has_matrix_scales;

    Buffer ops, values, matrices, vectors;
    Buffer bindings; /* a Binding for each use of a tensor */
} Builder;

/* As model_describe, but leaves the builder, with its config and its record of the bound tensors,
 * to the caller. `head` holds a drafting head to add, or is NULL. Call builder_release afterwards
 * in any case. */
snug_status model_build(Builder *builder, Ledger *ledger, const Checkpoint *checkpoint,
                        const Checkpoint *head, PredictionChoice choice, snug_error *error);
/* Points `reader` at the text model's keys, if it has any. Returns false after refusing them. */
bool builder_enter_text_config(SettingsReader *reader);
/* Reads the settings of `builder->architecture` into `builder->config`. */
void builder_read_config(Builder *builder);
/* Goes on with the settings and tensors of another checkpoint, for a head that has its own. */
void builder_turn_to(Builder *builder, const Checkpoint *checkpoint,
                     const Architecture *architecture);
/* Copies the model's sizes into the graph, before a drafting head changes the config. */
void builder_describe_model(Builder *builder);
/* Narrows the last ops to the rows whose logits are wanted, and copies the lists into the graph. */
void builder_finish(Builder *builder);
/* Frees `builder->graph` too, unless the caller has taken it and set the pointer to NULL. */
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
uint32_t builder_width(const Builder *builder, ValueId x);

/* Steps to the next layer. Returns false after the last layer, or after an error. */
bool builder_next_layer(Builder *builder);

static inline const LayerConfig *builder_layer(const Builder *builder) {
    return &builder->config.layer[builder->layer];
}

/* ---- Binding (binding.c) finds the tensor for a weight's role in the current layer, checks its
 * type and shape, and adds it to the graph. It reads no weight. ---- */

typedef enum BindingKind {
    BOUND_MATRIX,
    BOUND_VECTOR,
    BOUND_BIAS,
    BOUND_EXPERTS,    /* the gate, up or down of all of a layer's experts; `source` is expert 0's */
    BOUND_PACKER_BIAS /* a bias of zeros that a quantiser added to a model without biases */
} BindingKind;

/* Records one use of a tensor, so that the model can be exported to GGUF. */
typedef struct Binding {
    BindingKind kind;
    WeightRole role;
    uint32_t layer;
    Weight source;
    uint32_t first_expert; /* indexes Graph.experts */
    bool plus_one, negative_exp;
} Binding;

/* Picks the tensor names for this checkpoint's format. For GGUF, also reads the vocabulary size. */
void binding_start(Builder *builder);

TensorNames binding_gguf_names(const Architecture *architecture);

bool binding_exists(const Builder *builder, WeightRole role);
/* Returns the first of a role's spellings that the checkpoint has, or else the first of all. */
NameChoice binding_choose(const Builder *builder, WeightRole role);
/* Returns the tensor named by binding_choose's spelling of `role` plus `suffix`, or NULL. */
const Tensor *binding_find(const Builder *builder, WeightRole role, const char *suffix);
void binding_record(Builder *builder, const Binding *binding);
/* Mark one tensor (or NULL), or all of a weight's, so that binding_refuse_unused accepts them. */
void binding_mark_tensor(const Builder *builder, const Tensor *part);
void binding_mark_used(const Builder *builder, const Weight *weight);
/* Lets a checkpoint keep the tensors of `role` although no op reads them. */
void binding_ignore(const Builder *builder, WeightRole role);

MatrixId bind_matrix(Builder *builder, WeightRole role, uint32_t rows, uint32_t columns);
/* Notes that most of a matrix's input is 0. Float weights may then be held by columns, which are
 * multiplied in f32, and so their rows must be as well. */
void bind_sparse_input(const Builder *builder, MatrixId matrix);
/* Returns the number of rows of a matrix whose size no setting gives, clamped to [min, max]. If the
 * tensor is missing or out of range, binding it then reports what is wrong. */
uint32_t binding_count_rows(const Builder *builder, WeightRole role, uint32_t min, uint32_t max);
/* Binds a matrix without adding it to Graph.matrices. */
Weight bind_view(Builder *builder, WeightRole role, uint32_t rows, uint32_t columns);
MatrixId bind_table(Builder *builder, WeightRole role, uint32_t rows, uint32_t columns);
/* Binds the output matrix. Returns the token table if tied embeddings have no separate one. */
MatrixId bind_head(Builder *builder, uint32_t columns);
VectorId bind_vector(Builder *builder, WeightRole role, uint32_t length);
/* An `expected` bias must exist. Any other is bound only if it is stored in GGUF or beside a
 * quantised matrix, where config.json cannot declare it. Returns NO_ID if none is bound. */
VectorId bind_bias(Builder *builder, WeightRole role, uint32_t length, bool expected);
/* Binds the vector or bias for `role` from the tensor of role `stored_as`. `cut` locates it in a
 * tensor that holds several. If `cut` is NULL, it has just one row. */
VectorId bind_rows(Builder *builder, BindingKind kind, WeightRole role, WeightRole stored_as,
                   uint32_t rows, uint32_t columns, const TensorCut *cut);
/* Files converted from NVFP4 checkpoints have a factor for each whole matrix. These bind it, as a
 * value for each row or for each expert of a stack, and return NO_ID if there is none. */
VectorId bind_matrix_scale(Builder *builder, WeightRole role, uint32_t rows);
VectorId bind_stack_scales(Builder *builder, WeightRole role);
VectorId bind_inverse_row_norms(Builder *builder, MatrixId matrix);

/* Refuses a checkpoint with a tensor that no op uses, since the model was then misread. */
void binding_refuse_unused(Builder *builder);

#endif
