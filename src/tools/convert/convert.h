/* Converts any checkpoint that can be run to one GGUF file (snug_convert). The steps declared here
 * are shared with the writer of PowerInfer files. */
#ifndef SNUG_TOOLS_CONVERT_CONVERT_H
#define SNUG_TOOLS_CONVERT_CONVERT_H

#include "tools/convert/gguf_writer.h"
#include "tools/convert/mix.h"
#include "tools/convert/row_converter.h"

/* Fails unless each bias that GGUF has no place for (ModelExport.zero_vectors) is all zeros. */
snug_status convert_check_dropped_biases(const RowConverter *converter, const ModelExport *model,
                                         snug_error *error);
/* Fails if a file of the checkpoint has been modified since it was opened. */
snug_status convert_check_source_unchanged(const Checkpoint *checkpoint, snug_error *error);
/* Writes the model's and the tokenizer's metadata. `replacement`, unless NULL, takes the place of
 * the pair with its key. `*caveat` is NULL, or says what llama.cpp will tokenize differently. */
snug_status convert_write_metadata(Ledger *ledger, const Checkpoint *checkpoint,
                                   const ModelExport *model, const Mix *mix,
                                   const Value *replacement, GgufWriter *writer,
                                   const char **caveat, snug_error *error);

#endif
