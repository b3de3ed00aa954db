/* Times one kernel, for tuning. The figures are the best of several rounds.
 *
 *   kernel_speed SET THREADS matmul TYPE[,TYPE...] ROWS COLUMNS TOKENS
 *   kernel_speed SET THREADS attention TYPE[,TYPE...] HEADS KV_HEADS HEAD_SIZE DEPTH TOKENS
 *   kernel_speed SET THREADS experts TYPE[,TYPE...] HIDDEN WIDTH EXPERTS USED TOKENS
 *   kernel_speed SET THREADS delta F32 HEADS HEAD_SIZE TOKENS
 *
 * A round goes through many copies of the weights or state, so they come from main memory. */
#include "backend/cpu/cpu.h"
#include "base/size.h"
#include "os/pages.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <time.h>

#define ROUNDS 7
#define POOL_BYTES (500 * MIB)
#define ROUND_OPERATIONS 4e10

typedef struct Trial {
    CpuBackend cpu;
    uint8_t *stored;
    float *in, *out;
    uint64_t bytes; /* of one copy */
    double operations;
    RowFormat format;
    MatmulInput input;
    uint32_t rows;
    AttentionOp attention;
    AttentionSpan span;
    uint8_t **pages;
    ExpertsRun experts;
    DeltaNetOp net;
} Trial;

static double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

/* Bytes that make small normal numbers, whichever float they end up in. */
static void *filled(uint64_t bytes) {
    uint8_t *memory = aligned_alloc(64, size_round_up(bytes + 1, 64));
    if (!memory) {
        abort();
    }
    os_pages_prefer_huge(memory, bytes); /* as the runtime does */
    for (uint64_t i = 0; i < size_min(bytes, 4099); i++) {
        memory[i] = (uint8_t)(0x34 + i * i % 4099 % 9);
    }
    for (uint64_t done = 4099; done < bytes; done *= 2) {
        memcpy(memory + done, memory, size_min(done, bytes - done));
    }
    return memory;
}

static void run_matmul(const Trial *test, uint8_t *copy) {
    cpu_matmul_prepare(&test->cpu, &test->format, &test->input);
    cpu_matmul(&test->cpu, &test->format, &test->input, copy, test->rows, test->out, test->rows);
}

static void run_attention(const Trial *test, uint8_t *copy) {
    for (uint32_t i = 0; i < test->span.page_count; i++) {
        test->pages[i] = copy + i * (test->bytes / test->span.page_count);
    }
    const AttentionInput input = {&test->span, 1, test->in, test->in, test->in, NULL, NULL};
    cpu_attend(&test->cpu, &test->attention, &input, test->out);
}

static void run_experts(const Trial *test, uint8_t *copy) {
    ExpertsRun run = test->experts;
    ExpertRows ready[CPU_MAX_EXPERTS];
    const uint64_t bytes = test->rows * test->format.bytes;
    cpu_experts_begin(&run);
    while (cpu_experts_next_wave(&run)) {
        for (uint64_t i = run.wave; i < run.wave_end; i++) {
            const uint8_t *gate = copy + i * EXPERT_MATRICES * bytes;
            ready[i] = (ExpertRows){run.chosen[i], {gate, gate + bytes, gate + 2 * bytes}};
        }
        cpu_experts_compute(&run, ready + run.wave, run.wave_end - run.wave);
    }
}

static void run_delta(const Trial *test, uint8_t *copy) {
    const float *in = test->in;
    cpu_delta_net(&test->cpu, &test->net, &(DeltaNetInput){in, in, in, in, in, test->input.tokens},
                  (float *)copy, test->out);
}

static void report(Trial *test, WeightType type, CpuScratchSize scratch,
                   void (*run)(const Trial *test, uint8_t *copy)) {
    test->cpu.shared_scratch = filled(scratch.shared_bytes);
    test->cpu.thread_scratch = filled(scratch.thread_bytes * pool_threads(test->cpu.pool));
    test->cpu.thread_bytes = scratch.thread_bytes;
    const uint64_t copies = POOL_BYTES / test->bytes;
    const uint64_t runs = size_min(copies, 1 + (uint64_t)(ROUND_OPERATIONS / test->operations));
    double best = 1e9;
    for (uint64_t round = 0; round < ROUNDS && copies > 0; round++) {
        const double start = seconds_now();
        for (uint64_t i = 0; i < runs; i++) {
            run(test, test->stored + (round * runs + i) % copies * test->bytes);
        }
        const double each = (seconds_now() - start) / (double)runs;
        best = each < best ? each : best;
    }
    printf("%-8s %9.1f us %6.1f GB/s %7.1f GOP/s\n", type_find(type)->name, best * 1e6,
           (double)test->bytes / best * 1e-9, test->operations / best * 1e-9);
    free(test->cpu.shared_scratch);
    free(test->cpu.thread_scratch);
}

static void time_matmul(Trial *test, WeightType type, const uint32_t *sizes) {
    const uint32_t tokens = sizes[2];
    if (!row_format_make(type, sizes[1], 0, &test->format)) {
        return;
    }
    test->rows = sizes[0];
    test->bytes = test->rows * test->format.bytes;
    test->operations = 2.0 * test->rows * sizes[1] * tokens;
    test->input = (MatmulInput){test->in, tokens, NULL, NULL};
    report(test, type, cpu_matmul_scratch(test->cpu.kernels, &test->format, tokens), run_matmul);
}

