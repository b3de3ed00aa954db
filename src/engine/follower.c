/* The life of every rank but 0: it carries out orders until it is told to stop. */
#include "base/sized_struct.h"
#include "engine/cluster.h"
#include "engine/rank.h"
#include "engine/session.h"
#include "runtime/relay.h"

typedef struct Follower {
    snug_cluster *cluster;
    const snug_model *model; /* or NULL, and then `no_model` says why */
    snug_error no_model;
    snug_plan_options options;
    RankTerms terms;
    snug_plan *plan; /* under `terms`, or NULL */
    snug_session *session;
    Ledger ledger;
    Order *inbox;
    uint64_t inbox_bytes;
} Follower;

static snug_status prepare(Follower *self, const Order *order, snug_error *error) {
    if (self->model == NULL) {
        return FAIL(error, self->no_model.status, "%s", self->no_model.message);
    }
    if (order->kind != ORDER_SURVEY && self->plan != NULL &&
        memcmp(&self->terms, &order->terms, sizeof self->terms) == 0) {
        return SNUG_OK;
    }
    snug_plan_free(self->plan);
    self->terms = order->terms;
    rank_terms_apply(&self->terms, &self->options);
    return plan_prepare(self->model, &self->options, &self->plan, error);
}

static void load(Follower *self, RankAnswer *answer) {
    if (answer->problem.status == SNUG_OK &&
        snug_session_create(self->plan, NULL, &self->session, &answer->problem) == SNUG_OK) {
        answer->can_copy = self->session->runtime->cache.can_copy;
    }
}

static snug_status answer_order(Follower *self, const Order *order, snug_error *error) {
    RankAnswer answer = {0};
    if (order->kind == ORDER_USE) {
        answer.measured_peak_bytes = snug_session_peak_bytes(self->session);
    } else if (order->kind != ORDER_STOP && prepare(self, order, &answer.problem) == SNUG_OK) {
        if (order->kind == ORDER_SURVEY) {
            rank_survey(self->plan, order->reads_all != 0, &answer);
        } else {
            rank_plan(self->plan, order->share, &answer);
        }
        if (order->kind == ORDER_LOAD) {
            load(self, &answer);
        }
    }
    return peers_send(&self->cluster->peers, &answer, sizeof answer, 0, TAG_ANSWER, error);
}

static snug_status obey(Follower *self, snug_status *outcome, snug_error *error) {
    for (const Order *order = self->inbox;;) {
        TRY(peers_receive(&self->cluster->peers, self->inbox, self->inbox_bytes, 0, TAG_ORDER,
                          error));
        if (order->kind == ORDER_LEAVE) {
            return SNUG_OK;
        }
        if (order->kind == ORDER_PASS) {
            TRY(relay_follow(&self->session->relay, order, error));
        } else if (order->kind == ORDER_UNLOAD) {
            snug_session_free(self->session);
            self->session = NULL;
        } else {
            *outcome = order->outcome;
            TRY(answer_order(self, order, error));
        }
    }
}

snug_status snug_cluster_follow(snug_cluster *cluster, const snug_model *model,
                                const snug_plan_options *options, snug_error *error) {
    Follower self = {.cluster = cluster,
                     .model = model,
                     .no_model = {SNUG_BAD_USAGE, "it has no model"},
                     .options = SNUG_PLAN_OPTIONS_INIT,
                     .inbox_bytes = relay_order_bytes(PLAN_MAX_SEQUENCES, PLAN_MAX_BATCH)};
    if (error != NULL && error->status != SNUG_OK) {
        self.no_model = *error;
    }
    copy_shared_fields(&self.options, options);
    self.options.cluster = cluster;
    ledger_init(&self.ledger, CLUSTER_GROWTH_BYTES);
    self.inbox = ledger_alloc(&self.ledger, self.inbox_bytes);
    snug_status outcome = SNUG_OK;
    const snug_status status = self.inbox != NULL ? obey(&self, &outcome, error)
                                                  : FAIL_MEMORY(&self.ledger, "orders", error);
    cluster->stopped = status == SNUG_OK;
    snug_session_free(self.session);
    snug_plan_free(self.plan);
    ledger_free(self.inbox);
    if (status != SNUG_OK) {
        return status;
    }
    return FAIL(error, outcome, "%s", "");
}
