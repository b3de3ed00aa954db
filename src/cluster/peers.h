/* Messages between ranks. A wait sleeps, where MPI's own would spin. A thread exchanges heartbeats,
 * so that no wait outlasts a rank that has gone silent. */
#ifndef SNUG_CLUSTER_PEERS_H
#define SNUG_CLUSTER_PEERS_H

#include "base/error.h"
#include "cluster/transport.h"
#include "os/host.h"
#include "os/thread.h"

#define CLUSTER_MAX_RANKS 64

typedef enum MessageTag {
    TAG_GREETING,
    TAG_HEARTBEAT,
    TAG_ORDER,
    TAG_ANSWER,
    TAG_VALUE,
    TAG_READY
} MessageTag;

typedef struct Peer {
    OsHost host;
    bool watched;
    Ticket heartbeat_in, heartbeat_out;
    uint32_t silent_ticks;
} Peer;

typedef struct Peers {
    const Transport *mpi; /* NULL until MPI has started */
    uint32_t rank, count;
    Peer members[CLUSTER_MAX_RANKS];
    uint32_t patience_seconds;
    void (*on_lost)(void *user, const char *message);
    void *user;

    OsMutex lock;    /* guards calls to MPI, and `loss` */
    snug_error loss; /* once this is set, every call fails with it */
    OsThread watcher;
    _Atomic uint32_t watching;
    _Atomic uint32_t blocked; /* 1 in MPI_Init and MPI_Finalize, which wait for all ranks */
} Peers;

/* Whether a launcher started this process as one of several ranks. */
bool peers_are_launched(void);

/* Starts MPI. `peers` must be all zeros but for `patience_seconds`, `on_lost` and `user`. */
snug_status peers_start(Peers *peers, snug_error *error);
/* Starts the thread that exchanges heartbeats, and calls `peers->on_lost` if the cluster fails. */
snug_status peers_watch(Peers *peers, snug_error *error);
/* Shuts MPI down. Every rank has to call peers_finish, unless one of them calls peers_abort. */
void peers_finish(Peers *peers);
void peers_abort(Peers *peers, snug_status status);

/* Layers run from rank 1 upwards and end on rank 0, so that logits never cross the network. */
static inline uint32_t rank_after(uint32_t rank, uint32_t count) {
    return (rank + 1) % count;
}

static inline uint32_t rank_before(uint32_t rank, uint32_t count) {
    return (rank + count - 1) % count;
}

/* Starts to send. `data` must stay valid until peers_wait has returned for the ticket. */
snug_status peers_post(Peers *peers, Ticket *message, const void *data, uint32_t bytes,
                       uint32_t rank, MessageTag tag, snug_error *error);
snug_status peers_wait(Peers *peers, Ticket *message, uint32_t rank, snug_error *error);

snug_status peers_send(Peers *peers, const void *data, uint64_t bytes, uint32_t rank,
                       MessageTag tag, snug_error *error);
/* Waits for a message from `rank`, which may be shorter than `capacity`. */
snug_status peers_receive(Peers *peers, void *data, uint64_t capacity, uint32_t rank,
                          MessageTag tag, snug_error *error);

/* Returns once `rank` has made the same call. A large message moves only while both ends poll, and
 * a rank that has waited long polls seldom, so the two synchronise before such a message. */
snug_status peers_meet(Peers *peers, uint32_t rank, snug_error *error);

/* Records a failure on this rank, after which the cluster can only be aborted. */
void peers_give_up(Peers *peers, const snug_error *cause);
bool peers_are_lost(Peers *peers);

#endif
