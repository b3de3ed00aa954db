/* A mixture of experts: groups the tokens by expert, multiplies, and sums.
 *
 * A pair is one token with one of its experts. Pairs are numbered by expert and then by token, and
 * the scratch has room for those of one wave. */
#include "backend/cpu/matmul.h"

#include <string.h>

/* A wave has room for this many pairs, or for one for each token if that is more. */
#define WAVE_PAIRS 256
/* Experts see unequal numbers of a prompt's tokens, so its tasks must be smaller to even out. */
#define PROMPT_TASKS_PER_THREAD 4
/* Smaller tasks cost more to hand out than to do. */
#define MIN_TASK_VALUES 16384

/* ---- The scratch ---- */

typedef struct ExpertPair {
    uint32_t token;
    float share;
} ExpertPair;

/* Offsets into the shared scratch, which starts with `starts` and `chosen`. */
typedef struct ExpertsLayout {
    uint64_t pairs, inputs[EXPERT_DOWN], rooms, end;
    uint32_t wave_pairs;
    uint32_t input_count; /* 1 if gate and up share theirs */
    /* An expert's room is `pair_bytes` for each of its tokens, and so these are too. The outputs of
     * down overwrite all but its input. */
    uint64_t pair_bytes, pair_inputs[EXPERT_MATRICES], pair_outputs[EXPERT_MATRICES];
} ExpertsLayout;

static uint64_t take(uint64_t *end, uint64_t bytes) {
    const uint64_t start = *end;
    *end = size_add(start, size_round_up(bytes, CACHE_LINE));
    return start;
}

static uint32_t output_width(const ExpertsShape *shape, uint32_t matrix) {
    return shape->formats[matrix == EXPERT_DOWN ? EXPERT_GATE : EXPERT_DOWN].columns;
}

static ExpertsLayout layout_for(const CpuKernels *kernels, const ExpertsShape *shape,
                                uint32_t tokens) {
    const RowFormat *gate = &shape->formats[EXPERT_GATE];
    const RowFormat *up = &shape->formats[EXPERT_UP];
    const bool shared = cpu_matmul_shares_input(kernels, gate, up, MATMUL_FUSED) &&
                        cpu_matmul_shares_input(kernels, gate, up, MATMUL_PANEL);
    const uint64_t pairs = (uint64_t)tokens * shape->used;
    ExpertsLayout at = {.wave_pairs = (uint32_t)size_max(tokens, size_min(pairs, WAVE_PAIRS)),
                        .input_count = shared ? 1 : 2};
    take(&at.end, (2 * (uint64_t)shape->count + 1) * sizeof(uint32_t));
    at.pairs = take(&at.end, pairs * sizeof(ExpertPair));
    at.pair_inputs[EXPERT_DOWN] =
        take(&at.pair_bytes, matmul_token_bytes(kernels, &shape->formats[EXPERT_DOWN]));
    uint64_t down_end = at.pair_bytes;
    at.pair_outputs[EXPERT_DOWN] = take(&down_end, gate->columns * sizeof(float));
    for (uint32_t i = 0; i < EXPERT_DOWN; i++) {
        const uint64_t bytes = matmul_token_bytes(kernels, &shape->formats[i]);
        const bool own = i < at.input_count;
        at.inputs[i] = own ? take(&at.end, size_mul(bytes, tokens)) : at.inputs[0];
        at.pair_inputs[i] = own ? take(&at.pair_bytes, bytes) : at.pair_inputs[0];
        at.pair_outputs[i] = take(&at.pair_bytes, output_width(shape, i) * sizeof(float));
    }
    at.pair_bytes = size_max(at.pair_bytes, down_end);
    at.rooms = take(&at.end, size_mul(at.pair_bytes, at.wave_pairs));
    return at;
}

CpuScratchSize cpu_experts_scratch(const CpuKernels *kernels, const ExpertsShape *shape,
                                   uint32_t tokens) {
    CpuScratchSize size = {layout_for(kernels, shape, tokens).end, 0};
    for (uint32_t i = 0; i < EXPERT_MATRICES; i++) {
        size.thread_bytes =
            size_max(size.thread_bytes,
                     cpu_matmul_scratch(kernels, &shape->formats[i], tokens).thread_bytes);
    }
    return size;
}

