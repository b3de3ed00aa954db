/* Times forward passes on random tokens, without sampling, as llama-bench does. */
#include "base/error.h"
#include "base/sized_struct.h"
#include "engine/generation/scheduler.h"
#include "engine/session.h"
#include "os/thread.h"

typedef struct BenchRun {
    snug_session *session;
    Runtime *runtime;
    const Plan *plan;
    const snug_progress *progress;
    snug_error *error;
} BenchRun;

/* Completes passes until no more than `most` are in flight. */
static snug_status complete_passes(BenchRun *run, uint32_t most) {
    while (run->runtime->in_flight > most) {
        TokenBatch batch;
        const float *logits;
        TRY(runtime_complete(run->runtime, &batch, &logits, run->error));
    }
    return SNUG_OK;
}

static snug_status submit_pass(BenchRun *run, const Span *spans, uint32_t count) {
    int32_t *tokens = run->session->buffers.batch_tokens;
    uint64_t *state = &run->session->bench_random_state;
    for (uint32_t i = 0; i < count * spans->count; i++) {
        /* The tokens come from Knuth's 64-bit linear congruential generator. */
        *state = *state * 6364136223846793005U + 1442695040888963407U;
        tokens[i] = (int32_t)((*state >> 33) % run->plan->request.graph->vocabulary);
    }
    runtime_submit(run->runtime,
                   &(TokenBatch){.tokens = tokens, .spans = spans, .span_count = count});
    return complete_passes(run, runtime_depth(run->runtime) - 1);
}

static snug_status prefill(BenchRun *run, uint32_t position, uint32_t count) {
    const uint32_t end = position + count;
    const uint32_t chunk = scheduler_chunk_tokens(run->session, count, false);
    for (uint32_t index = 0; index < run->plan->request.sequences; index++) {
        for (Span span = {.sequence = index, .position = position}; span.position < end;
             span.position += span.count) {
            span.count = (uint32_t)size_min(chunk, end - span.position);
            span.outputs = span.position + span.count == end;
            TRY(submit_pass(run, &span, 1));
            TRY(progress_report(run->progress, "prompt", span.position + span.count - position,
                                count, run->error));
        }
    }
    return complete_passes(run, 0);
}

/* A cluster decodes the sequences in groups. As in real decoding, a group's next pass waits until
 * its previous one has completed. */
static snug_status decode(BenchRun *run, uint32_t position, uint32_t count) {
    const uint32_t sequences = run->plan->request.sequences;
    const uint32_t group = (uint32_t)size_div_up(sequences, runtime_depth(run->runtime));
    for (uint32_t step = 0; step < count; step++) {
        Span spans[PLAN_MAX_SEQUENCES];
        for (uint32_t i = 0; i < sequences; i++) {
            spans[i] = (Span){.sequence = i, .position = position + step, .count = 1, .outputs = 1};
        }
        for (uint32_t first = 0; first < sequences; first += group) {
            TRY(complete_passes(run, (uint32_t)size_div_up(sequences, group) - 1));
            TRY(submit_pass(run, spans + first, (uint32_t)size_min(group, sequences - first)));
        }
        TRY(progress_report(run->progress, "decoding", step + 1, count, run->error));
    }
    return complete_passes(run, 0);
}

static snug_status reach_depth(BenchRun *run, uint32_t depth) {
    snug_session *session = run->session;
    if (!session->holds_bench) {
        session_clear_cache(session);
        session->holds_bench = true;
        session->bench_depth = 0;
    }
    KvCache *cache = &run->runtime->cache;
    uint32_t kept = (uint32_t)size_min(session->bench_depth, depth);
    for (uint32_t i = 0; i < cache->sequences; i++) {
        kept = kv_cache_reach(cache, i, kept);
    }
    for (uint32_t i = 0; i < cache->sequences; i++) {
        (void)kv_cache_trim(cache, i, kept);
    }
    session->bench_depth = 0;
    TRY(prefill(run, kept, depth - kept));
    session->bench_depth = depth;
    return SNUG_OK;
}

static snug_status measure(BenchRun *run, snug_bench *bench) {
    TRY(reach_depth(run, bench->depth));
    const double started = os_seconds();
    TRY(prefill(run, bench->depth, bench->prompt_tokens));
    const double prompted = os_seconds();
    TRY(decode(run, bench->depth + bench->prompt_tokens, bench->new_tokens));
    bench->prompt_seconds = prompted - started;
    bench->decode_seconds = os_seconds() - prompted;
    return SNUG_OK;
}

snug_status snug_bench_run(snug_session *session, snug_bench *given, snug_error *error) {
    snug_bench bench = SNUG_BENCH_INIT;
    sized_struct_copy(&bench, given);
    const size_t length = (size_t)bench.depth + bench.prompt_tokens + bench.new_tokens;
    const snug_plan_info *info = &session->plan->info;
    TRY(session_check_length(session, "benchmark", length, error));
    if (cache_pages_for(length) > info->cache_tokens / CACHE_PAGE_TOKENS / info->sequences) {
        return FAIL(error, SNUG_NO_FIT,
                    "the benchmark has %zu tokens in each of %u sequences, but their shared cache "
                    "holds %u. Shorten it",
                    length, info->sequences, info->cache_tokens);
    }
    TRY(session_check_idle(session, error));
    TRY(session_begin_use(session, &bench.progress, error));
    BenchRun run = {session, session_runtime(session), session->plan->plan, &bench.progress, error};
    const snug_status status = measure(&run, &bench);
    /* A run that was cancelled may have left passes in flight. */
    run.error = NULL;
    while (complete_passes(&run, 0) != SNUG_OK) {
    }
    session_end_use(session);
    if (status == SNUG_OK) {
        sized_struct_copy(given, &bench);
    }
    return status;
}
