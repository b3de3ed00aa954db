/* Mixture of experts: routes tokens, groups them by expert, runs each expert's FFN, and sums.
 *
 * A "pair" is one token with one of its experts. Pairs are sorted by expert and then by token. A
 * "wave" is a run of experts whose pairs fit the scratch together. */
#include "backend/cpu/matmul.h"

#include <math.h>
#include <string.h>

/* ---- Routing: top-k of the scores, then softmax ---- */

/* A routing task with fewer scores costs more to hand to a thread than to compute. */
#define MIN_TASK_SCORES 4096

typedef struct RouteArgs {
    const RouteOp *route;
    const float *scales, *scores;
    float *out;
    uint32_t count, used;
} RouteArgs;

/* Finds the `used` best ids by insertion sort, best first. `ids` needs `used` + 1 elements. */
static void top_k(const float *scores, uint32_t count, uint32_t used, uint32_t *ids) {
    for (uint32_t id = 0; id < count; id++) {
        uint32_t rank = (uint32_t)size_min(id, used);
        for (; rank > 0 && scores[id] > scores[ids[rank - 1]]; rank--) {
            ids[rank] = ids[rank - 1];
        }
        ids[rank] = id;
    }
}

static void route_token(const RouteArgs *args, const float *scores, float *out) {
    uint32_t ids[CPU_MAX_EXPERTS_USED + 1] = {0};
    top_k(scores, args->count, args->used, ids);
    float maximum = scores[ids[0]];
    /* top_k may skip a NaN score. A NaN maximum makes every weight NaN, so the logits show it. */
    for (uint32_t id = 0; id < args->count; id++) {
        maximum = isnan(scores[id]) ? NAN : maximum;
    }
    const bool chosen_only = args->route->renormalised;
    double total = 0;
    for (uint32_t i = 0; i < (chosen_only ? args->used : args->count); i++) {
        total += expf(scores[chosen_only ? ids[i] : i] - maximum);
    }
    for (uint32_t i = 0; i < args->used; i++) {
        const float weight = expf(scores[ids[i]] - maximum) / (float)total;
        out[i] = (float)ids[i];
        out[args->used + i] = args->scales ? weight * args->scales[ids[i]] : weight;
    }
}

static void route_task(void *argument, uint64_t first, uint64_t end, uint32_t thread) {
    (void)thread;
    const RouteArgs *args = argument;
    for (uint64_t token = first; token < end; token++) {
        route_token(args, args->scores + token * args->count, args->out + token * 2 * args->used);
    }
}

void cpu_route(const CpuBackend *cpu, const RouteOp *route, const float *scales,
               const float *scores, float *out, uint32_t tokens, uint32_t count, uint32_t used) {
    RouteArgs args = {route, scales, scores, out, count, used};
    cpu_run_ranges(cpu->pool, tokens, size_div_up(MIN_TASK_SCORES, count), route_task, &args);
}

/* ---- Expert FFNs ---- */

/* A wave holds up to this many pairs, or as many as the batch has tokens if that is more. */
#define WAVE_PAIRS 256
/* In prefill the experts get unequal numbers of tokens, so smaller tasks balance the load. */
#define PROMPT_TASKS_PER_THREAD 4
#define MIN_PROMPT_TOKENS 12

typedef struct ExpertPair {
    uint32_t token;
    float weight;
} ExpertPair;

/* Byte offsets into the shared scratch, which starts with ExpertsRun's `starts` and `chosen`. */
typedef struct ExpertsLayout {
    uint64_t pairs, inputs[EXPERT_DOWN], buffers, end;
    uint32_t wave_pairs;
    uint32_t input_count; /* prepared inputs: 1 if gate and up can share one, else 2 */
    /* An expert with n tokens has a buffer of n × pair_bytes. A matrix's input is at n ×
     * pair_inputs in it, and its output at n × pair_outputs. Down's output overlays gate's and up's
     * data. */
    uint64_t pair_bytes, pair_inputs[EXPERT_MATRICES], pair_outputs[EXPERT_MATRICES];
} ExpertsLayout;

static uint32_t output_width(const ExpertsShape *shape, uint32_t matrix) {
    return shape->formats[matrix == EXPERT_DOWN ? EXPERT_GATE : EXPERT_DOWN].columns;
}

