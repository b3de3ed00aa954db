/* A ReLU FFN that works, for each token, on only the neurons that the token wants. Prompts and
 * decoding take the same kernels. */
#include "backend/cpu/listed.h"

#include <string.h>

static bool has_matrix(const GraphNeurons *layer, size_t matrix) {
    return layer->matrices[matrix].rows > 0;
}

/* `base` may be NULL, to count. */
static void *take(uint8_t *base, uint64_t *used, uint64_t bytes) {
    void *start = base != NULL ? base + *used : NULL;
    *used = size_add(*used, size_round_up(bytes, CACHE_LINE));
    return start;
}

static const MatmulKernel *kernel_of(const CpuKernels *kernels, const NeuronsRun *run,
                                     size_t matrix) {
    return matmul_kernel_for(kernels, &run->layer->matrices[matrix].format, MATMUL_FUSED);
}

static bool up_shares_input(const CpuKernels *kernels, const NeuronsRun *run) {
    return has_matrix(run->layer, NEURON_GATE) && kernel_of(kernels, run, NEURON_GATE)->prepare ==
                                                      kernel_of(kernels, run, NEURON_UP)->prepare;
}

static uint64_t lay_out(const CpuKernels *kernels, NeuronsRun *run, uint8_t *base) {
    const uint64_t count = neurons_count(run->layer);
    const uint64_t wave = size_min(count, NEURON_WAVE);
    uint64_t used = 0;
    run->wanted = take(base, &used, count);
    run->ids = take(base, &used, wave * sizeof *run->ids);
    run->firing = take(base, &used, wave);
    for (size_t matrix = 0; matrix < NEURON_MATRICES; matrix++) {
        run->rows[matrix] = take(base, &used, wave * sizeof **run->rows);
    }
    run->activity = take(base, &used, wave * run->tokens * sizeof(float));
    for (size_t matrix = 0; matrix < NEURON_DOWN; matrix++) {
        const RowFormat *format = &run->layer->matrices[matrix].format;
        if (!has_matrix(run->layer, matrix)) {
            run->inputs[matrix] = NULL;
        } else if (matrix == NEURON_UP && up_shares_input(kernels, run)) {
            run->inputs[matrix] = run->inputs[NEURON_GATE];
        } else {
            run->inputs[matrix] =
                take(base, &used, size_mul(matmul_token_bytes(kernels, format), run->tokens));
        }
    }
    return used;
}

CpuScratchSize cpu_neurons_scratch(const CpuKernels *kernels, const GraphNeurons *layer,
                                   uint32_t tokens) {
    CpuScratchSize size = {lay_out(kernels, &(NeuronsRun){.layer = layer, .tokens = tokens}, NULL),
                           0};
    for (size_t matrix = 0; matrix < NEURON_DOWN; matrix++) {
        if (has_matrix(layer, matrix)) {
            size.thread_bytes = size_max(
                size.thread_bytes, listed_thread_bytes(kernels, &layer->matrices[matrix].format));
        }
    }
    return size;
}

static MatmulJob job_of(const NeuronsRun *run, size_t matrix) {
    return (MatmulJob){.kernel = kernel_of(run->cpu->kernels, run, matrix),
                       .format = &run->layer->matrices[matrix].format,
                       .tokens = run->tokens,
                       .slices = run->inputs[matrix]};
}

/* A NaN keeps its neuron, so that it reaches the logits instead of hiding. */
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
            const MatmulJob job = job_of(run, matrix);
            matmul_prepare_token(&job, token, run->in + token * width, NULL);
        }
    }
    if (run->neurons->on_device == 0 && run->down_bias != NULL) {
        memcpy(run->out + token * width, run->down_bias, width * sizeof(float));
    } else if (run->neurons->on_device == 0) {
        memset(run->out + token * width, 0, width * sizeof(float));
    }
}

void cpu_neurons_begin(NeuronsRun *run) {
    (void)lay_out(run->cpu->kernels, run, run->cpu->shared_scratch);
    pool_run(run->cpu->pool, run->tokens, begin_token, run);
    const NeuronsRun local = *run;
    const uint64_t count = neurons_count(run->layer);
    bool *restrict wanted = memset(run->wanted, 0, count);
    for (uint64_t token = 0; token < local.tokens; token++) {
        for (uint64_t id = 0; id < count; id++) {
            wanted[id] |= score_keeps(&local, local.scores[token * count + id]);
        }
    }
}

