#include "runtime/relay.h"

#include "base/size.h"

#include <string.h>

/* Twice what one step of the scheduler can make. */
#define EDITS_PER_SEQUENCE 32
/* Up to about this, MPI sends over TCP without waiting for the receiver. */
#define EAGER_BYTES (60 * KIB)

static uint32_t edit_capacity(uint32_t sequences) {
    return EDITS_PER_SEQUENCE * sequences;
}

uint64_t relay_order_bytes(uint32_t sequences, uint64_t batch) {
    return sizeof(Order) + sequences * sizeof(Span) + batch * sizeof(int32_t) +
           edit_capacity(sequences) * sizeof(CacheEdit);
}

static uint64_t flight_bytes(uint32_t ranks, uint32_t sequences, uint64_t batch) {
    return size_round_up(ranks * sizeof(Ticket) + relay_order_bytes(sequences, batch), 16);
}

uint64_t relay_bytes(uint32_t ranks, uint32_t sequences, uint64_t batch) {
    return ranks * flight_bytes(ranks, sequences, batch) +
           edit_capacity(sequences) * sizeof(CacheEdit);
}

static Ticket *tickets_at(const Relay *relay, uint32_t index) {
    return (Ticket *)(relay->flights + index % relay->depth * relay->flight_bytes);
}

static Order *order_at(const Relay *relay, uint32_t index) {
    return (Order *)(tickets_at(relay, index) + relay->depth);
}

static TokenBatch work_of(const Order *order) {
    const Span *spans = (const Span *)(order + 1);
    return (TokenBatch){(const int32_t *)(spans + order->span_count), spans, order->span_count,
                        (MatmulPath)order->path, (MatmulPath)order->output_path};
}

static uint8_t *append(uint8_t *end, const void *data, size_t bytes) {
    return bytes > 0 ? (uint8_t *)memcpy(end, data, bytes) + bytes : end;
}

static void note_failure(Relay *relay, const snug_error *cause) {
    if (relay->runtime->fault.status == SNUG_OK) {
        relay->runtime->fault = *cause;
    }
}

/* Into the next free flight. */
static void post_order(Relay *relay, const TokenBatch *batch) {
    const uint32_t index = relay->oldest + relay->count;
    Order *order = order_at(relay, index);
    *order = (Order){.kind = ORDER_PASS,
                     .span_count = batch->span_count,
                     .edit_count = relay->edit_count,
                     .path = batch->path,
                     .output_path = batch->output_path};
    for (uint32_t i = 0; i < batch->span_count; i++) {
        order->token_count += batch->spans[i].count;
    }
    uint8_t *end = append((uint8_t *)(order + 1), batch->spans, batch->span_count * sizeof(Span));
    end = append(end, batch->tokens, order->token_count * sizeof(int32_t));
    end = append(end, relay->edits, relay->edit_count * sizeof(CacheEdit));
    relay->edit_count = 0;
    for (uint32_t rank = 1; rank < relay->depth; rank++) {
        snug_error cause;
        if (peers_post(relay->peers, &tickets_at(relay, index)[rank], order,
                       (uint32_t)(end - (uint8_t *)order), rank, TAG_ORDER, &cause) != SNUG_OK) {
            note_failure(relay, &cause);
        }
    }
}

static void close_tickets(Relay *relay, uint32_t index) {
    for (uint32_t rank = 1; rank < relay->depth; rank++) {
        snug_error cause;
        if (peers_wait(relay->peers, &tickets_at(relay, index)[rank], rank, &cause) != SNUG_OK) {
            note_failure(relay, &cause);
        }
    }
}

static void record_edit(void *user, const CacheEdit *edit) {
    Relay *relay = user;
    if (relay->next_listener != NULL) {
        relay->next_listener(relay->next_user, edit);
    }
    if (relay->edit_count > 0 && edit->kind == EDIT_CUT) {
        CacheEdit *last = &relay->edits[relay->edit_count - 1];
        if (last->kind == EDIT_CUT && last->to == edit->to) {
            *last = *edit;
            return;
        }
    }
    if (relay->edit_count == relay->edit_capacity) {
        post_order(relay, &(TokenBatch){0});
        close_tickets(relay, relay->oldest + relay->count);
    }
    relay->edits[relay->edit_count++] = *edit;
}

