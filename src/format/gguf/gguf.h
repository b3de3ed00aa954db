/* GGUF's metadata: the typed key-value pairs at the start of a file. */
#ifndef SNUG_FORMAT_GGUF_GGUF_H
#define SNUG_FORMAT_GGUF_GGUF_H

#include "base/size.h"
#include "format/checkpoint.h"
#include "format/parsing.h"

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
snug_status gguf_metadata_read(Arena *arena, Cursor *cursor, GgufMetadata *metadata);

/* A callback for each item of an array. `item` is valid only during the call. */
typedef snug_status GgufItemVisitor(void *user, uint32_t index, const Value *item,
                                    snug_error *error);

/* Visits each item of a VALUE_ARRAY, or of a VALUE_STORED_ARRAY: a long array, such as a
 * vocabulary, that is read from its file on demand. Any other kind of value is SNUG_BAD_MODEL. */
snug_status gguf_visit_array(Ledger *ledger, const Value *array, GgufItemVisitor *visit, void *user,
                             snug_error *error);

/* ollama_translate adds this key to show that the settings differ from the GGUF's own metadata. */
#define TRANSLATED_FROM_KEY "snug.translated_from"

/* Translates a file from Ollama's converter to llama.cpp's keys and tensor names, and leaves other
 * files alone. Call this before the tensors are sorted. */
snug_status ollama_translate(Checkpoint *checkpoint, snug_error *error);

#endif