typedef struct ExpertsJob {
    const ExpertsRun *run;
    ExpertsLayout at;
    ExpertPair *pairs;
    const ExpertRows *experts;
    uint32_t count;
    uint32_t parts; /* tasks that share the tokens of an expert, or those of the batch */
    /* The matrices being multiplied, whose rows are numbered in one run. */
    uint32_t first_matrix, matrices;
    uint64_t padded_rows;
    RowShares shares;
} ExpertsJob;

static ExpertsJob job_for(const ExpertsRun *run) {
    ExpertsJob job = {.run = run, .at = layout_for(run->cpu->kernels, &run->shape, run->tokens)};
    job.pairs = (ExpertPair *)(run->cpu->shared_scratch + job.at.pairs);
    return job;
}

static uint32_t tokens_of(const ExpertsRun *run, uint32_t id) {
    return run->starts[id + 1] - run->starts[id];
}

/* With the input of the whole batch. */
static MatmulJob batch_product(const ExpertsJob *job, uint32_t matrix) {
    const ExpertsRun *run = job->run;
    const RowFormat *format = &run->shape.formats[matrix];
    return (MatmulJob){
        .kernel = matmul_kernel_for(run->cpu->kernels, format, run->path),
        .format = format,
        .path = run->path,
        .tokens = run->tokens,
        .slices = matrix == EXPERT_DOWN ? NULL : run->cpu->shared_scratch + job->at.inputs[matrix],
        .out_stride = output_width(&run->shape, matrix)};
}

/* An expert that every token uses reads the batch's input where it is. */
static MatmulJob expert_product(const ExpertsJob *job, uint32_t id, uint32_t matrix) {
    const ExpertsRun *run = job->run;
    const uint64_t place = run->starts[id] - run->starts[run->chosen[run->wave]];
    uint8_t *room = run->cpu->shared_scratch + job->at.rooms + place * job->at.pair_bytes;
    MatmulJob product = batch_product(job, matrix);
    product.tokens = tokens_of(run, id);
    product.out = (float *)(room + product.tokens * job->at.pair_outputs[matrix]);
    if (matrix == EXPERT_DOWN || product.tokens < run->tokens) {
        product.slices = room + product.tokens * job->at.pair_inputs[matrix];
    }
    return product;
}

static const float *bias_of(const ExpertsRun *run, uint32_t id, uint32_t matrix) {
    const float *biases = run->biases[matrix];
    return biases ? biases + (uint64_t)id * output_width(&run->shape, matrix) : NULL;
}

static uint32_t part_start(const ExpertsJob *job, uint32_t count, uint32_t part) {
    return (uint32_t)((uint64_t)count * part / job->parts);
}

/* Shares out the batch's tokens, given how many rows as wide as the input they touch. */
static void run_by_tokens(ExpertsJob *job, uint64_t rows, PoolTask *task) {
    const ExpertsRun *run = job->run;
    const uint64_t values = rows * run->shape.formats[EXPERT_GATE].columns;
    job->parts =
        (uint32_t)size_min(size_min(size_div_up(values, MIN_TASK_VALUES), run->tokens),
                           (uint64_t)pool_threads(run->cpu->pool) * PROMPT_TASKS_PER_THREAD);
    pool_run(run->cpu->pool, job->parts, task, job);
}

/* ---- Grouping ---- */