snug_status relay_init(Relay *relay, Ledger *ledger, Runtime *runtime, Peers *peers,
                       snug_error *error) {
    const uint32_t sequences = runtime->cache.sequences;
    const uint32_t batch = runtime->plan->batch;
    *relay = (Relay){.runtime = runtime, .peers = peers, .depth = peers ? peers->count : 1};
    runtime->relay = relay;
    if (peers != NULL && peers->rank != 0) {
        return SNUG_OK;
    }
    relay->flights = ledger_alloc(ledger, relay_bytes(relay->depth, sequences, batch));
    if (relay->flights == NULL) {
        return FAIL_MEMORY(ledger, "the passes", error);
    }
    relay->flight_bytes = flight_bytes(relay->depth, sequences, batch);
    relay->edits = (CacheEdit *)(relay->flights + relay->depth * relay->flight_bytes);
    relay->edit_capacity = edit_capacity(sequences);
    if (peers != NULL) {
        relay->next_listener = runtime->cache.on_edit;
        relay->next_user = runtime->cache.user;
        runtime->cache.on_edit = record_edit;
        runtime->cache.user = relay;
    }
    return SNUG_OK;
}

void relay_release(Relay *relay) {
    ledger_free(relay->flights);
}

void relay_launch(Relay *relay, const TokenBatch *batch) {
    /* Now and not on landing, so that every rank takes and frees pages in the same order. */
    for (const Span *span = batch->spans; span < batch->spans + batch->span_count; span++) {
        kv_cache_note(&relay->runtime->cache, span->sequence, span->position + span->count);
    }
    post_order(relay, batch);
    relay->count++;
}

snug_status relay_land(Relay *relay, TokenBatch *batch, const float **logits, snug_error *error) {
    const uint32_t index = relay->oldest;
    relay->oldest = (index + 1) % relay->depth;
    relay->count--;
    *batch = work_of(order_at(relay, index));
    const snug_status status = runtime_forward(relay->runtime, batch, logits, error);
    if (status != SNUG_OK && relay->peers != NULL) {
        peers_give_up(relay->peers, &relay->runtime->fault);
    }
    close_tickets(relay, index);
    return status;
}

snug_status relay_run(Runtime *runtime, const TokenBatch *batch, const float **logits,
                      snug_error *error) {
    if (runtime->relay == NULL) {
        return runtime_forward(runtime, batch, logits, error);
    }
    TokenBatch landed;
    relay_launch(runtime->relay, batch);
    return relay_land(runtime->relay, &landed, logits, error);
}

snug_status relay_follow(Relay *relay, const Order *order, snug_error *error) {
    const TokenBatch batch = work_of(order);
    KvCache *cache = &relay->runtime->cache;
    const CacheEdit *edits = (const CacheEdit *)(batch.tokens + order->token_count);
    for (uint32_t i = 0; i < order->edit_count; i++) {
        kv_cache_apply(cache, &edits[i]);
    }
    const float *logits;
    return batch.span_count > 0 ? runtime_forward(relay->runtime, &batch, &logits, error) : SNUG_OK;
}

static snug_status meet_if_large(Peers *peers, uint32_t rank, uint64_t bytes, snug_error *error) {
    return bytes > EAGER_BYTES ? peers_meet(peers, rank, error) : SNUG_OK;
}

snug_status relay_receive(Relay *relay, float *values, uint64_t count, snug_error *error) {
    const uint32_t rank = rank_before(relay->peers->rank, relay->peers->count);
    TRY(meet_if_large(relay->peers, rank, count * sizeof *values, error));
    return peers_receive(relay->peers, values, count * sizeof *values, rank, TAG_VALUE, error);
}

snug_status relay_send(Relay *relay, const float *values, uint64_t count, snug_error *error) {
    const uint32_t rank = rank_after(relay->peers->rank, relay->peers->count);
    TRY(meet_if_large(relay->peers, rank, count * sizeof *values, error));
    return peers_send(relay->peers, values, count * sizeof *values, rank, TAG_VALUE, error);
}
