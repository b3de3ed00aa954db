/* A checkpoint opened in place: its settings and a directory of tensors. No weight is read, but
 * for a sample of GPTQ's zero points. */
#ifndef SNUG_FORMAT_CHECKPOINT_H
#define SNUG_FORMAT_CHECKPOINT_H

#include "base/arena.h"
#include "base/file.h"
#include "base/value.h"
#include "quant/types.h"

#define TENSOR_MAX_RANK 6

typedef struct tensor {
    const char *name;
    weight_type type;
    uint32_t rank;
    uint64_t shape[TENSOR_MAX_RANK];   /* outermost first, also for GGUF */
    uint64_t strides[TENSOR_MAX_RANK]; /* in values */
    uint32_t file;                     /* an index into `files` */
    uint64_t offset;                   /* of the first value */
    uint64_t bytes;                    /* from there to the end of the last; inside the file */
} tensor;

typedef enum checkpoint_format {
    FORMAT_GGUF,
    FORMAT_SAFETENSORS,
    FORMAT_PYTORCH
} checkpoint_format;

typedef struct checkpoint {
    arena memory;
    checkpoint_format format;
    bool has_predictors;     /* PowerInfer's GGUF, whose FFNs use ReLU */
    const char *path;        /* for messages */
    folder *home;            /* holds the tokenizer files, unless the format is GGUF */
    const value *settings;   /* config.json, or GGUF's metadata as one flat object */
    const value *generation; /* generation_config.json, or NULL */
    const value *packing;    /* quantization_config or quantize_config.json, or NULL */
    bool gptq_v2;            /* GPTQ's zero points are stored as they are, and not less one */
    file **files;
    uint32_t file_count;
    tensor *tensors; /* sorted by name */
    uint32_t tensor_count;
} checkpoint;

/* Takes over `where->home`, also on failure. With `settings_only`, the tensor directory stays
 * empty, and neither weights nor config.json need exist. */
snug_status checkpoint_open(ledger *book, const location *where, bool settings_only,
                            checkpoint **opened, snug_error *error);
/* Accepts NULL. */
void checkpoint_close(checkpoint *source);

/* NULL if there is none. */
const tensor *checkpoint_find(const checkpoint *source, const char *name);
bool checkpoint_has_prefix(const checkpoint *source, const char *prefix);

#endif
