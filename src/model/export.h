/* Describes the GGUF file that a checkpoint converts to: the model's metadata, and each tensor as
 * rows of a source weight. The caller adds the tokenizer, picks the types and writes the file. */
#ifndef SNUG_MODEL_EXPORT_H
#define SNUG_MODEL_EXPORT_H

#include "graph/graph.h"
#include "model/names.h"

typedef struct ExportTensor {
    const char *name;
    WeightRole role;        /* the tensor's role in the GGUF file */
    uint32_t layer;         /* 0 for roles before ROLE_FIRST_IN_LAYER */
    bool is_vector;         /* the tensor is one-dimensional and f32, and `rows` is 1 */
    bool is_small;          /* Snug holds the tensor as f32, though it may have several rows */
    uint32_t rows, columns; /* in a stack of experts, the shape of each */

    const float *values; /* a computed vector, which has no source; or NULL */
    Weight source;
    const GraphExpert *experts; /* the experts whose matrices for `role` are stacked; or NULL */
    /* Row i of the tensor is row order[i] of the source, and likewise for columns. NULL keeps the
     * order. The source may be larger than the tensor. Rows move in runs of about a head. */
    const uint32_t *order, *column_order;
    bool unit_rows;              /* divide each row by its length */
    bool plus_one, negative_exp; /* see GraphVector */
} ExportTensor;

typedef struct ModelExport {
    Arena arena;
    /* A flat object: general.architecture and the keys below it. Write integers as u32 and reals
     * as f32. An array holds bools or integers. */
    const Value *metadata;
    const ExportTensor *tensors; /* in the order of use */
    uint32_t tensor_count;
    /* These are biases that a quantiser added to a model without any. llama.cpp would refuse them,
     * so they are left out. The caller must refuse the checkpoint unless each is all zeros. */
    const Weight *zero_vectors;
    uint32_t zero_vector_count;
    uint32_t layers, heads, kv_heads, vocabulary, experts;
    bool tied;          /* there is no ROLE_HEAD: the token table serves as the head too */
    const char *caveat; /* how llama.cpp will run the file differently from Snug, or NULL */
} ModelExport;

static inline uint32_t export_matrix_count(const ModelExport *model, const ExportTensor *entry) {
    return entry->experts ? model->experts : 1;
}

/* Returns matrix `index` of a stack of experts as a tensor, or any other tensor unchanged. */
static inline ExportTensor export_matrix(const ExportTensor *entry, uint32_t index) {
    ExportTensor one = *entry;
    if (entry->experts) {
        one.source = entry->experts[index].matrices[entry->role - ROLE_EXPERT_GATE];
    }
    return one;
}

/* Describes the GGUF file for `checkpoint`, borrowing from it and reading no weight. Fails with
 * SNUG_BAD_MODEL for a setting that GGUF cannot hold. The checkpoint may itself be GGUF. */
snug_status model_export_create(Ledger *ledger, const Checkpoint *checkpoint, ModelExport **created,
                                snug_error *error);
/* As model_export_create, but accepts ReLU, for writing a PowerInfer file, which implies ReLU. */
snug_status model_export_create_relu(Ledger *ledger, const Checkpoint *checkpoint,
                                     ModelExport **created, snug_error *error);
/* Accepts NULL. */
void model_export_free(ModelExport *contents);

#endif
