#include "cluster/membership.h"

#include "base/size.h"
#include "base/sized_struct.h"
#include "engine/machine.h"
#include "os/limits.h"
#include "os/pages.h"

#include <string.h>

#define DEFAULT_PATIENCE_SECONDS 20

static snug_status exchange_greetings(Peers *peers, Greeting *all, snug_error *error) {
    const uint64_t table_bytes = peers->count * sizeof *all;
    if (peers->rank != 0) {
        TRY(peers_send(peers, &all[peers->rank], sizeof *all, 0, TAG_GREETING, error));
        return peers_receive(peers, all, table_bytes, 0, TAG_GREETING, error);
    }
    for (uint32_t rank = 1; rank < peers->count; rank++) {
        TRY(peers_receive(peers, &all[rank], sizeof *all, rank, TAG_GREETING, error));
    }
    for (uint32_t rank = 1; rank < peers->count; rank++) {
        TRY(peers_send(peers, all, table_bytes, rank, TAG_GREETING, error));
    }
    return SNUG_OK;
}

static snug_status check_versions(const Greeting *all, uint32_t count, snug_error *error) {
    for (uint32_t rank = 1; rank < count; rank++) {
        const Greeting *other = &all[rank];
        if (other->protocol != all->protocol || other->order_bytes != all->order_bytes ||
            strcmp(other->version, all->version) != 0) {
            return FAIL(error, SNUG_BAD_USAGE,
                        "rank %u on %s runs Snug %s (protocol %u), but rank 0 on %s runs %s "
                        "(protocol %u). Install the same version on every host",
                        rank, other->host.name, other->version, other->protocol, all->host.name,
                        all->version, all->protocol);
        }
    }
    return SNUG_OK;
}

/* This rank's part of `bytes` on a host that it shares. Ranks with a budget of their own are served
 * first, and the others split the rest. A rank with a budget gets at least an equal part. */
static uint64_t share_of(uint64_t bytes, const Greeting *all, const Peers *peers,
                         bool same_cgroup) {
    const Greeting *own = &all[peers->rank];
    uint64_t left = bytes;
    uint64_t neighbours = 0;
    uint64_t sharers = 1;
    for (const Greeting *other = all; other < all + peers->count; other++) {
        if (other != own && other->host.machine == own->host.machine &&
            (!same_cgroup || other->host.memory_group == own->host.memory_group)) {
            left = size_sub(left, other->memory_bytes);
            neighbours++;
            sharers += other->memory_bytes == 0;
        }
    }
    return own->memory_bytes != 0 ? size_max(left, bytes / (neighbours + 1)) : left / sharers;
}

static void share_machine(snug_cluster *cluster, const Greeting *all) {
    const Peers *peers = &cluster->peers;
    snug_machine *machine = &cluster->machine;
    *machine = machine_read(0);
    const OsMemoryLimits limits = os_read_memory_limits("");
    const uint64_t margin = machine->available_bytes - machine->budget_bytes;
    uint64_t share = share_of(limits.machine_bytes, all, peers, false);
    if (strstr(limits.bound_by, "cgroup") != NULL) {
        share = size_min(share, share_of(limits.available_bytes, all, peers, true));
    }
    if (share < size_min(limits.available_bytes, machine->available_bytes)) {
        machine->available_bytes = share;
        machine->budget_bytes = size_round_down(size_sub(share, size_min(margin, share / 16)), MIB);
        machine->bound_by = "its share of a host with several ranks";
    }
    uint32_t on_same_cpus = 0;
    for (const Greeting *other = all; other < all + peers->count; other++) {
        on_same_cpus += other->host.machine == all[peers->rank].host.machine &&
                        other->host.cpus == all[peers->rank].host.cpus;
    }
    machine->threads = (uint32_t)size_max(machine->threads / size_max(on_same_cpus, 1), 1);
}

