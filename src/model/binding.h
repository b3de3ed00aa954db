/* Binding finds the checkpoint's tensor for a weight's role in the builder's current layer, checks
 * its type and shape, and adds it to the graph. It reads no weight. */
#ifndef SNUG_MODEL_BINDING_H
#define SNUG_MODEL_BINDING_H

#include "model/builder.h"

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
void binding_record(Builder *builder, const Binding *binding);
/* These mark tensors as used, so that binding_refuse_unused accepts them. `part` may be NULL. */
void binding_mark_tensor(const Builder *builder, const Tensor *part);
void binding_mark_used(const Builder *builder, const Weight *weight);
/* Marks a module as used, for one that checkpoints may keep although no op reads it. */
void binding_ignore(const Builder *builder, WeightRole role);

MatrixId bind_matrix(Builder *builder, WeightRole role, uint32_t rows, uint32_t columns);
/* Returns the number of rows of a matrix whose size no setting gives, clamped to [min, max]. If the
 * tensor is missing or out of range, binding it then reports what is wrong. */
uint32_t binding_count_rows(const Builder *builder, WeightRole role, uint32_t min, uint32_t max);
/* Binds a matrix without adding it to Graph.matrices. */
Weight bind_view(Builder *builder, WeightRole role, uint32_t rows, uint32_t columns);
/* Binds an embedding table, whose rows are looked up. */
MatrixId bind_table(Builder *builder, WeightRole role, uint32_t rows, uint32_t columns);
/* Binds the output matrix. For tied embeddings, this returns the token table. */
MatrixId bind_head(Builder *builder, uint32_t columns);
VectorId bind_vector(Builder *builder, WeightRole role, uint32_t length);
/* An `expected` bias must exist. Otherwise a bias is bound only if it is stored where config.json
 * cannot declare it, in GGUF or beside a quantised matrix, and else the result is NO_ID. */
VectorId bind_bias(Builder *builder, WeightRole role, uint32_t length, bool expected);
/* Binds a vector or bias of several rows, cut from the tensor of the role `stored_as`. */
VectorId bind_rows(Builder *builder, BindingKind kind, WeightRole role, WeightRole stored_as,
                   uint32_t rows, uint32_t columns, const TensorCut *cut);
VectorId bind_inverse_row_norms(Builder *builder, MatrixId matrix);

/* Refuses a checkpoint with a tensor that no op uses, since the model was then misread. */
void binding_refuse_unused(Builder *builder);

#endif
