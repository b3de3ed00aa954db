/* Sparse FFNs and the products beside a ReLU: right, independent of threads, waves and batches, and
 * never reading a row that is skipped. */
#include "cpu_check.h"

enum { NEURONS = 150, TOKENS = 5, THRESHOLD = 1 };

typedef struct Ffn {
    GraphNeurons layer;
    NeuronsOp neurons;
    const uint8_t *rows[NEURON_MATRICES];
    const float *in, *scores, *gate_bias, *down_bias;
    uint32_t width;
} Ffn;

/* The rows of neurons that are not selected, or do not fire, are NULL. */
static void run_tokens(Checker *test, const Ffn *model, Pool *pool, uint32_t first, uint32_t tokens,
                       uint32_t wave, float *out) {
    const CpuBackend cpu = guarded_cpu(test, test->kernels, pool,
                                       cpu_neurons_scratch(test->kernels, &model->layer, tokens));
    NeuronsRun run = {.cpu = &cpu,
                      .neurons = &model->neurons,
                      .layer = &model->layer,
                      .gate_bias = model->gate_bias,
                      .down_bias = model->down_bias,
                      .in = model->in + (size_t)first * model->width,
                      .scores = model->scores + (size_t)first * NEURONS,
                      .tokens = tokens};
    run.out = out + (size_t)first * model->width;
    cpu_neurons_begin(&run);
    for (uint32_t id = 0; id < NEURONS;) {
        for (run.wave_count = 0; id < NEURONS && run.wave_count < wave; id++) {
            run.ids[run.wave_count] = id;
            run.wave_count += run.selected[id];
        }
        for (size_t matrix = 0; matrix < NEURON_MATRICES; matrix++) {
            const uint64_t bytes = model->layer.matrices[matrix].format.bytes;
            for (uint32_t i = 0; i < run.wave_count; i++) {
                const bool needed = matrix == NEURON_GATE || run.firing[i];
                run.rows[matrix][i] = needed ? model->rows[matrix] + run.ids[i] * bytes : NULL;
            }
            if (matrix == NEURON_GATE) {
                cpu_neurons_fire(&run);
            }
        }
        cpu_neurons_add(&run);
    }
}

static double dot(const Ffn *model, size_t matrix, uint32_t id, const float *x, float *row) {
    const RowFormat *format = &model->layer.matrices[matrix].format;
    row_unpack(format, model->rows[matrix] + id * format->bytes, row);
    double sum = 0;
    for (uint32_t i = 0; i < model->width; i++) {
        sum += (double)row[i] * x[i];
    }
    return sum;
}

static void check_against_doubles(Checker *test, const Ffn *model, const float *out) {
    float *row = guarded_floats(test, model->width);
    double *sums = guarded_bytes(test, model->width * sizeof *sums);
    for (size_t token = 0; token < TOKENS; token++) {
        const float *x = model->in + token * model->width;
        for (uint32_t i = 0; i < model->width; i++) {
            sums[i] = model->down_bias[i];
        }
        for (uint32_t id = 0; id < NEURONS; id++) {
            if (model->scores[token * NEURONS + id] < THRESHOLD) {
                continue;
            }
            const double gate = dot(model, NEURON_GATE, id, x, row) + model->gate_bias[id];
            const double activity = fmax(gate, 0) * dot(model, NEURON_UP, id, x, row);
            (void)dot(model, NEURON_DOWN, id, x, row);
            for (uint32_t i = 0; i < model->width; i++) {
                sums[i] += activity * row[i];
            }
        }
        double error = 0, size = 0;
        for (uint32_t i = 0; i < model->width; i++) {
            error += pow(out[token * model->width + i] - sums[i], 2);
            size += pow(sums[i], 2);
        }
        const TypeTraits *type = type_find(model->layer.matrices->format.type);
        /* Gate and up may each round both operands to int16, if they are narrow floats. */
        const double tolerance = type->block_values > 1   ? 0.05
                                 : type->block_bytes == 2 ? 6e-4
                                                          : 1e-5;
        CHECK(test, sqrt(error / size) < tolerance);
    }
}

