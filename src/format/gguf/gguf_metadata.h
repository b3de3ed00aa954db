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

typedef enum GgufType {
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
} GgufType;

typedef struct GgufMetadata {
    const Value *pairs;     /* an object, in the file's order */
    const uint64_t *starts; /* pair i is the file's bytes [starts[i], starts[i + 1]) */
    uint64_t tensor_count;
    char magic[sizeof "GGUF"];
} GgufMetadata;

/* Reads from the start of a file, and leaves `cursor` at the first tensor's description. */
snug_status gguf_metadata_read(Arena *arena, Cursor *cursor, GgufMetadata *found);

#endif
