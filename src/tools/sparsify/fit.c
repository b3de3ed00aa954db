/* Fits each layer's predictor in turn, and saves it in the sample store. */
#include "base/size.h"
#include "tools/sparsify/predictor.h"

static uint64_t converter_scratch_bytes(const Fitting *inputs) {
    uint64_t largest = 0;
    for (uint32_t i = 0; i < inputs->model->layer_count; i++) {
        const DenseLayer *layer = &inputs->model->layers[i];
        const ExportTensor *entries[] = {layer->gate, layer->gate_bias, layer->gain,
                                         layer->norm_bias};
        for (size_t k = 0; k < COUNT_OF(entries); k++) {
            if (entries[k]) {
                const RowFormat format = f32_row_format(entries[k]->columns);
                largest = size_max(largest,
                                   row_converter_min_scratch(entries[k], &format, inputs->threads));
            }
        }
    }
    return largest;
}

static Fitting lay_out(Bump *bump, const Fitting *inputs) {
    const DenseModel *model = inputs->model;
    Fitting fitting = *inputs;
    fitting.weights = (RowConverter){.checkpoint = model->checkpoint,
                                     .scratch_bytes = converter_scratch_bytes(inputs)};
    const uint64_t longest = size_max(size_max(model->width, model->rank) + 1, model->neurons);
    fitting.cpu = bump_backend(bump, inputs->kernels, inputs->threads, (uint32_t)longest);
    fitting.weights.scratch = bump_alloc(bump, fitting.weights.scratch_bytes);
    fitting.predictor = (Predictor){.mean = bump_floats(bump, model->width),
                                    .deviation = bump_floats(bump, model->width),
                                    .unit = bump_floats(bump, model->width),
                                    .pooling = bump_floats(bump, model->rank),
                                    .hidden_mean = bump_floats(bump, model->rank),
                                    .reduce = bump_matrix(bump, model->rank, model->width + 1),
                                    .expand = bump_matrix(bump, model->neurons, model->rank + 1)};
    fitting.samples = bump_alloc(bump, BLOCK_ROWS * sample_bytes(model));
    fitting.stored = bump_alloc(bump, predictor_bytes(model));
    fitting.scratch.bytes = size_max(low_rank_scratch(model), histogram_scratch(model));
    if (inputs->epochs > 0) {
        fitting.scratch.bytes =
            size_max(fitting.scratch.bytes, training_scratch(model, inputs->corpus));
    }
    fitting.scratch.base = bump_alloc(bump, fitting.scratch.bytes);
    return fitting;
}

uint64_t fit_bytes(const Fitting *inputs) {
    Bump bump = {0};
    lay_out(&bump, inputs);
    return ledger_cost(size_max(bump.bytes, LEDGER_PAGED_BYTES));
}

/* Saves the current fit if it keeps fewer neurons than `*least_kept` at the required recall. */
static snug_status keep_if_better(const Fitting *fitting, double *least_kept,
                                  ScoreHistogram *histogram, snug_error *error) {
    if (!predictor_store(fitting)) {
        return SNUG_OK;
    }
    TRY(histogram_measure(fitting, SPLIT_VALIDATION, histogram, error));
    const double kept = histogram_kept(histogram, histogram_cut(histogram, fitting->recall));
    if (kept >= *least_kept) {
        return SNUG_OK;
    }
    *least_kept = kept;
    return sample_store_write_predictor(fitting->store, fitting->layer, fitting->stored, error);
}

static snug_status fit_layer(Fitting *fitting, ScoreHistogram *validation, ScoreHistogram *test,
                             snug_error *error) {
    double least_kept = 2; /* above any share, until a fit has been saved */
    TRY(low_rank_fit(fitting, error));
    TRY(keep_if_better(fitting, &least_kept, test, error));
    /* On a short text, training can do more harm than good. */
    if (fitting->epochs > 0) {
        TRY(training_run(fitting, error));
        TRY(keep_if_better(fitting, &least_kept, test, error));
    }
    if (least_kept > 1) {
        return FAIL(error, SNUG_BAD_MODEL,
                    "layer %u of %s has values so extreme that no predictor can hold them; if the "
                    "checkpoint is damaged, download it again",
                    fitting->layer, fitting->model->checkpoint->path);
    }
    TRY(sample_store_read_predictor(fitting->store, fitting->layer, fitting->stored, error));
    TRY(histogram_measure(fitting, SPLIT_VALIDATION, test, error));
    histogram_add(validation, test);
    return histogram_measure(fitting, SPLIT_TEST, test, error);
}

snug_status fit_layers(Ledger *ledger, Pool *pool, const Fitting *inputs,
                       ScoreHistogram *validation, ScoreHistogram *test, snug_error *error) {
    Bump bump = {0};
    lay_out(&bump, inputs);
    bump = (Bump){.base = ledger_alloc(ledger, size_max(bump.bytes, LEDGER_PAGED_BYTES))};
    if (!bump.base) {
        return FAIL_MEMORY(ledger, "fitting a predictor", error);
    }
    Fitting fitting = lay_out(&bump, inputs);
    fitting.cpu.pool = fitting.weights.pool = pool;
    fitting.weights.ledger = ledger;
    snug_status status = SNUG_OK;
    for (; status == SNUG_OK && fitting.layer < inputs->model->layer_count; fitting.layer++) {
        status = fit_layer(&fitting, validation, &test[fitting.layer], error);
    }
    ledger_free(bump.base);
    return status;
}
