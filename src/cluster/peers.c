#include "cluster/peers.h"

#include "base/size.h"
#include "os/launcher.h"
#include "os/library.h"

#include <math.h>
#include <stdlib.h>

#define TICKS_PER_SECOND 2
/* After an abort, mpirun waits for every host, and for many minutes if one is cut off. Snug ends
 * mpirun if the wait is longer than this. */
#define LAUNCHER_GRACE_SECONDS 5
/* Added to the timeout around MPI_Init and MPI_Finalize, which take a while by themselves. */
#define COLLECTIVE_GRACE_SECONDS 10
/* After another thread has recorded a fault, the watcher waits this long before it calls `on_lost`,
 * so that the thread can report the fault first, for example to a server's clients. */
#define REPORTING_SECONDS 2
#define WATCHER_STACK_BYTES (256 * KIB)
#define MOST_MESSAGE_BYTES GIB
/* Between polls a rank sleeps for the time that it has waited so far, divided by this. That bounds
 * both the added delay and the number of polls. */
#define PAUSE_DIVISOR 100
#define SHORTEST_PAUSE 30e-6
#define LONGEST_PAUSE 20e-3
/* A poll moves about one fragment of a large message, so a rank polls this often between sleeps. */
#define POLLS_PER_PAUSE 4

bool peers_are_launched(void) {
    const char *size = getenv("OMPI_COMM_WORLD_SIZE");
    return size != NULL && strtol(size, NULL, 10) > 1;
}

static snug_status load_module(const Transport **mpi, snug_error *error) {
    char path[4096] = "";
    const char *const names[] = {path, NULL};
    const OsSymbol symbol = {TRANSPORT_SYMBOL_NAME, 0};
    const char *cause = os_module_path(TRANSPORT_MODULE, path, sizeof path)
                            ? os_library_load(names, &symbol, 1, (void *)mpi)
                            : TRANSPORT_MODULE " is missing";
    if (cause != NULL) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "mpirun started several ranks, but Snug's MPI module did not load on %s (%s). "
                    "Run 'make mpi' there",
                    os_host_read().name, cause);
    }
    return SNUG_OK;
}

static void report_loss(const Peers *peers) {
    if (peers->on_lost != NULL) {
        peers->on_lost(peers->user, peers->loss.message);
    }
}

/* Aborts the cluster if MPI_Init or MPI_Finalize, which have no timeout, waits for too long. */
static void *time_collective(void *argument) {
    Peers *peers = argument;
    const uint32_t seconds = peers->patience_seconds + COLLECTIVE_GRACE_SECONDS;
    for (uint32_t tick = 0; tick < seconds * TICKS_PER_SECOND; tick++) {
        os_futex_wait_for(&peers->blocked, 1, 1.0 / TICKS_PER_SECOND);
        if (atomic_load(&peers->blocked) == 0) {
            return NULL;
        }
    }
    snug_error cause;
    error_set(&cause, SNUG_FAILED,
              "rank %u on %s has waited %u seconds for the other ranks to %s. Check that all run "
              "the same command and can reach each other, or raise --rank-timeout",
              os_launcher_rank(), os_host_read().name, seconds,
              peers->mpi == NULL ? "start" : "end");
    peers_give_up(peers, &cause);
    report_loss(peers);
    peers_abort(peers, SNUG_FAILED);
    return NULL;
}

/* Starts the watcher thread on `run`, which must return once `*running` is 0. */
static bool start_watcher(Peers *peers, _Atomic uint32_t *running, void *(*run)(void *)) {
    atomic_store(running, 1);
    if (os_thread_start(&peers->watcher, WATCHER_STACK_BYTES, run, peers) != 0) {
        atomic_store(running, 0);
        return false;
    }
    return true;
}

static void stop_watcher(Peers *peers, _Atomic uint32_t *running) {
    if (atomic_exchange(running, 0) != 0) {
        os_futex_wake(running, 1);
        os_thread_join(peers->watcher);
    }
}

