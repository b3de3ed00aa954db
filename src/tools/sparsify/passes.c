#include "tools/sparsify/passes.h"

#include "base/progress.h"
#include "base/size.h"
#include "engine/session.h"
#include "os/pages.h"

/* Below this, the neurons that a predictor must keep cost about what it saves. */
#define LEAST_SPARSITY 0.6
/* So many chunks are enough to refuse a model without reading the rest. */
#define TRIAL_CHUNKS 8
#define PROFILING "profiling"

static snug_status make_plan(const Passes *run, const snug_model *model, uint64_t host_bytes,
                             snug_plan **plan, snug_error *error) {
    /* The machine may have less by now than when the work began. */
    snug_machine machine = SNUG_MACHINE_INIT;
    snug_machine_read(&machine);
    snug_plan_options options = SNUG_PLAN_OPTIONS_INIT;
    options.memory_bytes = size_min(run->memory_bytes, machine.budget_bytes);
    options.host_bytes = host_bytes;
    options.context = run->corpus->chunk_tokens;
    options.threads = run->threads;
    options.all_logits = true;
    options.devices = "none";
    return snug_plan_create(model, &options, plan, error);
}

static snug_status open_file(const Passes *run, const char *path, snug_model **model,
                             snug_error *error) {
    snug_model_options options = SNUG_MODEL_OPTIONS_INIT;
    options.memory_bytes = run->memory_bytes;
    os_trim_heap(); /* a model counts all that is resident when it opens */
    const snug_status status = snug_model_open(path, &options, model, error);
    if (status != SNUG_OK) {
        error_prefix(error, "the new file");
    }
    return status;
}

snug_status passes_minimum_bytes(const Passes *run, const snug_model *model, uint64_t host_bytes,
                                 uint64_t *bytes, snug_error *error) {
    snug_plan *plan;
    TRY(make_plan(run, model, host_bytes, &plan, error));
    *bytes = plan->info.minimum_bytes;
    snug_plan_free(plan);
    return SNUG_OK;
}

snug_status passes_file_minimum_bytes(const Passes *run, const char *path, uint64_t *bytes,
                                      snug_error *error) {
    snug_model *model;
    TRY(open_file(run, path, &model, error));
    const snug_status status = passes_minimum_bytes(run, model, 0, bytes, error);
    snug_model_close(model);
    return status;
}

uint32_t passes_loss_count(const Corpus *corpus, CorpusPart part) {
    return corpus_token_count(corpus, part) / corpus->chunk_tokens * (corpus->chunk_tokens - 1);
}

static snug_status score(const Passes *run, snug_session *session, CorpusPart part,
                         const char *step, double *losses, snug_error *error) {
    const Corpus *corpus = run->corpus;
    const uint32_t first = corpus->first_chunk[part],
                   chunks = corpus->first_chunk[part + 1] - first;
    int32_t tokens[CORPUS_MOST_CHUNK_TOKENS];
    for (uint32_t i = 0; i < chunks; i++) {
        TRY(progress_report(run->progress, step, i, chunks, error));
        corpus_copy_chunk(corpus, first + i, tokens);
        TRY(snug_score_with_progress(session, tokens, corpus->chunk_tokens, 1, NULL, losses,
                                     error));
        for (uint32_t k = 1; k < corpus->chunk_tokens; k++, losses++) {
            *losses = -*losses;
        }
    }
    return SNUG_OK;
}

static snug_status require_sparsity(const Recorder *recorder, snug_error *error) {
    const DenseModel *model = recorder->spool->model;
    const double sparsity = recorder_sparsity(recorder);
    if (sparsity >= LEAST_SPARSITY) {
        return SNUG_OK;
    }
    return FAIL(error, SNUG_BAD_MODEL,
                "%s is not sparse enough: on this text only %.1f%% of its neurons are silent, and "
                "below %.0f%% a predictor costs about what it saves. Run it as it is",
                model->checkpoint->path, 100 * sparsity, 100 * LEAST_SPARSITY);
}

static snug_status record_chunks(const Passes *run, snug_session *session, const Recorder *recorder,
                                 snug_error *error) {
    const Corpus *corpus = run->corpus;
    const uint64_t most_rows = size_min(session->plan->plan->output_rows, RECORDER_MOST_TOKENS);
    int32_t tokens[CORPUS_MOST_CHUNK_TOKENS];
    for (uint32_t chunk = 0; chunk < corpus->chunks; chunk++) {
        corpus_copy_chunk(corpus, chunk, tokens);
        session_clear_cache(session);
        PrefillRequest request = {.tokens = tokens, .scored_length = corpus->chunk_tokens};
        while (request.count < corpus->chunk_tokens) {
            TRY(progress_report(run->progress, PROFILING, recorder->tokens, recorder->spool->tokens,
                                error));
            request.outputs = (uint32_t)size_min(most_rows, corpus->chunk_tokens - request.count);
            request.count += request.outputs;
            const float *no_logits;
            TRY(prefill_sequence(session_runtime(session), session_prefixes(session)->sequences,
                                 &request, &no_logits, error));
        }
        if (chunk + 1 == TRIAL_CHUNKS) {
            TRY(require_sparsity(recorder, error));
        }
    }
    return require_sparsity(recorder, error);
}

typedef struct StepStart {
    const snug_progress *progress;
    const char *step;
} StepStart;

static bool show_start(void *user, const char *step, uint64_t done, uint64_t total) {
    (void)step;
    (void)done;
    const StepStart *start = user;
    return progress_report(start->progress, start->step, 0, total, NULL) == SNUG_OK;
}

/* With `recorder`, that comes before the scoring. */
static snug_status run_model(const Passes *run, const snug_model *model, uint64_t host_bytes,
                             Recorder *recorder, CorpusPart part, const char *step, double *losses,
                             snug_error *error) {
    snug_plan *plan;
    TRY(make_plan(run, model, host_bytes, &plan, error));
    snug_session *session;
    /* Loading is shown as the start of the step that it is for. */
    StepStart start = {run->progress, recorder ? PROFILING : step};
    snug_status status =
        snug_session_create(plan, &(snug_progress){show_start, &start}, &session, error);
    if (status == SNUG_OK && recorder) {
        const PassWatcher watcher = recorder_watcher(recorder);
        session_runtime(session)->watcher = &watcher;
        status = record_chunks(run, session, recorder, error);
        session_runtime(session)->watcher = NULL;
    }
    if (status == SNUG_OK) {
        status = score(run, session, part, step, losses, error);
    }
    snug_session_free(session);
    snug_plan_free(plan);
    return status;
}

snug_status passes_profile(const Passes *run, const snug_model *model, uint64_t host_bytes,
                           Recorder *recorder, double *losses, snug_error *error) {
    return run_model(run, model, host_bytes, recorder, PART_HELD_OUT, "scoring the original",
                     losses, error);
}

snug_status passes_score_file(const Passes *run, const char *path, CorpusPart part,
                              const char *step, double *losses, snug_error *error) {
    snug_model *model;
    TRY(open_file(run, path, &model, error));
    const snug_status status = run_model(run, model, 0, NULL, part, step, losses, error);
    snug_model_close(model);
    return status;
}
