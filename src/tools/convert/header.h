/* The header of a converted file: its metadata, its tokenizer and its list of tensors. */
#ifndef SNUG_TOOLS_CONVERT_HEADER_H
#define SNUG_TOOLS_CONVERT_HEADER_H

#include "tools/convert/gguf_writer.h"
#include "tools/convert/mix.h"

/* `*caveat` is NULL, or says what llama.cpp will tokenize differently. */
snug_status header_write(Ledger *ledger, const Checkpoint *checkpoint, const ModelExport *model,
                         const Mix *mix, GgufWriter *writer, const char **caveat,
                         snug_error *error);

/* Only the pairs. `changed` takes the place of the model's pair with its key, and may be NULL. */
snug_status header_write_metadata(Ledger *ledger, const Checkpoint *checkpoint,
                                  const ModelExport *model, const Mix *mix, const Value *changed,
                                  GgufWriter *writer, const char **caveat, snug_error *error);

#endif
