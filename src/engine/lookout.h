/* A thread that sheds a model's owned weights when memory is about to run out.
 *
 * The kernel would kill the process for them, and a neighbour can fill the cushion that they leave
 * (see lease_cushion_bytes) long before a pass ends. The thread looks more often the less is free.
 */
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
} Lookout;

/* Arms or disarms the lookout for a store, which must outlive it. Arming starts the thread. */
void lookout_arm(Lookout *lookout, WeightStore *store, bool is_armed);
void lookout_stop(Lookout *lookout);

/* Returns whether weights were shed since the last call, and how much memory was available then. */
bool lookout_take_alarm(Lookout *lookout, uint64_t *available_bytes);

#endif
