/* Times forward passes on random tokens, without sampling, as llama-bench does. */
#include "base/progress.h"
#include "base/size.h"
#include "engine/options.h"
#include "engine/session.h"
#include "os/thread.h"

typedef struct bench_run {
    snug_session *session;
    const plan *chosen;
    const snug_progress *progress;
    uint64_t random_state;
    snug_error *error;
} bench_run;

static void fill_random(bench_run *run, int32_t *tokens, uint32_t count) {
    for (uint32_t i = 0; i < count; i++) {
        /* Knuth's 64-bit linear congruential generator. */
        run->random_state = run->random_state * 6364136223846793005U + 1442695040888963407U;
        tokens[i] = (int32_t)((run->random_state >> 33) % run->chosen->request.model->vocabulary);
    }
}

static snug_status evaluate_prompts(bench_run *run, uint32_t position, uint32_t count) {
    const uint32_t end = position + count;
    for (uint32_t index = 0; index < run->chosen->request.sequences; index++) {
        for (span part = {.sequence = index, .position = position}; part.position < end;
             part.position += part.count) {
            part.count = (uint32_t)size_min(run->chosen->batch, end - part.position);
            part.outputs = part.position + part.count == end;
            fill_random(run, run->session->text, part.count);
            const token_batch work = {run->session->text, &part, 1,
                                      sequence_prompt_path(run->chosen, count), MATMUL_FUSED};
            const float *logits;
            TRY(runtime_forward(run->session->target.machine, &work, &logits, run->error));
            TRY(progress_report(run->progress, "prompt", part.position + part.count - position,
                                count, run->error));
        }
    }
    return SNUG_OK;
}

static snug_status decode(bench_run *run, uint32_t position, uint32_t count) {
    const uint32_t sequences = run->chosen->request.sequences;
    const matmul_path path = sequence_prompt_path(run->chosen, sequences);
    for (uint32_t step = 0; step < count; step++) {
        span parts[PLAN_MAX_SEQUENCES];
        int32_t tokens[PLAN_MAX_SEQUENCES];
        for (uint32_t i = 0; i < sequences; i++) {
            parts[i] = (span){.sequence = i, .position = position + step, .count = 1, .outputs = 1};
        }
        fill_random(run, tokens, sequences);
        const token_batch work = {tokens, parts, sequences, path, path};
        const float *logits;
        TRY(runtime_forward(run->session->target.machine, &work, &logits, run->error));
        TRY(progress_report(run->progress, "decoding", step + 1, count, run->error));
    }
    return SNUG_OK;
}

static snug_status reach_depth(bench_run *run, uint32_t depth) {
    snug_session *session = run->session;
    uint32_t kept = (uint32_t)size_min(session->bench_depth, depth);
    for (uint32_t i = 0; i < run->chosen->request.sequences; i++) {
        kept = kv_cache_rewind(&session->target.machine->cache, i, kept);
    }
    session->target.length = 0;
    session->bench_depth = 0;
    TRY(evaluate_prompts(run, kept, depth - kept));
    session->bench_depth = depth;
    return SNUG_OK;
}

snug_status snug_bench_run(snug_session *session, snug_bench *bench, snug_error *error) {
    snug_bench asked = SNUG_BENCH_INIT;
    copy_shared_fields(&asked, bench);
    TRY(session_check_length(session, "benchmark",
                             (size_t)asked.depth + asked.prompt_tokens + asked.new_tokens, error));
    bench_run run = {session, session->planned->chosen, &asked.progress, 0, error};
    TRY(reach_depth(&run, asked.depth));
    const double started = os_seconds();
    TRY(evaluate_prompts(&run, asked.depth, asked.prompt_tokens));
    const double prompted = os_seconds();
    TRY(decode(&run, asked.depth + asked.prompt_tokens, asked.new_tokens));
    asked.prompt_seconds = prompted - started;
    asked.decode_seconds = os_seconds() - prompted;
    copy_shared_fields(bench, &asked);
    return SNUG_OK;
}