typedef struct WaveJob {
    const NeuronsRun *run;
    uint32_t task_rows;
} WaveJob;

/* Some of a wave's neurons, for one token. */
typedef struct NeuronList {
    uint32_t count;
    uint32_t places[LISTED_ROWS]; /* in the wave */
    float sums[LISTED_ROWS];
} NeuronList;

/* NOLINTBEGIN(clang-analyzer-core.uninitialized.*): it loses count of the places that were set. */
static void multiply(const NeuronsRun *run, size_t matrix, uint32_t token, uint32_t thread,
                     NeuronList *list) {
    const uint8_t *rows[LISTED_ROWS];
    for (uint32_t i = 0; i < list->count; i++) {
        rows[i] = run->rows[matrix][list->places[i]];
    }
    const MatmulJob job = job_of(run, matrix);
    listed_multiply(run->cpu, thread, &job, token, rows, list->count, list->sums);
}

static float rectify(float x) {
    return x <= 0 ? 0 : x;
}

static void fire_task(void *argument, uint32_t task, uint32_t thread) {
    const WaveJob *job = argument;
    const NeuronsRun *run = job->run;
    const uint32_t first = task * job->task_rows;
    const uint32_t end = (uint32_t)size_min(first + job->task_rows, run->wave_count);
    const bool predicted = has_matrix(run->layer, NEURON_GATE);
    memset(run->firing + first, 0, end - first);
    for (uint32_t token = 0; token < run->tokens; token++) {
        const float *scores = run->scores + (uint64_t)token * neurons_count(run->layer);
        float *activity = run->activity + (uint64_t)token * run->wave_count;
        NeuronList list;
        list.count = 0;
        for (uint32_t place = first; place < end; place++) {
            activity[place] = 0;
            list.places[list.count] = place;
            list.count += score_keeps(run, scores[run->ids[place]]);
        }
        if (predicted) {
            multiply(run, NEURON_GATE, token, thread, &list);
        }
        for (uint32_t i = 0; i < list.count; i++) {
            const uint32_t place = list.places[i], id = run->ids[place];
            const float sum = predicted ? list.sums[i] : scores[id];
            activity[place] = rectify(run->gate_bias != NULL ? sum + run->gate_bias[id] : sum);
            run->firing[place] |= activity[place] != 0;
        }
    }
}

static void up_task(void *argument, uint32_t task, uint32_t thread) {
    const WaveJob *job = argument;
    const NeuronsRun *run = job->run;
    const uint32_t first = task * job->task_rows;
    const uint32_t end = (uint32_t)size_min(first + job->task_rows, run->wave_count);
    for (uint32_t token = 0; token < run->tokens; token++) {
        float *activity = run->activity + (uint64_t)token * run->wave_count;
        NeuronList list;
        list.count = 0;
        for (uint32_t place = first; place < end; place++) {
            list.places[list.count] = place;
            list.count += activity[place] != 0;
        }
        multiply(run, NEURON_UP, token, thread, &list);
        for (uint32_t i = 0; i < list.count; i++) {
            activity[list.places[i]] *=
                run->neurons->rectified_up ? rectify(list.sums[i]) : list.sums[i];
        }
    }
}
/* NOLINTEND(clang-analyzer-core.uninitialized.*) */

static void share_out(const NeuronsRun *run, PoolTask *task) {
    WaveJob job = {run, listed_task_rows(run->cpu, run->wave_count)};
    pool_run(run->cpu->pool, (uint32_t)size_div_up(run->wave_count, job.task_rows), task, &job);
}

void cpu_neurons_fire(const NeuronsRun *run) {
    share_out(run, fire_task);
}

void cpu_neurons_add(const NeuronsRun *run) {
    if (has_matrix(run->layer, NEURON_UP)) {
        share_out(run, up_task);
    }
    const RowFormat *format = &run->layer->matrices[NEURON_DOWN].format;
    listed_add(run->cpu, &(RowSum){.format = format,
                                   .rows = run->rows[NEURON_DOWN],
                                   .factors = run->activity,
                                   .count = run->wave_count,
                                   .tokens = run->tokens,
                                   .out = run->out,
                                   .out_stride = format->columns});
}
