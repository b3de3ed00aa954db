/* Routing and mixtures of experts, against their definitions with arithmetic in doubles. */
#include "cpu_check.h"

#define MOST_EXPERTS 16
#define MOST_COLUMNS 320

typedef struct Problem {
    ExpertsRun run; /* for the whole batch */
    const uint8_t *weights[EXPERT_MATRICES];
    uint32_t rows[EXPERT_MATRICES];
} Problem;

static void check_route(Checker *test, uint32_t count, uint32_t used, bool renormalised) {
    const uint32_t tokens = 70;
    (void)snprintf(test->subject, sizeof test->subject, "routing to %u of %u", used, count);
    const CpuBackend cpu = {.kernels = test->kernels, .pool = test->many_threads};
    const float *scales = renormalised ? random_floats(test, count, 2) : NULL;
    float *scores = random_floats(test, (size_t)tokens * count, 6);
    for (size_t i = 0; i < (size_t)tokens * count; i++) {
        const float broken[] = {NAN, INFINITY, -INFINITY, 0};
        scores[i] = i < count ? broken[i % 4] : roundf(4 * scores[i]) / 4 + 100; /* with ties */
    }
    float *out = guarded_floats(test, 2UL * tokens * used);
    cpu_route(&cpu, &(RouteOp){.renormalised = renormalised}, scales, scores, out, tokens, count,
              used);
    for (uint32_t i = 0; i < used; i++) {
        CHECK(test, out[i] >= 0 && out[i] < (float)count);
        for (uint32_t j = 0; j < i; j++) {
            CHECK(test, out[i] != out[j]);
        }
    }
    for (size_t token = 1; token < tokens; token++) {
        const float *own = scores + token * count;
        const float *route = out + token * 2 * used;
        double total = 0;
        for (uint32_t id = 0; id < count; id++) {
            uint32_t rank = 0;
            for (uint32_t other = 0; other < count; other++) {
                rank += own[other] > own[id] || (own[other] == own[id] && other < id);
            }
            CHECK(test, rank >= used || route[rank] == (float)id);
            total += rank < used || !renormalised ? exp((double)own[id]) : 0;
        }
        for (uint32_t i = 0; i < used; i++) {
            const uint32_t id = (uint32_t)route[i];
            const double share = exp((double)own[id]) / total * (scales ? scales[id] : 1);
            CHECK(test, is_close(route[used + i], share, 3e-7));
        }
    }
    guarded_release(test);
}

static ExpertRows rows_of(const Problem *task, uint32_t id) {
    ExpertRows expert = {.id = id};
    for (uint32_t i = 0; i < EXPERT_MATRICES; i++) {
        expert.matrices[i] =
            task->weights[i] + task->run.shape.formats[i].bytes * task->rows[i] * id;
    }
    return expert;
}

/* With `scattered`, the experts of a wave arrive backwards and a few at a time. */
static void compute_wave(Checker *test, const Problem *task, const ExpertsRun *run,
                         bool scattered) {
    ExpertRows ready[MOST_EXPERTS];
    uint32_t count = 0;
    for (uint32_t i = 0; i < run->wave_end - run->wave; i++) {
        ready[count++] =
            rows_of(task, run->chosen[scattered ? run->wave_end - 1 - i : run->wave + i]);
        if (scattered && random_bits(test) % 2) {
            cpu_experts_compute(run, ready, count);
            count = 0;
        }
    }
    cpu_experts_compute(run, ready, count);
}

static const float *solve(Checker *test, Pool *pool, const Problem *task, uint32_t batch) {
    const ExpertsShape *shape = &task->run.shape;
    const uint64_t width = task->rows[EXPERT_DOWN];
    const CpuBackend cpu =
        guarded_cpu(test, test->kernels, pool, cpu_experts_scratch(test->kernels, shape, batch));
    float *out = guarded_floats(test, task->run.tokens * width);
    for (uint64_t at = 0; at < task->run.tokens; at += batch) {
        ExpertsRun run = task->run;
        run.cpu = &cpu;
        run.tokens = (uint32_t)size_min(run.tokens - at, batch);
        run.in += at * width;
        run.routes += at * 2 * shape->used;
        run.out = out + at * width;
        cpu_experts_begin(&run);
        while (cpu_experts_next_wave(&run)) {
            compute_wave(test, task, &run, pool == test->many_threads);
        }
    }
    return out;
}

static void multiply(const Problem *task, uint32_t id, uint32_t matrix, const double *in,
                     double *out) {
    const RowFormat *format = &task->run.shape.formats[matrix];
    const uint8_t *stored = rows_of(task, id).matrices[matrix];
    const float *biases = task->run.biases[matrix];
    float weights[MOST_COLUMNS];
    for (uint32_t row = 0; row < task->rows[matrix]; row++) {
        row_unpack(format, stored + row * format->bytes, weights);
        out[row] = biases ? biases[id * task->rows[matrix] + row] : 0;
        for (uint32_t i = 0; i < format->columns; i++) {
            out[row] += weights[i] * in[i];
        }
    }
}

