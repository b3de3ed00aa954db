/* The passes that are under way. Launching one sets the other ranks to work on it, and landing it
 * runs this rank's layers, which are the last. So as many passes overlap as there are ranks.
 * Without a cluster there is one at a time, and landing does all of it. */
#ifndef SNUG_RUNTIME_RELAY_H
#define SNUG_RUNTIME_RELAY_H

#include "cluster/peers.h"
#include "cluster/protocol.h"
#include "runtime/runtime.h"

typedef struct Relay {
    Runtime *runtime;
    Peers *peers; /* or NULL */
    uint32_t depth, oldest, count;
    uint8_t *flights; /* for each pass, its tickets and its order; then the edits */
    uint64_t flight_bytes;
    CacheEdit *edits; /* since the last launch */
    uint32_t edit_count, edit_capacity;
    void (*next_listener)(void *user, const CacheEdit *edit);
    void *next_user;
} Relay;

uint64_t relay_order_bytes(uint32_t sequences, uint64_t batch);
/* What relay_init allocates on rank 0. */
uint64_t relay_bytes(uint32_t ranks, uint32_t sequences, uint64_t batch);

/* After the runtime's devices have started. `relay` must not move. */
snug_status relay_init(Relay *relay, Ledger *ledger, Runtime *runtime, Peers *peers,
                       snug_error *error);
void relay_release(Relay *relay);

static inline bool relay_is_full(const Relay *relay) {
    return relay->count == relay->depth;
}

/* Whether a pass has to be launched or landed before the cache is edited much more. */
static inline bool relay_is_congested(const Relay *relay) {
    return relay->count > 0 && relay->edit_count > relay->edit_capacity / 2;
}

/* Copies `batch`, and takes its pages. A failure shows when it lands. */
void relay_launch(Relay *relay, const TokenBatch *batch);
/* Ends the oldest pass, also when it fails. `*work` is valid until the next launch. */
snug_status relay_land(Relay *relay, TokenBatch *batch, const float **logits, snug_error *error);
/* One pass from end to end, on a runtime with or without a relay. */
snug_status relay_run(Runtime *runtime, const TokenBatch *batch, const float **logits,
                      snug_error *error);

/* On the other ranks: carries out an ORDER_PASS. */
snug_status relay_follow(Relay *relay, const Order *order, snug_error *error);

/* OP_RECEIVE and OP_SEND. */
snug_status relay_receive(Relay *relay, float *values, uint64_t count, snug_error *error);
snug_status relay_send(Relay *relay, const float *values, uint64_t count, snug_error *error);

#endif
