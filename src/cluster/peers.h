/* Messages between ranks. Waiting sleeps, where MPI's own would spin, and a thread exchanges signs
 * of life, so that no wait outlasts a rank that has gone silent. */
#ifndef SNUG_CLUSTER_PEERS_H
#define SNUG_CLUSTER_PEERS_H

#include "base/error.h"
#include "cluster/transport.h"
#include "os/host.h"
#include "os/thread.h"

#define CLUSTER_MAX_RANKS 64

typedef enum MessageTag {
    TAG_GREETING,
    TAG_PULSE,
    TAG_ORDER,
    TAG_ANSWER,
    TAG_VALUE,
    TAG_READY
} MessageTag;

typedef struct Peer {
    OsHost host;
    bool watched;
    Ticket pulse_in, pulse_out;
    uint32_t silent_ticks;
} Peer;

typedef struct Peers {
    const Transport *mpi; /* NULL unless it has started */
    uint32_t rank, count;
    Peer members[CLUSTER_MAX_RANKS];
    uint32_t patience_seconds;
    void (*on_lost)(void *user, const char *message);
    void *user;

    OsMutex lock;    /* around MPI and `loss` */
    snug_error loss; /* once its status is set, every call fails so */
    OsThread watcher;
    _Atomic uint32_t watching;
    _Atomic uint32_t blocked; /* in MPI's start or finish, which wait for all ranks */
} Peers;

/* Whether a launcher started this process as one of several ranks. */
bool peers_are_launched(void);

/* For a `peers` that is zeros but for its patience and its callback. */
snug_status peers_start(Peers *peers, snug_error *error);
snug_status peers_watch(Peers *peers, snug_error *error);
/* Every rank has to call it, unless one calls peers_abort. */
void peers_finish(Peers *peers);
void peers_abort(Peers *peers, snug_status status);

/* Layers run from rank 1 upwards and end on rank 0, so that logits never cross the network. */
static inline uint32_t rank_after(uint32_t rank, uint32_t count) {
    return (rank + 1) % count;
}

static inline uint32_t rank_before(uint32_t rank, uint32_t count) {
    return (rank + count - 1) % count;
}

/* `data` must stay until peers_wait has closed the ticket. */
snug_status peers_post(Peers *peers, Ticket *message, const void *data, uint32_t bytes,
                       uint32_t rank, MessageTag tag, snug_error *error);
snug_status peers_wait(Peers *peers, Ticket *message, uint32_t rank, snug_error *error);

snug_status peers_send(Peers *peers, const void *data, uint64_t bytes, uint32_t rank,
                       MessageTag tag, snug_error *error);
/* A message may be shorter than `capacity`. */
snug_status peers_receive(Peers *peers, void *data, uint64_t capacity, uint32_t rank,
                          MessageTag tag, snug_error *error);

/* Returns once `rank` has called it too. A large message moves only while both ends poll, and one
 * that has waited long polls seldom, so they meet first. */
snug_status peers_meet(Peers *peers, uint32_t rank, snug_error *error);

/* Marks the cluster as beyond an orderly end, for a cause on this rank. */
void peers_give_up(Peers *peers, const snug_error *cause);
bool peers_are_lost(Peers *peers);

#endif
