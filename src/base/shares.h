/* Which thread of a pool takes which items of a run. Each NUMA node has a contiguous share of the
 * items, in proportion to its threads' speed. A thread empties its own node's share before it helps
 * with others, and a slow thread leaves the end of every share to the fast ones. */
#ifndef SNUG_BASE_SHARES_H
#define SNUG_BASE_SHARES_H

#include "os/cores.h"

#include <stdatomic.h>
#include <stdbool.h>

/* Data that different threads write is kept this far apart: CPUs fetch cache lines in pairs. */
#define APART_BYTES 128

typedef struct Share {
    /* Threads may try to claim at any time, even between runs, which makes this negative. */
    _Alignas(APART_BYTES) _Atomic int64_t left;
    uint32_t end;
    _Atomic uint32_t least; /* the fewest items of a claim, or 0 if each claim is one item */
    uint16_t node, fast_threads;
    uint16_t pace, pace_before; /* the summed speeds of its threads, and of the earlier shares' */
} Share;

typedef struct Shares {
    Share *each; /* by rising node */
    uint32_t count;
} Shares;

typedef struct Claim {
    uint32_t first, end;
} Claim;

uint32_t shares_needed(const OsSeat *seats, uint32_t threads);
/* `shares` must have shares_needed entries, all zeros. */
void shares_init(Shares shares, const OsSeat *seats, uint32_t threads);

/* The index of the node's share, or 0 if it has none. */
uint32_t shares_find(Shares shares, uint32_t node);
/* Where a share of `count` items starts. Share `shares.count` starts at the end. */
uint64_t shares_start(Shares shares, uint32_t share, uint64_t count);

/* Offers the items of a new run. Every item of the last one must be done. If `least` is not 0,
 * claims start large and shrink to that many items, and a slow thread's are smaller. */
void shares_offer(Shares shares, uint32_t count, uint32_t least);
/* Returns false if nothing is left for this thread. With a slowdown of 1, nothing is left then. */
bool shares_claim(Shares shares, uint32_t home, uint32_t slowdown, Claim *claim);

#endif
