#include "tools/sparsify/fit.h"

#include "base/size.h"
#include "tools/sparsify/low_rank.h"
#include "tools/sparsify/training.h"

static uint64_t reading_space(const FitRequest *request) {
    uint64_t most = 0;
    for (uint32_t i = 0; i < request->model->layer_count; i++) {
        const DenseLayer *layer = &request->model->layers[i];
        const ExportTensor *entries[] = {layer->deciding, layer->deciding_bias, layer->gain,
                                         layer->norm_bias};
        for (size_t k = 0; k < COUNT_OF(entries); k++) {
            RowFormat format;
            if (entries[k] && row_format_make(TYPE_F32, entries[k]->columns, 0, &format)) {
                most = size_max(most, recoder_need(entries[k], &format, request->threads));
            }
        }
    }
    return most;
}

static Fitting lay_out(Carving *block, const FitRequest *request) {
    const DenseModel *model = request->model;
    Fitting fitting = {
        .model = model,
        .corpus = request->corpus,
        .spool = request->spool,
        .progress = request->progress,
        .epochs = request->epochs,
        .weights = {.checkpoint = model->checkpoint, .space_bytes = reading_space(request)}};
    const uint64_t longest = size_max(size_max(model->width, model->rank) + 1, model->neurons);
    fitting.cpu = carve_backend(block, request->kernels, request->threads, (uint32_t)longest);
    fitting.weights.space = carve(block, fitting.weights.space_bytes);
    fitting.predictor = carve_predictor(block, model);
    fitting.samples = carve(block, BLOCK_ROWS * sample_bytes(model));
    fitting.stored = carve(block, subject_predictor_bytes(model));
    fitting.space.bytes = size_max(low_rank_space(model), census_space(model));
    if (request->epochs > 0) {
        fitting.space.bytes = size_max(fitting.space.bytes, training_space(model, request->corpus));
    }
    fitting.space.base = carve(block, fitting.space.bytes);
    return fitting;
}

uint64_t fit_bytes(const FitRequest *request) {
    Carving block = {0};
    lay_out(&block, request);
    return ledger_cost(size_max(block.bytes, LEDGER_PAGED_BYTES));
}

/* Puts the fit in the spool if it keeps fewer neurons than `*least_kept` at the wanted recall. */
static snug_status keep_if_better(const Fitting *fitting, double recall, double *least_kept,
                                  Census *scratch, snug_error *error) {
    if (!predictor_store(fitting)) {
        return SNUG_OK;
    }
    TRY(census_take(fitting, PART_TUNING, scratch, error));
    const double kept = census_kept(scratch, census_cut(scratch, recall));
    if (kept >= *least_kept) {
        return SNUG_OK;
    }
    *least_kept = kept;
    return spool_put_predictor(fitting->spool, fitting->layer, fitting->stored, error);
}

static snug_status fit_layer(Fitting *fitting, double recall, Census *tuning, Census *held_out,
                             snug_error *error) {
    double least_kept = 2;
    TRY(low_rank_fit(fitting, error));
    TRY(keep_if_better(fitting, recall, &least_kept, held_out, error));
    /* On a short text, training can do more harm than good. */
    if (fitting->epochs > 0) {
        TRY(training_run(fitting, error));
        TRY(keep_if_better(fitting, recall, &least_kept, held_out, error));
    }
    if (least_kept > 1) {
        return FAIL(error, SNUG_BAD_MODEL,
                    "layer %u of %s has values so extreme that no predictor can hold them; if the "
                    "checkpoint is damaged, download it again",
                    fitting->layer, fitting->model->checkpoint->path);
    }
    TRY(spool_get_predictor(fitting->spool, fitting->layer, fitting->stored, error));
    TRY(census_take(fitting, PART_TUNING, held_out, error));
    census_add(tuning, held_out);
    return census_take(fitting, PART_HELD_OUT, held_out, error);
}

snug_status fit_layers(Ledger *ledger, Pool *pool, const FitRequest *request, Census *tuning,
                       Census *held_out, snug_error *error) {
    Carving block = {0};
    lay_out(&block, request);
    block = (Carving){.base = ledger_alloc(ledger, size_max(block.bytes, LEDGER_PAGED_BYTES))};
    if (!block.base) {
        return FAIL_MEMORY(ledger, "fitting a predictor", error);
    }
    Fitting fitting = lay_out(&block, request);
    fitting.cpu.pool = fitting.weights.pool = pool;
    fitting.weights.ledger = ledger;
    snug_status status = SNUG_OK;
    for (; status == SNUG_OK && fitting.layer < request->model->layer_count; fitting.layer++) {
        fitting.counts = request->counts + (uint64_t)fitting.layer * request->model->neurons;
        status = fit_layer(&fitting, request->recall, tuning, &held_out[fitting.layer], error);
    }
    ledger_free(block.base);
    return status;
}
