#include "tools/sparsify/recorder.h"

static snug_status see(void *user, value_id id, const float *values, uint32_t rows,
                       snug_error *error) {
    recorder *record = user;
    const subject *model = record->store->model;
    const subject_layer *layer = &model->layers[record->layer];
    const uint64_t bytes = sample_bytes(model);
    for (uint64_t row = 0; id == layer->input && row < rows; row++) {
        if (!sample_set_input(model, values + row * model->width, record->samples + row * bytes)) {
            return FAIL(error, SNUG_BAD_MODEL,
                        "%s gave values that are not finite in layer %u: its weights are damaged. "
                        "Download it again",
                        model->source->path, record->layer);
        }
    }
    if (id != layer->activations) {
        return SNUG_OK;
    }
    for (uint64_t row = 0; row < rows; row++) {
        sample_set_firing(model, values + row * model->neurons, record->samples + row * bytes,
                          record->counts + (uint64_t)record->layer * model->neurons);
    }
    TRY(spool_put_samples(record->store, record->layer, record->tokens, rows, record->samples,
                          error));
    if (++record->layer == model->layer_count) {
        record->layer = 0;
        record->tokens += rows;
    }
    return SNUG_OK;
}

pass_watcher recorder_watcher(recorder *record) {
    return (pass_watcher){.see = see, .user = record, .op_count = record->store->model->op_count};
}

double recorder_sparsity(const recorder *record) {
    const subject *model = record->store->model;
    const uint64_t neurons = (uint64_t)model->layer_count * model->neurons;
    double firings = 0;
    for (uint64_t i = 0; i < neurons; i++) {
        firings += record->counts[i];
    }
    return 1 - firings / ((double)neurons * record->tokens);
}
