/* What ranks say to each other. Rank 0 gives every order; the others only answer, and hand values
 * along. Structs cross as they are, so all ranks run one version on one kind of processor. */
#ifndef SNUG_CLUSTER_PROTOCOL_H
#define SNUG_CLUSTER_PROTOCOL_H

#include "os/host.h"
#include "snug.h"

/* Raise this with any change to what follows, or to the meaning of an op. */
#define CLUSTER_PROTOCOL 2

/* The first thing said. Its layout never changes. */
typedef struct Greeting {
    uint32_t protocol, order_bytes;
    char version[32];
    OsHost host;
    uint64_t memory_bytes; /* as asked for, or 0 */
} Greeting;

typedef enum OrderKind {
    ORDER_SURVEY, /* what it has to offer under `shared` */
    ORDER_PLAN,   /* its plan for `share` */
    ORDER_LOAD,   /* the same, carried out */
    ORDER_PASS,   /* no answer. Spans, tokens and edits follow; the edits come first in time */
    ORDER_USE,    /* its peak so far */
    ORDER_UNLOAD, /* no answer */
    ORDER_STOP,
    ORDER_LEAVE /* no answer; comes once all have stopped */
} OrderKind;

/* The plan's options that have to be the same on every rank. */
typedef struct SharedOptions {
    uint32_t context, batch, sequences, prompt_tokens, new_tokens, draft_tokens, cache_tokens;
    uint32_t all_logits, shared_cache, snapshots;
    char cache_type_k[8], cache_type_v[8];
} SharedOptions;

/* Zeros leave the last three to the rank's own planner. */
typedef struct RankShare {
    uint32_t first_layer, end_layer;
    uint32_t context, batch, shared_tokens;
} RankShare;

typedef struct Order {
    OrderKind kind;
    snug_status outcome; /* of the whole job, with ORDER_STOP */
    SharedOptions shared;
    RankShare share;
    uint32_t reads_all; /* with ORDER_SURVEY: the fingerprint is of every weight */
    uint32_t span_count, token_count, edit_count;
    uint32_t path, output_path;
} Order;

/* Hashes of a checkpoint, apart so that a message can say what differs. */
typedef struct Fingerprint {
    uint64_t settings, tensors, samples;
} Fingerprint;

typedef struct RankAnswer {
    snug_error problem; /* with SNUG_OK, its message says why a plan does not fit or cannot run */
    Fingerprint checkpoint;
    uint64_t room_bytes; /* for layers, on the host and its devices */
    uint64_t token_bytes;
    bool fits, fits_this_machine, can_copy;
    RankShare share; /* as planned */
    uint32_t threads, device_layers, largest_context, largest_resident_context;
    char budget_bound_by[64], kernels[16];
    uint64_t budget_bytes, peak_bytes, minimum_bytes, resident_bytes;
    uint64_t weight_bytes, cache_bytes, streamed_bytes_per_token;
    uint64_t measured_peak_bytes;
} RankAnswer;

#endif
