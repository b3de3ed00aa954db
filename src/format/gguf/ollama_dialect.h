/* Ollama's own converter wrote Llama, Gemma 3, Gemma 4, Qwen3.5 and gpt-oss with other keys and
 * tensor names than llama.cpp's. This puts them into llama.cpp's terms, so that nothing else need
 * know. */
#ifndef SNUG_FORMAT_GGUF_OLLAMA_DIALECT_H
#define SNUG_FORMAT_GGUF_OLLAMA_DIALECT_H

#include "format/checkpoint.h"

/* Added to settings that are no longer those of the file. */
#define DIALECT_KEY "snug.translated_from"

/* For a GGUF checkpoint whose tensors are not yet sorted. Leaves other files as they are. */
snug_status ollama_dialect_translate(Checkpoint *target, snug_error *error);

#endif
