#include "tools/sparsify/census.h"

#include "base/size.h"

#include <string.h>

#define BINS_A_LOGIT 32.0F
#define LOWEST_SCORE (-24.0F)
#define BELOW_ANY_SCORE (-1e30F)

typedef struct scoring {
    matrix inputs, hidden, scores;
} scoring;

static scoring lay_out(carving *space, const subject *model) {
    scoring job = {.inputs = carve_matrix(space, BLOCK_ROWS, model->width)};
    job.hidden = carve_matrix(space, BLOCK_ROWS, model->rank);
    job.scores = carve_matrix(space, BLOCK_ROWS, model->neurons);
    return job;
}

uint64_t census_space(const subject *model) {
    carving space = {0};
    lay_out(&space, model);
    return space.bytes;
}

static uint32_t bin_of(float score) {
    const float place = (score - LOWEST_SCORE) * BINS_A_LOGIT;
    return place >= CENSUS_BINS - 1 ? CENSUS_BINS - 1 : place > 0 ? (uint32_t)place : 0;
}

static void count_block(const fitting *work, const scoring *job, uint32_t tokens, census *counted) {
    const subject *model = work->model;
    const cpu *backend = &work->backend;
    const matrix inputs = matrix_rows(job->inputs, 0, tokens);
    const matrix hidden = matrix_rows(job->hidden, 0, tokens);
    for (uint32_t i = 0; i < tokens; i++) {
        float *input = matrix_row(inputs, i);
        const float size = sample_input(model, work->samples + i * sample_bytes(model), input);
        scale_values(input, size, model->width);
    }
    product_stored(backend, inputs, &model->reduce, work->stored, model->rank, hidden.values);
    cpu_activate(backend, ACTIVATION_RELU, hidden.values, NULL, hidden.values, tokens, model->rank);
    product_stored(backend, hidden, &model->expand,
                   work->stored + model->rank * model->reduce.bytes, model->neurons,
                   job->scores.values);
    for (uint32_t i = 0; i < tokens; i++) {
        const uint8_t *firing = sample_firing(model, work->samples + i * sample_bytes(model));
        const float *scores = matrix_row(job->scores, i);
        for (uint32_t neuron = 0; neuron < model->neurons; neuron++) {
            const uint32_t bin = bin_of(scores[neuron]);
            counted->all[bin]++;
            counted->fired[bin] += has_fired(firing, neuron);
        }
    }
}

snug_status census_take(const fitting *work, corpus_part part, census *counted, snug_error *error) {
    carving space = {.base = work->space.base};
    const scoring job = lay_out(&space, work->model);
    const uint32_t end = corpus_first_token(work->text, part + 1);
    memset(counted, 0, sizeof *counted);
    for (uint32_t first = corpus_first_token(work->text, part); first < end; first += BLOCK_ROWS) {
        const uint32_t tokens = (uint32_t)size_min(BLOCK_ROWS, end - first);
        TRY(spool_get_samples(work->store, work->layer, first, tokens, work->samples, error));
        count_block(work, &job, tokens, counted);
    }
    return SNUG_OK;
}

void census_add(census *total, const census *part) {
    for (uint32_t bin = 0; bin < CENSUS_BINS; bin++) {
        total->fired[bin] += part->fired[bin];
        total->all[bin] += part->all[bin];
    }
}

double census_sparsity(const census *counted) {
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

double census_recall(const census *counted, uint32_t cut) {
    return share_from(counted->fired, cut);
}

double census_kept(const census *counted, uint32_t cut) {
    return share_from(counted->all, cut);
}

uint32_t census_cut(const census *counted, double recall) {
    uint32_t cut = CENSUS_BINS - 1;
    while (cut > 0 && census_recall(counted, cut) < recall) {
        cut--;
    }
    return cut;
}
