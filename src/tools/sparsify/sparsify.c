/* Gives a ReLU model predictors, in five steps: profile, fit, write, tune the threshold, measure.
 * Each step has the whole budget, and frees it for the next. The reported figures come from running
 * the new file before it gets its name. */
#include "base/error.h"
#include "base/size.h"
#include "base/sized_struct.h"
#include "engine/generation/prefill.h"
#include "engine/machine.h"
#include "engine/model.h"
#include "engine/session.h"
#include "format/torch/firing_counts.h"
#include "os/pages.h"
#include "tools/sparsify/powerinfer_file.h"
#include "tools/sparsify/predictor.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

/* This covers the code, stack and heap pages that no ledger counts, and the rounding with which a
 * model measures the process. */
#define UNCOUNTED_BYTES (8 * MIB)
#define POOL_BYTES (256 * KIB)
/* Writing the header may use this much even if the budget has less left, so that planning can go on
 * and say how much is needed. */
#define MIN_HEADER_BYTES (4 * MIB)
#define MAX_EPOCHS 1000
/* For safety on other text, tuning misses only this share of the firings that `recall` allows. */
#define MISS_MARGIN 0.8
#define MAX_TRIALS 8
/* This many chunks are enough to refuse a model that is not sparse, without running the rest. */
#define TRIAL_CHUNKS 8
#define PROFILING "profiling"

typedef struct Sparsifier {
    Ledger ledger;
    const snug_model *source;
    snug_sparsify_options options;
    uint64_t caller_bytes; /* the size of the caller's tokens */
    DenseModel model;
    Corpus corpus;
    uint64_t memory_bytes;
    Fitting fit;
    SampleStore store;
    PowerinferFile file;
    char unnamed_path[OS_PATH_BYTES]; /* opens the new file before it has a name */
    PendingFiringCounts statistics;

    Profiler profiler;
    ScoreHistogram *histograms; /* one for each layer's test split, then `validation` */
    ScoreHistogram *validation; /* the scores of all layers on the validation split */
    uint32_t loss_count; /* the validation or test split's tokens, less the first of each chunk */
    double *losses, *dense_losses;
    snug_sparsification result;
} Sparsifier;

static snug_status check_options(const snug_model *model, const char *output,
                                 const snug_sparsify_options *options, snug_error *error) {
    if (!model || !model->graph || !model_is_local(model) || !output || !output[0]) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "sparsifying needs a model with its weights, and the path of a new file");
    }
    if (!(options->recall > 0 && options->recall <= 1) || !(options->perplexity_change > 0) ||
        options->epochs > MAX_EPOCHS) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "sparsifying needs a recall above 0 and up to 1, a change in perplexity above "
                    "0, and at most %d epochs",
                    MAX_EPOCHS);
    }
    return SNUG_OK;
}

/* ---- Running a model over the text ---- */

static snug_status make_plan(const Sparsifier *sparsifier, const snug_model *model,
                             snug_plan **plan, snug_error *error) {
    /* The machine may have less free memory by now than when sparsifying began. */
    const snug_machine machine = machine_read(0);
    snug_plan_options options = SNUG_PLAN_OPTIONS_INIT;
    options.memory_bytes = size_min(sparsifier->memory_bytes, machine.budget_bytes);
    /* The source model was opened before this memory was taken, so its plan must be told. The
     * output file is opened later, and measures this memory as a part of the process. */
    const uint64_t taken = sparsifier->caller_bytes + sparsifier->ledger.used + UNCOUNTED_BYTES;
    options.host_bytes = model == sparsifier->source ? taken : 0;
    options.context = sparsifier->corpus.chunk_tokens;
    options.threads = sparsifier->fit.threads;
    options.all_logits = true;
    options.devices = "none";
    return snug_plan_create(model, &options, plan, error);
}

/* Opens the output file as a model, before it has been given its name. */
static snug_status open_output(const Sparsifier *sparsifier, snug_model **model,
                               snug_error *error) {
    snug_model_options options = SNUG_MODEL_OPTIONS_INIT;
    options.memory_bytes = sparsifier->memory_bytes;
    os_trim_heap(); /* opening a model charges all resident memory to its budget */
    const snug_status status = snug_model_open(sparsifier->unnamed_path, &options, model, error);
    if (status != SNUG_OK) {
        error_prefix(error, "the new file");
    }
    return status;
}

