/* A lease is a part of an engine's budget. All of it is charged to the engine's root ledger at
 * once, and its holder then allocates on a ledger of its own, so no holder can starve another. */
#ifndef SNUG_ENGINE_LEASE_H
#define SNUG_ENGINE_LEASE_H

#include "base/ledger.h"

typedef struct Lease {
    Ledger ledger;
    Ledger *root;
    uint64_t bytes; /* charged to `root` */
} Lease;

static inline void lease_init(Lease *lease, Ledger *root) {
    *lease = (Lease){.root = root};
    ledger_init(&lease->ledger, 0);
}

/* Sets a lease to `bytes`, of which `outside_bytes` cover memory that is on no ledger, such as a
 * driver's. Returns false, and changes nothing, if the root ledger lacks the room. */
static inline bool lease_resize(Lease *lease, uint64_t bytes, uint64_t outside_bytes) {
    if (bytes < lease->bytes) {
        ledger_refund(lease->root, lease->bytes - bytes);
    } else if (!ledger_charge(lease->root, bytes - lease->bytes)) {
        return false;
    }
    lease->bytes = bytes;
    lease->ledger.limit = bytes - outside_bytes;
    return true;
}

#endif
