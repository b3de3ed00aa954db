/* What a GGUF file of a checkpoint must hold: the model's metadata, and each tensor as rows of a
 * source weight. The tokenizer's keys, the stored types and the writing are the caller's. */
#ifndef SNUG_MODEL_EXPORT_H
#define SNUG_MODEL_EXPORT_H

#include "model/graph.h"
#include "model/names.h"

typedef struct export_tensor {
    const char *name;
    weight_role role; /* in the GGUF file */
    uint32_t layer;   /* for roles from ROLE_FIRST_IN_LAYER on */
    bool is_vector;   /* one-dimensional and f32: `rows` is 1 */
    uint32_t rows, columns;

    const float *values; /* a computed vector, which has no source; or NULL */
    weight source;
    /* Row i of a matrix, or value i of a vector, is the source's order[i]; NULL keeps the order. A
     * source may have more than the tensor takes. Entries stay close: within a head, or within the
     * heads that share a key. */
    const uint32_t *order;
    bool unit_rows; /* divide each row by its length */
} export_tensor;

typedef struct model_export {
    arena memory;
    /* A flat object: general.architecture and the keys below it. Write integers as u32 and reals
     * as f32. An array holds bools. */
    const value *metadata;
    const export_tensor *tensors; /* in the order of use */
    uint32_t tensor_count;
    /* Biases that a quantiser added to a model without any. llama.cpp would refuse them, so they
     * are left out: refuse the checkpoint unless each is all zeros. */
    const weight *zero_vectors;
    uint32_t zero_vector_count;
    uint32_t layers, heads, kv_heads, vocabulary;
    bool tied;          /* there is no ROLE_HEAD: the token table serves as the head too */
    const char *caveat; /* how llama.cpp will treat the file differently from us, or NULL */
} model_export;

/* Reads no weight, and borrows from `source`, which may be a GGUF file too. A setting that GGUF
 * cannot hold is SNUG_BAD_MODEL. */
snug_status model_export_create(ledger *book, const checkpoint *source, model_export **created,
                                snug_error *error);
/* Accepts NULL. */
void model_export_free(model_export *contents);

#endif
