/* An open checkpoint: its settings and a directory of its tensors. Opening reads only headers, and
 * a sample of GPTQ's zero points. */
#ifndef SNUG_FORMAT_CHECKPOINT_H
#define SNUG_FORMAT_CHECKPOINT_H

#include "base/arena.h"
#include "base/file.h"
#include "base/value.h"
#include "quant/types.h"

#define TENSOR_MAX_RANK 6
#define MAX_TENSOR_NAME 1024

typedef struct Tensor {
    const char *name; /* comes first, for compare_names */
    WeightType type;
    uint32_t rank;
    uint64_t shape[TENSOR_MAX_RANK];   /* outermost first, also for GGUF */
    uint64_t strides[TENSOR_MAX_RANK]; /* in values, not bytes */
    uint32_t file;                     /* an index into Checkpoint.files */
    uint64_t offset;                   /* of the first value, in bytes from the file's start */
    uint64_t bytes;                    /* from `offset` to the end of the last value */
} Tensor;

typedef enum CheckpointFormat { FORMAT_GGUF, FORMAT_SAFETENSORS, FORMAT_PYTORCH } CheckpointFormat;

typedef struct Checkpoint {
    Arena arena;
    CheckpointFormat format;
    bool has_predictors;     /* a PowerInfer GGUF: ReLU FFNs with activation predictors */
    const char *path;        /* the file or folder, as messages name it */
    Folder *folder;          /* holds the tokenizer files, unless the format is GGUF */
    const Value *settings;   /* config.json, or GGUF's metadata as one flat object */
    const Value *generation; /* generation_config.json, or NULL */
    const Value *packing;    /* quantization_config or quantize_config.json, or NULL */
    bool gptq_v2;            /* GPTQ's zero points are stored as they are; v1 subtracts one */
    File **files;
    uint32_t file_count;
    Tensor *tensors; /* sorted by name */
    uint32_t tensor_count;
} Checkpoint;

/* Takes ownership of `location->folder`, also on failure. With `settings_only`, the tensor
 * directory stays empty, and neither weights nor config.json need to exist. */
snug_status checkpoint_open(Ledger *ledger, const Location *location, bool settings_only,
                            Checkpoint **opened, snug_error *error);
/* Accepts NULL. */
void checkpoint_close(Checkpoint *checkpoint);

/* Whether all files are on this machine. */
bool checkpoint_is_local(const Checkpoint *checkpoint);

const Tensor *checkpoint_find(const Checkpoint *checkpoint, const char *name);
bool checkpoint_has_prefix(const Checkpoint *checkpoint, const char *prefix);
/* Returns the tensor named `module` followed by `suffix` (such as ".weight"), or NULL. */
const Tensor *checkpoint_find_part(const Checkpoint *checkpoint, const char *module,
                                   const char *suffix);

/* Sets row-major strides and `tensor->bytes`. False if a row is not whole quantisation blocks. */
bool tensor_make_dense(Tensor *tensor);
/* Whether the values lie in row-major order without gaps, which a PyTorch view need not. */
bool tensor_is_dense(const Tensor *tensor);

typedef struct ShapeText {
    char text[TENSOR_MAX_RANK * 22 + 3];
} ShapeText;

/* Spells a shape for a message, as in "[4096, 11008]". */
ShapeText tensor_shape_format(const Tensor *tensor);

snug_status tensor_refuse_missing(const Checkpoint *checkpoint, const char *name,
                                  const char *suffix, snug_error *error);

snug_status tensor_refuse_shape(const Checkpoint *checkpoint, const Tensor *found,
                                const Tensor *expected, snug_error *error);

#endif
