/* Attention over the paged cache, against the definition with arithmetic in doubles. */
#include "cpu_check.h"
#include "quant/half.h"

typedef struct Problem {
    AttentionOp attention;
    CacheTypes types;
    uint32_t tokens;
    bool alibi;
    const float *queries, *keys, *values, *sinks;
} Problem;

/* Makes values that the cache type stores exactly: the first of each 32 fixes the block's scale. */
static const float *random_storable(Checker *test, size_t count, WeightType type) {
    float *floats = random_floats(test, count, 1);
    const float extreme = type == TYPE_Q4_0 ? -8 : 127;
    for (size_t i = 0; i < count; i++) {
        const float code = i % 32 ? roundf(floats[i] * (fabsf(extreme) - 1)) : extreme;
        const float step = (type == TYPE_Q4_0 ? 0.25F : 0.015625F) * (i / 32 % 3 ? 1 : -0.5F);
        floats[i] = type == TYPE_F16 ? f16_to_float(f16_from_float(2 * floats[i])) : code * step;
    }
    return floats;
}

/* The page table is in reverse order, and is a ring if the attention has a sliding window. */
static AttentionSpan empty_cache(Checker *test, const Problem *task, uint32_t batch) {
    const AttentionOp *attention = &task->attention;
    const uint32_t page_count = (uint32_t)size_div_up(
        attention->window ? attention->window + batch - 1 : task->tokens, CACHE_PAGE_TOKENS);
    const uint64_t page_bytes = cpu_cache_page_bytes(attention, task->types);
    CHECK(test, page_count > 0 && page_bytes % CACHE_LINE == 0);
    uint8_t *memory = guarded_bytes(test, page_count * page_bytes);
    uint8_t **pages = (uint8_t **)guarded_bytes(test, page_count * sizeof *pages);
    for (uint32_t i = 0; i < page_count; i++) {
        pages[i] = memory + (page_count - 1 - i) * page_bytes;
    }
    return (AttentionSpan){.pages = pages, .page_count = page_count, .types = task->types};
}

/* Attends in batches of `batch` tokens. With `borrows`, a second op that shares the KV cache gives
 * the results. */
static const float *solve(Checker *test, Pool *pool, const Problem *task, uint32_t batch,
                          bool borrows) {
    const AttentionOp *attention = &task->attention;
    const uint64_t width = (uint64_t)attention->heads * attention->head_size;
    const uint64_t kv_width = (uint64_t)attention->kv_heads * attention->head_size;
    AttentionSpan span = empty_cache(test, task, batch);
    const CpuBackend cpu =
        guarded_cpu(test, test->kernels, pool,
                    cpu_attention_scratch(test->kernels, attention, batch, task->tokens));
    float *out = guarded_floats(test, task->tokens * width);
    for (uint32_t at = 0; at < task->tokens; at += span.tokens) {
        /* A sequence ends in single tokens, whatever the batch. */
        const uint32_t left = task->tokens - at;
        span.position = at;
        span.tokens = left <= 2 ? 1 : (uint32_t)size_min(left - 2, batch);
        AttentionInput input = {&span,
                                1,
                                task->queries + at * width,
                                task->keys + at * kv_width,
                                task->values + at * kv_width,
                                task->sinks,
                                NULL};
        cpu_attend(&cpu, attention, &input, out + at * width);
        if (borrows) {
            input.keys = input.values = NULL;
            memset(out + at * width, 0, span.tokens * width * sizeof *out);
            cpu_attend(&cpu, attention, &input, out + at * width);
        }
    }
    return out;
}

