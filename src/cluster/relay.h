/* Pipeline parallelism: carries passes, KV cache edits and activations between ranks. Rank 0 has
 * the last layers. It sends each pass to the other ranks, and runs its own part when their values
 * arrive, so as many passes overlap as there are ranks. */
#ifndef SNUG_CLUSTER_RELAY_H
#define SNUG_CLUSTER_RELAY_H

#include "cluster/peers.h"
#include "cluster/protocol.h"
#include "runtime/runtime.h"

/* The size of the largest ORDER_PASS, with its spans, tokens and edits. */
uint64_t relay_order_bytes(uint32_t sequences, uint64_t batch);
/* What relay_attach allocates on rank 0. */
uint64_t relay_bytes(uint32_t ranks, uint32_t sequences, uint64_t batch);

/* Sets `runtime->ranks`. The runtime's devices must have started. */
snug_status relay_attach(Runtime *runtime, Ledger *ledger, Peers *peers, snug_error *error);
/* Completes the passes in flight, and frees the relay if there is one. */
void relay_detach(Runtime *runtime);

/* Carries out an ORDER_PASS, on a rank other than 0. */
snug_status relay_follow(Runtime *runtime, const Order *order, snug_error *error);

#endif