static ExpertsLayout layout_for(const CpuKernels *kernels, const ExpertsShape *shape,
                                uint32_t tokens) {
    const RowFormat *gate = &shape->formats[EXPERT_GATE];
    const RowFormat *up = &shape->formats[EXPERT_UP];
    const bool shared = cpu_matmul_shares_input(kernels, gate, up);
    const uint64_t pairs = (uint64_t)tokens * shape->used;
    ExpertsLayout at = {.wave_pairs = (uint32_t)size_max(tokens, size_min(pairs, WAVE_PAIRS)),
                        .input_count = shared ? 1 : 2};
    scratch_reserve(&at.end, (2 * (uint64_t)shape->count + 1) * sizeof(uint32_t));
    at.pairs = scratch_reserve(&at.end, pairs * sizeof(ExpertPair));
    at.pair_inputs[EXPERT_DOWN] =
        scratch_reserve(&at.pair_bytes, matmul_token_bytes(kernels, &shape->formats[EXPERT_DOWN]));
    uint64_t down_end = at.pair_bytes;
    at.pair_outputs[EXPERT_DOWN] = scratch_reserve(&down_end, gate->columns * sizeof(float));
    for (uint32_t i = 0; i < EXPERT_DOWN; i++) {
        const uint64_t bytes = matmul_token_bytes(kernels, &shape->formats[i]);
        const bool own = i < at.input_count;
        at.inputs[i] = own ? scratch_reserve(&at.end, size_mul(bytes, tokens)) : at.inputs[0];
        at.pair_inputs[i] = own ? scratch_reserve(&at.pair_bytes, bytes) : at.pair_inputs[0];
        at.pair_outputs[i] =
            scratch_reserve(&at.pair_bytes, output_width(shape, i) * sizeof(float));
    }
    at.pair_bytes = size_max(at.pair_bytes, down_end);
    at.buffers = scratch_reserve(&at.end, size_mul(at.pair_bytes, at.wave_pairs));
    return at;
}

CpuScratchSize cpu_experts_scratch(const CpuKernels *kernels, const ExpertsShape *shape,
                                   uint32_t tokens) {
    uint64_t thread_bytes = 0;
    for (const RowFormat *at = shape->formats; at < shape->formats + EXPERT_MATRICES; at++) {
        thread_bytes = size_max(thread_bytes, cpu_matmul_scratch(kernels, at, tokens).thread_bytes);
    }
    return (CpuScratchSize){layout_for(kernels, shape, tokens).end, thread_bytes};
}

typedef struct ExpertsArgs {
    const ExpertsRun *run;
    ExpertsLayout at;
    ExpertPair *pairs;
    const ExpertRows *experts;
    uint32_t count;
    uint32_t parts; /* tasks among which an expert's tokens, or the batch's, are split */
    /* The matrices to multiply now: gate and up, or down. Their rows in all the experts are
     * scheduled as one tall matrix, in which each matrix takes `padded_rows`. */
    uint32_t first_matrix, matrices;
    uint64_t padded_rows;
} ExpertsArgs;

static ExpertsArgs args_for(const ExpertsRun *run) {
    ExpertsArgs args = {.run = run, .at = layout_for(run->cpu->kernels, &run->shape, run->tokens)};
    args.pairs = (ExpertPair *)(run->cpu->shared_scratch + args.at.pairs);
    return args;
}

static uint32_t tokens_of(const ExpertsRun *run, uint32_t id) {
    return run->starts[id + 1] - run->starts[id];
}

/* Returns a projection's matmul for the whole batch. Only gate and up get a prepared input. */
static Matmul batch_product(const ExpertsArgs *args, uint32_t matrix) {
    const ExpertsRun *run = args->run;
    uint8_t *slices =
        matrix == EXPERT_DOWN ? NULL : run->cpu->shared_scratch + args->at.inputs[matrix];
    Matmul product = matmul_make(run->cpu, &run->shape.formats[matrix], run->tokens, slices);
    product.out_stride = output_width(&run->shape, matrix);
    return product;
}