snug_status peers_start(Peers *peers, snug_error *error) {
    const Transport *mpi;
    TRY(load_module(&mpi, error));
    /* By default mpirun pins a rank to one core or socket, which suits programs without threads.
     * That is undone, unless the user asked for a binding. */
    if (getenv("OMPI_MCA_orte_bound_at_launch") != NULL &&
        getenv("OMPI_MCA_hwloc_base_binding_policy") == NULL &&
        getenv("OMPI_MCA_rmaps_base_mapping_policy") == NULL &&
        getenv("OMPI_MCA_hwloc_base_cpu_set") == NULL &&
        getenv("OMPI_MCA_hwloc_base_cpu_list") == NULL &&
        getenv("OMPI_MCA_orte_rankfile") == NULL) {
        os_use_all_cpus();
    }
    os_mutex_init(&peers->lock);
    (void)start_watcher(peers, &peers->blocked, time_collective);
    const bool started = mpi->start(&peers->rank, &peers->count);
    stop_watcher(peers, &peers->blocked);
    if (!started) {
        return FAIL(error, SNUG_FAILED, "MPI did not start with support for threads on %s",
                    os_host_read().name);
    }
    peers->mpi = mpi;
    if (peers->count > CLUSTER_MAX_RANKS) {
        return FAIL(error, SNUG_BAD_USAGE, "there are %u ranks; the limit is %d", peers->count,
                    CLUSTER_MAX_RANKS);
    }
    return SNUG_OK;
}

/* Records a failed MPI call in `peers->loss`, unless that is set. The caller holds the lock. */
static void note_broken_link(Peers *peers, uint32_t rank) {
    if (peers->loss.status == SNUG_OK) {
        error_set(&peers->loss, SNUG_FAILED,
                  "rank %u lost its link to rank %u on %s. Check that host and the network",
                  peers->rank, rank, peers->members[rank].host.name);
    }
}

/* Sends `rank` a heartbeat and receives its heartbeats, with the lock held. Silence is counted in
 * ticks and not in seconds, so that suspending all ranks together does not make one seem lost. */
static void exchange_heartbeats(Peers *peers, uint32_t rank) {
    const Transport *mpi = peers->mpi;
    Peer *other = &peers->members[rank];
    bool works = !other->heartbeat_out.open || mpi->advance(&other->heartbeat_out);
    if (works && !other->heartbeat_out.open) {
        works = mpi->send(&other->heartbeat_out, NULL, 0, rank, TAG_HEARTBEAT);
    }
    other->silent_ticks++;
    for (bool arrived = true; works && arrived;) {
        works = (other->heartbeat_in.open ||
                 mpi->receive(&other->heartbeat_in, NULL, 0, rank, TAG_HEARTBEAT)) &&
                mpi->advance(&other->heartbeat_in);
        arrived = works && !other->heartbeat_in.open;
        other->silent_ticks = arrived ? 0 : other->silent_ticks;
    }
    if (!works) {
        note_broken_link(peers, rank);
    } else if (other->silent_ticks > peers->patience_seconds * TICKS_PER_SECOND &&
               peers->loss.status == SNUG_OK) {
        error_set(&peers->loss, SNUG_FAILED,
                  "rank %u has heard nothing from rank %u on %s for %u seconds. Check that host "
                  "and the network, or raise --rank-timeout",
                  peers->rank, rank, other->host.name, peers->patience_seconds);
    }
}

static void *watch(void *argument) {
    Peers *peers = argument;
    for (bool lost = false; !lost && atomic_load(&peers->watching) != 0;) {
        os_mutex_lock(&peers->lock);
        const bool known = peers->loss.status != SNUG_OK;
        for (uint32_t rank = 0; rank < peers->count; rank++) {
            if (peers->members[rank].watched && !known) {
                exchange_heartbeats(peers, rank);
            }
        }
        lost = peers->loss.status != SNUG_OK;
        os_mutex_unlock(&peers->lock);
        if (known) {
            os_futex_wait_for(&peers->watching, 1, REPORTING_SECONDS);
        }
        if (lost && atomic_load(&peers->watching) != 0) {
            report_loss(peers);
        }
        os_futex_wait_for(&peers->watching, 1, 1.0 / TICKS_PER_SECOND);
    }
    return NULL;
}

snug_status peers_watch(Peers *peers, snug_error *error) {
    for (uint32_t rank = 0; rank < peers->count; rank++) {
        const bool is_neighbour = rank == rank_after(peers->rank, peers->count) ||
                                  rank == rank_before(peers->rank, peers->count);
        peers->members[rank].watched =
            rank != peers->rank && (rank == 0 || peers->rank == 0 || is_neighbour);
    }
    if (!start_watcher(peers, &peers->watching, watch)) {
        error_set(&peers->loss, SNUG_FAILED, "rank %u cannot start a thread", peers->rank);
        return FAIL(error, SNUG_FAILED, "%s", peers->loss.message);
    }
    return SNUG_OK;
}

void peers_finish(Peers *peers) {
    stop_watcher(peers, &peers->watching);
    for (Peer *other = peers->members; other < peers->members + CLUSTER_MAX_RANKS; other++) {
        if (other->heartbeat_in.open) {
            peers->mpi->drop(&other->heartbeat_in);
        }
    }
    (void)start_watcher(peers, &peers->blocked, time_collective);
    peers->mpi->finish();
    stop_watcher(peers, &peers->blocked);
}

