/* Decides how much of its budget a process may use while other programs come and go.
 *
 * It shrinks at once and by a large step, and grows back only after a calm spell, because moving
 * weights costs more than a few slow tokens. governor_update is pure; governor_sample does the I/O.
 */
#ifndef SNUG_ENGINE_GOVERNOR_H
#define SNUG_ENGINE_GOVERNOR_H

#include "os/limits.h"

#define GOVERNOR_SAMPLE_SECONDS 0.1

/* What the process holds. */
typedef struct Holding {
    uint64_t bytes;
    uint64_t mapped_bytes; /* of those, weights that the kernel can take back */
    bool needs_cushion;    /* it has weights that are not mapped: see lease_cushion_bytes */
    bool is_short;         /* its passes read from the disk for lack of memory */
} Holding;

typedef struct MachineSample {
    double seconds;
    uint64_t available_bytes, budget_bytes; /* as in snug_machine */
    const char *bound_by;
    OsMemoryStrain strain;
    bool is_alarm; /* weights had to be shed */
} MachineSample;

typedef struct Governor {
    uint64_t ceiling_bytes; /* the budget; or SIZE_HUGE, to take what the machine frees later */
    uint64_t first_bytes;   /* what the process started with */
    uint64_t allowed_bytes, highest_bytes; /* now, and at most so far */
    uint64_t tmpfs_bytes;                  /* files in memory that the process maps */

    MachineSample last;
    uint32_t strained_samples; /* in a row */
    bool is_crowded;           /* others' mappings have pushed ours out, so they count as taken */
    bool has_given_way;        /* and has not grown back since */
    bool is_cut_quietly;       /* `allowed_bytes` has fallen, so far without taking anything */
    double calm_since, calm_seconds, grew_at;
    uint64_t calm_bytes; /* the least room since `calm_since` */
    uint32_t shrinks, regrowths;
} Governor;

typedef enum GovernorChange { GOVERNOR_STEADY, GOVERNOR_SHRANK, GOVERNOR_GREW } GovernorChange;

Governor governor_start(uint64_t allowed_bytes, uint64_t ceiling_bytes, MachineSample first);
MachineSample governor_sample(uint64_t tmpfs_bytes);
/* Sets `allowed_bytes`. A change that takes nothing from the holding counts as steady. */
GovernorChange governor_update(Governor *governor, MachineSample sample, Holding holding);
/* Call this when weights have made way for a KV cache. If a neighbour has taken the room that the
 * cache would have had, that is a shrink, and else a slow one could take everything unannounced. */
GovernorChange governor_note_eviction(Governor *governor);
/* Call this after loading weights, whose page faults are no sign of strain. */
void governor_excuse_faults(Governor *governor);

#endif