/* Computes one head of one token by the definition. */
static void define_head(const Problem *task, uint64_t token, uint64_t head, double *out) {
    const AttentionOp *attention = &task->attention;
    const uint64_t size = attention->head_size;
    const uint64_t at = (token * attention->heads + head) * size;
    double sums[512] = {0};
    double highest = task->sinks ? task->sinks[head] : -INFINITY;
    double total = task->sinks ? 1 : 0;
    for (uint64_t key = attention->window ? size_sub(token + 1, attention->window) : 0;
         key <= token; key++) {
        const uint64_t kv_at =
            (key * attention->kv_heads + head / (attention->heads / attention->kv_heads)) * size;
        double score = 0;
        for (uint64_t d = 0; d < size; d++) {
            score += (double)task->queries[at + d] * task->keys[kv_at + d];
        }
        score *= attention->scale;
        score = (attention->cap ? attention->cap * tanh(score / attention->cap) : score) -
                (attention->slopes ? attention->slopes[head] * (double)(token - key) : 0);
        /* Outliers give scores whose exponential is beyond a double. */
        const double kept = score > highest ? exp(highest - score) : 1;
        highest = fmax(highest, score);
        const double share = exp(score - highest);
        for (uint64_t d = 0; d < size; d++) {
            sums[d] = sums[d] * kept + share * task->values[kv_at + d];
        }
        total = total * kept + share;
    }
    for (uint64_t d = 0; d < size; d++) {
        out[d] = sums[d] / total;
    }
}

/* Heads of whole runs of 32 may be multiplied as integer codes. Those round a score by about
 * 1e-5 × |query| × |key| × scale, which is 6e-4 for the widest head here, and the values reach 2.
 * The limit is one step of an f16 at 2. Quantised keys take their length from their scales, which
 * about doubles it. check_rounding has the tighter bound, on the average. */
static void check_head(Checker *test, const Problem *task, uint64_t token, uint64_t head,
                       const float *out) {
    const uint64_t size = task->attention.head_size;
    const double coded = task->types.key == TYPE_F16 ? 0x1p-9 : 0x1p-8;
    double expected[512];
    define_head(task, token, head, expected);
    for (uint64_t d = 0; d < size; d++) {
        CHECK(test, fabs(out[(token * task->attention.heads + head) * size + d] - expected[d]) <
                        (size % 32 == 0 ? coded : 2e-5));
    }
}

static void check_problem(Checker *test, Problem task) {
    AttentionOp *attention = &task.attention;
    const size_t size = (size_t)task.tokens * attention->heads * attention->head_size;
    const size_t kv_size = (size_t)task.tokens * attention->kv_heads * attention->head_size;
    (void)snprintf(test->subject, sizeof test->subject, "%u/%u heads of %u, window %u, %u tokens",
                   attention->heads, attention->kv_heads, attention->head_size, attention->window,
                   task.tokens);
    float *slopes = guarded_floats(test, attention->heads);
    for (uint32_t head = 0; head < attention->heads; head++) {
        slopes[head] = 1.0F / (float)(2 << 2 * (head % 5));
    }
    attention->slopes = task.alibi ? slopes : NULL;
    attention->scale = 1 / sqrtf((float)attention->head_size);
    task.sinks = attention->has_sinks ? random_floats(test, attention->heads, 8) : NULL;
    task.queries = random_floats(test, size, 4);
    task.keys = random_storable(test, kv_size, task.types.key);
    task.values = random_storable(test, kv_size, task.types.value);

    const float *whole = solve(test, test->one_thread, &task, task.tokens, false);
    for (uint32_t token = 0; token < task.tokens; token++) {
        if (token % (1 + task.tokens / 40) == 0 || task.tokens - token <= 3) {
            for (uint32_t head = 0; head < attention->heads; head++) {
                check_head(test, &task, token, head, whole);
            }
        }
    }
    CHECK(test, same_bits(whole, solve(test, test->many_threads, &task, 37, true), size));
    CHECK(test, same_bits(whole, solve(test, test->one_thread, &task, 1, false), size));
    guarded_release(test);
}

/* Returns a copy that is rounded to a cache type. */
static const float *rounded_to(Checker *test, WeightType type, const float *values, size_t count) {
    float *out = guarded_floats(test, count);
    for (size_t first = 0; first < count; first += 32) {
        float extreme = 0;
        for (size_t i = first; i < first + 32; i++) {
            extreme = fabsf(values[i]) > fabsf(extreme) ? values[i] : extreme;
        }
        const float step = extreme / (type == TYPE_Q4_0 ? -8 : 127);
        for (size_t i = first; i < first + 32; i++) {
            out[i] = type == TYPE_F16
                         ? f16_to_float(f16_from_float(values[i]))
                         : fminf(roundf(values[i] / step), type == TYPE_Q4_0 ? 7 : 127) *
                               f16_to_float(f16_from_float(step));
        }
    }
    return out;
}

