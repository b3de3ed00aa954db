/* The types of file that can be written, and the type of each tensor in them. */
#ifndef SNUG_TOOLS_CONVERT_MIX_H
#define SNUG_TOOLS_CONVERT_MIX_H

#include "model/export.h"

typedef struct mix {
    const char *name;
    uint32_t file_type; /* GGUF's general.file_type */
    weight_type usual;
} mix;

/* In any letter case. `*found` is NULL for a `name` that is NULL or "auto". */
snug_status mix_find(const char *name, const mix **found, snug_error *error);

/* The 16-bit type that loses least of this model. */
const mix *mix_closest(const model_export *model);

row_format mix_format(const mix *recipe, const model_export *model, const export_tensor *entry);

#endif
