#include "tools/sparsify/samples.h"

#include "base/file.h"
#include "base/size.h"
#include "os/limits.h"
#include "quant/half.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

/* ---- The text ---- */

/* In each round of this many chunks, the last is for testing and the one before for validation. */
#define ROUND 8
#define TRAINING_PER_ROUND (ROUND - 2)
#define MIN_TOKENS 1024
/* A short text gets shorter chunks, so that each split still comes from all over the text. */
#define PREFERRED_MIN_CHUNKS 32
#define MIN_CHUNK_TOKENS 64
/* This limit keeps token numbers within 32 bits. */
#define MAX_CHUNKS (1U << 20)

snug_status corpus_cut(const int32_t *tokens, size_t count, int32_t bos, uint32_t context,
                       uint32_t max_chunks, Corpus *corpus, snug_error *error) {
    if (count < MIN_TOKENS) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "the text is too short: it has %zu tokens, and fitting predictors takes at "
                    "least %d. About 300 KB of text like your prompts is best",
                    count, MIN_TOKENS);
    }
    if (max_chunks < ROUND || max_chunks > MAX_CHUNKS) {
        return FAIL(error, SNUG_BAD_USAGE, "--chunks takes from %d to %u, not %u", ROUND,
                    MAX_CHUNKS, max_chunks);
    }
    if (context < 2) {
        return FAIL(error, SNUG_BAD_MODEL, "a model with a context of one token cannot be scored");
    }
    const uint64_t preferred = size_max(count / PREFERRED_MIN_CHUNKS, MIN_CHUNK_TOKENS);
    const uint32_t length =
        (uint32_t)size_min(preferred, size_min(context, CORPUS_MAX_CHUNK_TOKENS));
    const uint32_t rounds = (uint32_t)size_min(count / length, max_chunks) / ROUND;
    *corpus = (Corpus){.tokens = tokens,
                       .start_token = tokens[0] == bos ? bos : -1,
                       .chunk_tokens = length,
                       .chunks = rounds * ROUND,
                       .available_chunks = count / length,
                       .first_chunk = {0, rounds * TRAINING_PER_ROUND,
                                       rounds * (TRAINING_PER_ROUND + 1), rounds * ROUND}};
    return SNUG_OK;
}

/* Returns a chunk's position among the chunks that were taken, in the text's order. */
static uint64_t place_of(const Corpus *corpus, uint32_t chunk) {
    if (chunk < corpus->first_chunk[SPLIT_VALIDATION]) {
        return chunk / TRAINING_PER_ROUND * ROUND + chunk % TRAINING_PER_ROUND;
    }
    const CorpusSplit split =
        chunk < corpus->first_chunk[SPLIT_TEST] ? SPLIT_VALIDATION : SPLIT_TEST;
    return (chunk - corpus->first_chunk[split]) * ROUND + TRAINING_PER_ROUND +
           (split - SPLIT_VALIDATION);
}

void corpus_copy_chunk(const Corpus *corpus, uint32_t chunk, int32_t *out) {
    const uint64_t place = place_of(corpus, chunk) * corpus->available_chunks / corpus->chunks;
    memcpy(out, corpus->tokens + place * corpus->chunk_tokens, corpus->chunk_tokens * sizeof *out);
    if (corpus->start_token >= 0) {
        out[0] = corpus->start_token;
    }
}

/* ---- Samples and their file ---- */

static uint64_t firing_offset(const DenseModel *model) {
    return sizeof(float) + (uint64_t)model->width * sizeof(uint16_t);
}

uint64_t sample_bytes(const DenseModel *model) {
    return firing_offset(model) + size_div_up(model->neurons, 8);
}

/* Stores an FFN's input and its RMS in a sample. Returns false if a value is not finite. */
static bool sample_set_input(const DenseModel *model, const float *input, uint8_t *sample) {
    double mean = 0, squares = 0;
    for (uint32_t i = 0; model->norm.centered && i < model->width; i++) {
        mean += input[i];
    }
    mean /= model->width;
    for (uint32_t i = 0; i < model->width; i++) {
        squares += (input[i] - mean) * (input[i] - mean);
    }
    const double rms = fmax(sqrt(squares / model->width + model->norm.epsilon), 1e-12);
    store_u32(sample, float_to_bits((float)rms));
    for (size_t i = 0; i < model->width; i++) {
        store_f16(sample + sizeof(float) + 2 * i, (float)((input[i] - mean) / rms));
    }
    return isfinite(squares);
}

/* Sets a sample's bit for each neuron that fired, and adds 1 to that neuron's count. */
static void sample_set_firing(const DenseModel *model, const float *activations, uint8_t *sample,
                              int32_t *counts) {
    uint8_t *firing = sample + firing_offset(model);
    memset(firing, 0, size_div_up(model->neurons, 8));
    for (uint32_t i = 0; i < model->neurons; i++) {
        const bool fired = activations[i] != 0;
        firing[i / 8] |= (uint8_t)(fired << i % 8);
        counts[i] += fired;
    }
}

float sample_input(const DenseModel *model, const uint8_t *sample, float *input) {
    const RowFormat format = row_format_of(TYPE_F16, model->width);
    row_unpack(&format, sample + sizeof(float), input);
    return load_f32(sample);
}

const uint8_t *sample_firing(const DenseModel *model, const uint8_t *sample) {
    return sample + firing_offset(model);
}

static uint64_t sample_offset(const SampleStore *store, uint32_t layer, uint32_t token) {
    return size_mul((uint64_t)layer * store->tokens + token, sample_bytes(store->model));
}

