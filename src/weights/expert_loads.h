/* Experts on their way from the disk, oldest first. Each has a transit slot while it is here. */
#ifndef SNUG_WEIGHTS_EXPERT_LOADS_H
#define SNUG_WEIGHTS_EXPERT_LOADS_H

#include "plan/host/experts.h"
#include "weights/fetcher.h"

typedef struct ExpertLoad {
    uint32_t id;
    uint8_t *repacked; /* where it goes once it has arrived; NULL if it is used as it is stored */
    Fetch matrices[EXPERT_MATRICES];
} ExpertLoad;

typedef struct ExpertLoads {
    Fetcher *disk;
    Ring transit;
    uint8_t *memory;
    ExpertLoad queue[MOST_TRANSIT_SLOTS];
    uint64_t started, released; /* loads so far */
    uint64_t read_bytes;
} ExpertLoads;

/* Release `loads`, which starts as zeros, whether or not this succeeds. */
snug_status expert_loads_init(ExpertLoads *loads, Ledger *ledger, const Checkpoint *checkpoint,
                              const Plan *plan, snug_error *error);
void expert_loads_release(ExpertLoads *loads);

static inline uint32_t expert_loads_pending(const ExpertLoads *loads) {
    return (uint32_t)(loads->started - loads->released);
}

static inline bool expert_loads_have_room(const ExpertLoads *loads) {
    return expert_loads_pending(loads) < loads->transit.slots;
}

/* The pending load that `age` others are older than. */
static inline ExpertLoad *expert_loads_at(ExpertLoads *loads, uint32_t age) {
    return &loads->queue[(loads->released + age) % loads->transit.slots];
}

/* Starts to read an expert into `slot`. With NULL, it stays in its transit slot. */
void expert_loads_start(ExpertLoads *loads, const GraphExpert *expert, uint32_t id, bool repacks,
                        uint8_t *slot);
bool expert_load_has_arrived(const ExpertLoad *load);
/* Waits for a load, and repacks it if need be. */
snug_status expert_load_finish(ExpertLoad *load, Pool *pool, ExpertRows *rows, snug_error *error);
/* Frees the transit slots of the oldest loads, which have arrived. */
void expert_loads_end(ExpertLoads *loads, uint32_t count);

#endif
