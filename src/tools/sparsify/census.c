#include "tools/sparsify/census.h"

#include "base/size.h"

#include <string.h>

#define BINS_A_LOGIT 32.0F
#define LOWEST_SCORE (-24.0F)
#define BELOW_ANY_SCORE (-1e30F)

typedef struct Scoring {
    Matrix inputs, hidden, scores;
} Scoring;

static Scoring lay_out(Carving *space, const DenseModel *model) {
    Scoring scoring = {.inputs = carve_matrix(space, BLOCK_ROWS, model->width)};
    scoring.hidden = carve_matrix(space, BLOCK_ROWS, model->rank);
    scoring.scores = carve_matrix(space, BLOCK_ROWS, model->neurons);
    return scoring;
}

uint64_t census_space(const DenseModel *model) {
    Carving space = {0};
    lay_out(&space, model);
    return space.bytes;
}

static uint32_t bin_of(float score) {
    const float place = (score - LOWEST_SCORE) * BINS_A_LOGIT;
    return place >= CENSUS_BINS - 1 ? CENSUS_BINS - 1 : place > 0 ? (uint32_t)place : 0;
}

static void count_block(const Fitting *fitting, const Scoring *scoring, uint32_t tokens,
                        Census *counted) {
    const DenseModel *model = fitting->model;
    const CpuBackend *cpu = &fitting->cpu;
    const Matrix inputs = matrix_rows(scoring->inputs, 0, tokens);
    const Matrix hidden = matrix_rows(scoring->hidden, 0, tokens);
    for (uint32_t i = 0; i < tokens; i++) {
        float *input = matrix_row(inputs, i);
        const float size = sample_input(model, fitting->samples + i * sample_bytes(model), input);
        scale_values(input, size, model->width);
    }
    product_stored(cpu, inputs, &model->reduce, fitting->stored, model->rank, hidden.values);
    cpu_activate(cpu, ACTIVATION_RELU, hidden.values, NULL, hidden.values, tokens, model->rank);
    product_stored(cpu, hidden, &model->expand, fitting->stored + model->rank * model->reduce.bytes,
                   model->neurons, scoring->scores.values);
    for (uint32_t i = 0; i < tokens; i++) {
        const uint8_t *firing = sample_firing(model, fitting->samples + i * sample_bytes(model));
        const float *scores = matrix_row(scoring->scores, i);
        for (uint32_t neuron = 0; neuron < model->neurons; neuron++) {
            const uint32_t bin = bin_of(scores[neuron]);
            counted->all[bin]++;
            counted->fired[bin] += has_fired(firing, neuron);
        }
    }
}

snug_status census_take(const Fitting *fitting, CorpusPart part, Census *counted,
                        snug_error *error) {
    Carving space = {.base = fitting->space.base};
    const Scoring scoring = lay_out(&space, fitting->model);
    const uint32_t end = corpus_first_token(fitting->corpus, part + 1);
    memset(counted, 0, sizeof *counted);
    for (uint32_t first = corpus_first_token(fitting->corpus, part); first < end;
         first += BLOCK_ROWS) {
        const uint32_t tokens = (uint32_t)size_min(BLOCK_ROWS, end - first);
        TRY(spool_get_samples(fitting->spool, fitting->layer, first, tokens, fitting->samples,
                              error));
        count_block(fitting, &scoring, tokens, counted);
    }
    return SNUG_OK;
}

void census_add(Census *total, const Census *part) {
    for (uint32_t bin = 0; bin < CENSUS_BINS; bin++) {
        total->fired[bin] += part->fired[bin];
        total->all[bin] += part->all[bin];
    }
}

double census_sparsity(const Census *counted) {
    uint64_t fired = 0, all = 0;
    for (uint32_t bin = 0; bin < CENSUS_BINS; bin++) {
        fired += counted->fired[bin];
        all += counted->all[bin];
    }
    return 1 - (double)fired / (double)all;
}

float census_threshold(uint32_t cut) {
    return cut == 0 ? BELOW_ANY_SCORE : LOWEST_SCORE + (float)cut / BINS_A_LOGIT;
}

static double share_from(const uint64_t *bins, uint32_t cut) {
    uint64_t total = 0, kept = 0;
    for (uint32_t bin = 0; bin < CENSUS_BINS; bin++) {
        total += bins[bin];
        kept += bin >= cut ? bins[bin] : 0;
    }
    return total > 0 ? (double)kept / (double)total : 1;
}

double census_recall(const Census *counted, uint32_t cut) {
    return share_from(counted->fired, cut);
}

double census_kept(const Census *counted, uint32_t cut) {
    return share_from(counted->all, cut);
}

uint32_t census_cut(const Census *counted, double recall) {
    uint32_t cut = CENSUS_BINS - 1;
    while (cut > 0 && census_recall(counted, cut) < recall) {
        cut--;
    }
    return cut;
}
