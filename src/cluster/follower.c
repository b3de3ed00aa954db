/* Every rank but 0 is a follower: it carries out rank 0's orders until it is told to leave. */
#include "base/sized_struct.h"
#include "cluster/membership.h"
#include "cluster/rank_plan.h"
#include "cluster/relay.h"
#include "engine/session.h"

typedef struct Follower {
    snug_cluster *cluster;
    const snug_model *model; /* or NULL, and then `no_model` says why */
    snug_error no_model;
    snug_plan_options options;
    SharedOptions shared;
    snug_plan *plan; /* made with the options in `shared`, or NULL */
    snug_session *session;
    Ledger ledger;
    Order *inbox;
    uint64_t inbox_bytes;
} Follower;

static snug_status prepare(Follower *follower, const Order *order, snug_error *error) {
    if (follower->model == NULL) {
        return FAIL(error, follower->no_model.status, "%s", follower->no_model.message);
    }
    if (order->kind != ORDER_SURVEY && follower->plan != NULL &&
        memcmp(&follower->shared, &order->shared, sizeof follower->shared) == 0) {
        return SNUG_OK;
    }
    planning_free(follower->plan);
    follower->shared = order->shared;
    shared_options_apply(&follower->shared, &follower->options);
    return rank_plan_prepare(follower->model, &follower->options, &follower->plan, error);
}

static void load(Follower *follower, RankAnswer *answer) {
    if (answer->problem.status == SNUG_OK &&
        session_create(follower->plan, NULL, &follower->session, &answer->problem) == SNUG_OK) {
        Runtime *runtime = session_runtime(follower->session);
        answer->can_copy = runtime->cache.can_copy;
        (void)relay_attach(runtime, &follower->ledger, &follower->cluster->peers, &answer->problem);
    }
}

static void unload(Follower *follower) {
    if (follower->session != NULL) {
        relay_detach(session_runtime(follower->session));
        session_free(follower->session);
        follower->session = NULL;
    }
}

static snug_status answer_order(Follower *follower, const Order *order, snug_error *error) {
    RankAnswer answer = {0};
    if (order->kind == ORDER_USE) {
        answer.measured_peak_bytes = snug_session_peak_bytes(follower->session);
    } else if (order->kind != ORDER_STOP && prepare(follower, order, &answer.problem) == SNUG_OK) {
        rank_answer_order(follower->plan, order, &answer);
        if (order->kind == ORDER_LOAD) {
            load(follower, &answer);
        }
    }
    return peers_send(&follower->cluster->peers, &answer, sizeof answer, 0, TAG_ANSWER, error);
}

static snug_status follow_orders(Follower *follower, snug_status *outcome, snug_error *error) {
    for (const Order *order = follower->inbox;;) {
        TRY(peers_receive(&follower->cluster->peers, follower->inbox, follower->inbox_bytes, 0,
                          TAG_ORDER, error));
        if (order->kind == ORDER_LEAVE) {
            return SNUG_OK;
        }
        if (order->kind == ORDER_PASS) {
            if (follower->session == NULL) {
                return FAIL(error, SNUG_FAILED, "rank 0 sent a pass before a model was loaded");
            }
            TRY(relay_follow(session_runtime(follower->session), order, error));
        } else if (order->kind == ORDER_UNLOAD) {
            unload(follower);
        } else {
            *outcome = order->outcome;
            TRY(answer_order(follower, order, error));
        }
    }
}

snug_status snug_cluster_follow(snug_cluster *cluster, const snug_model *model,
                                const snug_plan_options *options, snug_error *error) {
    Follower follower = {.cluster = cluster,
                         .model = model,
                         .no_model = {SNUG_BAD_USAGE, "it has no model"},
                         .options = SNUG_PLAN_OPTIONS_INIT,
                         .inbox_bytes = relay_order_bytes(PLAN_MAX_SEQUENCES, PLAN_MAX_BATCH)};
    if (error != NULL && error->status != SNUG_OK) {
        follower.no_model = *error;
    }
    sized_struct_copy(&follower.options, options);
    follower.options.cluster = cluster;
    ledger_init(&follower.ledger, CLUSTER_GROWTH_BYTES);
    follower.inbox = ledger_alloc(&follower.ledger, follower.inbox_bytes);
    snug_status outcome = SNUG_OK;
    const snug_status status = follower.inbox != NULL
                                   ? follow_orders(&follower, &outcome, error)
                                   : FAIL_MEMORY(&follower.ledger, "orders", error);
    cluster->stopped = status == SNUG_OK;
    unload(&follower);
    planning_free(follower.plan);
    ledger_free(follower.inbox);
    /* Rank 0 reports why the job failed, so a follower has only its status to return. */
    return status != SNUG_OK ? status : FAIL(error, outcome, "%s", "");
}
