#include "cluster/relay.h"

#include <string.h>

/* The room for waiting KV cache edits: twice what one scheduler step can make for a sequence. */
#define EDITS_PER_SEQUENCE 32
/* Up to about this size, MPI sends a message over TCP without waiting for the receiver. */
#define EAGER_BYTES (60 * KIB)

typedef struct Relay {
    RankLink link;
    Runtime *runtime;
    Peers *peers;
    /* A ring with a slot for each pass in flight. A slot is a Ticket per rank, then the Order. */
    uint8_t *slots;
    uint64_t slot_bytes;
    uint32_t oldest, pending; /* the first slot in use, and the number of slots in use */
    CacheEdit *edits;         /* KV cache edits that wait to be sent with the next order */
    uint32_t edit_count, edit_capacity;
    /* The KV cache's earlier `on_edit`, which tells this rank's devices; or NULL. */
    void (*on_device_edit)(void *user, const CacheEdit *edit);
    void *device_user;
} Relay;

static uint64_t edit_bytes(uint32_t sequences) {
    return (uint64_t)EDITS_PER_SEQUENCE * sequences * sizeof(CacheEdit);
}

uint64_t relay_order_bytes(uint32_t sequences, uint64_t batch) {
    return sizeof(Order) + sequences * sizeof(Span) + batch * sizeof(int32_t) +
           edit_bytes(sequences);
}

static uint64_t slot_bytes(uint32_t ranks, uint32_t sequences, uint64_t batch) {
    return size_round_up(ranks * sizeof(Ticket) + relay_order_bytes(sequences, batch), 16);
}

uint64_t relay_bytes(uint32_t ranks, uint32_t sequences, uint64_t batch) {
    return sizeof(Relay) + ranks * slot_bytes(ranks, sequences, batch) + edit_bytes(sequences);
}

static Ticket *tickets_at(const Relay *relay, uint32_t slot) {
    return (Ticket *)(relay->slots + slot % relay->link.count * relay->slot_bytes);
}

static Order *order_at(const Relay *relay, uint32_t slot) {
    return (Order *)(tickets_at(relay, slot) + relay->link.count);
}

static TokenBatch batch_of(const Order *order) {
    const Span *spans = (const Span *)(order + 1);
    return (TokenBatch){.tokens = (const int32_t *)(spans + order->span_count),
                        .spans = spans,
                        .span_count = order->span_count};
}

static uint8_t *append(uint8_t *end, const void *data, size_t bytes) {
    return bytes > 0 ? (uint8_t *)memcpy(end, data, bytes) + bytes : end;
}

/* Returns `runtime->fault` for a send to record its error in, or NULL if it holds one already. */
static snug_error *first_fault(const Relay *relay) {
    return relay->runtime->fault.status == SNUG_OK ? &relay->runtime->fault : NULL;
}

/* Sends a batch and the waiting edits to every other rank, from the first free slot. */
static void post_order(Relay *relay, const TokenBatch *batch) {
    const uint32_t slot = relay->oldest + relay->pending;
    Order *order = order_at(relay, slot);
    *order = (Order){
        .kind = ORDER_PASS, .span_count = batch->span_count, .edit_count = relay->edit_count};
    for (uint32_t i = 0; i < batch->span_count; i++) {
        order->token_count += batch->spans[i].count;
    }
    uint8_t *end = append((uint8_t *)(order + 1), batch->spans, batch->span_count * sizeof(Span));
    end = append(end, batch->tokens, order->token_count * sizeof(int32_t));
    end = append(end, relay->edits, relay->edit_count * sizeof(CacheEdit));
    relay->edit_count = 0;
    relay->link.is_congested = false;
    for (uint32_t rank = 1; rank < relay->link.count; rank++) {
        (void)peers_post(relay->peers, &tickets_at(relay, slot)[rank], order,
                         (uint32_t)(end - (uint8_t *)order), rank, TAG_ORDER, first_fault(relay));
    }
}

static void wait_until_sent(Relay *relay, uint32_t slot) {
    for (uint32_t rank = 1; rank < relay->link.count; rank++) {
        (void)peers_wait(relay->peers, &tickets_at(relay, slot)[rank], rank, first_fault(relay));
    }
}

