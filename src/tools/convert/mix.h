/* The types of file that can be written, and the type of each tensor in them. */
#ifndef SNUG_TOOLS_CONVERT_MIX_H
#define SNUG_TOOLS_CONVERT_MIX_H

#include "model/export.h"

typedef struct Mix {
    const char *name;
    uint32_t file_type; /* GGUF's general.file_type */
    WeightType usual;
} Mix;

/* In any letter case. `*found` is NULL for a `name` that is NULL or "auto". */
snug_status mix_find(const char *name, const Mix **found, snug_error *error);

/* The 16-bit type that loses least of this model. */
const Mix *mix_closest(const ModelExport *model);

RowFormat mix_format(const Mix *mix, const ModelExport *model, const ExportTensor *entry);

#endif
