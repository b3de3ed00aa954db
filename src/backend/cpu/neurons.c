/* A sparse ReLU FFN, which computes only the neurons that a predictor selects for each token. */
#include "backend/cpu/matmul.h"

#include <string.h>

static bool has_matrix(const GraphNeurons *layer, size_t matrix) {
    return layer->matrices[matrix].rows > 0;
}

static uint64_t lay_out(const CpuKernels *kernels, NeuronsRun *run, Bump scratch) {
    const Weight *matrices = run->layer->matrices;
    const uint64_t count = neurons_count(run->layer);
    const uint64_t wave = size_min(count, NEURON_WAVE);
    run->selected = bump_alloc(&scratch, count);
    run->ids = bump_alloc(&scratch, wave * sizeof *run->ids);
    run->firing = bump_alloc(&scratch, wave);
    for (size_t matrix = 0; matrix < NEURON_MATRICES; matrix++) {
        run->rows[matrix] = bump_alloc(&scratch, wave * sizeof **run->rows);
    }
    run->activity = bump_alloc(&scratch, wave * run->tokens * sizeof(float));
    for (size_t matrix = 0; matrix < NEURON_DOWN; matrix++) {
        const RowFormat *format = &matrices[matrix].format, *gate = &matrices[NEURON_GATE].format;
        if (!has_matrix(run->layer, matrix)) {
            run->inputs[matrix] = NULL;
        } else if (matrix == NEURON_UP && has_matrix(run->layer, NEURON_GATE) &&
                   cpu_matmul_shares_input(kernels, gate, format)) {
            run->inputs[matrix] = run->inputs[NEURON_GATE];
        } else {
            run->inputs[matrix] =
                bump_alloc(&scratch, size_mul(matmul_token_bytes(kernels, format), run->tokens));
        }
    }
    return scratch.bytes;
}

CpuScratchSize cpu_neurons_scratch(const CpuKernels *kernels, const GraphNeurons *layer,
                                   uint32_t tokens) {
    NeuronsRun run = {.layer = layer, .tokens = tokens};
    return (CpuScratchSize){lay_out(kernels, &run, (Bump){0}), 0};
}

static Matmul matmul_of(const NeuronsRun *run, size_t matrix) {
    return matmul_make(run->cpu, &run->layer->matrices[matrix].format, run->tokens,
                       run->inputs[matrix]);
}

/* Returns whether a score selects its neuron. A NaN score does, so that the logits show it. */
static bool score_keeps(const NeuronsRun *run, float score) {
    return has_matrix(run->layer, NEURON_GATE) ? !(score < run->neurons->threshold) : !(score <= 0);
}

static void begin_token(void *argument, uint32_t token, uint32_t thread) {
    (void)thread;
    const NeuronsRun *run = argument;
    const uint64_t width = run->layer->matrices[NEURON_DOWN].format.columns;
    for (size_t matrix = 0; matrix < NEURON_DOWN; matrix++) {
        const bool is_shared = matrix == NEURON_UP && run->inputs[matrix] == *run->inputs;
        if (run->inputs[matrix] != NULL && !is_shared) {
            const Matmul matmul = matmul_of(run, matrix);
            matmul_prepare_token(&matmul, token, run->in + token * width, NULL);
        }
    }
    if (run->neurons->on_device == 0 && run->down_bias != NULL) {
        memcpy(run->out + token * width, run->down_bias, width * sizeof(float));
    } else if (run->neurons->on_device == 0) {
        memset(run->out + token * width, 0, width * sizeof(float));
    }
}

void cpu_neurons_begin(NeuronsRun *run) {
    (void)lay_out(run->cpu->kernels, run, (Bump){.base = run->cpu->shared_scratch});
    pool_run(run->cpu->pool, run->tokens, begin_token, run);
    const NeuronsRun local = *run;
    const uint64_t count = neurons_count(run->layer);
    bool *restrict selected = memset(run->selected, 0, count);
    for (uint64_t token = 0; token < local.tokens; token++) {
        for (uint64_t id = 0; id < count; id++) {
            selected[id] |= score_keeps(&local, local.scores[token * count + id]);
        }
    }
}