static snug_status greet(snug_cluster *cluster, uint64_t memory_bytes, snug_error *error) {
    Peers *peers = &cluster->peers;
    Greeting all[CLUSTER_MAX_RANKS] = {0};
    all[peers->rank] = (Greeting){.protocol = CLUSTER_PROTOCOL,
                                  .order_bytes = sizeof(Order) + sizeof(RankAnswer),
                                  .version = SNUG_VERSION,
                                  .host = os_host_read(),
                                  .memory_bytes = memory_bytes};
    TRY(exchange_greetings(peers, all, error));
    for (uint32_t rank = 0; rank < peers->count; rank++) {
        peers->members[rank].host = all[rank].host;
    }
    cluster->info.host = peers->members[peers->rank].host.name;
    TRY(check_versions(all, peers->count, error));
    share_machine(cluster, all);
    cluster->takes_orders = true;
    return SNUG_OK;
}

snug_status snug_cluster_join(const snug_cluster_options *options, snug_cluster **joined,
                              snug_error *error) {
    *joined = NULL;
    if (!peers_are_launched()) {
        return SNUG_OK;
    }
    snug_cluster_options chosen = SNUG_CLUSTER_OPTIONS_INIT;
    sized_struct_copy(&chosen, options);
    /* No ledger exists yet. A model that opens later measures this as a part of the process. */
    snug_cluster *cluster = os_pages_alloc(sizeof *cluster);
    if (cluster == NULL) {
        return FAIL(error, SNUG_NO_FIT, "there is no memory left to join a cluster. Free some");
    }
    Peers *peers = &cluster->peers;
    peers->patience_seconds =
        chosen.patience_seconds != 0 ? chosen.patience_seconds : DEFAULT_PATIENCE_SECONDS;
    peers->on_lost = chosen.on_lost;
    peers->user = chosen.user;
    cluster->owes_full_comparison = chosen.compare_all_weights;
    const snug_status status = peers_start(peers, error);
    if (peers->mpi == NULL) {
        os_pages_free(cluster, sizeof *cluster);
        return status;
    }
    cluster->info = (snug_cluster_info){peers->rank, peers->count, ""};
    *joined = cluster;
    TRY(status);
    TRY(peers_watch(peers, error));
    return greet(cluster, chosen.memory_bytes, error);
}

const snug_cluster_info *snug_cluster_describe(const snug_cluster *cluster) {
    return &cluster->info;
}

snug_status cluster_order(snug_cluster *cluster, Order order, const RankShare *shares,
                          snug_error *error) {
    for (uint32_t rank = 1; rank < cluster->peers.count; rank++) {
        order.share = shares != NULL ? shares[rank] : order.share;
        TRY(peers_send(&cluster->peers, &order, sizeof order, rank, TAG_ORDER, error));
    }
    return SNUG_OK;
}

snug_status cluster_receive(snug_cluster *cluster, uint32_t rank, RankAnswer *answer,
                            snug_error *error) {
    return peers_receive(&cluster->peers, answer, sizeof *answer, rank, TAG_ANSWER, error);
}

/* Ranks first stop and then leave, so that no heartbeat ends while a rank is still working. */
static snug_status stop_others(snug_cluster *cluster, snug_status outcome) {
    TRY(cluster_order(cluster, (Order){.kind = ORDER_STOP, .outcome = outcome}, NULL, NULL));
    for (uint32_t rank = 1; rank < cluster->peers.count; rank++) {
        TRY(cluster_receive(cluster, rank, &(RankAnswer){0}, NULL));
    }
    return cluster_order(cluster, (Order){.kind = ORDER_LEAVE}, NULL, NULL);
}

void snug_cluster_leave(snug_cluster *cluster, snug_status outcome) {
    if (cluster == NULL) {
        return;
    }
    Peers *peers = &cluster->peers;
    const bool orderly =
        !peers_are_lost(peers) &&
        (!cluster->takes_orders ||
         (peers->rank == 0 ? stop_others(cluster, outcome) == SNUG_OK : cluster->stopped));
    if (!orderly) {
        peers_abort(peers, outcome != SNUG_OK ? outcome : SNUG_FAILED);
        return;
    }
    peers_finish(peers);
    os_pages_free(cluster, sizeof *cluster);
}
