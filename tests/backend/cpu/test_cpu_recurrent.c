/* The convolution and the gated delta rule, against their definitions with arithmetic in doubles.
 */
#include "cpu_check.h"

#define MOST_SIZE 128

/* The outputs, and after them the last state. */
static float *fresh_result(checker *test, size_t outputs, size_t state) {
    float *result = fenced_floats(test, outputs + state);
    memset(result + outputs, 0, state * sizeof *result);
    return result;
}

static void check_convolution(checker *test, convolve_op shape, uint32_t tokens) {
    (void)snprintf(test->subject, sizeof test->subject, "%u taps", shape.taps);
    const size_t columns = shape.columns;
    const size_t size = tokens * columns;
    const size_t state = columns * (shape.taps - 1);
    const float *kernel = random_floats(test, columns * shape.taps, 1);
    const float *in = random_floats(test, size, 3);
    cpu backend = {.kernels = test->kernels, .workers = test->one_thread};
    float *whole = fresh_result(test, size, state);
    cpu_convolve(&backend, &shape, kernel, whole + size, in, whole, tokens);
    for (size_t i = 0; i < size; i++) {
        double sum = 0;
        for (size_t back = 0; back < shape.taps && back <= i / columns; back++) {
            sum +=
                (double)in[i - back * columns] * kernel[(i % columns + 1) * shape.taps - 1 - back];
        }
        CHECK(test, is_close(whole[i], activate(ACTIVATION_SILU, sum), 3e-6));
    }
    backend.workers = test->many_threads;
    float *pieces = fresh_result(test, size, state);
    for (uint32_t at = 0, batch = 0; at < tokens; at += batch++) {
        cpu_convolve(&backend, &shape, kernel, pieces + size, in + at * columns,
                     pieces + at * columns, (uint32_t)size_min(batch, tokens - at));
    }
    CHECK(test, same_bits(whole, pieces, size + state));
    fenced_release(test);
}

typedef struct problem {
    delta_net_op shape;
    delta_net_input input;
    size_t key_width, value_width, width, outputs, state;
} problem;

static const float *solve(checker *test, pool *workers, const problem *task, uint32_t batch) {
    const cpu backend =
        fenced_cpu(test, test->kernels, workers, cpu_delta_net_scratch(&task->shape, batch));
    float *result = fresh_result(test, task->outputs, task->state);
    for (uint64_t at = 0; at < task->input.tokens; at += batch) {
        delta_net_input input = task->input;
        input.tokens = (uint32_t)size_min(input.tokens - at, batch);
        input.mixed += at * task->width;
        input.decays += at * task->shape.value_heads;
        input.rates += at * task->shape.value_heads;
        cpu_delta_net(&backend, &task->shape, &input, result + task->outputs,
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

static void check_column(checker *test, const problem *task, size_t column, const float *out) {
    const delta_net_op *shape = &task->shape;
    const delta_net_input *input = &task->input;
    const uint32_t size = shape->key_size;
    const size_t head = column / shape->value_size;
    const size_t key_head =
        shape->tiled ? head % shape->key_heads : head * shape->key_heads / shape->value_heads;
    double state[MOST_SIZE] = {0};
    for (size_t token = 0; token < input->tokens; token++) {
        const float *query = input->mixed + token * task->width + key_head * size;
        const float *key = query + task->key_width;
        const double key_scale = inverse_length(key, size);
        const size_t at = token * shape->value_heads + head;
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
static void check_delta_net(checker *test, delta_net_op shape, uint32_t tokens, uint32_t live) {
    (void)snprintf(test->subject, sizeof test->subject, "delta heads of %u by %u", shape.key_size,
                   shape.value_size);
    problem task = {.shape = shape,
                    .key_width = (size_t)shape.key_heads * shape.key_size,
                    .value_width = (size_t)shape.value_heads * shape.value_size};
    task.width = 2 * task.key_width + task.value_width;
    task.outputs = tokens * task.value_width;
    task.state = task.value_width * shape.key_size;
    float *mixed = random_floats(test, tokens * task.width, 2);
    memset(mixed + live * task.width, 0, (tokens - live) * task.width * sizeof *mixed);
    float *decays = random_floats(test, (size_t)tokens * shape.value_heads, 3);
    decays[2UL * shape.value_heads] = 200;
    float *decay_rate = fenced_floats(test, shape.value_heads);
    for (uint32_t head = 0; head < shape.value_heads; head++) {
        decay_rate[head] = -0.5F / (float)(1 + 20 * head);
    }
    task.input = (delta_net_input){mixed,
                                   decays,
                                   random_floats(test, (size_t)tokens * shape.value_heads, 5),
                                   decay_rate,
                                   random_floats(test, shape.value_heads, 1),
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
    fenced_release(test);
}

static void check_set(checker *test) {
    check_convolution(test, (convolve_op){.columns = 531, .taps = 4}, 20);
    check_convolution(test, (convolve_op){.columns = 5, .taps = 1}, 3);
    check_convolution(test, (convolve_op){.columns = 32, .taps = CPU_MAX_TAPS}, 40);
    static const delta_net_op shapes[] = {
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