static void check_token(Checker *test, const Problem *task, uint64_t token, const float *out,
                        double tolerance) {
    const ExpertsShape *shape = &task->run.shape;
    const uint32_t width = task->rows[EXPERT_DOWN];
    const float *route = task->run.routes + token * 2 * shape->used;
    double in[MOST_COLUMNS] = {0};
    double sums[MOST_COLUMNS] = {0};
    double outputs[EXPERT_MATRICES][MOST_COLUMNS] = {0};
    for (uint32_t i = 0; i < width; i++) {
        in[i] = task->run.in[token * width + i];
    }
    for (uint32_t k = 0; k < shape->used; k++) {
        double *hidden = outputs[EXPERT_GATE];
        multiply(task, (uint32_t)route[k], EXPERT_GATE, in, hidden);
        multiply(task, (uint32_t)route[k], EXPERT_UP, in, outputs[EXPERT_UP]);
        for (uint32_t i = 0; i < task->rows[EXPERT_GATE]; i++) {
            hidden[i] = activate_gated(shape->function, hidden[i], outputs[EXPERT_UP][i]);
        }
        multiply(task, (uint32_t)route[k], EXPERT_DOWN, hidden, outputs[EXPERT_DOWN]);
        for (uint32_t i = 0; i < width; i++) {
            sums[i] += route[shape->used + k] * outputs[EXPERT_DOWN][i];
        }
    }
    double errors = 0;
    double squares = 0;
    for (uint32_t i = 0; i < width; i++) {
        errors += pow(out[token * width + i] - sums[i], 2);
        squares += pow(sums[i], 2);
    }
    CHECK(test, sqrt(errors) < tolerance * sqrt(squares));
}

typedef struct ExpertsCase {
    WeightType types[EXPERT_MATRICES];
    uint32_t width, hidden, count, used, tokens;
    Activation function;
    bool biased;
    double tolerance;
} ExpertsCase;

/* Every token uses expert 1, and none uses expert 0. Higher ids get ever fewer tokens. */
static const float *skewed_routes(Checker *test, const ExpertsCase *setup) {
    float *scores = random_floats(test, (size_t)setup->tokens * setup->count, 1);
    for (uint32_t i = 0; i < setup->tokens * setup->count; i++) {
        const uint32_t id = i % setup->count;
        scores[i] = id == 0 ? -9 : id == 1 ? 1 : scores[i] - 1.5F * (float)id / (float)setup->count;
    }
    float *routes = guarded_floats(test, 2UL * setup->tokens * setup->used);
    cpu_route(&(CpuBackend){.pool = test->one_thread}, &(RouteOp){.renormalised = true}, NULL,
              scores, routes, setup->tokens, setup->count, setup->used);
    return routes;
}

static void check_experts(Checker *test, const ExpertsCase *setup) {
    const size_t size = (size_t)setup->tokens * setup->width;
    (void)snprintf(test->subject, sizeof test->subject, "experts in %s",
                   type_find(setup->types[0])->name);
    Problem task = {.run = {.shape = {setup->count, setup->used, setup->function},
                            .in = random_floats(test, size, 0.3F),
                            .routes = skewed_routes(test, setup),
                            .tokens = setup->tokens},
                    .rows = {setup->hidden, setup->hidden, setup->width}};
    for (uint32_t i = 0; i < EXPERT_MATRICES; i++) {
        RowFormat *format = &task.run.shape.formats[i];
        const uint32_t rows = task.rows[i] * setup->count;
        CHECK(test, row_format_make(setup->types[i],
                                    i == EXPERT_DOWN ? setup->hidden : setup->width, 0, format));
        task.weights[i] = random_rows(test, format, rows);
        task.run.biases[i] = setup->biased ? random_floats(test, rows, 9) : NULL;
    }
    const float *whole = solve(test, test->one_thread, &task, setup->tokens);
    for (uint32_t token = 0; token < setup->tokens; token += 1 + setup->tokens / 5) {
        check_token(test, &task, token, whole, setup->tolerance);
    }
    CHECK(test, same_bits(whole, solve(test, test->many_threads, &task, setup->tokens - 3), size));
    CHECK(test, same_bits(whole, solve(test, test->many_threads, &task, 1), size));
    guarded_release(test);
}

static void check_set(Checker *test) {
    static const ExpertsCase cases[] = {
        {{TYPE_F32, TYPE_F32, TYPE_F32}, 22, 70, 16, 5, 300, ACTIVATION_SILU, true, 1e-5},
        {{TYPE_BF16, TYPE_F16, TYPE_BF16}, 40, 9, 2, 2, 7, ACTIVATION_GELU_TANH, false, 1e-5},
        {{TYPE_Q4_K, TYPE_Q4_K, TYPE_Q6_K}, 256, 256, 6, 2, 14, ACTIVATION_SILU, false, 0.04},
        {{TYPE_Q8_0, TYPE_Q4_0, TYPE_F16}, 64, 21, 8, 4, 90, ACTIVATION_SILU, false, 0.04},
        {{TYPE_MXFP4, TYPE_MXFP4, TYPE_MXFP4},
         320,
         96,
         5,
         2,
         13,
         ACTIVATION_CLAMPED_SWIGLU,
         true,
         0.04},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        check_experts(test, &cases[i]);
    }
    check_route(test, 1, 1, false);
    check_route(test, 8, 2, false);
    check_route(test, 128, 8, true);
    check_route(test, CPU_MAX_EXPERTS_USED, CPU_MAX_EXPERTS_USED, true);
}

int main(void) {
    return check_every_set(check_set);
}
