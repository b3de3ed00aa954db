#include "engine/lookout.h"

#include "os/limits.h"
#include "plan/host/footprint.h"
#include "plan/lease.h"

#include <math.h>

/* About the fastest that a program can fill new memory. */
#define NEIGHBOUR_BYTES_PER_SECOND 8e9
#define LEAST_WAIT_SECONDS 0.002
#define MOST_WAIT_SECONDS 0.25
/* A load that will not fit stops this much sooner, which leaves others that load a few steps. */
#define LOAD_MARGIN_BYTES (32 * MIB)
#define STOP UINT32_MAX

/* Returns how long to wait before the next look. */
static double look(Lookout *lookout, uint64_t planned_bytes) {
    const OsMemoryLimits limits = os_read_memory_limits("");
    const uint64_t cushion = lease_cushion_bytes(limits.physical_bytes);
    const uint64_t to_load =
        size_sub(planned_bytes, limits.physical_bytes - limits.tmpfs_room_bytes);
    const uint64_t free_bytes =
        size_sub(limits.tmpfs_room_bytes, size_min(to_load, LOAD_MARGIN_BYTES));
    if (free_bytes < cushion / 2 && atomic_exchange(&lookout->is_armed, false)) {
        atomic_store(&lookout->alarm_bytes, 1 + limits.physical_bytes);
        weight_store_shed(lookout->store);
    }
    return (double)size_sub(free_bytes, cushion / 4) / NEIGHBOUR_BYTES_PER_SECOND;
}

static void *keep_lookout(void *argument) {
    Lookout *lookout = argument;
    for (uint32_t seen; (seen = atomic_load(&lookout->wakeups)) != STOP;) {
        if (atomic_load(&lookout->is_armed)) {
            const double seconds =
                fmin(fmax(look(lookout, 0), LEAST_WAIT_SECONDS), MOST_WAIT_SECONDS);
            os_futex_wait_for(&lookout->wakeups, seen, seconds);
        } else {
            os_futex_wait(&lookout->wakeups, seen);
        }
    }
    return NULL;
}

static void look_if_due(void *user) {
    Lookout *lookout = user;
    const double now = os_seconds();
    if (now >= lookout->loader_looks_at && atomic_load(&lookout->is_armed)) {
        lookout->loader_looks_at = now + look(lookout, lookout->planned_bytes);
    }
}

static void wake(Lookout *lookout, uint32_t value) {
    atomic_store(&lookout->wakeups, value);
    os_futex_wake(&lookout->wakeups, 1);
}

void lookout_arm(Lookout *lookout, WeightStore *store, uint64_t planned_bytes) {
    lookout->planned_bytes = planned_bytes;
    lookout->loader_looks_at = 0;
    atomic_store(&lookout->is_armed, true);
    if (lookout->store != NULL) {
        wake(lookout, (atomic_load(&lookout->wakeups) + 1) % STOP);
        return;
    }
    lookout->store = store;
    /* Without the thread, the engine still follows the machine between passes. */
    if (os_thread_start(&lookout->thread, LOOKOUT_STACK_BYTES, keep_lookout, lookout) != 0) {
        lookout->store = NULL;
        return;
    }
    store->on_load_step = look_if_due;
    store->user = lookout;
}

void lookout_disarm(Lookout *lookout) {
    atomic_store(&lookout->is_armed, false);
}

void lookout_stop(Lookout *lookout) {
    if (lookout->store != NULL) {
        wake(lookout, STOP);
        os_thread_join(lookout->thread);
    }
    *lookout = (Lookout){0};
}

bool lookout_take_alarm(Lookout *lookout, uint64_t *available_bytes) {
    const uint64_t alarm = atomic_exchange(&lookout->alarm_bytes, 0);
    *available_bytes = size_sub(alarm, 1);
    return alarm != 0;
}