/* Returns one expert's matmul. If all tokens use the expert, gate and up read the batch's input. */
static Matmul expert_product(const ExpertsArgs *args, uint32_t id, uint32_t matrix) {
    const ExpertsRun *run = args->run;
    const uint64_t first_pair = run->starts[id] - run->starts[run->chosen[run->wave]];
    uint8_t *buffer =
        run->cpu->shared_scratch + args->at.buffers + first_pair * args->at.pair_bytes;
    Matmul product = batch_product(args, matrix);
    product.tokens = tokens_of(run, id);
    product.out = (float *)(buffer + product.tokens * args->at.pair_outputs[matrix]);
    if (matrix == EXPERT_DOWN || product.tokens < run->tokens) {
        product.slices = buffer + product.tokens * args->at.pair_inputs[matrix];
    }
    return product;
}

static const float *bias_of(const ExpertsRun *run, uint32_t id, uint32_t matrix) {
    const float *biases = run->biases[matrix];
    return biases ? biases + (uint64_t)id * output_width(&run->shape, matrix) : NULL;
}

static uint32_t part_start(const ExpertsArgs *args, uint32_t count, uint32_t part) {
    return (uint32_t)((uint64_t)count * part / args->parts);
}

/* Splits the batch's tokens among threads. `rows` is the total work, in hidden-size vectors. */
static void run_by_tokens(ExpertsArgs *args, uint64_t rows, PoolTask *task) {
    const ExpertsRun *run = args->run;
    const uint64_t values = rows * run->shape.formats[EXPERT_GATE].columns;
    args->parts =
        (uint32_t)size_min(size_min(size_div_up(values, MIN_TASK_VALUES), run->tokens),
                           (uint64_t)pool_threads(run->cpu->pool) * PROMPT_TASKS_PER_THREAD);
    pool_run(run->cpu->pool, args->parts, task, args);
}

/* ---- Grouping pairs by expert, with a counting sort ---- */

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
    /* starts[id] is now the end of the expert's pairs. Filling backwards lowers it to the start. */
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
    const ExpertsArgs *args = argument;
    const ExpertsRun *run = args->run;
    const uint64_t width = run->shape.formats[EXPERT_GATE].columns;
    const uint32_t first = part_start(args, run->tokens, task);
    const uint32_t end = part_start(args, run->tokens, task + 1);
    for (uint32_t matrix = 0; matrix < args->at.input_count; matrix++) {
        const Matmul product = batch_product(args, matrix);
        for (uint32_t token = first; token < end; token++) {
            matmul_prepare_token(&product, token, run->in + token * width, NULL);
        }
    }
    memset(run->out + first * width, 0, (end - first) * width * sizeof(float));
}

void cpu_experts_begin(ExpertsRun *run) {
    ExpertsArgs args = args_for(run);
    group_pairs(run, args.pairs);
    run->wave = run->wave_end = 0;
    run_by_tokens(&args, run->tokens, prepare_task);
}

/* ---- Waves ---- */

