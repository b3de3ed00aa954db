#include "engine/governor.h"

#include "engine/machine.h"
#include "os/thread.h"
#include "plan/lease.h"

#include <math.h>

/* Growth waits this long. If memory is short again soon after, the next wait is twice as long. */
#define CALM_SECONDS 5.0
#define MOST_CALM_SECONDS 30.0
#define SOON_SECONDS 60.0
/* The page cache is too small if samples in a row show this many faults, or this share of stalls.
 */
#define STRAINED_SAMPLES 2
#define STRAIN_FAULTS 32
#define STRAIN_STALL_SHARE 0.2
/* A shrink leaves 1/16 of the room unused, in case a neighbour is still growing. Under strain or
 * after an alarm the true room is unknown, and 1/4 goes. */
#define HEADROOM_DIVISOR 16
#define RETREAT_DIVISOR 4
/* Growth must gain more than that headroom, unless it returns to the first plan. */
#define GROWTH_DIVISOR 10
/* A figure within 1/32 of another counts as the same. */
#define DRIFT_DIVISOR 32

Governor governor_start(uint64_t allowed_bytes, uint64_t ceiling_bytes, MachineSample first) {
    return (Governor){.ceiling_bytes = ceiling_bytes,
                      .first_bytes = allowed_bytes,
                      .allowed_bytes = allowed_bytes,
                      .highest_bytes = allowed_bytes,
                      .last = first,
                      .calm_since = first.seconds,
                      .calm_seconds = CALM_SECONDS,
                      .grew_at = -INFINITY,
                      .calm_bytes = SIZE_HUGE};
}

MachineSample governor_sample(uint64_t tmpfs_bytes) {
    const OsMemoryLimits limits = os_read_memory_limits_mapping("", tmpfs_bytes);
    return (MachineSample){.seconds = os_seconds(),
                           .available_bytes = limits.physical_bytes,
                           .budget_bytes =
                               machine_default_budget(limits.physical_bytes, limits.machine_bytes),
                           .bound_by = limits.physical_bound_by,
                           .strain = os_read_memory_strain("")};
}

void governor_excuse_faults(Governor *governor) {
    governor->last.strain.major_faults = os_major_faults();
    governor->last.strain.stalled_seconds = INFINITY;
    governor->strained_samples = 0;
}

static bool shows_strain(const MachineSample *last, const MachineSample *now, Holding holding) {
    const double stalled = now->strain.stalled_seconds - last->strain.stalled_seconds;
    /* The stalls may be those of another cgroup, so they count only if memory is nearly used up. */
    const uint64_t unused =
        size_sub(now->budget_bytes, holding.bytes + now->strain.others_mapped_bytes);
    return now->strain.major_faults - last->strain.major_faults >= STRAIN_FAULTS ||
           (stalled > STRAIN_STALL_SHARE * (now->seconds - last->seconds) &&
            unused < holding.bytes / HEADROOM_DIVISOR);
}

/* What the process can hold with its margin, and what it may hold before it has to act. The gap
 * keeps its own page tables, and the drift of other programs, from counting as a neighbour. */
static void measure_room(const MachineSample *sample, Holding holding, uint64_t *room,
                         uint64_t *most) {
    const uint64_t available = sample->available_bytes;
    const uint64_t cushion = holding.needs_cushion ? lease_cushion_bytes(available) : 0;
    const uint64_t unmapped = size_sub(cushion, holding.mapped_bytes);
    *room = size_min(sample->budget_bytes, available - unmapped);
    *most = available - size_sub(unmapped, cushion / 4);
}

static void restart_calm(Governor *governor) {
    governor->calm_since = governor->last.seconds;
    governor->calm_bytes = SIZE_HUGE;
}

static GovernorChange shrink(Governor *governor, uint64_t bytes) {
    if (!governor->has_given_way) {
        const bool is_soon = governor->last.seconds - governor->grew_at < SOON_SECONDS;
        governor->calm_seconds =
            is_soon ? fmin(2 * governor->calm_seconds, MOST_CALM_SECONDS) : CALM_SECONDS;
    }
    const bool is_lower = bytes < governor->allowed_bytes - governor->allowed_bytes / DRIFT_DIVISOR;
    governor->allowed_bytes = size_min(governor->allowed_bytes, bytes);
    governor->strained_samples = 0;
    governor->is_cut_quietly = false;
    restart_calm(governor);
    if (!is_lower && governor->has_given_way) {
        return GOVERNOR_STEADY; /* the process is at its floor, and has said so */
    }
    governor->has_given_way = true;
    governor->shrinks++;
    return GOVERNOR_SHRANK;
}

static GovernorChange grow_if_calm(Governor *governor, uint64_t room, uint64_t most,
                                   bool is_short) {
    const uint64_t allowed = governor->allowed_bytes, first = governor->first_bytes;
    const uint64_t taken = governor->is_crowded ? governor->last.strain.others_mapped_bytes : 0;
    /* Near the first figure, the plan that the process started with is the one to return to. */
    const bool is_as_at_first =
        size_sub(most, taken) >= first && room < first + first / GROWTH_DIVISOR;
    const uint64_t target =
        is_as_at_first ? first
                       : size_min(size_sub(room, taken),
                                  is_short ? governor->ceiling_bytes : governor->highest_bytes);
    if (target <= allowed || (target < allowed + allowed / GROWTH_DIVISOR && target != first)) {
        restart_calm(governor);
        return GOVERNOR_STEADY;
    }
    governor->calm_bytes = size_min(governor->calm_bytes, target);
    if (governor->last.seconds - governor->calm_since < governor->calm_seconds) {
        return GOVERNOR_STEADY;
    }
    /* More room is news only to a process that has had to do without it. */
    const bool is_news = governor->has_given_way || is_short;
    governor->allowed_bytes = governor->calm_bytes;
    governor->highest_bytes = size_max(governor->highest_bytes, governor->allowed_bytes);
    governor->is_crowded &= governor->allowed_bytes < first;
    governor->has_given_way = governor->is_cut_quietly = false;
    governor->grew_at = governor->last.seconds;
    restart_calm(governor);
    governor->regrowths += is_news;
    return is_news ? GOVERNOR_GREW : GOVERNOR_STEADY;
}

GovernorChange governor_update(Governor *governor, MachineSample sample, Holding holding) {
    const bool is_strained =
        holding.mapped_bytes > 0 && shows_strain(&governor->last, &sample, holding);
    governor->strained_samples = is_strained ? governor->strained_samples + 1 : 0;
    governor->last = sample;
    uint64_t room, most;
    measure_room(&sample, holding, &room, &most);
    if (sample.is_alarm) {
        const uint64_t bytes = size_min(room, governor->allowed_bytes);
        return shrink(governor, bytes - bytes / RETREAT_DIVISOR);
    }
    if (holding.bytes > most) {
        return shrink(governor, room - room / HEADROOM_DIVISOR);
    }
    if (governor->strained_samples >= STRAINED_SAMPLES) {
        governor->is_crowded = true;
        return shrink(governor, holding.bytes - holding.bytes / RETREAT_DIVISOR);
    }
    if (governor->allowed_bytes > most) {
        governor->allowed_bytes = size_max(room, holding.bytes);
        governor->is_cut_quietly = true;
    }
    return grow_if_calm(governor, room, most, holding.is_short);
}

GovernorChange governor_note_eviction(Governor *governor) {
    const uint64_t allowed = governor->allowed_bytes;
    return governor->is_cut_quietly ? shrink(governor, allowed - allowed / HEADROOM_DIVISOR)
                                    : GOVERNOR_STEADY;
}