/* Bell-shaped values. Two channels of each head are moved by `outlier`, as Qwen2's biases do. */
static const float *random_heads(Checker *test, size_t count, uint32_t size, float outlier) {
    float *floats = guarded_floats(test, count);
    for (size_t i = 0; i < count; i++) {
        floats[i] = i % (size / 2) == size / 2 - 3 ? outlier : 0;
        for (uint32_t term = 0; term < 3; term++) {
            floats[i] += (float)random_bits(test) * 0x1p-31F - 1;
        }
    }
    return floats;
}

/* The error must be within 5% of that of exact arithmetic on rounded inputs: keys and values in
 * the cache's type, and queries in f16, or Q8_0 for a quantised cache, as llama.cpp has them. */
static void check_rounding(Checker *test, WeightType type, uint32_t size, float key_outlier,
                           float query_outlier) {
    enum { TOKENS = 150, HEADS = 2 };
    const size_t count = (size_t)TOKENS * size;
    const Problem task = {.attention = {.heads = HEADS,
                                        .kv_heads = 1,
                                        .head_size = size,
                                        .scale = 2 / sqrtf((float)size)},
                          .types = {type, type},
                          .tokens = TOKENS,
                          .queries = random_heads(test, HEADS * count, size, query_outlier),
                          .keys = random_heads(test, count, size, key_outlier),
                          .values = random_heads(test, count, size, 0)};
    Problem rounded = task;
    rounded.queries =
        rounded_to(test, type == TYPE_F16 ? TYPE_F16 : TYPE_Q8_0, task.queries, HEADS * count);
    rounded.keys = rounded_to(test, type, task.keys, count);
    rounded.values = rounded_to(test, type, task.values, count);
    const float *out = solve(test, test->one_thread, &task, TOKENS, false);
    double ours = 0, theirs = 0;
    for (uint64_t row = 0; row < (uint64_t)TOKENS * HEADS; row++) {
        double exact[512], peer[512];
        define_head(&task, row / HEADS, row % HEADS, exact);
        define_head(&rounded, row / HEADS, row % HEADS, peer);
        for (uint64_t d = 0; d < size; d++) {
            ours += pow(out[row * size + d] - exact[d], 2);
            theirs += pow(peer[d] - exact[d], 2);
        }
    }
    (void)snprintf(test->subject, sizeof test->subject, "%s of %u, outliers %g and %g: %.3f times",
                   type_find(type)->name, size, key_outlier, query_outlier, sqrt(ours / theirs));
    /* Where the cache's own rounding is nearly all of both errors, chance decides the rest. */
    CHECK(test, sqrt(ours / theirs) < 1.05);
    guarded_release(test);
}

/* Equal codes of the largest size, with equal weights, give the largest sums that int32 must hold.
 */
static void check_extremes(Checker *test, WeightType type, uint32_t size, float magnitude) {
    enum { TOKENS = CACHE_PAGE_TOKENS + 1 };
    const size_t count = (size_t)TOKENS * size;
    float *same = guarded_floats(test, count), *keys = guarded_floats(test, count);
    for (size_t i = 0; i < count; i++) {
        same[i] = keys[i] = magnitude;
    }
    /* The last key scores far lower than the others, unless their sums wrap. */
    memset(keys + count - size, 0, size * sizeof *keys);
    float *values = memcpy(guarded_floats(test, count), keys, count * sizeof *keys);
    const float scale = magnitude != 0 ? 30 / (magnitude * magnitude * (float)size) : 1;
    const Problem task = {
        .attention = {.heads = 1, .kv_heads = 1, .head_size = size, .scale = scale},
        .types = {type, type},
        .tokens = TOKENS,
        .queries = same,
        .keys = keys,
        .values = values};
    (void)snprintf(test->subject, sizeof test->subject, "%u times %g in %s", size, magnitude,
                   type_find(type)->name);
    const float *out = solve(test, test->one_thread, &task, TOKENS, false);
    for (size_t i = 0; i < count; i++) {
        CHECK(test, fabsf(out[i] - magnitude) <= 1e-3F * fabsf(magnitude) + 1e-9F);
    }
    guarded_release(test);
}