/* The neurons of a wave that one task computes for one token. */
typedef struct NeuronList {
    uint32_t count;
    uint32_t indices[MAX_LIST_ROWS]; /* positions in the wave */
    float sums[MAX_LIST_ROWS];
} NeuronList;

/* NOLINTBEGIN(clang-analyzer-core.uninitialized.*): the first `count` indices are always set. */
static void multiply(const NeuronsRun *run, size_t matrix, uint32_t token, NeuronList *list) {
    const uint8_t *rows[MAX_LIST_ROWS];
    for (uint32_t i = 0; i < list->count; i++) {
        rows[i] = run->rows[matrix][list->indices[i]];
    }
    const Matmul matmul = matmul_of(run, matrix);
    sparse_matvec(&matmul, token, rows, list->count, list->sums);
}

static float relu(float x) {
    return x <= 0 ? 0 : x;
}

static void fire_task(void *argument, uint64_t first, uint64_t end, uint32_t thread) {
    (void)thread;
    const NeuronsRun *run = argument;
    const bool predicted = has_matrix(run->layer, NEURON_GATE);
    memset(run->firing + first, 0, end - first);
    for (uint32_t token = 0; token < run->tokens; token++) {
        const float *scores = run->scores + (uint64_t)token * neurons_count(run->layer);
        float *activity = run->activity + (uint64_t)token * run->wave_count;
        NeuronList list;
        list.count = 0;
        for (uint32_t index = (uint32_t)first; index < end; index++) {
            activity[index] = 0;
            list.indices[list.count] = index;
            list.count += score_keeps(run, scores[run->ids[index]]);
        }
        if (predicted) {
            multiply(run, NEURON_GATE, token, &list);
        }
        for (uint32_t i = 0; i < list.count; i++) {
            const uint32_t index = list.indices[i], id = run->ids[index];
            const float sum = predicted ? list.sums[i] : scores[id];
            activity[index] = relu(run->gate_bias != NULL ? sum + run->gate_bias[id] : sum);
            run->firing[index] |= activity[index] != 0;
        }
    }
}

static void up_task(void *argument, uint64_t first, uint64_t end, uint32_t thread) {
    (void)thread;
    const NeuronsRun *run = argument;
    for (uint32_t token = 0; token < run->tokens; token++) {
        float *activity = run->activity + (uint64_t)token * run->wave_count;
        NeuronList list;
        list.count = 0;
        for (uint32_t index = (uint32_t)first; index < end; index++) {
            list.indices[list.count] = index;
            list.count += activity[index] != 0;
        }
        multiply(run, NEURON_UP, token, &list);
        for (uint32_t i = 0; i < list.count; i++) {
            activity[list.indices[i]] *=
                run->neurons->rectified_up ? relu(list.sums[i]) : list.sums[i];
        }
    }
}
/* NOLINTEND(clang-analyzer-core.uninitialized.*) */

void cpu_neurons_fire(const NeuronsRun *run) {
    sparse_run_rows(run->cpu, run->wave_count, fire_task, (void *)run);
}

void cpu_neurons_add(const NeuronsRun *run) {
    if (has_matrix(run->layer, NEURON_UP)) {
        sparse_run_rows(run->cpu, run->wave_count, up_task, (void *)run);
    }
    const RowFormat *format = &run->layer->matrices[NEURON_DOWN].format;
    sparse_add_rows(run->cpu, &(RowSum){.format = format,
                                        .rows = run->rows[NEURON_DOWN],
                                        .factors = run->activity,
                                        .count = run->wave_count,
                                        .tokens = run->tokens,
                                        .out = run->out,
                                        .out_stride = format->columns});
}