static void record_edit(void *user, const CacheEdit *edit) {
    Relay *relay = user;
    if (relay->on_device_edit != NULL) {
        relay->on_device_edit(relay->device_user, edit);
    }
    if (relay->edit_count > 0 && edit->kind == EDIT_CUT) {
        CacheEdit *last = &relay->edits[relay->edit_count - 1];
        if (last->kind == EDIT_CUT && last->to == edit->to) {
            *last = *edit; /* eviction cuts a page at a time, and only the last cut matters */
            return;
        }
    }
    if (relay->edit_count == relay->edit_capacity) {
        post_order(relay, &(TokenBatch){0});
        wait_until_sent(relay, relay->oldest + relay->pending);
    }
    relay->edits[relay->edit_count++] = *edit;
    relay->link.is_congested = relay->edit_count > relay->edit_capacity / 2;
}

static void submit_pass(RankLink *link, const TokenBatch *batch) {
    Relay *relay = (Relay *)link;
    /* Pages are taken now and not when the pass completes, so that every rank takes and frees them
     * in the same order. */
    for (const Span *span = batch->spans; span < batch->spans + batch->span_count; span++) {
        (void)kv_pass_lengthen(&relay->runtime->cache, span->sequence, span->position + span->count,
                               first_fault(relay));
    }
    post_order(relay, batch);
    relay->pending++;
}

static snug_status complete_pass(RankLink *link, TokenBatch *batch, const float **logits,
                                 snug_error *error) {
    Relay *relay = (Relay *)link;
    const uint32_t slot = relay->oldest;
    relay->oldest = (slot + 1) % link->count;
    relay->pending--;
    *batch = batch_of(order_at(relay, slot));
    const snug_status status = runtime_forward(relay->runtime, batch, logits, error);
    if (status != SNUG_OK) {
        peers_give_up(relay->peers, &relay->runtime->fault);
    }
    wait_until_sent(relay, slot);
    return status;
}

static snug_status meet_if_large(Peers *peers, uint32_t rank, uint64_t bytes, snug_error *error) {
    return bytes > EAGER_BYTES ? peers_meet(peers, rank, error) : SNUG_OK;
}

static snug_status receive_values(RankLink *link, float *values, uint64_t count,
                                  snug_error *error) {
    Peers *peers = ((Relay *)link)->peers;
    const uint32_t rank = rank_before(peers->rank, peers->count);
    TRY(meet_if_large(peers, rank, count * sizeof *values, error));
    return peers_receive(peers, values, count * sizeof *values, rank, TAG_VALUE, error);
}

static snug_status send_values(RankLink *link, const float *values, uint64_t count,
                               snug_error *error) {
    Peers *peers = ((Relay *)link)->peers;
    const uint32_t rank = rank_after(peers->rank, peers->count);
    TRY(meet_if_large(peers, rank, count * sizeof *values, error));
    return peers_send(peers, values, count * sizeof *values, rank, TAG_VALUE, error);
}

snug_status relay_attach(Runtime *runtime, Ledger *ledger, Peers *peers, snug_error *error) {
    KvCache *cache = &runtime->cache;
    const uint32_t batch = runtime->plan->batch;
    Relay *relay =
        ledger_alloc(ledger, peers->rank == 0 ? relay_bytes(peers->count, cache->sequences, batch)
                                              : sizeof *relay);
    if (relay == NULL) {
        return FAIL_MEMORY(ledger, "the passes", error);
    }
    *relay = (Relay){
        .link = {peers->count, false, submit_pass, complete_pass, receive_values, send_values},
        .runtime = runtime,
        .peers = peers};
    runtime->ranks = &relay->link;
    if (peers->rank == 0) {
        relay->slots = (uint8_t *)(relay + 1);
        relay->slot_bytes = slot_bytes(peers->count, cache->sequences, batch);
        relay->edits = (CacheEdit *)(relay->slots + peers->count * relay->slot_bytes);
        relay->edit_capacity = EDITS_PER_SEQUENCE * cache->sequences;
        relay->on_device_edit = cache->on_edit;
        relay->device_user = cache->user;
        cache->on_edit = record_edit;
        cache->user = relay;
    }
    return SNUG_OK;
}

void relay_detach(Runtime *runtime) {
    while (runtime->in_flight > 0) {
        TokenBatch batch;
        const float *logits;
        (void)runtime_complete(runtime, &batch, &logits, NULL);
    }
    ledger_free(runtime->ranks);
    runtime->ranks = NULL;
    runtime->cache.on_edit = NULL;
}

snug_status relay_follow(Runtime *runtime, const Order *order, snug_error *error) {
    const TokenBatch batch = batch_of(order);
    const CacheEdit *edits = (const CacheEdit *)(batch.tokens + order->token_count);
    for (uint32_t i = 0; i < order->edit_count; i++) {
        kv_cache_apply(&runtime->cache, &edits[i]);
    }
    const float *logits;
    return batch.span_count > 0 ? runtime_forward(runtime, &batch, &logits, error) : SNUG_OK;
}
