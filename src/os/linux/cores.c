#include "os/linux/cores.h"

#include "os/linux/topology.h"

#include <unistd.h>

#define ANY_SLOWDOWN 0

static bool mask_has(const CpuMask *mask, size_t index) {
    return CPU_ISSET_S(index, sizeof *mask, mask->sets);
}

static void mask_add(CpuMask *mask, size_t index) {
    CPU_SET_S(index, sizeof *mask, mask->sets);
}

static uint32_t mask_count(const CpuMask *mask) {
    return (uint32_t)CPU_COUNT_S(sizeof *mask, mask->sets);
}

/* The CPUs of an affinity mask. */
typedef struct Allowed {
    const CpuMask *mask;
    const CpuFacts *facts;
    size_t end; /* one past the highest CPU */
    CpuGrade best;
} Allowed;

static Allowed allowed_by(const CpuMask *mask) {
    Allowed allowed = {mask, topology_cpus(), 0, GRADE_WEAK};
    for (uint32_t left = mask_count(mask); left > 0; allowed.end++) {
        if (mask_has(mask, allowed.end)) {
            const CpuGrade grade = allowed.facts[allowed.end].grade;
            allowed.best = grade < allowed.best ? grade : allowed.best;
            left--;
        }
    }
    return allowed;
}

/* Slower cores have narrower vector units too, so these exceed the ratios of their ratings. */
static uint16_t slowdown_of(const Allowed *allowed, size_t cpu) {
    static const uint16_t slowdowns[] = {
        [GRADE_FAST] = 1, [GRADE_SLOW] = 3, [GRADE_WEAK] = OS_MOST_SLOWDOWN};
    return slowdowns[allowed->facts[cpu].grade] / slowdowns[allowed->best];
}

uint32_t cpu_mask_count_cores(const CpuMask *mask) {
    const Allowed allowed = allowed_by(mask);
    CpuMask cores = {0};
    uint32_t unknown = 0;
    for (size_t cpu = 0; cpu < allowed.end; cpu++) {
        if (!mask_has(mask, cpu) || slowdown_of(&allowed, cpu) == OS_MOST_SLOWDOWN) {
            continue;
        }
        if (allowed.facts[cpu].core == 0) {
            unknown++;
        } else {
            mask_add(&cores, allowed.facts[cpu].core - 1U);
        }
    }
    return unknown + mask_count(&cores);
}

uint32_t os_count_cores(void) {
    CpuMask mask;
    return sched_getaffinity(0, sizeof mask, mask.sets) == 0
               ? cpu_mask_count_cores(&mask)
               : (uint32_t)sysconf(_SC_NPROCESSORS_ONLN);
}

/* ---- Choosing seats ---- */

typedef struct Seating {
    CpuMask cpus, cores; /* those that have a thread */
    uint16_t node_threads[MAX_NODES];
} Seating;

/* The fastest free CPU of a free core, on the emptiest node. Returns `end` if there is none. */
static size_t best_free_cpu(const Allowed *allowed, const Seating *taken) {
    size_t best = allowed->end;
    uint32_t best_cost = UINT32_MAX;
    for (size_t cpu = 0; cpu < allowed->end; cpu++) {
        const CpuFacts facts = allowed->facts[cpu];
        const uint32_t cost = (uint32_t)facts.grade << 16 | taken->node_threads[facts.node];
        if (cost < best_cost && mask_has(allowed->mask, cpu) && !mask_has(&taken->cpus, cpu) &&
            (facts.core == 0 || !mask_has(&taken->cores, facts.core - 1U))) {
            best = cpu;
            best_cost = cost;
        }
    }
    return best;
}

void cpu_mask_choose_seats(const CpuMask *mask, OsSeat *seats, uint32_t count) {
    const Allowed allowed = allowed_by(mask);
    Seating taken = {0};
    for (uint32_t i = 0; i < count;) {
        const size_t cpu = best_free_cpu(&allowed, &taken);
        if (cpu == allowed.end) {
            /* Every core has a thread, so another round begins. */
            taken.cores = (CpuMask){0};
            if (mask_count(&taken.cpus) == mask_count(mask)) {
                taken.cpus = (CpuMask){0};
            }
            continue;
        }
        const CpuFacts facts = allowed.facts[cpu];
        seats[i++] = (OsSeat){facts.node, slowdown_of(&allowed, cpu)};
        mask_add(&taken.cpus, cpu);
        if (facts.core != 0) {
            mask_add(&taken.cores, facts.core - 1U);
        }
        taken.node_threads[facts.node]++;
    }
}

void os_choose_seats(OsSeat *seats, uint32_t count) {
    CpuMask mask;
    if (count > 1 && sched_getaffinity(0, sizeof mask, mask.sets) == 0) {
        cpu_mask_choose_seats(&mask, seats, count);
        return;
    }
    for (uint32_t i = 0; i < count; i++) {
        seats[i] = (OsSeat){0, 1};
    }
}

/* ---- Moving threads ---- */

/* A thread keeps every CPU of its seat, so that the scheduler can still dodge other programs. */
static bool confine(uint32_t node, uint16_t slowdown, CpuMask *before) {
    if (sched_getaffinity(0, sizeof *before, before->sets) != 0) {
        return false;
    }
    const Allowed allowed = allowed_by(before);
    CpuMask mask = {0};
    for (size_t cpu = 0; cpu < allowed.end; cpu++) {
        if (mask_has(before, cpu) && allowed.facts[cpu].node == node &&
            (slowdown == ANY_SLOWDOWN || slowdown_of(&allowed, cpu) == slowdown)) {
            mask_add(&mask, cpu);
        }
    }
    return sched_setaffinity(0, sizeof mask, mask.sets) == 0;
}

void os_take_seat(OsSeat seat) {
    CpuMask before;
    (void)confine(seat.node, seat.slowdown, &before);
}

int os_current_cpu(void) {
    return sched_getcpu();
}

int os_avoid_cpu(int cpu, int before, uint32_t least) {
    CpuMask mask;
    if (cpu < 0 || cpu >= MAX_CPUS || sched_getaffinity(0, sizeof mask, mask.sets) != 0) {
        return before;
    }
    /* The main thread's mask tells whether the user has taken that CPU away meanwhile. */
    CpuMask process;
    if (before >= 0 && sched_getaffinity(getpid(), sizeof process, process.sets) == 0 &&
        mask_has(&process, (size_t)before)) {
        mask_add(&mask, (size_t)before);
    }
    const bool avoids = mask_has(&mask, (size_t)cpu) && mask_count(&mask) > least;
    if (avoids) {
        CPU_CLR_S((size_t)cpu, sizeof mask, mask.sets);
    }
    if ((!avoids && before < 0) || sched_setaffinity(0, sizeof mask, mask.sets) != 0) {
        return before;
    }
    return avoids ? cpu : -1;
}

uint32_t os_current_node(void) {
    const int cpu = sched_getcpu();
    return cpu >= 0 && cpu < MAX_CPUS ? topology_cpus()[cpu].node : 0;
}

void os_run_on_node(uint32_t node, void (*body)(void *), void *argument) {
    CpuMask before;
    const bool has_moved = confine(node, ANY_SLOWDOWN, &before);
    body(argument);
    if (has_moved) {
        (void)sched_setaffinity(0, sizeof before, before.sets);
    }
}
