/* Profile, fit, write, tune, measure. Each step has the whole budget, and frees it for the next.
 * The new file is run before it has a name, so the figures are its own. */
#include "base/size.h"
#include "base/sized_struct.h"
#include "engine/generation/prefill.h"
#include "engine/model.h"
#include "engine/unfinished_download.h"
#include "os/pages.h"
#include "tools/sparsify/fit.h"
#include "tools/sparsify/passes.h"
#include "tools/sparsify/powerinfer_file.h"
#include "tools/sparsify/statistics.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

/* Code, stack and heap that the work will touch, and the rounding of what a model measures. */
#define UNCOUNTED_BYTES (8 * MIB)
#define POOL_BYTES (256 * KIB)
/* The header is written within the budget, unless that has less left than this. */
#define LEAST_HEADER_BYTES (4 * MIB)
#define MOST_EPOCHS 1000
/* Tuning aims at this share of the misses that are allowed, since other text differs a little. */
#define MISS_MARGIN 0.8
#define MOST_TRIALS 8

typedef struct Sparsifying {
    Ledger ledger;
    const snug_model *source;
    snug_sparsify_options options;
    uint64_t caller_bytes;
    DenseModel model;
    Corpus corpus;
    Passes run;
    FitRequest fit;
    Spool spool;
    PowerinferFile target;
    char draft_path[OS_PATH_BYTES]; /* by which the unnamed file can be opened */
    StatisticsDraft statistics;

    Recorder recorder;
    Census *censuses;              /* held out, for each layer; then for tuning, over all layers */
    double *losses, *dense_losses; /* of one part's tokens */
    snug_sparsification made;
} Sparsifying;

static snug_status check_options(const snug_model *model, const char *output,
                                 const snug_sparsify_options *options, snug_error *error) {
    if (!model || !model->graph || !model_is_local(model) || !output || !output[0]) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "sparsifying needs a model with its weights, and the path of a new file");
    }
    if (!(options->recall > 0 && options->recall <= 1) || !(options->perplexity_change > 0) ||
        options->epochs > MOST_EPOCHS) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "sparsifying needs a recall above 0 and up to 1, a change in perplexity above "
                    "0, and at most %d epochs",
                    MOST_EPOCHS);
    }
    return SNUG_OK;
}

/* ---- Planning ---- */

static snug_status allocate(Sparsifying *job, snug_error *error) {
    const DenseModel *model = &job->model;
    Ledger *ledger = &job->ledger;
    const uint64_t loss_bytes = passes_loss_count(&job->corpus, PART_TUNING) * sizeof(double);
    job->recorder = (Recorder){
        .spool = &job->spool,
        .samples = ledger_alloc(ledger, RECORDER_MOST_TOKENS * sample_bytes(model)),
        .counts = ledger_alloc(ledger, sizeof(int32_t) * model->layer_count * model->neurons)};
    job->fit.counts = job->recorder.counts;
    job->censuses = ledger_alloc(ledger, (model->layer_count + 1) * sizeof *job->censuses);
    job->losses = ledger_alloc(ledger, loss_bytes);
    job->dense_losses = ledger_alloc(ledger, loss_bytes);
    if (!job->recorder.samples || !job->recorder.counts || !job->censuses || !job->losses ||
        !job->dense_losses) {
        return FAIL_MEMORY(ledger, "the profile", error);
    }
    return SNUG_OK;
}

static uint64_t host_bytes(const Sparsifying *job) {
    return job->caller_bytes + job->ledger.used + UNCOUNTED_BYTES;
}

static snug_status refuse_budget(const Sparsifying *job, uint64_t budget, bool fitting_binds,
                                 snug_error *error) {
    const uint64_t need = job->made.minimum_bytes;
    /* A model measures the process in steps of 4 MiB, so the next run may need one more. */
    return FAIL(error, SNUG_NO_FIT,
                "sparsifying needs %s, but the budget is %s; use --mem %" PRIu64 "M or more%s",
                size_format(need).text, size_format(budget).text, size_div_up(need, MIB) + 4,
                fitting_binds ? ", or a lower --predictor-rank, which saves some" : "");
}

