#include "tools/sparsify/fit.h"

#include "base/size.h"
#include "tools/sparsify/low_rank.h"
#include "tools/sparsify/training.h"

static uint64_t reading_space(const fit_request *request) {
    uint64_t most = 0;
    for (uint32_t i = 0; i < request->model->layer_count; i++) {
        const subject_layer *layer = &request->model->layers[i];
        const export_tensor *entries[] = {layer->deciding, layer->deciding_bias, layer->gain,
                                          layer->norm_bias};
        for (size_t k = 0; k < COUNT_OF(entries); k++) {
            row_format format;
            if (entries[k] && row_format_make(TYPE_F32, entries[k]->columns, 0, &format)) {
                most = size_max(most, recoder_need(entries[k], &format, request->threads));
            }
        }
    }
    return most;
}

static fitting lay_out(carving *block, const fit_request *request) {
    const subject *model = request->model;
    fitting work = {.model = model,
                    .text = request->text,
                    .store = request->store,
                    .progress = request->progress,
                    .epochs = request->epochs,
                    .weights = {.source = model->source, .space_bytes = reading_space(request)}};
    const uint64_t longest = size_max(size_max(model->width, model->rank) + 1, model->neurons);
    work.backend = carve_backend(block, request->kernels, request->threads, (uint32_t)longest);
    work.weights.space = carve(block, work.weights.space_bytes);
    work.fit = carve_predictor(block, model);
    work.samples = carve(block, BLOCK_ROWS * sample_bytes(model));
    work.stored = carve(block, subject_predictor_bytes(model));
    work.space.bytes = size_max(low_rank_space(model), census_space(model));
    if (request->epochs > 0) {
        work.space.bytes = size_max(work.space.bytes, training_space(model, request->text));
    }
    work.space.base = carve(block, work.space.bytes);
    return work;
}

uint64_t fit_bytes(const fit_request *request) {
    carving block = {0};
    lay_out(&block, request);
    return ledger_cost(size_max(block.bytes, LEDGER_PAGED_BYTES));
}

/* Puts the fit in the spool if it keeps fewer neurons than `*least_kept` at the wanted recall. */
static snug_status keep_if_better(const fitting *work, double recall, double *least_kept,
                                  census *scratch, snug_error *error) {
    if (!predictor_store(work)) {
        return SNUG_OK;
    }
    TRY(census_take(work, PART_TUNING, scratch, error));
    const double kept = census_kept(scratch, census_cut(scratch, recall));
    if (kept >= *least_kept) {
        return SNUG_OK;
    }
    *least_kept = kept;
    return spool_put_predictor(work->store, work->layer, work->stored, error);
}

static snug_status fit_layer(fitting *work, double recall, census *tuning, census *held_out,
                             snug_error *error) {
    double least_kept = 2;
    TRY(low_rank_fit(work, error));
    TRY(keep_if_better(work, recall, &least_kept, held_out, error));
    /* On a short text, training can do more harm than good. */
    if (work->epochs > 0) {
        TRY(training_run(work, error));
        TRY(keep_if_better(work, recall, &least_kept, held_out, error));
    }
    if (least_kept > 1) {
        return FAIL(error, SNUG_BAD_MODEL,
                    "layer %u of %s has values so extreme that no predictor can hold them; if the "
                    "checkpoint is damaged, download it again",
                    work->layer, work->model->source->path);
    }
    TRY(spool_get_predictor(work->store, work->layer, work->stored, error));
    TRY(census_take(work, PART_TUNING, held_out, error));
    census_add(tuning, held_out);
    return census_take(work, PART_HELD_OUT, held_out, error);
}

snug_status fit_layers(ledger *book, pool *workers, const fit_request *request, census *tuning,
                       census *held_out, snug_error *error) {
    carving block = {0};
    lay_out(&block, request);
    block = (carving){.base = ledger_alloc(book, size_max(block.bytes, LEDGER_PAGED_BYTES))};
    if (!block.base) {
        return FAIL_MEMORY(book, "fitting a predictor", error);
    }
    fitting work = lay_out(&block, request);
    work.backend.workers = work.weights.workers = workers;
    work.weights.book = book;
    snug_status status = SNUG_OK;
    for (; status == SNUG_OK && work.layer < request->model->layer_count; work.layer++) {
        work.counts = request->counts + (uint64_t)work.layer * request->model->neurons;
        status = fit_layer(&work, request->recall, tuning, &held_out[work.layer], error);
    }
    ledger_free(block.base);
    return status;
}