/* A key of NaN spoils the tokens that see it, and no bit of any other. */
static void check_poisoned_key(Checker *test, WeightType type) {
    enum { TOKENS = 12, SIZE = 32, POISONED = 4, WINDOW = 3 };
    Problem task = {
        .attention = {.heads = 1, .kv_heads = 1, .head_size = SIZE, .scale = 1, .window = WINDOW},
        .types = {type, type},
        .tokens = TOKENS};
    (void)snprintf(test->subject, sizeof test->subject, "NaN in %s", type_find(type)->name);
    float *keys = random_floats(test, (size_t)TOKENS * SIZE, 1);
    task.keys = keys;
    task.queries = task.values = random_floats(test, (size_t)TOKENS * SIZE, 1);
    const float *clean = solve(test, test->one_thread, &task, TOKENS, false);
    for (size_t i = 0; i < SIZE; i++) {
        keys[(size_t)POISONED * SIZE + i] = NAN;
    }
    const float *out = solve(test, test->one_thread, &task, TOKENS, false);
    for (size_t token = 0; token < TOKENS; token++) {
        const bool sees = token >= POISONED && token < POISONED + WINDOW;
        CHECK(test, sees ? isnan(out[token * SIZE])
                         : same_bits(out + token * SIZE, clean + token * SIZE, SIZE));
    }
    guarded_release(test);
}

/* Batches more sequences than one pool run takes. Each must get the result that it gets alone. */
static void check_sequences(Checker *test) {
    enum { SPANS = 19, TOKENS = 800, WIDTH = 32, KV_WIDTH = 16 };
    const Problem task = {.attention = {.heads = 4, .kv_heads = 2, .head_size = 8, .scale = 1},
                          .types = {TYPE_F16, TYPE_F16},
                          .tokens = TOKENS,
                          .queries = random_floats(test, (size_t)TOKENS * WIDTH, 1),
                          .keys = random_floats(test, (size_t)TOKENS * KV_WIDTH, 1),
                          .values = random_floats(test, (size_t)TOKENS * KV_WIDTH, 1)};
    (void)snprintf(test->subject, sizeof test->subject, "%d sequences", SPANS);
    const CpuBackend cpu =
        guarded_cpu(test, test->kernels, test->many_threads,
                    cpu_attention_scratch(test->kernels, &task.attention, TOKENS, TOKENS));
    float *alone = guarded_floats(test, (size_t)TOKENS * WIDTH);
    float *together = guarded_floats(test, (size_t)TOKENS * WIDTH);
    AttentionSpan spans[SPANS];
    AttentionInput input = {spans, 1, task.queries, task.keys, task.values, NULL, NULL};
    for (uint32_t i = 0; i < SPANS; i++) {
        spans[i] = empty_cache(test, &task, TOKENS);
        spans[i].tokens = i % 6 * 110;
        input.spans = &spans[i];
        cpu_attend(&cpu, &task.attention, &input, alone);
        spans[i].position = spans[i].tokens;
        spans[i].tokens = i % 2 ? 1 : i % 5 * 17;
    }
    input.spans = spans;
    input.span_count = SPANS;
    cpu_attend(&cpu, &task.attention, &input, together);
    for (uint64_t i = 0, row = 0; i < SPANS; row += spans[i++].tokens) {
        input = (AttentionInput){&spans[i],
                                 1,
                                 task.queries + row * WIDTH,
                                 task.keys + row * KV_WIDTH,
                                 task.values + row * KV_WIDTH,
                                 NULL,
                                 NULL};
        cpu_attend(&cpu, &task.attention, &input, alone);
        CHECK(test, same_bits(alone, together + row * WIDTH, (size_t)spans[i].tokens * WIDTH));
    }
    guarded_release(test);
}