/* Refuses now if any step would not fit, and leaves the ledger what the process does not hold. */
static snug_status plan_steps(Sparsifying *job, uint64_t budget, snug_error *error) {
    const snug_model *source = job->source;
    const uint32_t threads = job->run.threads;
    uint64_t profiling, scoring;
    TRY(passes_minimum_bytes(&job->run, source, host_bytes(job), &profiling, error));
    TRY(passes_file_minimum_bytes(&job->run, job->draft_path, &scoring, error));
    scoring += job->ledger.used + UNCOUNTED_BYTES;
    const uint64_t outside = source->process_bytes + source->ledger->used + job->caller_bytes +
                             UNCOUNTED_BYTES + (uint64_t)threads * POOL_STACK_BYTES;
    const uint64_t held = outside + job->ledger.used + POOL_BYTES;
    const uint64_t fitting_need = size_add(held + POOL_BYTES, fit_bytes(&job->fit));
    const uint64_t writing = held + powerinfer_file_least_bytes(&job->model, threads);
    job->made.minimum_bytes =
        size_max(size_max(profiling, scoring), size_max(fitting_need, writing));
    job->made.minimum_bytes = size_max(job->made.minimum_bytes, outside + job->ledger.peak);
    if (job->made.minimum_bytes > budget) {
        return refuse_budget(job, budget, job->made.minimum_bytes == fitting_need, error);
    }
    job->ledger.limit = budget - outside;
    return SNUG_OK;
}

static snug_status prepare(Sparsifying *job, const int32_t *tokens, size_t count,
                           const char *output, snug_error *error) {
    const snug_model *source = job->source;
    const snug_sparsify_options *options = &job->options;
    snug_machine machine = SNUG_MACHINE_INIT;
    snug_machine_read(&machine);
    const uint64_t budget =
        size_min(options->memory_bytes ? options->memory_bytes : SIZE_HUGE, machine.budget_bytes);
    const uint32_t threads =
        (uint32_t)size_min(options->threads ? options->threads : machine.threads, POOL_MAX_THREADS);
    ledger_init(&job->ledger, size_max(size_sub(budget, os_resident_bytes() + UNCOUNTED_BYTES),
                                       LEAST_HEADER_BYTES));
    job->caller_bytes = count * sizeof *tokens;
    job->run = (Passes){&job->corpus, &options->progress, budget, threads};
    job->fit = (FitRequest){.model = &job->model,
                            .corpus = &job->corpus,
                            .spool = &job->spool,
                            .kernels = cpu_kernels_find(NULL),
                            .progress = &options->progress,
                            .threads = threads,
                            .epochs = options->epochs,
                            .recall = options->recall};
    job->target.model = &job->model;

    TRY(subject_find(&job->ledger, source->checkpoint, source->graph, options->type, options->rank,
                     &job->model, error));
    TRY(check_token_ids(source->graph, tokens, count, error));
    TRY(corpus_cut(tokens, count, source->special.bos, job->model.context, options->chunks,
                   &job->corpus, error));
    TRY(gguf_writer_open(&job->ledger, output, &job->target.writer, error));
    TRY(powerinfer_file_start(&job->ledger, &job->target, error));
    output_file_draft_path(&job->target.writer->target, job->draft_path);
    /* These buffers stay untouched until plan_steps has said whether they fit. */
    job->ledger.limit = SIZE_HUGE;
    TRY(allocate(job, error));
    TRY(spool_open(&job->spool, output, &job->model, job->corpus.chunks * job->corpus.chunk_tokens,
                   job->target.file_bytes, error));
    job->run.memory_bytes =
        size_min(budget, size_sub(machine.budget_bytes, job->spool.tmpfs_bytes));
    return plan_steps(job, job->run.memory_bytes, error);
}

/* ---- Fitting and writing ---- */

static Census *tuning_census(const Sparsifying *job) {
    return &job->censuses[job->model.layer_count];
}

static snug_status fit_and_write(Sparsifying *job, snug_error *error) {
    os_trim_heap();
    Pool *pool;
    TRY(pool_create(&job->ledger, job->run.threads, &pool, error));
    snug_status status =
        fit_layers(&job->ledger, pool, &job->fit, tuning_census(job), job->censuses, error);
    if (status == SNUG_OK) {
        status = powerinfer_file_fill(&job->ledger, pool, &job->target, &job->spool,
                                      job->run.progress, error);
    }
    pool_destroy(pool);
    spool_close(&job->spool);
    return status;
}

/* ---- Tuning and measuring ---- */

static snug_status score_at(const Sparsifying *job, uint32_t cut, CorpusPart part, const char *step,
                            double *losses, snug_error *error) {
    TRY(powerinfer_file_set_threshold(&job->target, census_threshold(cut)));
    return passes_score_file(&job->run, job->draft_path, part, step, losses, error);
}

static double held_out_perplexity(const Sparsifying *job) {
    const uint32_t count = passes_loss_count(&job->corpus, PART_HELD_OUT);
    double sum = 0;
    for (uint32_t i = 0; i < count; i++) {
        sum += job->losses[i];
    }
    return exp(sum / count);
}

/* The mean rise in the tuning text's loss, plus three standard errors. Other text has an error of
 * its own, so that is about two of the difference. */
static double likely_most_rise(const Sparsifying *job) {
    const uint32_t count = passes_loss_count(&job->corpus, PART_TUNING);
    double sum = 0, squares = 0;
    for (uint32_t i = 0; i < count; i++) {
        const double rise = job->losses[i] - job->dense_losses[i];
        sum += rise;
        squares += rise * rise;
    }
    return (sum + 3 * sqrt(fmax(squares - sum * sum / count, 0))) / count;
}

