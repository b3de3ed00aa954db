/* The quantisation mixes that can be written, such as Q4_K_M, and each tensor's type in a mix. */
#ifndef SNUG_TOOLS_CONVERT_MIX_H
#define SNUG_TOOLS_CONVERT_MIX_H

#include "model/export.h"

typedef struct Mix {
    const char *name;
    uint32_t file_type; /* GGUF's general.file_type */
    WeightType usual;   /* the type of most matrices */
} Mix;

/* Finds a mix by name, ignoring letter case. `*found` is NULL if `name` is NULL or "auto". */
snug_status mix_find(const char *name, const Mix **found, snug_error *error);

/* Returns the 16-bit mix that loses the least of this model's precision. */
const Mix *mix_closest(const ModelExport *model);

RowFormat mix_format(const Mix *mix, const ModelExport *model, const ExportTensor *entry);

/* Whether the model's general.architecture in GGUF is `name`. */
bool export_is_architecture(const ModelExport *model, const char *name);

#endif