void peers_abort(Peers *peers, snug_status status) {
    atomic_store(&peers->watching, 0);
    os_mutex_lock(&peers->lock);
    os_end_launcher_within(LAUNCHER_GRACE_SECONDS);
    if (peers->mpi == NULL || atomic_load(&peers->blocked) != 0) {
        os_end_rank((int)status);
    }
    peers->mpi->abort((int)status);
    os_mutex_unlock(&peers->lock);
}

void peers_give_up(Peers *peers, const snug_error *cause) {
    os_mutex_lock(&peers->lock);
    if (peers->loss.status == SNUG_OK) {
        peers->loss = *cause;
    }
    os_mutex_unlock(&peers->lock);
}

bool peers_are_lost(Peers *peers) {
    os_mutex_lock(&peers->lock);
    const bool lost = peers->loss.status != SNUG_OK;
    os_mutex_unlock(&peers->lock);
    return lost;
}

/* Releases the lock after an MPI call. Fails if that call failed, or the cluster had already. */
static snug_status unlock_after_call(Peers *peers, bool worked, uint32_t rank, snug_error *error) {
    if (!worked) {
        note_broken_link(peers, rank);
    }
    const snug_status status = peers->loss.status;
    if (status != SNUG_OK) {
        error_set(error, status, "%s", peers->loss.message);
    }
    os_mutex_unlock(&peers->lock);
    return status;
}

/* Takes the lock, and returns whether MPI may be called. Once the cluster has failed it may not,
 * since MPI's open requests may point to buffers that have been freed. */
static bool lock_for_call(Peers *peers) {
    os_mutex_lock(&peers->lock);
    return peers->loss.status == SNUG_OK;
}

snug_status peers_post(Peers *peers, Ticket *message, const void *data, uint32_t bytes,
                       uint32_t rank, MessageTag tag, snug_error *error) {
    const bool worked = lock_for_call(peers) && peers->mpi->send(message, data, bytes, rank, tag);
    return unlock_after_call(peers, worked, rank, error);
}

snug_status peers_wait(Peers *peers, Ticket *message, uint32_t rank, snug_error *error) {
    const double started = os_seconds();
    for (uint32_t polls = 1; message->open; polls++) {
        const bool worked = lock_for_call(peers) && peers->mpi->advance(message);
        TRY(unlock_after_call(peers, worked, rank, error));
        if (message->open && polls % POLLS_PER_PAUSE == 0) {
            const double pause = (os_seconds() - started) / PAUSE_DIVISOR;
            os_sleep(fmin(fmax(pause, SHORTEST_PAUSE), LONGEST_PAUSE));
        }
    }
    return SNUG_OK;
}

snug_status peers_send(Peers *peers, const void *data, uint64_t bytes, uint32_t rank,
                       MessageTag tag, snug_error *error) {
    for (uint64_t done = 0, count; done < bytes; done += count) {
        count = size_min(bytes - done, MOST_MESSAGE_BYTES);
        Ticket message = {0};
        TRY(peers_post(peers, &message, (const uint8_t *)data + done, (uint32_t)count, rank, tag,
                       error));
        TRY(peers_wait(peers, &message, rank, error));
    }
    return SNUG_OK;
}

static snug_status receive_one(Peers *peers, void *data, uint32_t capacity, uint32_t rank,
                               MessageTag tag, snug_error *error) {
    Ticket message = {0};
    const bool worked =
        lock_for_call(peers) && peers->mpi->receive(&message, data, capacity, rank, tag);
    TRY(unlock_after_call(peers, worked, rank, error));
    return peers_wait(peers, &message, rank, error);
}

snug_status peers_receive(Peers *peers, void *data, uint64_t capacity, uint32_t rank,
                          MessageTag tag, snug_error *error) {
    for (uint64_t done = 0, count; done < capacity; done += count) {
        count = size_min(capacity - done, MOST_MESSAGE_BYTES);
        TRY(receive_one(peers, (uint8_t *)data + done, (uint32_t)count, rank, tag, error));
    }
    return SNUG_OK;
}

snug_status peers_meet(Peers *peers, uint32_t rank, snug_error *error) {
    Ticket own = {0};
    TRY(peers_post(peers, &own, NULL, 0, rank, TAG_READY, error));
    TRY(receive_one(peers, NULL, 0, rank, TAG_READY, error));
    return peers_wait(peers, &own, rank, error);
}