/* Scores are log odds in every layer, so one threshold keeps the fewest neurons for its recall. It
 * starts where the recall holds, and falls until the perplexity does. */
static snug_status tune(Sparsifying *job, uint32_t *cut, snug_error *error) {
    const double allowed = log1p((double)job->options.perplexity_change);
    double missed = (1 - job->options.recall) * MISS_MARGIN;
    TRY(score_at(job, 0, PART_TUNING, "scoring with every neuron", job->dense_losses, error));
    for (int trial = 0; trial < MOST_TRIALS; trial++) {
        *cut = census_cut(tuning_census(job), 1 - missed);
        char step[64];
        snprintf(step, sizeof step, "trying a recall of %.1f%%", 100 * (1 - missed));
        TRY(score_at(job, *cut, PART_TUNING, step, job->losses, error));
        const double rise = likely_most_rise(job);
        if (rise <= allowed) {
            break;
        }
        missed *= fmax(0.3, fmin(0.8, allowed / rise));
    }
    return SNUG_OK;
}

static snug_status measure(Sparsifying *job, uint32_t cut, snug_error *error) {
    const DenseModel *model = &job->model;
    snug_sparsification *made = &job->made;
    TRY(score_at(job, 0, PART_HELD_OUT, "scoring with every neuron", job->losses, error));
    made->dense_perplexity = held_out_perplexity(job);
    TRY(score_at(job, cut, PART_HELD_OUT, "scoring with the predictors", job->losses, error));
    made->perplexity = held_out_perplexity(job);

    made->lowest_recall = census_recall(&job->censuses[0], cut);
    for (uint32_t layer = 1; layer < model->layer_count; layer++) {
        made->lowest_recall = fmin(made->lowest_recall, census_recall(&job->censuses[layer], cut));
        census_add(&job->censuses[0], &job->censuses[layer]);
    }
    made->recall = census_recall(&job->censuses[0], cut);
    made->kept = census_kept(&job->censuses[0], cut);
    made->sparsity = census_sparsity(&job->censuses[0]);
    made->predictor_share = subject_predictor_share(model);
    made->threshold = census_threshold(cut);
    made->type = model->mix->name;
    made->caveat = job->target.caveat;
    made->file_bytes = job->target.file_bytes;
    made->rank = model->rank;
    made->fitted_tokens = corpus_token_count(&job->corpus, PART_FITTING);
    made->held_out_tokens = corpus_token_count(&job->corpus, PART_HELD_OUT);
    return SNUG_OK;
}

static snug_status publish(Sparsifying *job, snug_error *error) {
    const char *place = job->target.writer->target.folder;
    if (statistics_exist(place)) {
        return gguf_writer_finish(job->target.writer);
    }
    TRY(statistics_write(place, job->recorder.counts, job->model.layer_count, job->model.neurons,
                         &job->statistics, error));
    TRY(gguf_writer_finish(job->target.writer));
    job->made.wrote_statistics = statistics_publish(place, &job->statistics);
    return SNUG_OK;
}

static snug_status run_steps(Sparsifying *job, snug_error *error) {
    TRY(passes_profile(&job->run, job->source, host_bytes(job), &job->recorder, job->losses,
                       error));
    job->made.source_perplexity = held_out_perplexity(job);
    TRY(fit_and_write(job, error));
    uint32_t cut;
    TRY(tune(job, &cut, error));
    TRY(measure(job, cut, error));
    return publish(job, error);
}

static void release(Sparsifying *job) {
    statistics_discard(&job->statistics);
    spool_close(&job->spool);
    gguf_writer_close(job->target.writer);
    ledger_free(job->recorder.samples);
    ledger_free(job->recorder.counts);
    ledger_free(job->censuses);
    ledger_free(job->losses);
    ledger_free(job->dense_losses);
    subject_release(&job->model);
}

snug_status snug_sparsify(const snug_model *model, const int32_t *tokens, size_t count,
                          const char *output, const snug_sparsify_options *options,
                          snug_sparsification *result, snug_error *error) {
    Sparsifying job = {
        .source = model, .options = SNUG_SPARSIFY_OPTIONS_INIT, .made = SNUG_SPARSIFICATION_INIT};
    copy_shared_fields(&job.options, options);
    TRY(check_options(model, output, &job.options, error));
    TRY(unfinished_download_check(model->checkpoint, model->graph, error));
    snug_status status = prepare(&job, tokens, count, output, error);
    if (status == SNUG_OK) {
        status = run_steps(&job, error);
    }
    release(&job);
    if (status == SNUG_OK) {
        copy_shared_fields(result, &job.made);
    }
    return status;
}
