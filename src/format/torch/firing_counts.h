/* PowerInfer's activation statistics. The file activation/activation_N.pt, beside the model, says
 * how often each neuron of layer N fired on some text. It holds one bare tensor from torch.save. */
#ifndef SNUG_FORMAT_TORCH_FIRING_COUNTS_H
#define SNUG_FORMAT_TORCH_FIRING_COUNTS_H

#include "format/checkpoint.h"

/* Reads `neurons` counts, all finite and none negative. `*found` is false if the file is absent. */
snug_status firing_counts_read(Ledger *ledger, const Checkpoint *model, uint32_t layer,
                               uint32_t neurons, float *counts, bool *found, snug_error *error);

typedef struct PendingFiringCounts {
    char folder[OS_PATH_BYTES]; /* the folder's temporary name */
    uint32_t layers;
} PendingFiringCounts;

/* Whether `model_folder` already has activation statistics, which are never replaced. */
bool firing_counts_exist(const char *model_folder);

/* Writes `layers` rows of `neurons` counts to a draft folder. Discard `draft` on failure too. */
snug_status firing_counts_write(const char *model_folder, const int32_t *counts, uint32_t layers,
                                uint32_t neurons, PendingFiringCounts *draft, snug_error *error);
/* Renames the draft folder into place. False if that fails, as when the name has been taken. */
bool firing_counts_publish(const char *model_folder, PendingFiringCounts *draft);
/* Removes an unpublished draft. Accepts a draft that is zeroed or published. */
void firing_counts_discard(const PendingFiringCounts *draft);

#endif
