/* A thread that sheds a model's owned weights when memory is about to run out.
 *
 * The kernel would kill the process for them, and a neighbour can fill the cushion that they leave
 * (see lease_cushion_bytes) long before a pass ends. The thread looks more often the less is free.
 * While weights load, the loading thread looks too, so that engines which start together cannot
 * outrun their lookouts on a busy machine. */
#ifndef SNUG_ENGINE_LOOKOUT_H
#define SNUG_ENGINE_LOOKOUT_H

#include "os/thread.h"
#include "weights/store.h"

/* All zeros is a lookout without a thread. */
typedef struct Lookout {
    WeightStore *store;
    OsThread thread;
    atomic_bool is_armed;
    _Atomic uint32_t wakeups;
    _Atomic uint64_t alarm_bytes; /* 1 + the available memory at an alarm not yet taken; or 0 */
    uint64_t planned_bytes; /* the process's memory, but for mapped files, once it has loaded */
    double loader_looks_at;
} Lookout;

/* Arms the lookout for a store that is about to load, and must outlive it. Starts the thread. */
void lookout_arm(Lookout *lookout, WeightStore *store, uint64_t planned_bytes);
void lookout_disarm(Lookout *lookout);
void lookout_stop(Lookout *lookout);

/* Returns whether weights were shed since the last call, and how much memory was available then. */
bool lookout_take_alarm(Lookout *lookout, uint64_t *available_bytes);

#endif
