/* Times forward passes on random tokens, without sampling, as llama-bench does. */
#include "base/progress.h"
#include "base/size.h"
#include "base/sized_struct.h"
#include "engine/admission.h"
#include "engine/scheduler.h"
#include "engine/session.h"
#include "os/thread.h"

typedef struct BenchRun {
    snug_session *session;
    const Plan *plan;
    const snug_progress *progress;
    snug_error *error;
} BenchRun;

static void fill_random(BenchRun *run, int32_t *tokens, uint32_t count) {
    uint64_t *state = &run->session->bench_random_state;
    for (uint32_t i = 0; i < count; i++) {
        /* Knuth's 64-bit linear congruential generator. */
        *state = *state * 6364136223846793005U + 1442695040888963407U;
        tokens[i] = (int32_t)((*state >> 33) % run->plan->request.graph->vocabulary);
    }
}

/* Lands passes until no more than `most` are under way. */
static snug_status land(BenchRun *run, uint32_t most) {
    while (run->session->relay.count > most) {
        TokenBatch batch;
        const float *logits;
        TRY(relay_land(&run->session->relay, &batch, &logits, run->error));
    }
    return SNUG_OK;
}

static snug_status launch(BenchRun *run, const Span *parts, uint32_t count, MatmulPath path) {
    Relay *relay = &run->session->relay;
    fill_random(run, run->session->pass_tokens, count * parts->count);
    relay_launch(relay, &(TokenBatch){run->session->pass_tokens, parts, count, path, MATMUL_FUSED});
    return land(run, relay->depth - 1);
}

static snug_status evaluate_prompts(BenchRun *run, uint32_t position, uint32_t count) {
    const uint32_t end = position + count;
    const uint32_t chunk = scheduler_chunk_tokens(run->session, count, false);
    for (uint32_t index = 0; index < run->plan->request.sequences; index++) {
        for (Span span = {.sequence = index, .position = position}; span.position < end;
             span.position += span.count) {
            span.count = (uint32_t)size_min(chunk, end - span.position);
            span.outputs = span.position + span.count == end;
            TRY(launch(run, &span, 1, sequence_prompt_path(run->plan, count)));
            TRY(progress_report(run->progress, "prompt", span.position + span.count - position,
                                count, run->error));
        }
    }
    return land(run, 0);
}

/* As in real decoding, a group's next tokens wait for the logits of its last. */
static snug_status decode(BenchRun *run, uint32_t position, uint32_t count) {
    const uint32_t sequences = run->plan->request.sequences;
    const uint32_t group = (uint32_t)size_div_up(sequences, run->session->relay.depth);
    for (uint32_t step = 0; step < count; step++) {
        Span parts[PLAN_MAX_SEQUENCES];
        for (uint32_t i = 0; i < sequences; i++) {
            parts[i] = (Span){.sequence = i, .position = position + step, .count = 1, .outputs = 1};
        }
        for (uint32_t first = 0; first < sequences; first += group) {
            TRY(land(run, (uint32_t)size_div_up(sequences, group) - 1));
            TRY(launch(run, parts + first, (uint32_t)size_min(group, sequences - first),
                       MATMUL_FUSED));
        }
        TRY(progress_report(run->progress, "decoding", step + 1, count, run->error));
    }
    return land(run, 0);
}

static snug_status reach_depth(BenchRun *run, uint32_t depth) {
    snug_session *session = run->session;
    if (!session->holds_bench) {
        TRY(admission_clear(session, run->error));
        session->holds_bench = true;
        session->bench_depth = 0;
    }
    KvCache *cache = &session->runtime->cache;
    uint32_t kept = (uint32_t)size_min(session->bench_depth, depth);
    for (uint32_t i = 0; i < cache->sequences; i++) {
        kept = kv_cache_reach(cache, i, kept);
    }
    for (uint32_t i = 0; i < cache->sequences; i++) {
        (void)kv_cache_rewind(cache, i, kept);
    }
    session->bench_depth = 0;
    TRY(evaluate_prompts(run, kept, depth - kept));
    session->bench_depth = depth;
    return SNUG_OK;
}

static snug_status measure(BenchRun *run, snug_bench *asked) {
    TRY(reach_depth(run, asked->depth));
    const double started = os_seconds();
    TRY(evaluate_prompts(run, asked->depth, asked->prompt_tokens));
    const double prompted = os_seconds();
    TRY(decode(run, asked->depth + asked->prompt_tokens, asked->new_tokens));
    asked->prompt_seconds = prompted - started;
    asked->decode_seconds = os_seconds() - prompted;
    return SNUG_OK;
}

snug_status snug_bench_run(snug_session *session, snug_bench *bench, snug_error *error) {
    snug_bench asked = SNUG_BENCH_INIT;
    copy_shared_fields(&asked, bench);
    const size_t length = (size_t)asked.depth + asked.prompt_tokens + asked.new_tokens;
    const KvCache *cache = &session->runtime->cache;
    TRY(session_check_length(session, "benchmark", length, error));
    if (cache_pages_for(length) > cache->pool_pages / cache->sequences) {
        return FAIL(error, SNUG_NO_FIT,
                    "the benchmark has %zu tokens in each of %u sequences, but their shared cache "
                    "holds %u. Shorten it",
                    length, cache->sequences, session->plan->info.cache_tokens);
    }
    BenchRun run = {session, session->plan->plan, &asked.progress, error};
    const snug_status status = measure(&run, &asked);
    /* A run that was cancelled may have left passes under way. */
    run.error = NULL;
    while (land(&run, 0) != SNUG_OK) {
    }
    if (status == SNUG_OK) {
        copy_shared_fields(bench, &asked);
    }
    return status;
}