static void gather_task(void *argument, uint32_t task, uint32_t thread) {
    (void)thread;
    const ExpertsArgs *args = argument;
    const uint32_t id = args->run->chosen[args->run->wave + task];
    const ExpertPair *pairs = args->pairs + args->run->starts[id];
    for (uint32_t matrix = 0; matrix < args->at.input_count; matrix++) {
        const Matmul from = batch_product(args, matrix);
        const Matmul to = expert_product(args, id, matrix);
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
    const ExpertsArgs *args = argument;
    const ExpertsRun *run = args->run;
    const uint64_t width = output_width(&run->shape, EXPERT_DOWN);
    const uint32_t first = part_start(args, run->tokens, task);
    const uint32_t end = part_start(args, run->tokens, task + 1);
    for (uint32_t index = run->wave; index < run->wave_end; index++) {
        const uint32_t id = run->chosen[index];
        const ExpertPair *pairs = args->pairs + run->starts[id];
        const Matmul down = expert_product(args, id, EXPERT_DOWN);
        for (uint32_t i = 0; i < down.tokens && pairs[i].token < end; i++) {
            if (pairs[i].token >= first) {
                run->cpu->kernels->accumulate(down.out + i * width, bias_of(run, id, EXPERT_DOWN),
                                              pairs[i].weight, run->out + pairs[i].token * width,
                                              (uint32_t)width);
            }
        }
    }
}

static uint32_t pairs_up_to(const ExpertsRun *run, uint32_t last) {
    return run->starts[run->chosen[last] + 1] - run->starts[run->chosen[run->wave]];
}

bool cpu_experts_next_wave(ExpertsRun *run) {
    ExpertsArgs args = args_for(run);
    if (run->wave < run->wave_end) {
        run_by_tokens(&args, pairs_up_to(run, run->wave_end - 1), sum_task);
    }
    run->wave = run->wave_end;
    while (run->wave_end < run->chosen_count &&
           pairs_up_to(run, run->wave_end) <= args.at.wave_pairs) {
        run->wave_end++;
    }
    if (run->tokens > 1) {
        pool_run(run->cpu->pool, run->wave_end - run->wave, gather_task, &args);
    }
    return run->wave < run->wave_end;
}

/* ---- Products ---- */

static void multiply_task(void *argument, uint64_t first, uint64_t end, uint32_t thread) {
    const ExpertsArgs *args = argument;
    for (uint64_t row = first; row < end;) {
        const uint64_t index = row / args->padded_rows;
        const uint64_t start = index * args->padded_rows;
        const ExpertRows *expert = &args->experts[index / args->matrices];
        const uint32_t matrix = args->first_matrix + (uint32_t)(index % args->matrices);
        Matmul product = expert_product(args, expert->id, matrix);
        product.rows = expert->matrices[matrix];
        matmul_rows(&product, (uint32_t)(row - start),
                    (uint32_t)size_min(end - start, product.out_stride),
                    cpu_thread_scratch(args->run->cpu, thread));
        row = start + args->padded_rows;
    }
}

static void multiply(ExpertsArgs *args, uint32_t first_matrix, uint32_t matrices, uint64_t pairs) {
    const ExpertsRun *run = args->run;
    const uint64_t rows = output_width(&run->shape, first_matrix);
    const uint32_t threads = pool_threads(run->cpu->pool);
    args->first_matrix = first_matrix;
    args->matrices = matrices;
    args->padded_rows = size_round_up(rows, PANEL_ROWS);
    const uint32_t tasks =
        threads * (run->tokens >= MIN_PROMPT_TOKENS ? PROMPT_TASKS_PER_THREAD : 1);
    const uint64_t bytes = pairs * matrices * rows * run->shape.formats[first_matrix].bytes;
    row_schedule_run(run->cpu->pool, args->padded_rows * matrices * args->count, PANEL_ROWS, tasks,
                     bytes, multiply_task, args);
}

static void activate_task(void *argument, uint32_t task, uint32_t thread) {
    (void)thread;
    const ExpertsArgs *args = argument;
    const ExpertsRun *run = args->run;
    const CpuKernels *kernels = run->cpu->kernels;
    const uint32_t id = args->experts[task / args->parts].id;
    const uint32_t width = output_width(&run->shape, EXPERT_GATE);
    const Matmul down = expert_product(args, id, EXPERT_DOWN);
    float *const outputs[] = {expert_product(args, id, EXPERT_GATE).out,
                              expert_product(args, id, EXPERT_UP).out};
    for (uint32_t token = part_start(args, down.tokens, task % args->parts);
         token < part_start(args, down.tokens, task % args->parts + 1); token++) {
        const uint64_t at = (uint64_t)token * width;
        for (uint32_t i = 0; i < EXPERT_DOWN; i++) {
            if (run->scales[i]) {
                kernels->scale(outputs[i] + at, run->scales[i][id], NULL, 0, outputs[i] + at,
                               width);
            }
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
    ExpertsArgs args = args_for(run);
    args.experts = experts;
    args.count = count;
    uint64_t pairs = 0;
    for (uint32_t i = 0; i < count; i++) {
        pairs += tokens_of(run, experts[i].id);
    }
    multiply(&args, EXPERT_GATE, 2, pairs);
    args.parts = (uint32_t)size_div_up(pairs * output_width(&run->shape, EXPERT_GATE),
                                       (uint64_t)count * MIN_TASK_VALUES);
    pool_run(run->cpu->pool, count * args.parts, activate_task, &args);
    multiply(&args, EXPERT_DOWN, 1, pairs);
}
