/* A process's membership of a cluster. */
#ifndef SNUG_CLUSTER_MEMBERSHIP_H
#define SNUG_CLUSTER_MEMBERSHIP_H

#include "cluster/peers.h"
#include "cluster/protocol.h"

/* What MPI takes after it has started: its buffers and connections grow with use. */
#define CLUSTER_GROWTH_BYTES (UINT64_C(12) << 20)

struct snug_cluster {
    Peers peers;
    snug_cluster_info info;
    snug_machine machine; /* this rank's share of its host, read before any rank loads */
    bool takes_orders;    /* all ranks speak one protocol */
    bool owes_full_comparison;
    bool stopped, has_session;
};

/* On rank 0: to every other rank, each with its own share if `shares` is not NULL. */
snug_status cluster_order(snug_cluster *cluster, Order order, const RankShare *shares,
                          snug_error *error);
/* Fills all but answers[0]. */
snug_status cluster_collect(snug_cluster *cluster, RankAnswer *answers, snug_error *error);

#endif