static void group_pairs(ExpertsRun *run, ExpertPair *pairs) {
    const uint32_t count = run->shape.count;
    const uint64_t used = run->shape.used;
    uint32_t *starts = (uint32_t *)run->cpu->shared_scratch;
    uint32_t *chosen = starts + count + 1;
    memset(starts, 0, (count + 1) * sizeof *starts);
    for (uint64_t token = 0; token < run->tokens; token++) {
        for (uint64_t i = 0; i < used; i++) {
            starts[(uint32_t)run->routes[token * 2 * used + i]]++;
        }
    }
    run->chosen_count = 0;
    for (uint32_t id = 0, end = 0; id <= count; id++) {
        if (starts[id] > 0) {
            chosen[run->chosen_count++] = id;
        }
        end += starts[id];
        starts[id] = end;
    }
    /* Filling backwards takes each expert's end down to its start. */
    for (uint32_t token = run->tokens; token-- > 0;) {
        const float *route = run->routes + token * (2 * used);
        for (uint64_t i = 0; i < used; i++) {
            pairs[--starts[(uint32_t)route[i]]] = (ExpertPair){token, route[used + i]};
        }
    }
    run->starts = starts;
    run->chosen = chosen;
}

static void prepare_task(void *argument, uint32_t task, uint32_t thread) {
    (void)thread;
    const ExpertsJob *job = argument;
    const ExpertsRun *run = job->run;
    const uint64_t width = run->shape.formats[EXPERT_GATE].columns;
    const uint32_t first = part_start(job, run->tokens, task);
    const uint32_t end = part_start(job, run->tokens, task + 1);
    for (uint32_t matrix = 0; matrix < job->at.input_count; matrix++) {
        const MatmulJob product = batch_product(job, matrix);
        for (uint32_t token = first; token < end; token++) {
            matmul_prepare_token(&product, token, run->in + token * width, NULL);
        }
    }
    memset(run->out + first * width, 0, (end - first) * width * sizeof(float));
}

void cpu_experts_begin(ExpertsRun *run) {
    ExpertsJob job = job_for(run);
    group_pairs(run, job.pairs);
    run->wave = run->wave_end = 0;
    run_by_tokens(&job, run->tokens, prepare_task);
}

/* ---- Waves ---- */

static void gather_task(void *argument, uint32_t task, uint32_t thread) {
    (void)thread;
    const ExpertsJob *job = argument;
    const uint32_t id = job->run->chosen[job->run->wave + task];
    const ExpertPair *pairs = job->pairs + job->run->starts[id];
    for (uint32_t matrix = 0; matrix < job->at.input_count; matrix++) {
        const MatmulJob from = batch_product(job, matrix);
        const MatmulJob to = expert_product(job, id, matrix);
        for (uint32_t column = 0; to.slices != from.slices && column < to.format->columns;
             column += PANEL_COLUMNS) {
            for (uint32_t i = 0; i < to.tokens; i++) {
                memcpy(matmul_slice(&to, column, i), matmul_slice(&from, column, pairs[i].token),
                       to.kernel->slice_bytes);
            }
        }
    }
}

static void sum_task(void *argument, uint32_t task, uint32_t thread) {
    (void)thread;
    const ExpertsJob *job = argument;
    const ExpertsRun *run = job->run;
    const uint64_t width = output_width(&run->shape, EXPERT_DOWN);
    const uint32_t first = part_start(job, run->tokens, task);
    const uint32_t end = part_start(job, run->tokens, task + 1);
    for (uint32_t index = run->wave; index < run->wave_end; index++) {
        const uint32_t id = run->chosen[index];
        const ExpertPair *pairs = job->pairs + run->starts[id];
        const MatmulJob down = expert_product(job, id, EXPERT_DOWN);
        for (uint32_t i = 0; i < down.tokens && pairs[i].token < end; i++) {
            if (pairs[i].token >= first) {
                run->cpu->kernels->accumulate(down.out + i * width, bias_of(run, id, EXPERT_DOWN),
                                              pairs[i].share, run->out + pairs[i].token * width,
                                              (uint32_t)width);
            }
        }
    }
}

static uint32_t pairs_up_to(const ExpertsRun *run, uint32_t last) {
    return run->starts[run->chosen[last] + 1] - run->starts[run->chosen[run->wave]];
}

bool cpu_experts_next_wave(ExpertsRun *run) {
    ExpertsJob job = job_for(run);
    if (run->wave < run->wave_end) {
        run_by_tokens(&job, pairs_up_to(run, run->wave_end - 1), sum_task);
    }
    run->wave = run->wave_end;
    while (run->wave_end < run->chosen_count &&
           pairs_up_to(run, run->wave_end) <= job.at.wave_pairs) {
        run->wave_end++;
    }
    if (run->tokens > 1) {
        pool_run(run->cpu->pool, run->wave_end - run->wave, gather_task, &job);
    }
    return run->wave < run->wave_end;
}