static void check_neurons(Checker *test, const RowFormat *format) {
    float *scores = random_floats(test, (size_t)TOKENS * NEURONS, 2);
    scores[0] = THRESHOLD; /* which keeps the neuron */
    Ffn model = {.neurons = {.threshold = THRESHOLD},
                 .in = random_floats(test, (size_t)TOKENS * format->columns, 1),
                 .scores = scores,
                 .gate_bias = random_floats(test, NEURONS, 5),
                 .down_bias = random_floats(test, format->columns, 100),
                 .width = format->columns};
    for (size_t matrix = 0; matrix < NEURON_MATRICES; matrix++) {
        model.layer.matrices[matrix] = (Weight){.rows = NEURONS, .format = *format};
        model.rows[matrix] = random_rows(test, format, NEURONS);
    }
    const size_t floats = (size_t)TOKENS * format->columns;
    float *whole = guarded_floats(test, floats), *batched = guarded_floats(test, floats);
    run_tokens(test, &model, test->one_thread, 0, TOKENS, NEURONS, whole);
    check_against_doubles(test, &model, whole);
    run_tokens(test, &model, test->many_threads, 0, 1, 7, batched);
    run_tokens(test, &model, test->many_threads, 1, TOKENS - 1, 50, batched);
    CHECK(test, same_bits(whole, batched, floats));
}

/* Skipping zeros must give the very bits of the dense product. */
static void check_zero_skipping(Checker *test, const RowFormat *format) {
    const size_t floats = (size_t)TOKENS * NEURONS;
    const CpuBackend cpu = guarded_cpu(test, test->kernels, test->many_threads,
                                       cpu_matmul_scratch(test->kernels, format, TOKENS));
    const uint8_t *rows = random_rows(test, format, NEURONS);
    const float *gates = random_floats(test, floats, 1);
    float *values = random_floats(test, (size_t)TOKENS * format->columns, 1);
    for (size_t i = 0; i < (size_t)TOKENS * format->columns; i++) {
        values[i] = fmaxf(values[i], 0);
    }
    float *dense = guarded_floats(test, floats), *sparse = guarded_floats(test, floats);
    const MatmulInput input = {.values = values, .tokens = TOKENS};
    cpu_matmul_prepare(&cpu, format, &input);
    cpu_matmul(&cpu, format, &input, rows, NEURONS, dense, NEURONS);
    cpu_matmul_gated(&cpu, format, &input, rows, NEURONS, gates, sparse, NEURONS);
    for (size_t i = 0; i < floats; i++) {
        CHECK(test, sparse[i] == (gates[i] > 0 ? dense[i] : 0));
    }
    if (!format->float_input) {
        return;
    }
    uint8_t *held = guarded_bytes(test, NEURONS * format->bytes);
    cpu_store_column_major(cpu.pool, format, rows, 0, 64, NEURONS, held);
    cpu_store_column_major(cpu.pool, format, rows + 64 * format->bytes, 64, NEURONS - 64, NEURONS,
                           held);
    cpu_matmul_column_major(&cpu, format, &input, held, NEURONS, sparse, NEURONS);
    CHECK(test, same_bits(dense, sparse, floats));
    /* With whole vectors of outputs too. */
    cpu_store_column_major(cpu.pool, format, rows, 0, 128, 128, held);
    cpu_matmul_column_major(&cpu, format, &input, held, 128, sparse, NEURONS);
    CHECK(test, same_bits(dense, sparse, floats));
}

static void check(Checker *test) {
    static const struct {
        WeightType type;
        uint32_t columns;
    } cases[] = {{TYPE_F32, 96},    {TYPE_F16, 544},  {TYPE_F16, 301},   {TYPE_BF16, 288},
                 {TYPE_Q4_0, 1312}, {TYPE_Q4_0, 96},  {TYPE_Q8_0, 544},  {TYPE_Q5_1, 288},
                 {TYPE_Q4_K, 512},  {TYPE_Q6_K, 256}, {TYPE_IQ2_XS, 256}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        RowFormat format;
        (void)snprintf(test->subject, sizeof test->subject, "%s of %u columns",
                       type_find(cases[i].type)->name, cases[i].columns);
        CHECK(test, row_format_make(cases[i].type, cases[i].columns, 0, &format));
        check_neurons(test, &format);
        guarded_release(test);
        check_zero_skipping(test, &format);
        if (cpu_prefers_column_major(&format)) {
            format.float_input = true;
            check_zero_skipping(test, &format);
        }
        guarded_release(test);
    }
}

int main(void) {
    return check_every_set(check);
}
