/* Reads PowerInfer's activation statistics. The file activation/activation_N.pt, beside the model,
 * says how often each neuron of layer N fired on some text. */
#ifndef SNUG_FORMAT_TORCH_FIRING_COUNTS_H
#define SNUG_FORMAT_TORCH_FIRING_COUNTS_H

#include "format/checkpoint.h"

/* Reads `neurons` counts, all finite and none negative. `*found` is false if the file is absent. */
snug_status firing_counts_read(Ledger *ledger, const Checkpoint *model, uint32_t layer,
                               uint32_t neurons, float *counts, bool *found, snug_error *error);

#endif
