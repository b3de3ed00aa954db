/* A design as GGUF's metadata: the inverse of reading it. */
#ifndef SNUG_MODEL_EXPORT_KEYS_H
#define SNUG_MODEL_EXPORT_KEYS_H

#include "model/builder.h"

/* A flat object in the builder's memory, or NULL after an error. Sets `*caveat` if llama.cpp would
 * ignore one of the keys. */
const Value *export_keys(Builder *builder, const char **caveat);

#endif