static snug_status plan_minimum_bytes(const Sparsifier *sparsifier, const snug_model *model,
                                      uint64_t *bytes, snug_error *error) {
    snug_plan *plan;
    TRY(make_plan(sparsifier, model, &plan, error));
    *bytes = plan->info.minimum_bytes;
    snug_plan_free(plan);
    return SNUG_OK;
}

/* Fills `losses` with −ln P of each token of a split. `step` names the work in progress reports. */
static snug_status score(const Sparsifier *sparsifier, snug_session *session, CorpusSplit split,
                         const char *step, snug_error *error) {
    const Corpus *corpus = &sparsifier->corpus;
    const uint32_t first = corpus->first_chunk[split];
    const uint32_t chunks = corpus->first_chunk[split + 1] - first;
    double *losses = sparsifier->losses;
    int32_t tokens[CORPUS_MAX_CHUNK_TOKENS];
    for (uint32_t i = 0; i < chunks; i++) {
        TRY(progress_report(&sparsifier->options.progress, step, i, chunks, error));
        corpus_copy_chunk(corpus, first + i, tokens);
        TRY(snug_score_with_progress(session, tokens, corpus->chunk_tokens, 1, NULL, losses,
                                     error));
        for (uint32_t k = 1; k < corpus->chunk_tokens; k++, losses++) {
            *losses = -*losses;
        }
    }
    return SNUG_OK;
}

