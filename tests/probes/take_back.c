/* Verifies guesses of several sequences in each pass, takes the wrong ones back, and fails unless
 * all logits equal those of plain decoding. Prints how many sequences lost accepted tokens.
 *
 * Usage: take_back MODEL EVENT, where the event between a pass and its rewind is one of:
 *   none     nothing
 *   shared   another snapshot holds the state from before the guesses too
 *   spilled  that state goes to the disk
 *   evicted  all pages go to the disk
 *   shed     the weights are shed */
#include "engine/session.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SEQUENCES 3
#define GUESSES 4
#define LENGTH 150

typedef struct Trial {
    Runtime *runtime;
    Sequence *sequences;
    uint32_t vocabulary;
    const char *event;
    float *plain; /* [SEQUENCES][LENGTH][vocabulary] */
    uint32_t accepted[SEQUENCES], losses;
} Trial;

static snug_error error;

static void require(bool holds, const char *otherwise) {
    if (!holds) {
        (void)fprintf(stderr, "%s\n", otherwise);
        _Exit(SNUG_FAILED);
    }
}

static int32_t token_at(const Trial *trial, uint32_t sequence, uint32_t position) {
    return (int32_t)((sequence * 97 + position * 31) % trial->vocabulary);
}

static float *plain_row(const Trial *trial, uint32_t sequence, uint32_t position) {
    return trial->plain + ((size_t)sequence * LENGTH + position) * trial->vocabulary;
}

static const float *run_pass(const Trial *trial, const TokenBatch *batch) {
    const float *logits;
    require(runtime_forward(trial->runtime, batch, &logits, &error) == SNUG_OK, error.message);
    for (const Span *span = batch->spans; span < batch->spans + batch->span_count; span++) {
        trial->sequences[span->sequence].length += span->count;
    }
    return logits;
}

static const float *run_token(const Trial *trial, uint32_t sequence) {
    const Span span = {sequence, trial->sequences[sequence].length, 1, 1, false};
    const int32_t token = token_at(trial, sequence, span.position);
    return run_pass(trial, &(TokenBatch){.tokens = &token, .spans = &span, .span_count = 1});
}

static void cause_event(const Trial *trial, const Span *spans) {
    KvCache *cache = &trial->runtime->cache;
    PageStore *store = &cache->store;
    if (strcmp(trial->event, "shed") == 0) {
        weight_store_shed(&trial->runtime->weights);
    } else if (strcmp(trial->event, "evicted") == 0) {
        page_store_set_room(store, 0);
    } else if (strcmp(trial->event, "spilled") == 0) {
        store->clock++;
        for (const Span *span = spans; span < spans + SEQUENCES; span++) {
            const uint32_t live = *kv_cache_entry(cache, PAGES_RECURRENT, span->sequence, 0);
            (void)page_store_touch(store, &store->pools[PAGES_RECURRENT].pages[live]);
        }
        page_store_set_room(store, SEQUENCES * cache->layout.page_bytes[PAGES_RECURRENT]);
        require(store->spilled_bytes > 0, "nothing went to the disk");
    }
}

static void run_round(Trial *trial, uint32_t round) {
    KvCache *cache = &trial->runtime->cache;
    Span spans[SEQUENCES];
    uint32_t right[SEQUENCES], rows = 0;
    int32_t tokens[SEQUENCES * (GUESSES + 1)];
    for (uint32_t i = 0; i < SEQUENCES; i++) {
        while (trial->sequences[i].length < trial->accepted[i]) {
            (void)run_token(trial, i);
        }
        const uint32_t count = 1 + (round + 2 * i) % (GUESSES + 1);
        right[i] = 1 + (round / 2 + i) % count;
        spans[i] = (Span){i, trial->accepted[i], count, count, false};
        for (uint32_t at = 0; at < count; at++) {
            tokens[rows++] = token_at(trial, i, spans[i].position + at + (at >= right[i]));
        }
        kv_cache_save(cache, i, cache->snapshots - 1);
        if (strcmp(trial->event, "shared") == 0) {
            kv_cache_save(cache, i, 0);
        }
    }
    const float *logits =
        run_pass(trial, &(TokenBatch){.tokens = tokens, .spans = spans, .span_count = SEQUENCES});
    cause_event(trial, spans);
    for (uint32_t i = 0; i < SEQUENCES; logits += (size_t)spans[i++].count * trial->vocabulary) {
        require(memcmp(logits, plain_row(trial, i, spans[i].position),
                       sizeof *logits * right[i] * trial->vocabulary) == 0,
                "the logits differ from those of plain decoding");
        trial->accepted[i] += right[i];
        runtime_take_back(trial->runtime, &trial->sequences[i], trial->accepted[i]);
        trial->losses += trial->sequences[i].length != trial->accepted[i];
    }
}

static void run_trial(Trial *trial) {
    trial->plain = calloc((size_t)SEQUENCES * LENGTH * trial->vocabulary, sizeof(float));
    for (uint32_t i = 0; i < SEQUENCES; i++) {
        for (uint32_t at = 0; at < LENGTH; at++) {
            memcpy(plain_row(trial, i, at), run_token(trial, i), trial->vocabulary * sizeof(float));
        }
        sequence_trim(&trial->sequences[i], 0);
        trial->accepted[i] = 1 + 20 * i;
    }
    for (uint32_t round = 0; round < (LENGTH - 20 * SEQUENCES) / (GUESSES + 1); round++) {
        run_round(trial, round);
    }
    printf("%u\n", trial->losses);
    free(trial->plain);
}

int main(int argc, char **argv) {
    require(argc == 3, "usage: take_back MODEL EVENT");
    snug_plan_options options = SNUG_PLAN_OPTIONS_INIT;
    options.context = 256;
    options.threads = 2;
    options.sequences = SEQUENCES;
    options.snapshots = true;
    options.draft_tokens = SEQUENCES * (GUESSES + 1);
    snug_model *model = NULL;
    snug_plan *plan = NULL;
    snug_session *session = NULL;
    require(snug_model_open(argv[1], NULL, &model, &error) == SNUG_OK &&
                snug_plan_create(model, &options, &plan, &error) == SNUG_OK &&
                snug_session_create(plan, NULL, &session, &error) == SNUG_OK,
            error.message);
    Tenant *target = &session->tenants[TENANT_TARGET];
    run_trial(&(Trial){.runtime = target->runtime,
                       .sequences = target->prefixes.sequences,
                       .vocabulary = model->graph->vocabulary,
                       .event = argv[2]});
    snug_session_free(session);
    snug_plan_free(plan);
    snug_model_close(model);
    return SNUG_OK;
}