/* ---- Products ---- */

static void multiply_task(void *argument, uint32_t task, uint32_t thread) {
    const ExpertsJob *job = argument;
    const uint64_t end = row_shares_start(&job->shares, task + 1);
    for (uint64_t row = row_shares_start(&job->shares, task); row < end;) {
        const uint64_t index = row / job->padded_rows;
        const uint64_t start = index * job->padded_rows;
        const ExpertRows *expert = &job->experts[index / job->matrices];
        const uint32_t matrix = job->first_matrix + (uint32_t)(index % job->matrices);
        MatmulJob product = expert_product(job, expert->id, matrix);
        product.rows = expert->matrices[matrix];
        matmul_rows(&product, (uint32_t)(row - start),
                    (uint32_t)size_min(end - start, product.out_stride),
                    cpu_thread_scratch(job->run->cpu, thread));
        row = start + job->padded_rows;
    }
}

static void multiply(ExpertsJob *job, uint32_t first_matrix, uint32_t matrices, uint64_t pairs) {
    const ExpertsRun *run = job->run;
    const uint64_t rows = output_width(&run->shape, first_matrix);
    const uint32_t threads = pool_threads(run->cpu->pool);
    job->first_matrix = first_matrix;
    job->matrices = matrices;
    job->padded_rows = size_round_up(rows, PANEL_ROWS);
    job->shares =
        row_shares_make(job->padded_rows * matrices * job->count, PANEL_ROWS,
                        threads * (run->path == MATMUL_PANEL ? PROMPT_TASKS_PER_THREAD : 1),
                        pairs * matrices * rows * run->shape.formats[first_matrix].bytes);
    pool_run(run->cpu->pool, job->shares.rounds * job->shares.round_tasks, multiply_task, job);
}

static void activate_task(void *argument, uint32_t task, uint32_t thread) {
    (void)thread;
    const ExpertsJob *job = argument;
    const ExpertsRun *run = job->run;
    const CpuKernels *kernels = run->cpu->kernels;
    const uint32_t id = job->experts[task / job->parts].id;
    const uint32_t width = output_width(&run->shape, EXPERT_GATE);
    const MatmulJob down = expert_product(job, id, EXPERT_DOWN);
    float *const outputs[] = {expert_product(job, id, EXPERT_GATE).out,
                              expert_product(job, id, EXPERT_UP).out};
    for (uint32_t token = part_start(job, down.tokens, task % job->parts);
         token < part_start(job, down.tokens, task % job->parts + 1); token++) {
        const uint64_t at = (uint64_t)token * width;
        for (uint32_t i = 0; i < EXPERT_DOWN; i++) {
            if (run->biases[i]) {
                kernels->affine(outputs[i] + at, NULL, bias_of(run, id, i), outputs[i] + at, width);
            }
        }
        float *hidden = outputs[EXPERT_GATE] + at;
        kernels->activate(run->shape.function, hidden, outputs[EXPERT_UP] + at, hidden, width);
        matmul_prepare_token(&down, token, hidden, NULL);
    }
}

void cpu_experts_compute(const ExpertsRun *run, const ExpertRows *experts, uint32_t count) {
    if (count == 0) {
        return;
    }
    ExpertsJob job = job_for(run);
    job.experts = experts;
    job.count = count;
    uint64_t pairs = 0;
    for (uint32_t i = 0; i < count; i++) {
        pairs += tokens_of(run, experts[i].id);
    }
    multiply(&job, EXPERT_GATE, 2, pairs);
    job.parts = (uint32_t)size_div_up(pairs * output_width(&run->shape, EXPERT_GATE),
                                      (uint64_t)count * MIN_TASK_VALUES);
    pool_run(run->cpu->pool, count * job.parts, activate_task, &job);
    multiply(&job, EXPERT_DOWN, 1, pairs);
}
