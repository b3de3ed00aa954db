/* Joining and leaving a cluster, and sharing a host with other ranks. */
#ifndef SNUG_CLUSTER_MEMBERSHIP_H
#define SNUG_CLUSTER_MEMBERSHIP_H

#include "cluster/peers.h"
#include "cluster/protocol.h"

/* What a plan sets aside for MPI's buffers and connections, which grow with use. */
#define CLUSTER_GROWTH_BYTES (UINT64_C(12) << 20)

struct snug_cluster {
    Peers peers;
    snug_cluster_info info;
    snug_machine machine;      /* this rank's share of its host, before any rank loads */
    bool takes_orders;         /* the greetings showed that all ranks speak one protocol */
    bool owes_full_comparison; /* the next plan compares every weight between the ranks */
    bool stopped, has_session;
};

/* Sends an order from rank 0 to every other rank, with that rank's entry of `shares` if given. */
snug_status cluster_order(snug_cluster *cluster, Order order, const RankShare *shares,
                          snug_error *error);
snug_status cluster_receive(snug_cluster *cluster, uint32_t rank, RankAnswer *answer,
                            snug_error *error);

#endif