/* Two branches take turns in the slots after a text. Each must attend as if it were alone. */
static void check_tree(Checker *test, WeightType type) {
    enum { TEXT = 50, DEPTH = TREE_MAX_SLOTS / 2, TOKENS = TEXT + 2 * DEPTH, SIZE = 32 };
    const size_t floats = (size_t)TOKENS * SIZE;
    const Problem task = {.attention = {.heads = 1, .kv_heads = 1, .head_size = SIZE, .scale = 1},
                          .types = {type, type},
                          .tokens = TOKENS};
    (void)snprintf(test->subject, sizeof test->subject, "a tree in %s", type_find(type)->name);
    const CpuBackend cpu =
        guarded_cpu(test, test->kernels, test->one_thread,
                    cpu_attention_scratch(test->kernels, &task.attention, TOKENS, TOKENS));
    const float *mixed = random_floats(test, floats, 1);
    float *line = guarded_floats(test, floats);
    float *together = guarded_floats(test, floats), *alone = guarded_floats(test, floats);
    TreeRow tree[TOKENS];
    for (uint32_t i = 0; i < TOKENS; i++) {
        const uint64_t others = UINT64_C(0xAAAAAAAAAAAAAAAA) >> i % 2;
        tree[i] = (TreeRow){0, TEXT, {others, others}};
    }
    AttentionSpan span = empty_cache(test, &task, TOKENS);
    span.tokens = TOKENS;
    cpu_attend(&cpu, &task.attention, &(AttentionInput){&span, 1, mixed, mixed, mixed, NULL, tree},
               together);
    span.tokens = TEXT + DEPTH;
    for (uint64_t branch = 0; branch < 2; branch++) {
        for (uint64_t i = 0; i < span.tokens; i++) {
            const uint64_t slot = i < TEXT ? i : 2 * i - TEXT + branch;
            memcpy(line + i * SIZE, mixed + slot * SIZE, SIZE * sizeof *line);
        }
        cpu_attend(&cpu, &task.attention, &(AttentionInput){&span, 1, line, line, line, NULL, NULL},
                   alone);
        for (uint64_t i = (uint64_t)TEXT * SIZE; i < (uint64_t)span.tokens * SIZE; i++) {
            const uint64_t slot = 2 * (i / SIZE) - TEXT + branch;
            CHECK(test, fabsf(alone[i] - together[slot * SIZE + i % SIZE]) < 2e-3F);
        }
    }
    guarded_release(test);
}

enum {
    SEGMENT = CACHE_SEGMENT_PAGES * CACHE_PAGE_TOKENS,
    PARTS_CONTEXT = 4 * SEGMENT,
    PARTS_BATCH = 70
};

/* Attends in parts that end after each segment whose bit is set in `cuts`. A call has the addresses
 * of its own pages alone, and the first also those of the pages that it stores into. */
static void attend_in_parts(const CpuBackend *cpu, const AttentionOp *attention,
                            AttentionInput input, uint32_t cuts, float *out) {
    const AttentionSpan *whole = input.spans;
    const uint32_t first_page = cpu_attention_first_page(attention, whole->position);
    const uint32_t last_page = (whole->position + whole->tokens - 1) / CACHE_PAGE_TOKENS;
    const uint32_t segments = last_page / CACHE_SEGMENT_PAGES + 1;
    for (uint32_t first = first_page / CACHE_SEGMENT_PAGES, end = first + 1; end <= segments;
         end++) {
        if (end < segments && (cuts >> end & 1) == 0) {
            continue;
        }
        uint8_t *pages[PARTS_CONTEXT / CACHE_PAGE_TOKENS] = {0};
        for (uint32_t i = first_page; i <= last_page; i++) {
            const bool is_read = i / CACHE_SEGMENT_PAGES >= first && i / CACHE_SEGMENT_PAGES < end;
            if (is_read || (input.keys != NULL && i >= whole->position / CACHE_PAGE_TOKENS)) {
                pages[i % whole->page_count] = whole->pages[i % whole->page_count];
            }
        }
        AttentionSpan span = *whole;
        span.pages = pages;
        input.spans = &span;
        cpu_attend_part(cpu, attention, &input, first, end, out);
        input.keys = input.values = NULL;
        first = end;
    }
}

