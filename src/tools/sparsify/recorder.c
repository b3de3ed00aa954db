#include "tools/sparsify/recorder.h"

static snug_status see(void *user, ValueId id, const float *values, uint32_t rows,
                       snug_error *error) {
    Recorder *recorder = user;
    const DenseModel *model = recorder->spool->model;
    const DenseLayer *layer = &model->layers[recorder->layer];
    const uint64_t bytes = sample_bytes(model);
    for (uint64_t row = 0; id == layer->input && row < rows; row++) {
        if (!sample_set_input(model, values + row * model->width,
                              recorder->samples + row * bytes)) {
            return FAIL(error, SNUG_BAD_MODEL,
                        "%s gave values that are not finite in layer %u: its weights are damaged. "
                        "Download it again",
                        model->checkpoint->path, recorder->layer);
        }
    }
    if (id != layer->activations) {
        return SNUG_OK;
    }
    for (uint64_t row = 0; row < rows; row++) {
        sample_set_firing(model, values + row * model->neurons, recorder->samples + row * bytes,
                          recorder->counts + (uint64_t)recorder->layer * model->neurons);
    }
    TRY(spool_put_samples(recorder->spool, recorder->layer, recorder->tokens, rows,
                          recorder->samples, error));
    if (++recorder->layer == model->layer_count) {
        recorder->layer = 0;
        recorder->tokens += rows;
    }
    return SNUG_OK;
}

PassWatcher recorder_watcher(Recorder *recorder) {
    return (PassWatcher){
        .see = see, .user = recorder, .op_count = recorder->spool->model->op_count};
}

double recorder_sparsity(const Recorder *recorder) {
    const DenseModel *model = recorder->spool->model;
    const uint64_t neurons = (uint64_t)model->layer_count * model->neurons;
    double firings = 0;
    for (uint64_t i = 0; i < neurons; i++) {
        firings += recorder->counts[i];
    }
    return 1 - firings / ((double)neurons * recorder->tokens);
}
