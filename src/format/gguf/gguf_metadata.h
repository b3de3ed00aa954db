/* The start of a GGUF file: its counts and its typed pairs of key and value. */
#ifndef SNUG_FORMAT_GGUF_GGUF_METADATA_H
#define SNUG_FORMAT_GGUF_GGUF_METADATA_H

#include "base/arena.h"
#include "base/size.h"
#include "base/value.h"
#include "format/cursor.h"

#define GGUF_MAX_HEADER_BYTES (256 * MIB)
#define GGUF_DEFAULT_ALIGNMENT 32
#define SUPPRESSED_TOKENS_KEY "tokenizer.ggml.suppress_tokens"

typedef enum gguf_type {
    GGUF_U8,
    GGUF_I8,
    GGUF_U16,
    GGUF_I16,
    GGUF_U32,
    GGUF_I32,
    GGUF_F32,
    GGUF_BOOL,
    GGUF_STRING,
    GGUF_ARRAY,
    GGUF_U64,
    GGUF_I64,
    GGUF_F64,
    GGUF_TYPE_COUNT
} gguf_type;

typedef struct gguf_metadata {
    const value *pairs;     /* an object, in the file's order */
    const uint64_t *starts; /* pair i is the file's bytes [starts[i], starts[i + 1]) */
    uint64_t tensor_count;
    char magic[sizeof "GGUF"];
} gguf_metadata;

/* Reads from the start of a file, and leaves `input` at the first tensor's description. */
snug_status gguf_metadata_read(arena *memory, cursor *input, gguf_metadata *found);

#endif