static void time_attention(Trial *test, WeightType type, const uint32_t *sizes) {
    const uint32_t depth = sizes[3];
    const uint32_t tokens = sizes[4];
    const uint32_t count = (uint32_t)size_div_up(depth + tokens, CACHE_PAGE_TOKENS);
    test->pages = (uint8_t **)filled(count * sizeof *test->pages);
    test->attention =
        (AttentionOp){.heads = sizes[0], .kv_heads = sizes[1], .head_size = sizes[2], .scale = 1};
    test->span = (AttentionSpan){depth, tokens, test->pages, count, {type, type}};
    test->bytes = count * cpu_cache_page_bytes(&test->attention, test->span.types);
    test->operations = 4.0 * sizes[0] * sizes[2] * tokens * (depth + (tokens + 1) / 2.0);
    report(test, type,
           cpu_attention_scratch(test->cpu.kernels, &test->attention, tokens, depth + tokens),
           run_attention);
    free((void *)test->pages);
}

/* The router's scores are random, so the tokens spread evenly. */
static void time_experts(Trial *test, WeightType type, const uint32_t *sizes) {
    const uint32_t tokens = sizes[4];
    ExpertsShape shape = {sizes[2], sizes[3], ACTIVATION_SILU, {{0}}};
    for (uint32_t i = 0; i < EXPERT_MATRICES; i++) {
        if (!row_format_make(type, sizes[i == EXPERT_DOWN ? 0 : 1], 0, &shape.formats[i])) {
            return;
        }
    }
    const uint64_t count = (uint64_t)tokens * shape.count;
    float *scores = filled(3 * count * sizeof *scores);
    for (uint64_t i = 0, random = 1; i < count; i++) {
        random = random * 6364136223846793005U + 1442695040888963407U;
        scores[i] = (float)(random >> 40) * 0x1p-24F;
    }
    cpu_route(&test->cpu, &(RouteOp){0}, NULL, scores, scores + count, tokens, shape.count,
              shape.used);
    test->experts = (ExpertsRun){.cpu = &test->cpu,
                                 .shape = shape,
                                 .in = test->in,
                                 .routes = scores + count,
                                 .out = test->out,
                                 .tokens = tokens};
    test->format = shape.formats[EXPERT_GATE];
    test->rows = sizes[0];
    test->bytes = size_min((uint64_t)tokens * shape.used, shape.count) * EXPERT_MATRICES *
                  test->rows * test->format.bytes;
    test->operations = 2.0 * EXPERT_MATRICES * sizes[0] * sizes[1] * shape.used * tokens;
    report(test, type, cpu_experts_scratch(test->cpu.kernels, &shape, tokens), run_experts);
    free(scores);
}

static void time_delta(Trial *test, WeightType type, const uint32_t *sizes) {
    test->net = (DeltaNetOp){.key_heads = sizes[0],
                             .value_heads = sizes[0],
                             .key_size = sizes[1],
                             .value_size = sizes[1]};
    test->input.tokens = sizes[2];
    test->bytes = (uint64_t)sizes[0] * sizes[1] * sizes[1] * sizeof(float);
    test->operations = 2.0 * (double)test->bytes * sizes[2]; /* four multiply-adds for each cell */
    report(test, type, cpu_delta_net_scratch(&test->net, sizes[2]), run_delta);
}

typedef struct Timing {
    const char *name;
    int sizes;
    void (*time)(Trial *test, WeightType type, const uint32_t *sizes);
} Timing;

static const Timing *find_timing(int argc, char **argv) {
    static const Timing timings[] = {{"matmul", 3, time_matmul},
                                     {"attention", 5, time_attention},
                                     {"experts", 5, time_experts},
                                     {"delta", 3, time_delta}};
    for (size_t i = 0; i < COUNT_OF(timings); i++) {
        if (argc == 5 + timings[i].sizes && strcmp(argv[3], timings[i].name) == 0) {
            return &timings[i];
        }
    }
    return NULL;
}

int main(int argc, char **argv) {
    const Timing *chosen = find_timing(argc, argv);
    Ledger ledger;
    ledger_init(&ledger, SIZE_HUGE);
    Trial test = {.cpu.kernels = chosen ? cpu_kernels_find(argv[1]) : NULL};
    if (!chosen || !test.cpu.kernels ||
        pool_create(&ledger, (uint32_t)strtoul(argv[2], NULL, 10), &test.cpu.pool, NULL) !=
            SNUG_OK) {
        (void)fputs("usage: see the top of tests/probes/kernel_speed.c\n", stderr);
        return 2;
    }
    uint32_t sizes[5] = {0};
    for (int i = 5; i < argc; i++) {
        sizes[i - 5] = (uint32_t)strtoul(argv[i], NULL, 10);
    }
    const uint64_t width = chosen->time == time_delta       ? 3UL * sizes[0] * sizes[1]
                           : chosen->time == time_attention ? (uint64_t)sizes[0] * sizes[2]
                                                            : size_max(sizes[0], sizes[1]);
    const uint64_t floats = width * sizes[chosen->sizes - 1];
    test.stored = filled(POOL_BYTES);
    test.in = filled(floats * sizeof(float));
    test.out = filled(floats * sizeof(float));
    for (char *names = argv[4]; names;) {
        const char *name = strsep(&names, ",");
        for (uint32_t id = 0; id < TYPE_COUNT; id++) {
            if (type_find(id) && strcasecmp(name, type_find(id)->name) == 0) {
                chosen->time(&test, id, sizes);
            }
        }
    }
    free(test.stored);
    free(test.in);
    free(test.out);
    pool_destroy(test.cpu.pool);
    return 0;
}
