/* From roles to the checkpoint's tensors, in the builder's current layer. */
#ifndef SNUG_MODEL_BINDING_H
#define SNUG_MODEL_BINDING_H

#include "model/builder.h"

typedef enum BindingKind {
    BOUND_MATRIX,
    BOUND_VECTOR,
    BOUND_BIAS,
    BOUND_EXPERTS,    /* one matrix of each of a layer's experts; `source` is the first's */
    BOUND_PACKER_BIAS /* one that the model lacks, which a quantiser added, full of zeros */
} BindingKind;

/* The record of one use of a tensor. */
typedef struct Binding {
    BindingKind kind;
    WeightRole role;
    uint32_t layer;
    Weight source;
    uint32_t first_expert; /* of the graph's */
    bool plus_one, negative_exp;
} Binding;

/* Picks the names that this checkpoint uses. For GGUF, also takes the vocabulary's size. */
void binding_start(Builder *builder);

TensorNames binding_gguf_names(const Architecture *architecture);

bool binding_exists(const Builder *builder, WeightRole role);
/* The first of a role's spellings that the checkpoint has, or else the first of all. */
NameChoice binding_choose(const Builder *builder, WeightRole role);
void binding_record(Builder *builder, const Binding *binding);
/* These say that tensors have their place. `part` may be NULL. */
void binding_mark_tensor(const Builder *builder, const Tensor *part);
void binding_mark_used(const Builder *builder, const Weight *weight);
/* For a module that checkpoints may keep although nothing uses it. */
void binding_ignore(const Builder *builder, WeightRole role);

MatrixId bind_matrix(Builder *builder, WeightRole role, uint32_t rows, uint32_t columns);
/* The rows of a plain matrix whose size no setting gives; `min` if it is missing or too short,
 * so that binding it says what is wrong. */
uint32_t binding_count_rows(const Builder *builder, WeightRole role, uint32_t min, uint32_t max);
/* A matrix that is not one of the graph's list. */
Weight bind_view(Builder *builder, WeightRole role, uint32_t rows, uint32_t columns);
/* For a matrix whose rows are looked up. */
MatrixId bind_table(Builder *builder, WeightRole role, uint32_t rows, uint32_t columns);
/* The token table itself where the head is tied to it. */
MatrixId bind_head(Builder *builder, uint32_t columns);
VectorId bind_vector(Builder *builder, WeightRole role, uint32_t length);
/* Unless it is `expected`, a bias is bound only where config.json has no say: in GGUF, and beside
 * a packed matrix. Otherwise this is NO_ID. */
VectorId bind_bias(Builder *builder, WeightRole role, uint32_t length, bool expected);
/* A vector or bias of several rows, cut from the tensor of `stored_as`. */
VectorId bind_rows(Builder *builder, BindingKind kind, WeightRole role, WeightRole stored_as,
                   uint32_t rows, uint32_t columns, const TensorCut *cut);
VectorId bind_inverse_row_norms(Builder *builder, MatrixId matrix);

/* A tensor of the model that no op uses means that we misread the model. */
void binding_refuse_unused(Builder *builder);

#endif
