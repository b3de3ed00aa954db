/* The convolution and the gated delta rule, against their definitions with arithmetic in doubles.
 */
#include "cpu_check.h"

#define MOST_SIZE 128

/* The result holds the outputs, followed by the final state. */
static float *fresh_result(Checker *test, size_t outputs, size_t state) {
    float *result = guarded_floats(test, outputs + state);
    memset(result + outputs, 0, state * sizeof *result);
    return result;
}

static void check_convolution(Checker *test, ConvolveOp convolve, uint32_t tokens) {
    (void)snprintf(test->subject, sizeof test->subject, "%u taps", convolve.taps);
    const size_t columns = convolve.columns;
    const size_t size = tokens * columns;
    const size_t state = columns * (convolve.taps - 1);
    const float *kernel = random_floats(test, columns * convolve.taps, 1);
    const float *in = random_floats(test, size, 3);
    CpuBackend cpu = {.kernels = test->kernels, .pool = test->one_thread};
    float *whole = fresh_result(test, size, state);
    cpu_convolve(&cpu, &convolve, kernel, whole + size, in, whole, tokens);
    for (size_t i = 0; i < size; i++) {
        double sum = 0;
        for (size_t back = 0; back < convolve.taps && back <= i / columns; back++) {
            sum += (double)in[i - back * columns] *
                   kernel[(i % columns + 1) * convolve.taps - 1 - back];
        }
        CHECK(test, is_close(whole[i], activate(ACTIVATION_SILU, sum), 3e-6));
    }
    cpu.pool = test->many_threads;
    float *batched = fresh_result(test, size, state);
    for (uint32_t at = 0, batch = 0; at < tokens; at += batch++) {
        cpu_convolve(&cpu, &convolve, kernel, batched + size, in + at * columns,
                     batched + at * columns, (uint32_t)size_min(batch, tokens - at));
    }
    CHECK(test, same_bits(whole, batched, size + state));
    guarded_release(test);
}

typedef struct Problem {
    DeltaNetOp net;
    DeltaNetInput input;
    size_t key_width, value_width, width, outputs, state;
} Problem;

static const float *solve(Checker *test, Pool *pool, const Problem *task, uint32_t batch) {
    const CpuBackend cpu =
        guarded_cpu(test, test->kernels, pool, cpu_delta_net_scratch(&task->net, batch));
    float *result = fresh_result(test, task->outputs, task->state);
    for (uint64_t at = 0; at < task->input.tokens; at += batch) {
        DeltaNetInput input = task->input;
        input.tokens = (uint32_t)size_min(input.tokens - at, batch);
        input.mixed += at * task->width;
        input.decays += at * task->net.value_heads;
        input.rates += at * task->net.value_heads;
        cpu_delta_net(&cpu, &task->net, &input, result + task->outputs,
                      result + at * task->value_width);
    }
    return result;
}

static double inverse_length(const float *values, uint32_t size) {
    double squares = 1e-6;
    for (uint32_t i = 0; i < size; i++) {
        squares += (double)values[i] * values[i];
    }
    return 1 / sqrt(squares);
}

static void check_column(Checker *test, const Problem *task, size_t column, const float *out) {
    const DeltaNetOp *net = &task->net;
    const DeltaNetInput *input = &task->input;
    const uint32_t size = net->key_size;
    const size_t head = column / net->value_size;
    const size_t key_head =
        net->tiled ? head % net->key_heads : head * net->key_heads / net->value_heads;
    double state[MOST_SIZE] = {0};
    for (size_t token = 0; token < input->tokens; token++) {
        const float *query = input->mixed + token * task->width + key_head * size;
        const float *key = query + task->key_width;
        const double key_scale = inverse_length(key, size);
        const size_t at = token * net->value_heads + head;
        const double decay = exp(input->decay_rate[head] *
                                 log1p(exp((double)input->decays[at] + input->decay_bias[head])));
        double change = input->mixed[token * task->width + 2 * task->key_width + column];
        for (uint32_t i = 0; i < size; i++) {
            state[i] *= decay;
            change -= state[i] * key[i] * key_scale;
        }
        change *= activate(ACTIVATION_SIGMOID, input->rates[at]);
        double read = 0;
        for (uint32_t i = 0; i < size; i++) {
            state[i] += key[i] * key_scale * change;
            read += state[i] * query[i];
        }
        CHECK(test, is_close(out[token * task->value_width + column],
                             read * inverse_length(query, size) / sqrt(size), 2e-6));
    }
}

/* After `live` tokens the input is all 0, and the state only decays. */
static void check_delta_net(Checker *test, DeltaNetOp net, uint32_t tokens, uint32_t live) {
    (void)snprintf(test->subject, sizeof test->subject, "delta heads of %u by %u", net.key_size,
                   net.value_size);
    Problem task = {.net = net,
                    .key_width = (size_t)net.key_heads * net.key_size,
                    .value_width = (size_t)net.value_heads * net.value_size};
    task.width = 2 * task.key_width + task.value_width;
    task.outputs = tokens * task.value_width;
    task.state = task.value_width * net.key_size;
    float *mixed = random_floats(test, tokens * task.width, 2);
    memset(mixed + live * task.width, 0, (tokens - live) * task.width * sizeof *mixed);
    float *decays = random_floats(test, (size_t)tokens * net.value_heads, 3);
    decays[2UL * net.value_heads] = 200;
    float *decay_rate = guarded_floats(test, net.value_heads);
    for (uint32_t head = 0; head < net.value_heads; head++) {
        decay_rate[head] = -0.5F / (float)(1 + 20 * head);
    }
    task.input = (DeltaNetInput){mixed,
                                 decays,
                                 random_floats(test, (size_t)tokens * net.value_heads, 5),
                                 decay_rate,
                                 random_floats(test, net.value_heads, 1),
                                 tokens};
    const float *whole = solve(test, test->one_thread, &task, tokens);
    for (size_t column = 0; column < task.value_width; column++) {
        check_column(test, &task, column, whole);
    }
    const size_t size = task.outputs + task.state;
    for (size_t i = 0; i < size; i++) {
        CHECK(test, isnormal(whole[i]));
    }
    CHECK(test, same_bits(whole, solve(test, test->many_threads, &task, 37), size));
    CHECK(test, same_bits(whole, solve(test, test->many_threads, &task, 1), size));
    guarded_release(test);
}

static void check_set(Checker *test) {
    check_convolution(test, (ConvolveOp){.columns = 531, .taps = 4}, 20);
    check_convolution(test, (ConvolveOp){.columns = 5, .taps = 1}, 3);
    check_convolution(test, (ConvolveOp){.columns = 32, .taps = CPU_MAX_TAPS}, 40);
    static const DeltaNetOp shapes[] = {
        {.key_heads = 1, .value_heads = 1, .key_size = MOST_SIZE, .value_size = MOST_SIZE},
        {.key_heads = 2, .value_heads = 4, .key_size = 7, .value_size = 45},
        {.key_heads = 2, .value_heads = 6, .key_size = 16, .value_size = 16, .tiled = true},
    };
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        check_delta_net(test, shapes[i], 70, 70);
    }
    check_delta_net(test, shapes[1], 600, 9);
}

int main(void) {
    return check_every_set(check_set);
}