static snug_status record_chunks(const Sparsifier *sparsifier, snug_session *session,
                                 const Profiler *profiler, snug_error *error) {
    const Corpus *corpus = &sparsifier->corpus;
    const uint64_t max_rows = size_min(session->plan->plan->output_rows, PROFILER_MAX_TOKENS);
    int32_t tokens[CORPUS_MAX_CHUNK_TOKENS];
    for (uint32_t chunk = 0; chunk < corpus->chunks; chunk++) {
        corpus_copy_chunk(corpus, chunk, tokens);
        session_clear_cache(session);
        PrefillRequest request = {.tokens = tokens, .scored_length = corpus->chunk_tokens};
        while (request.count < corpus->chunk_tokens) {
            TRY(progress_report(&sparsifier->options.progress, PROFILING, profiler->tokens,
                                profiler->store->tokens, error));
            request.outputs = (uint32_t)size_min(max_rows, corpus->chunk_tokens - request.count);
            request.count += request.outputs;
            const float *no_logits;
            TRY(prefill_sequence(session_runtime(session), session_prefixes(session)->sequences,
                                 &request, &no_logits, error));
        }
        if (chunk + 1 == TRIAL_CHUNKS) {
            TRY(profiler_require_sparsity(profiler, error));
        }
    }
    return profiler_require_sparsity(profiler, error);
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

/* Loads a model and scores a split. With a `profiler`, it first records samples of every chunk. */
static snug_status run_model(const Sparsifier *sparsifier, const snug_model *model,
                             Profiler *profiler, CorpusSplit split, const char *step,
                             snug_error *error) {
    snug_plan *plan;
    TRY(make_plan(sparsifier, model, &plan, error));
    snug_session *session;
    /* Loading the model is reported as the start of the step that needs the model. */
    StepStart start = {&sparsifier->options.progress, profiler ? PROFILING : step};
    snug_status status =
        snug_session_create(plan, &(snug_progress){show_start, &start}, &session, error);
    if (status == SNUG_OK && profiler) {
        /* A watched pass stops after the last layer's ReLU, and gives no logits. */
        const PassWatcher watcher = {
            .see = profiler_see, .user = profiler, .op_count = sparsifier->model.op_count};
        session_runtime(session)->watcher = &watcher;
        status = record_chunks(sparsifier, session, profiler, error);
        session_runtime(session)->watcher = NULL;
    }
    if (status == SNUG_OK) {
        status = score(sparsifier, session, split, step, error);
    }
    snug_session_free(session);
    snug_plan_free(plan);
    return status;
}

/* ---- Planning ---- */

static snug_status allocate(Sparsifier *sparsifier, snug_error *error) {
    const DenseModel *model = &sparsifier->model;
    Ledger *ledger = &sparsifier->ledger;
    const uint32_t tokens = corpus_token_count(&sparsifier->corpus, SPLIT_TEST);
    sparsifier->loss_count = tokens - tokens / sparsifier->corpus.chunk_tokens;
    const uint64_t loss_bytes = sparsifier->loss_count * sizeof(double);
    sparsifier->profiler = (Profiler){
        .store = &sparsifier->store,
        .samples = ledger_alloc(ledger, PROFILER_MAX_TOKENS * sample_bytes(model)),
        .counts = ledger_alloc(ledger, sizeof(int32_t) * model->layer_count * model->neurons)};
    sparsifier->fit.counts = sparsifier->profiler.counts;
    sparsifier->histograms =
        ledger_alloc(ledger, (model->layer_count + 1) * sizeof *sparsifier->histograms);
    sparsifier->losses = ledger_alloc(ledger, loss_bytes);
    sparsifier->dense_losses = ledger_alloc(ledger, loss_bytes);
    if (!sparsifier->profiler.samples || !sparsifier->profiler.counts || !sparsifier->histograms ||
        !sparsifier->losses || !sparsifier->dense_losses) {
        return FAIL_MEMORY(ledger, "the profile", error);
    }
    sparsifier->validation = &sparsifier->histograms[model->layer_count];
    return SNUG_OK;
}

/* Fails now if any step would not fit the budget. Otherwise limits the ledger to the part of the
 * budget that the rest of the process does not hold. */
static snug_status plan_steps(Sparsifier *sparsifier, snug_error *error) {
    const uint64_t budget = sparsifier->memory_bytes;
    const snug_model *source = sparsifier->source;
    const uint32_t threads = sparsifier->fit.threads;
    uint64_t profiling, scoring;
    TRY(plan_minimum_bytes(sparsifier, source, &profiling, error));
    snug_model *sparse;
    TRY(open_output(sparsifier, &sparse, error));
    const snug_status status = plan_minimum_bytes(sparsifier, sparse, &scoring, error);
    snug_model_close(sparse);
    TRY(status);
    scoring += sparsifier->ledger.used + UNCOUNTED_BYTES;
    const uint64_t outside = source->process_bytes + source->ledger->used +
                             sparsifier->caller_bytes + UNCOUNTED_BYTES +
                             (uint64_t)threads * POOL_STACK_BYTES;
    const uint64_t held = outside + sparsifier->ledger.used + POOL_BYTES;
    const uint64_t fitting_need = size_add(held + POOL_BYTES, fit_bytes(&sparsifier->fit));
    const uint64_t writing = held + powerinfer_file_min_bytes(&sparsifier->model, threads);
    const uint64_t largest_step =
        size_max(size_max(profiling, scoring), size_max(fitting_need, writing));
    const uint64_t need = sparsifier->result.minimum_bytes =
        size_max(largest_step, outside + sparsifier->ledger.peak);
    if (need > budget) {
        /* A model measures the process in steps of 4 MiB, so the next run may need 4 MiB more. */
        return FAIL(error, SNUG_NO_FIT,
                    "sparsifying needs %s, but the budget is %s; use --mem %" PRIu64 "M or more%s",
                    size_format(need).text, size_format(budget).text, size_div_up(need, MIB) + 4,
                    need == fitting_need ? ", or a lower --predictor-rank, which saves some" : "");
    }
    sparsifier->ledger.limit = budget - outside;
    return SNUG_OK;
}

static snug_status prepare(Sparsifier *sparsifier, const int32_t *tokens, size_t count,
                           const char *output, snug_error *error) {
    const snug_model *source = sparsifier->source;
    const snug_sparsify_options *options = &sparsifier->options;
    const snug_machine machine = machine_read(0);
    const uint64_t budget =
        size_min(options->memory_bytes ? options->memory_bytes : SIZE_HUGE, machine.budget_bytes);
    const uint32_t threads =
        (uint32_t)size_min(options->threads ? options->threads : machine.threads, POOL_MAX_THREADS);
    ledger_init(
        &sparsifier->ledger,
        size_max(size_sub(budget, os_resident_bytes() + UNCOUNTED_BYTES), MIN_HEADER_BYTES));
    sparsifier->caller_bytes = count * sizeof *tokens;
    sparsifier->fit = (Fitting){.model = &sparsifier->model,
                                .corpus = &sparsifier->corpus,
                                .store = &sparsifier->store,
                                .progress = &options->progress,
                                .threads = threads,
                                .epochs = options->epochs,
                                .recall = options->recall};
    sparsifier->file.model = &sparsifier->model;

    TRY(dense_model_init(&sparsifier->ledger, source->checkpoint, source->graph, options->type,
                         options->rank, &sparsifier->model, error));
    TRY(check_token_ids(source->graph, tokens, count, error));
    TRY(corpus_cut(tokens, count, source->special.bos, sparsifier->model.context, options->chunks,
                   &sparsifier->corpus, error));
    TRY(gguf_writer_open(&sparsifier->ledger, output, &sparsifier->file.writer, error));
    TRY(powerinfer_file_start(&sparsifier->ledger, &sparsifier->file, error));
    os_output_temporary_path(&sparsifier->file.writer->target, sparsifier->unnamed_path);
    /* These buffers stay untouched until plan_steps has said whether they fit. */
    sparsifier->ledger.limit = SIZE_HUGE;
    TRY(allocate(sparsifier, error));
    TRY(sample_store_open(&sparsifier->store, output, &sparsifier->model,
                          sparsifier->corpus.chunks * sparsifier->corpus.chunk_tokens,
                          sparsifier->file.file_bytes, error));
    sparsifier->memory_bytes =
        size_min(budget, size_sub(machine.budget_bytes, sparsifier->store.tmpfs_bytes));
    return plan_steps(sparsifier, error);
}

/* ---- Fitting and writing ---- */

static snug_status fit_and_write(Sparsifier *sparsifier, snug_error *error) {
    os_trim_heap();
    Pool *pool;
    TRY(pool_create(&sparsifier->ledger, sparsifier->fit.threads, &pool, error));
    snug_status status = fit_layers(&sparsifier->ledger, pool, &sparsifier->fit,
                                    sparsifier->validation, sparsifier->histograms, error);
    if (status == SNUG_OK) {
        status = powerinfer_file_fill(&sparsifier->ledger, pool, &sparsifier->file,
                                      &sparsifier->store, &sparsifier->options.progress, error);
    }
    pool_destroy(pool);
    sample_store_close(&sparsifier->store);
    return status;
}

/* ---- Tuning and measuring ---- */

static snug_status score_at(const Sparsifier *sparsifier, uint32_t cut, CorpusSplit split,
                            const char *step, snug_error *error) {
    const PowerinferFile *file = &sparsifier->file;
    const float threshold = histogram_threshold(cut);
    gguf_writer_overwrite(file->writer, file->threshold_offset, &threshold, sizeof threshold);
    TRY(file->writer->status);
    snug_model *sparse;
    TRY(open_output(sparsifier, &sparse, error));
    const snug_status status = run_model(sparsifier, sparse, NULL, split, step, error);
    snug_model_close(sparse);
    return status;
}

static double held_out_perplexity(const Sparsifier *sparsifier) {
    double sum = 0;
    for (uint32_t i = 0; i < sparsifier->loss_count; i++) {
        sum += sparsifier->losses[i];
    }
    return exp(sum / sparsifier->loss_count);
}

/* Returns the mean rise in loss on the validation split, plus three standard errors. Other text has
 * a sampling error of its own, so this is about two standard errors of the difference. */
static double loss_rise_bound(const Sparsifier *sparsifier) {
    const uint32_t count = sparsifier->loss_count;
    double sum = 0, squares = 0;
    for (uint32_t i = 0; i < count; i++) {
        const double rise = sparsifier->losses[i] - sparsifier->dense_losses[i];
        sum += rise;
        squares += rise * rise;
    }
    return (sum + 3 * sqrt(fmax(squares - sum * sum / count, 0))) / count;
}

/* Chooses the threshold. Scores are log odds in every layer, so one threshold for all layers keeps
 * the fewest neurons for a given recall. The threshold starts where the recall target holds, and
 * falls until the perplexity target holds too. */
static snug_status tune(Sparsifier *sparsifier, uint32_t *cut, snug_error *error) {
    const double allowed = log1p((double)sparsifier->options.perplexity_change);
    double missed = (1 - sparsifier->options.recall) * MISS_MARGIN;
    TRY(score_at(sparsifier, 0, SPLIT_VALIDATION, "scoring with every neuron", error));
    memcpy(sparsifier->dense_losses, sparsifier->losses, sparsifier->loss_count * sizeof(double));
    for (int trial = 0; trial < MAX_TRIALS; trial++) {
        *cut = histogram_cut(sparsifier->validation, 1 - missed);
        char step[64];
        snprintf(step, sizeof step, "trying a recall of %.1f%%", 100 * (1 - missed));
        TRY(score_at(sparsifier, *cut, SPLIT_VALIDATION, step, error));
        const double rise = loss_rise_bound(sparsifier);
        if (rise <= allowed) {
            break;
        }
        missed *= fmax(0.3, fmin(0.8, allowed / rise));
    }
    return SNUG_OK;
}

static snug_status measure(Sparsifier *sparsifier, uint32_t cut, snug_error *error) {
    const DenseModel *model = &sparsifier->model;
    snug_sparsification *result = &sparsifier->result;
    ScoreHistogram *test = sparsifier->histograms;
    TRY(score_at(sparsifier, 0, SPLIT_TEST, "scoring with every neuron", error));
    result->dense_perplexity = held_out_perplexity(sparsifier);
    TRY(score_at(sparsifier, cut, SPLIT_TEST, "scoring with the predictors", error));
    result->perplexity = held_out_perplexity(sparsifier);

    result->lowest_recall = histogram_recall(test, cut);
    for (uint32_t layer = 1; layer < model->layer_count; layer++) {
        result->lowest_recall = fmin(result->lowest_recall, histogram_recall(&test[layer], cut));
        histogram_add(test, &test[layer]);
    }
    result->recall = histogram_recall(test, cut);
    result->kept = histogram_kept(test, cut);
    result->sparsity = histogram_sparsity(test);
    result->predictor_share = predictor_share(model);
    result->threshold = histogram_threshold(cut);
    result->type = model->mix->name;
    result->caveat = sparsifier->file.caveat;
    result->file_bytes = sparsifier->file.file_bytes;
    result->rank = model->rank;
    result->fitted_tokens = corpus_token_count(&sparsifier->corpus, SPLIT_TRAINING);
    result->held_out_tokens = corpus_token_count(&sparsifier->corpus, SPLIT_TEST);
    return SNUG_OK;
}

static snug_status publish(Sparsifier *sparsifier, snug_error *error) {
    const char *folder = sparsifier->file.writer->target.folder;
    if (firing_counts_exist(folder)) {
        return gguf_writer_finish(sparsifier->file.writer);
    }
    TRY(firing_counts_write(folder, sparsifier->profiler.counts, sparsifier->model.layer_count,
                            sparsifier->model.neurons, &sparsifier->statistics, error));
    TRY(gguf_writer_finish(sparsifier->file.writer));
    sparsifier->result.wrote_statistics = firing_counts_publish(folder, &sparsifier->statistics);
    return SNUG_OK;
}

static snug_status run_steps(Sparsifier *sparsifier, const int32_t *tokens, size_t count,
                             const char *output, snug_error *error) {
    TRY(prepare(sparsifier, tokens, count, output, error));
    TRY(run_model(sparsifier, sparsifier->source, &sparsifier->profiler, SPLIT_TEST,
                  "scoring the original", error));
    sparsifier->result.source_perplexity = held_out_perplexity(sparsifier);
    TRY(fit_and_write(sparsifier, error));
    uint32_t cut;
    TRY(tune(sparsifier, &cut, error));
    TRY(measure(sparsifier, cut, error));
    return publish(sparsifier, error);
}

static void release(Sparsifier *sparsifier) {
    firing_counts_discard(&sparsifier->statistics);
    sample_store_close(&sparsifier->store);
    gguf_writer_close(sparsifier->file.writer);
    ledger_free(sparsifier->profiler.samples);
    ledger_free(sparsifier->profiler.counts);
    ledger_free(sparsifier->histograms);
    ledger_free(sparsifier->losses);
    ledger_free(sparsifier->dense_losses);
    model_export_free(sparsifier->model.contents);
}

snug_status snug_sparsify(const snug_model *model, const int32_t *tokens, size_t count,
                          const char *output, const snug_sparsify_options *options,
                          snug_sparsification *result, snug_error *error) {
    Sparsifier sparsifier = {
        .source = model, .options = SNUG_SPARSIFY_OPTIONS_INIT, .result = SNUG_SPARSIFICATION_INIT};
    sized_struct_copy(&sparsifier.options, options);
    TRY(check_options(model, output, &sparsifier.options, error));
    TRY(unfinished_download_check(model->checkpoint, model->graph, error));
    const snug_status status = run_steps(&sparsifier, tokens, count, output, error);
    release(&sparsifier);
    if (status == SNUG_OK) {
        sized_struct_copy(result, &sparsifier.result);
    }
    return status;
}
