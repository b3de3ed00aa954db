#include "base/shares.h"

#include "base/size.h"

#define NO_NODE UINT32_MAX

/* The lowest node from `from` on that has a seat. */
static uint32_t next_node(const OsSeat *seats, uint32_t threads, uint32_t from) {
    uint32_t node = NO_NODE;
    for (uint32_t i = 0; i < threads; i++) {
        node = seats[i].node >= from && seats[i].node < node ? seats[i].node : node;
    }
    return node;
}

uint32_t shares_needed(const OsSeat *seats, uint32_t threads) {
    uint32_t count = 0;
    for (uint32_t node = 0; (node = next_node(seats, threads, node)) != NO_NODE; node++) {
        count++;
    }
    return count;
}

void shares_init(Shares shares, const OsSeat *seats, uint32_t threads) {
    uint32_t from = 0;
    uint16_t pace = 0;
    for (Share *share = shares.each; share < shares.each + shares.count; share++) {
        share->node = (uint16_t)next_node(seats, threads, from);
        share->pace_before = pace;
        for (uint32_t i = 0; i < threads; i++) {
            if (seats[i].node == share->node) {
                share->pace += OS_MOST_SLOWDOWN / seats[i].slowdown;
                share->fast_threads += seats[i].slowdown == 1;
            }
        }
        pace += share->pace;
        from = share->node + 1U;
    }
}

uint32_t shares_find(Shares shares, uint32_t node) {
    uint32_t share = shares.count - 1;
    while (share > 0 && shares.each[share].node != node) {
        share--;
    }
    return share;
}

uint64_t shares_start(Shares shares, uint32_t share, uint64_t count) {
    if (share == 0 || share == shares.count) {
        return share == 0 ? 0 : count;
    }
    const Share *last = &shares.each[shares.count - 1];
    return count * shares.each[share].pace_before / (last->pace_before + last->pace);
}

void shares_offer(Shares shares, uint32_t count, uint32_t least) {
    uint32_t first = 0;
    for (uint32_t i = 0; i < shares.count; i++) {
        Share *share = &shares.each[i];
        const uint32_t end = (uint32_t)shares_start(shares, i + 1, count);
        share->end = end;
        atomic_store_explicit(&share->least, least, memory_order_relaxed);
        atomic_store_explicit(&share->left, end - first, memory_order_release);
        first = end;
    }
}

/* How many of `left` items a thread should take, which may be none. */
static uint64_t claim_size(const Share *share, uint64_t left, bool is_home, uint32_t slowdown) {
    const uint64_t least = atomic_load_explicit(&share->least, memory_order_relaxed);
    const uint64_t smallest = size_max(least, 1);
    /* With no more left than this, the fast threads finish it all before this one does a claim. */
    if (left <= (slowdown - 1) * smallest * size_max(share->fast_threads, 1)) {
        return 0;
    }
    /* Half of the thread's fair part, so that a wrong guess of its speed can still be made up. */
    const uint64_t part =
        least != 0 && is_home ? left * (OS_MOST_SLOWDOWN / slowdown) / share->pace / 2 : 0;
    return size_min(size_max(part, smallest), left);
}

/* A size may come from an earlier run's settings, which is harmless. `end` is read only after a
 * claim, when the run cannot finish. */
static bool claim_from(Share *share, bool is_home, uint32_t slowdown, Claim *claim) {
    int64_t left = atomic_load(&share->left), size = 1;
    if (left > 0 && slowdown == 1 && atomic_load(&share->least) == 0) {
        left = atomic_fetch_sub(&share->left, 1); /* many threads at once need no retries */
    } else {
        do {
            size = left > 0 ? (int64_t)claim_size(share, (uint64_t)left, is_home, slowdown) : 0;
        } while (size > 0 && !atomic_compare_exchange_weak(&share->left, &left, left - size));
    }
    if (left <= 0 || size == 0) {
        return false;
    }
    *claim = (Claim){(uint32_t)(share->end - left), (uint32_t)(share->end - left + size)};
    return true;
}

bool shares_claim(Shares shares, uint32_t home, uint32_t slowdown, Claim *claim) {
    for (uint32_t i = 0, share = home; i < shares.count; i++) {
        if (claim_from(&shares.each[share], i == 0, slowdown, claim)) {
            return true;
        }
        share = share + 1 < shares.count ? share + 1 : 0;
    }
    return false;
}
