/* Finds the folder whose disk takes the KV cache when memory is short. It creates nothing. */
#ifndef SNUG_ENGINE_SPILL_FOLDER_H
#define SNUG_ENGINE_SPILL_FOLDER_H

#include "hub/name.h"

typedef struct SpillChoice {
    LongText folder; /* empty if the cache stays in memory */
    snug_error note; /* why no default folder will do; or empty */
} SpillChoice;

/* `option` is a folder, "none", or NULL for the default. Fails only for a folder that was named. */
snug_status spill_folder_choose(const char *option, SpillChoice *choice, snug_error *error);
/* The folder itself, or else the nearest one above it that exists, in which it would be made. */
LongText spill_folder_nearest(LongText path);

#endif