/* Fills a cache cheaply: under a window of 1, storing is nearly all that attention does. */
static void fill_cache(const CpuBackend *cpu, const Problem *task, AttentionSpan span, float *out) {
    AttentionOp filler = task->attention;
    filler.window = 1;
    filler.heads = filler.kv_heads;
    span.tokens = CACHE_PAGE_TOKENS;
    for (uint32_t i = 0; i < span.page_count; i++, span.position += CACHE_PAGE_TOKENS) {
        cpu_attend(cpu, &filler,
                   &(AttentionInput){&span, 1, task->queries, task->keys + i, task->values + i,
                                     NULL, NULL},
                   out);
    }
}

static void check_parts(Checker *test, Problem task) {
    static const struct {
        uint32_t position, tokens;
    } places[] = {{100, 1},
                  {SEGMENT, 1},
                  {3 * SEGMENT - 1, 1},
                  {PARTS_CONTEXT - 1, 1},
                  {SEGMENT - 30, PARTS_BATCH},
                  {3 * SEGMENT - 1, 2},
                  {3 * SEGMENT + 20, 17}};
    static const float slopes[] = {0.002F, 0.001F, 0.0005F, 0.004F};
    AttentionOp *attention = &task.attention;
    const size_t size = (size_t)PARTS_BATCH * attention->heads * attention->head_size;
    attention->scale = 1 / sqrtf((float)attention->head_size);
    attention->slopes = task.alibi ? slopes : NULL;
    task.tokens = PARTS_CONTEXT;
    task.sinks = attention->has_sinks ? random_floats(test, attention->heads, 8) : NULL;
    task.queries = random_floats(test, size, 2);
    task.keys = random_floats(test, 2 * size, 1);
    task.values = random_floats(test, 2 * size, 1);
    CpuScratchSize scratch =
        cpu_attention_scratch(test->kernels, attention, PARTS_BATCH, PARTS_CONTEXT);
    scratch.shared_bytes =
        size_max(scratch.shared_bytes, cpu_attention_parts_bytes(attention, PARTS_BATCH));
    const CpuBackend cpus[] = {guarded_cpu(test, test->kernels, test->one_thread, scratch),
                               guarded_cpu(test, test->kernels, test->many_threads, scratch)};
    float *parts = guarded_floats(test, size), *whole = guarded_floats(test, size);
    AttentionSpan span = empty_cache(test, &task, PARTS_BATCH + CACHE_PAGE_TOKENS);
    fill_cache(cpus, &task, span, whole);
    for (uint32_t i = 0; i < COUNT_OF(places) * 8; i++) {
        const uint32_t cuts = i % 8 << 1;
        span.position = places[i / 8].position;
        span.tokens = places[i / 8].tokens;
        if (cuts >> size_div_up(span.position + span.tokens, SEGMENT) != 0) {
            continue;
        }
        (void)snprintf(test->subject, sizeof test->subject,
                       "parts %x of %u tokens at %u, window %u", cuts, span.tokens, span.position,
                       attention->window);
        /* The keys are new each time, so parts that failed to store them would differ. */
        const AttentionInput input = {&span,           1,          task.queries, task.keys + i,
                                      task.values + i, task.sinks, NULL};
        attend_in_parts(&cpus[random_bits(test) % 2], attention, input, cuts, parts);
        cpu_attend(cpus, attention, &input, whole);
        CHECK(test, isfinite(whole[0]) &&
                        same_bits(parts, whole,
                                  (size_t)span.tokens * attention->heads * attention->head_size));
    }
    guarded_release(test);
}

