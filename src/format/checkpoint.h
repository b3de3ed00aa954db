/* A checkpoint opened in place: its settings and a directory of tensors. No weight is read, but
 * for a sample of GPTQ's zero points. */
#ifndef SNUG_FORMAT_CHECKPOINT_H
#define SNUG_FORMAT_CHECKPOINT_H

#include "base/arena.h"
#include "base/file.h"
#include "base/value.h"
#include "quant/types.h"

#define TENSOR_MAX_RANK 6

typedef struct Tensor {
    const char *name;
    WeightType type;
    uint32_t rank;
    uint64_t shape[TENSOR_MAX_RANK];   /* outermost first, also for GGUF */
    uint64_t strides[TENSOR_MAX_RANK]; /* in values */
    uint32_t file;                     /* an index into `files` */
    uint64_t offset;                   /* of the first value */
    uint64_t bytes;                    /* from there to the end of the last; inside the file */
} Tensor;

typedef enum CheckpointFormat { FORMAT_GGUF, FORMAT_SAFETENSORS, FORMAT_PYTORCH } CheckpointFormat;

typedef struct Checkpoint {
    Arena arena;
    CheckpointFormat format;
    bool has_predictors;     /* PowerInfer's GGUF, whose FFNs use ReLU */
    const char *path;        /* for messages */
    Folder *folder;          /* holds the tokenizer files, unless the format is GGUF */
    const Value *settings;   /* config.json, or GGUF's metadata as one flat object */
    const Value *generation; /* generation_config.json, or NULL */
    const Value *packing;    /* quantization_config or quantize_config.json, or NULL */
    bool gptq_v2;            /* GPTQ's zero points are stored as they are, and not less one */
    File **files;
    uint32_t file_count;
    Tensor *tensors; /* sorted by name */
    uint32_t tensor_count;
} Checkpoint;

/* Takes over `where->home`, also on failure. With `settings_only`, the tensor directory stays
 * empty, and neither weights nor config.json need exist. */
snug_status checkpoint_open(Ledger *ledger, const Location *where, bool settings_only,
                            Checkpoint **opened, snug_error *error);
/* Accepts NULL. */
void checkpoint_close(Checkpoint *checkpoint);

/* NULL if there is none. */
const Tensor *checkpoint_find(const Checkpoint *checkpoint, const char *name);
bool checkpoint_has_prefix(const Checkpoint *checkpoint, const char *prefix);

#endif
