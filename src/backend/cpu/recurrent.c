/* Ops with recurrent state. Threads split columns or heads, since tokens must run in order. */
#include "backend/cpu/kernels.h"

#include <math.h>
#include <string.h>

/* ---- Causal convolution. The state is the last taps − 1 input rows, oldest first. ---- */

typedef struct ConvolveArgs {
    const CpuKernels *kernels;
    const ConvolveOp *convolve;
    const float *kernel, *in;
    float *state, *out;
    uint32_t tokens;
} ConvolveArgs;

static void convolve_task(void *argument, uint64_t first, uint64_t end, uint32_t thread) {
    (void)thread;
    const ConvolveArgs *args = argument;
    const uint64_t columns = args->convolve->columns;
    const ConvolveRange range = {.taps = args->convolve->taps,
                                 .columns = (uint32_t)(end - first),
                                 .tokens = args->tokens,
                                 .stride = columns,
                                 .kernel = args->kernel + first * args->convolve->taps,
                                 .state = args->state + first,
                                 .in = args->in + first,
                                 .out = args->out + first};
    args->kernels->convolve(&range);
    for (uint64_t row = 0; row + 1 < range.taps; row++) {
        memmove(args->state + row * columns + first, convolve_history(&range, args->tokens + row),
                range.columns * sizeof(float));
    }
}

void cpu_convolve(const CpuBackend *cpu, const ConvolveOp *convolve, const float *kernel,
                  float *state, const float *in, float *out, uint32_t tokens) {
    ConvolveArgs args = {cpu->kernels, convolve, kernel, in, state, out, tokens};
    cpu_run_ranges(cpu->pool, convolve->columns, CONVOLVE_COLUMNS, convolve_task, &args);
}

/* ---- The gated delta rule ---- */

typedef struct DeltaArgs {
    const CpuBackend *cpu;
    const DeltaNetOp *net;
    const DeltaNetInput *input;
    float *state, *out;
} DeltaArgs;

CpuScratchSize cpu_delta_net_scratch(const DeltaNetOp *net, uint32_t tokens) {
    const uint64_t floats = size_min(tokens, DELTA_TOKENS) * 2 * net->key_size;
    return (CpuScratchSize){0, size_round_up(floats * sizeof(float), CACHE_LINE)};
}

/* Returns exp(rate × softplus(x)). Negligible factors become 0, to avoid slow subnormals. */
static float decay_factor(float rate, float x) {
    const float exponent = rate * (x > 20 ? x : log1pf(expf(x)));
    return exponent < -40 ? 0 : expf(exponent);
}

static void delta_task(void *argument, uint32_t head, uint32_t thread) {
    const DeltaArgs *args = argument;
    const DeltaNetOp *net = args->net;
    const DeltaNetInput *input = args->input;
    const uint64_t key_width = (uint64_t)net->key_heads * net->key_size;
    const uint64_t value_width = (uint64_t)net->value_heads * net->value_size;
    const uint64_t key_head =
        net->tiled ? head % net->key_heads : head / (net->value_heads / net->key_heads);
    const uint64_t column = (uint64_t)head * net->value_size;
    DeltaChunk chunk = {.key_size = net->key_size,
                        .value_size = net->value_size,
                        .in_stride = 2 * key_width + value_width,
                        .out_stride = value_width,
                        .state = args->state + column * net->key_size,
                        .scratch = (float *)cpu_thread_scratch(args->cpu, thread)};
    for (uint64_t first = 0; first < input->tokens; first += DELTA_TOKENS) {
        const float *mixed = input->mixed + first * chunk.in_stride;
        chunk.tokens = (uint32_t)size_min(input->tokens - first, DELTA_TOKENS);
        chunk.queries = mixed + key_head * net->key_size;
        chunk.keys = chunk.queries + key_width;
        chunk.values = mixed + 2 * key_width + column;
        chunk.out = args->out + first * value_width + column;
        for (uint32_t i = 0; i < chunk.tokens; i++) {
            const uint64_t at = (first + i) * net->value_heads + head;
            chunk.decays[i] =
                decay_factor(input->decay_rate[head], input->decays[at] + input->decay_bias[head]);
            chunk.rates[i] = input->rates[at];
        }
        args->cpu->kernels->activate(ACTIVATION_SIGMOID, chunk.rates, NULL, chunk.rates,
                                     chunk.tokens);
        args->cpu->kernels->delta_rule(&chunk);
    }
}

void cpu_delta_net(const CpuBackend *cpu, const DeltaNetOp *net, const DeltaNetInput *input,
                   float *state, float *out) {
    DeltaArgs args = {cpu, net, input, state, out};
    pool_run(cpu->pool, net->value_heads, delta_task, &args);
}