static void check_all_parts(Checker *test) {
    static const Problem tasks[] = {
        {.attention = {.heads = 4, .kv_heads = 2, .head_size = 8}, .types = {TYPE_F16, TYPE_F16}},
        {.attention = {.heads = 3, .kv_heads = 1, .head_size = 20, .has_sinks = true, .cap = 2},
         .types = {TYPE_F16, TYPE_F16},
         .alibi = true},
        {.attention = {.heads = 2, .kv_heads = 2, .head_size = 8, .window = 40, .has_sinks = true},
         .types = {TYPE_F16, TYPE_F16}},
        {.attention = {.heads = 2, .kv_heads = 1, .head_size = 32, .window = 1030},
         .types = {TYPE_Q8_0, TYPE_Q4_0}},
        {.attention = {.heads = 1, .kv_heads = 1, .head_size = 32},
         .types = {TYPE_Q4_0, TYPE_Q8_0}},
        {.attention = {.heads = 8, .kv_heads = 8, .head_size = 32}, .types = {TYPE_F16, TYPE_F16}},
    };
    for (size_t i = 0; i < COUNT_OF(tasks); i++) {
        check_parts(test, tasks[i]);
    }
}

static void check_set(Checker *test) {
    static const struct {
        uint32_t heads, kv_heads, head_size, window, tokens;
        bool alibi;
        CacheTypes types;
    } cases[] = {
        {8, 2, 64, 0, 140, false, {TYPE_F16, TYPE_F16}},
        {3, 3, 20, 0, 70, true, {TYPE_F16, TYPE_F16}},
        {71, 1, 2, 0, 67, true, {TYPE_F16, TYPE_F16}},
        {14, 1, 6, 0, 520, false, {TYPE_F16, TYPE_F16}},
        {2, 1, 80, 50, 200, false, {TYPE_F16, TYPE_F16}},
        {1, 1, 256, 1, 70, false, {TYPE_F16, TYPE_F16}},
        {2, 2, 16, 130, 700, true, {TYPE_F16, TYPE_F16}},
        {1, 1, 2, 0, 8300, false, {TYPE_F16, TYPE_F16}},
        {6, 2, 96, 0, 75, false, {TYPE_Q8_0, TYPE_Q8_0}},
        {2, 1, 64, 70, 150, true, {TYPE_Q4_0, TYPE_Q4_0}},
        {2, 2, 32, 0, 66, false, {TYPE_F16, TYPE_Q8_0}},
        {2, 1, 32, 0, 66, false, {TYPE_Q8_0, TYPE_Q4_0}},
        {7, 1, 160, 0, 70, false, {TYPE_Q4_0, TYPE_F16}},
        {15, 3, 96, 40, 100, true, {TYPE_F16, TYPE_F16}},
        {16, 8, 32, 0, 70, false, {TYPE_Q8_0, TYPE_Q8_0}},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        check_problem(test, (Problem){.attention = {.heads = cases[i].heads,
                                                    .kv_heads = cases[i].kv_heads,
                                                    .head_size = cases[i].head_size,
                                                    .window = cases[i].window},
                                      .types = cases[i].types,
                                      .tokens = cases[i].tokens,
                                      .alibi = cases[i].alibi});
    }
    static const AttentionOp newer[] = {
        {.heads = 4, .kv_heads = 2, .head_size = 8, .has_sinks = true, .cap = 2},
        {.heads = 3, .kv_heads = 1, .head_size = 16, .window = 5, .has_sinks = true},
        {.heads = 2, .kv_heads = 1, .head_size = 512, .cap = 50},
    };
    for (size_t i = 0; i < COUNT_OF(newer); i++) {
        check_problem(test, (Problem){.attention = newer[i],
                                      .types = {TYPE_F16, TYPE_F16},
                                      .tokens = i == 0 ? 530 : 70});
    }
    check_sequences(test);
    check_all_parts(test);
    check_rounding(test, TYPE_F16, 256, 0, 0);
    static const WeightType types[] = {TYPE_F16, TYPE_Q8_0, TYPE_Q4_0};
    for (size_t i = 0; i < COUNT_OF(types); i++) {
        check_poisoned_key(test, types[i]);
        check_tree(test, types[i]);
        check_rounding(test, types[i], 64, 0, 0);
        check_rounding(test, types[i], 128, 100, 0);
        check_rounding(test, types[i], 128, 100, 20);
        check_extremes(test, types[i], 32, -60000);
        check_extremes(test, types[i], 128, 0.01F);
        check_extremes(test, types[i], 128, 0);
        check_extremes(test, types[i], 512, 1);
    }
}

int main(void) {
    return check_every_set(check_set);
}