static uint64_t predictor_offset(const SampleStore *store, uint32_t layer) {
    return size_add(sample_offset(store, store->model->layer_count, 0),
                    layer * predictor_bytes(store->model));
}

static snug_status explain(const SampleStore *store, int code, snug_error *error) {
    if (code == 0) {
        return SNUG_OK;
    }
    return FAIL(error, SNUG_FAILED,
                "cannot keep the samples in a temporary file in %s: %s; free some space, choose "
                "another disk or lower --chunks",
                store->target.folder, strerror(code));
}

snug_status sample_store_open(SampleStore *store, const char *beside, const DenseModel *model,
                              uint32_t tokens, uint64_t other_bytes, snug_error *error) {
    store->model = model;
    store->tokens = tokens;
    snprintf(store->path, sizeof store->path, "%s.tmp", beside);
    TRY(explain(store, os_output_create_scratch(store->path, &store->target), error));
    store->is_open = true;
    const uint64_t bytes = predictor_offset(store, model->layer_count);
    TRY(tmpfs_check_room(store->target.folder, size_add(bytes, other_bytes), error));
    store->tmpfs_bytes = os_folder_is_in_memory(store->target.folder) ? bytes + other_bytes : 0;
    uint64_t free_bytes;
    if (os_path_free_bytes(store->target.folder, &free_bytes) == 0 &&
        free_bytes < size_add(bytes, other_bytes)) {
        return FAIL(error, SNUG_FAILED,
                    "%s needs %s, and %s more for samples meanwhile, but its disk has only %s of "
                    "space free; make room, choose another disk or lower --chunks",
                    beside, size_format(other_bytes).text, size_format(bytes).text,
                    size_format(free_bytes).text);
    }
    return SNUG_OK;
}

void sample_store_close(SampleStore *store) {
    if (store->is_open) {
        os_output_close(&store->target);
    }
    store->is_open = false;
}

static snug_status write_at(const SampleStore *store, uint64_t offset, const void *data,
                            size_t bytes, snug_error *error) {
    return explain(store, os_file_write(store->target.handle, offset, data, bytes), error);
}

static snug_status read_at(const SampleStore *store, uint64_t offset, void *out, size_t bytes,
                           snug_error *error) {
    size_t got = 0;
    const int code = os_file_read(store->target.handle, offset, out, bytes, bytes, &got);
    return explain(store, code == 0 && got < bytes ? EIO : code, error);
}

snug_status sample_store_read(const SampleStore *store, uint32_t layer, uint32_t first,
                              uint32_t count, uint8_t *samples, snug_error *error) {
    return read_at(store, sample_offset(store, layer, first), samples,
                   count * sample_bytes(store->model), error);
}

snug_status sample_store_write_predictor(const SampleStore *store, uint32_t layer,
                                         const uint8_t *rows, snug_error *error) {
    return write_at(store, predictor_offset(store, layer), rows, predictor_bytes(store->model),
                    error);
}

snug_status sample_store_read_predictor(const SampleStore *store, uint32_t layer, uint8_t *rows,
                                        snug_error *error) {
    return read_at(store, predictor_offset(store, layer), rows, predictor_bytes(store->model),
                   error);
}

/* ---- Profiling ---- */

/* Below this share of silent neurons, a predictor costs about as much as it saves. */
#define MIN_SPARSITY 0.6

snug_status profiler_see(void *user, ValueId id, const float *values, uint32_t rows,
                         snug_error *error) {
    Profiler *profiler = user;
    const DenseModel *model = profiler->store->model;
    const DenseLayer *layer = &model->layers[profiler->layer];
    const uint64_t bytes = sample_bytes(model);
    for (uint64_t row = 0; id == layer->input && row < rows; row++) {
        if (!sample_set_input(model, values + row * model->width,
                              profiler->samples + row * bytes)) {
            return FAIL(error, SNUG_BAD_MODEL,
                        "%s gave values that are not finite in layer %u: its weights are damaged. "
                        "Download it again",
                        model->checkpoint->path, profiler->layer);
        }
    }
    if (id != layer->activations) {
        return SNUG_OK;
    }
    for (uint64_t row = 0; row < rows; row++) {
        sample_set_firing(model, values + row * model->neurons, profiler->samples + row * bytes,
                          profiler->counts + (uint64_t)profiler->layer * model->neurons);
    }
    TRY(write_at(profiler->store, sample_offset(profiler->store, profiler->layer, profiler->tokens),
                 profiler->samples, rows * bytes, error));
    if (++profiler->layer == model->layer_count) {
        profiler->layer = 0;
        profiler->tokens += rows;
    }
    return SNUG_OK;
}

snug_status profiler_require_sparsity(const Profiler *profiler, snug_error *error) {
    const DenseModel *model = profiler->store->model;
    const uint64_t neurons = (uint64_t)model->layer_count * model->neurons;
    double firings = 0;
    for (uint64_t i = 0; i < neurons; i++) {
        firings += profiler->counts[i];
    }
    const double sparsity = 1 - firings / ((double)neurons * profiler->tokens);
    if (sparsity >= MIN_SPARSITY) {
        return SNUG_OK;
    }
    return FAIL(error, SNUG_BAD_MODEL,
                "%s is not sparse enough: on this text only %.1f%% of its neurons are silent, and "
                "below %.0f%% a predictor costs about what it saves. Run it as it is",
                model->checkpoint->path, 100 * sparsity, 100 * MIN_SPARSITY);
}
