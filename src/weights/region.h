/* Allocates the regions that a plan has sized. */
#ifndef SNUG_WEIGHTS_REGION_H
#define SNUG_WEIGHTS_REGION_H

#include "plan/plan.h"

/* `*memory` is 64-byte aligned, or NULL for an empty region. Free it with ledger_free. */
snug_status region_alloc(Ledger *ledger, const Plan *plan, Region which, uint8_t **memory,
                         snug_error *error);

#endif
