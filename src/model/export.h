/* What a GGUF file of a checkpoint must hold: the model's metadata, and each tensor as rows of a
 * source weight. The tokenizer's keys, the stored types and the writing are the caller's. */
#ifndef SNUG_MODEL_EXPORT_H
#define SNUG_MODEL_EXPORT_H

#include "graph/graph.h"
#include "model/names.h"

typedef struct ExportTensor {
    const char *name;
    WeightRole role;        /* in the GGUF file */
    uint32_t layer;         /* for roles from ROLE_FIRST_IN_LAYER on */
    bool is_vector;         /* one-dimensional and f32: `rows` is 1 */
    bool is_small;          /* the model holds it as f32, though it may have several rows */
    uint32_t rows, columns; /* of each expert, if it stacks them */

    const float *values; /* a computed vector, which has no source; or NULL */
    Weight source;
    const GraphExpert *experts; /* all of a layer's, whose matrices for `role` it stacks; or NULL */
    /* Row i is the source's order[i], and likewise for columns; NULL keeps the order. A source may
     * have more than the tensor takes. Rows move in runs of about a head. */
    const uint32_t *order, *column_order;
    bool unit_rows;              /* divide each row by its length */
    bool plus_one, negative_exp; /* as in graph_vector */
} ExportTensor;

typedef struct ModelExport {
    Arena arena;
    /* A flat object: general.architecture and the keys below it. Write integers as u32 and reals
     * as f32. An array holds bools or integers. */
    const Value *metadata;
    const ExportTensor *tensors; /* in the order of use */
    uint32_t tensor_count;
    /* Biases that a quantiser added to a model without any. llama.cpp would refuse them, so they
     * are left out: refuse the checkpoint unless each is all zeros. */
    const Weight *zero_vectors;
    uint32_t zero_vector_count;
    uint32_t layers, heads, kv_heads, vocabulary, experts;
    bool tied;          /* there is no ROLE_HEAD: the token table serves as the head too */
    const char *caveat; /* how llama.cpp will treat the file differently from us, or NULL */
} ModelExport;

static inline uint32_t export_matrix_count(const ModelExport *model, const ExportTensor *entry) {
    return entry->experts ? model->experts : 1;
}

/* One of those as a tensor of its own. */
static inline ExportTensor export_matrix(const ExportTensor *entry, uint32_t index) {
    ExportTensor one = *entry;
    if (entry->experts) {
        one.source = entry->experts[index].matrices[entry->role - ROLE_EXPERT_GATE];
    }
    return one;
}

/* Reads no weight, and borrows from `checkpoint`, which may be a GGUF file too. A setting that GGUF
 * cannot hold is SNUG_BAD_MODEL. */
snug_status model_export_create(Ledger *ledger, const Checkpoint *checkpoint, ModelExport **created,
                                snug_error *error);
/* The same for a PowerInfer file, which says by its magic that the model uses ReLU. */
snug_status model_export_create_relu(Ledger *ledger, const Checkpoint *checkpoint,
                                     ModelExport **created, snug_error *error);
/* Accepts NULL. */
void model_export_free(ModelExport *contents);

#endif
