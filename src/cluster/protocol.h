/* The messages between ranks. Rank 0 gives every order. The others only answer, and pass
 * activations along. Structs are sent as raw bytes, so all ranks must run one version of Snug on
 * one kind of processor. */
#ifndef SNUG_CLUSTER_PROTOCOL_H
#define SNUG_CLUSTER_PROTOCOL_H

#include "format/fingerprint.h"
#include "os/host.h"
#include "snug.h"

/* Raise this number with any change to the messages below, or to the meaning of a graph op. */
#define CLUSTER_PROTOCOL 5

/* The first message of each rank. Its layout never changes, so that any two versions can tell that
 * they differ. */
typedef struct Greeting {
    uint32_t protocol, order_bytes;
    char version[32];
    OsHost host;
    uint64_t memory_bytes; /* the budget that the user gave this rank, or 0 */
} Greeting;

typedef enum OrderKind {
    ORDER_SURVEY, /* report the memory and threads on offer, and the checkpoint's fingerprint */
    ORDER_PLAN,   /* plan for `share`, and report the plan */
    ORDER_LOAD,   /* plan for `share`, and load it */
    ORDER_PASS,   /* apply the edits, then run a pass. Spans, tokens and edits follow the order */
    ORDER_USE,    /* report the peak memory so far */
    ORDER_UNLOAD, /* free the session; like ORDER_PASS and ORDER_LEAVE, this gets no answer */
    ORDER_STOP,   /* confirm that no work is left */
    ORDER_LEAVE   /* leave the cluster; sent once every rank has stopped */
} OrderKind;

/* The plan's options that have to be the same on every rank. */
typedef struct SharedOptions {
    uint32_t context, batch, sequences, prompt_tokens, new_tokens, draft_tokens, cache_tokens;
    uint32_t all_logits, shared_cache, snapshots;
    char cache_type_k[8], cache_type_v[8];
} SharedOptions;

/* A rank's layers, [first_layer, end_layer). The rank's planner chooses any size that is 0. */
typedef struct RankShare {
    uint32_t first_layer, end_layer;
    uint32_t context, batch, shared_tokens;
} RankShare;

typedef struct Order {
    OrderKind kind;
    snug_status outcome; /* with ORDER_STOP: the status that every rank should end with */
    SharedOptions shared;
    RankShare share;
    uint32_t reads_all; /* with ORDER_SURVEY: the fingerprint is of every weight */
    uint32_t span_count, token_count, edit_count;
} Order;

typedef struct RankAnswer {
    snug_error problem; /* a failure; or, with SNUG_OK, why the plan does not fit or cannot run */
    Fingerprint checkpoint;
    uint64_t room_bytes; /* the memory on offer for layers, on the host and its devices */
    uint64_t token_bytes;
    RankShare share;     /* as planned */
    snug_rank_plan plan; /* its strings are NULL, since pointers mean nothing to another rank */
    char budget_bound_by[64], kernels[16];
    bool fits_this_machine, can_copy, spills;
    uint32_t largest_context, largest_resident_context;
    uint64_t measured_peak_bytes;
} RankAnswer;

#endif
