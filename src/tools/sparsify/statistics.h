/* activation/activation_N.pt beside a PowerInfer file: how often each of a layer's neurons fired,
 * as torch.save would write a bare int32 tensor. */
#ifndef SNUG_TOOLS_SPARSIFY_STATISTICS_H
#define SNUG_TOOLS_SPARSIFY_STATISTICS_H

#include "base/error.h"

#include <limits.h>

typedef struct StatisticsDraft {
    char folder[PATH_MAX]; /* its temporary name */
    uint32_t layers;
} StatisticsDraft;

/* Whether `model_folder` has statistics already. They are never replaced. */
bool statistics_exist(const char *model_folder);

/* `counts` has a row of `neurons` for each layer. Discard the draft after a failure too. */
snug_status statistics_write(const char *model_folder, const int32_t *counts, uint32_t layers,
                             uint32_t neurons, StatisticsDraft *draft, snug_error *error);
/* Gives the folder its name. False if that has been taken. */
bool statistics_publish(const char *model_folder, StatisticsDraft *draft);
/* Accepts one that is all zeros, or published. */
void statistics_discard(const StatisticsDraft *draft);

#endif
