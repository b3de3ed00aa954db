/* Causal flash attention over the paged KV cache.
 *
 * A query reads one page at a time with an online softmax. It starts a new softmax for each segment
 * of 8 pages, and the segments are merged in order. Pages and segments lie at absolute positions,
 * and a fully masked one changes no bit. A result therefore does not depend on how queries are
 * tiled, threads can split one query's segments during decode (flash-decoding), and a cache on the
 * disk can pass through a segment at a time. */
#include "backend/cpu/kernels.h"

#include <float.h>
#include <math.h>
#include <string.h>

#define SEGMENT_TOKENS (CACHE_SEGMENT_PAGES * CACHE_PAGE_TOKENS)
/* Flash-decoding computes this many segments at once, and holds them in the shared scratch. */
#define WAVE_SEGMENTS 16
#define MIN_BLOCK_ROWS 12
#define TASKS_PER_THREAD 4
/* The tasks of up to this many sequences share one run of the thread pool. */
#define MAX_BATCH_SPANS 16
/* One thread is faster below this many values to cache, or this many query-key multiplications. */
#define MIN_SHARED_VALUES 16384
#define MIN_SHARED_PRODUCTS 65536
/* Fetching a page of transposed keys costs about as much as storing this many tokens in it. */
#define PAGE_VISIT_TOKENS 8

/* The arguments of the tasks for one span (one sequence's tokens in the batch). The queries of a KV
 * head are numbered as [tokens][group]. */
typedef struct AttentionArgs {
    const CpuBackend *cpu;
    const AttentionKernel *kernel;
    const AttentionOp *attention;
    const AttentionSpan *span;
    const float *queries, *keys, *values, *sinks;
    const TreeRow *tree;
    float *out;
    uint32_t group;              /* query heads per KV head */
    uint32_t block_rows, blocks; /* queries per tile, and tiles per KV head */
    uint32_t tile_heads;         /* KV heads per tile; above 1 only if `blocks` is 1 */
    uint32_t wave;               /* the first segment being computed */
    uint64_t key_bytes, head_bytes;
    uint32_t first_segment, end_segment; /* what this call covers of the span's segments */
    bool begins, finishes;               /* it has the first of them, and the last */
} AttentionArgs;

/* Several spans whose tasks are numbered consecutively, for one run of the thread pool. */
typedef struct SpanBatch {
    AttentionArgs spans[MAX_BATCH_SPANS];
    uint32_t tasks[MAX_BATCH_SPANS];
    uint32_t count;
    PoolTask *task;
} SpanBatch;

/* A task's tile of queries, laid out in its thread's scratch: a block for each of its KV heads. */
typedef struct QueryTile {
    QueryBlock block; /* the first */
    uint32_t count;   /* of all its queries */
    QueryRow rows[QUERY_BLOCK_ROWS];
    uint64_t heads[QUERY_BLOCK_ROWS]; /* each row's index in the span's [tokens][heads] */
    uint32_t kv_head;
    uint64_t first_row;
    SoftmaxState *totals, *parts;
} QueryTile;

static uint64_t plane_bytes(const AttentionOp *attention, WeightType type) {
    const TypeTraits *traits = type_find(type);
    return (uint64_t)attention->head_size / traits->block_values * traits->block_bytes *
           CACHE_PAGE_TOKENS;
}

uint64_t cpu_cache_page_bytes(const AttentionOp *attention, CacheTypes types) {
    return size_mul(plane_bytes(attention, types.key) + plane_bytes(attention, types.value),
                    attention->kv_heads);
}

static uint64_t plane_floats(uint32_t head_size) {
    return (uint64_t)attention_padded(head_size) * CACHE_PAGE_TOKENS;
}

CpuScratchSize cpu_attention_scratch(const CpuKernels *kernels, const AttentionOp *attention,
                                     uint32_t tokens, uint32_t context) {
    (void)kernels;
    const uint64_t state = softmax_bytes(attention->head_size);
    const uint64_t rows = size_min((uint64_t)tokens * attention->heads, QUERY_BLOCK_ROWS);
    const uint64_t floats =
        plane_floats(attention->head_size) + rows * (CACHE_PAGE_TOKENS + attention->head_size);
    const uint64_t segments = size_min(size_div_up(context, SEGMENT_TOKENS), WAVE_SEGMENTS);
    return (CpuScratchSize){segments > 1 ? size_mul((segments + 1) * attention->heads, state) : 0,
                            size_round_up(2 * rows * state + floats * sizeof(float), CACHE_LINE)};
}

uint64_t cpu_attention_parts_bytes(const AttentionOp *attention, uint32_t tokens) {
    return size_mul((uint64_t)tokens * attention->heads, softmax_bytes(attention->head_size));
}

static uint8_t *head_in_page(const AttentionArgs *args, uint32_t position, uint32_t kv_head) {
    const AttentionSpan *span = args->span;
    return span->pages[position / CACHE_PAGE_TOKENS % span->page_count] +
           kv_head * args->head_bytes;
}

static uint32_t window_start(const AttentionOp *attention, uint32_t position) {
    return attention->window ? (uint32_t)size_sub(position + 1, attention->window)
                             : attention->skips_first;
}

uint32_t cpu_attention_first_page(const AttentionOp *attention, uint32_t position) {
    return window_start(attention, position) / CACHE_PAGE_TOKENS;
}

static void span_batch_task(void *argument, uint32_t task, uint32_t thread) {
    SpanBatch *run = argument;
    uint32_t index = 0;
    for (; task >= run->tasks[index]; index++) {
        task -= run->tasks[index];
    }
    run->task(&run->spans[index], task, thread);
}

static void span_batch_run(SpanBatch *run, bool parallel, PoolTask *task) {
    uint32_t count = 0;
    for (uint32_t i = 0; i < run->count; i++) {
        count += run->tasks[i];
    }
    run->task = task;
    if (parallel) {
        pool_run(run->spans[0].cpu->pool, count, span_batch_task, run);
        return;
    }
    for (uint32_t i = 0; i < count; i++) {
        span_batch_task(run, i, 0);
    }
}

/* ---- Appending to the KV cache ---- */

/* Stores one KV head of one page. Smaller tasks would share cache lines of the transposed keys. */
static void store_task(void *argument, uint32_t task, uint32_t thread) {
    (void)thread;
    const AttentionArgs *args = argument;
    const AttentionSpan *span = args->span;
    const uint32_t size = args->attention->head_size;
    const uint32_t kv_head = task % args->attention->kv_heads;
    const uint32_t start =
        (span->position / CACHE_PAGE_TOKENS + task / args->attention->kv_heads) * CACHE_PAGE_TOKENS;
    const uint64_t end = size_min(start + CACHE_PAGE_TOKENS, span->position + span->tokens);
    uint8_t *head = head_in_page(args, start, kv_head);
    const CachePlane keys = {span->types.key, head, NULL};
    const CachePlane values = {span->types.value, head + args->key_bytes, NULL};
    for (uint64_t position = size_max(start, span->position); position < end; position++) {
        const uint64_t at =
            ((position - span->position) * args->attention->kv_heads + kv_head) * size;
        const uint32_t slot = position % CACHE_PAGE_TOKENS;
        args->kernel->store_key(&keys, slot, args->keys + at, size);
        args->kernel->store_value(&values, slot, args->values + at, size);
    }
}

static void store_spans(SpanBatch *run) {
    const AttentionOp *attention = run->spans[0].attention;
    uint64_t cost = 0;
    for (uint32_t i = 0; i < run->count; i++) {
        const AttentionSpan *span = run->spans[i].span;
        const uint64_t pages =
            size_div_up(span->position % CACHE_PAGE_TOKENS + span->tokens, CACHE_PAGE_TOKENS);
        run->tasks[i] = (uint32_t)pages * attention->kv_heads;
        cost +=
            (span->tokens + pages * PAGE_VISIT_TOKENS) * attention->kv_heads * attention->head_size;
    }
    span_batch_run(run, cost >= MIN_SHARED_VALUES, store_task);
}

/* ---- Attending ---- */

static void softmax_clear(SoftmaxState *states, uint32_t head_size, uint32_t count) {
    memset(states, 0, count * softmax_bytes(head_size));
    for (uint32_t i = 0; i < count; i++) {
        softmax_at(states, head_size, i)->maximum = -FLT_MAX;
    }
}

/* Starts a softmax. An attention sink counts as a first score whose value vector is zero. */
static void softmax_begin(const AttentionArgs *args, SoftmaxState *state, uint64_t head) {
    softmax_clear(state, args->attention->head_size, 1);
    if (args->sinks) {
        const float sink = args->sinks[head % args->attention->heads];
        *state = (SoftmaxState){sink, isnan(sink) ? NAN : 1}; /* comparisons would drop a NaN */
    }
}

static void softmax_merge(const AttentionArgs *args, SoftmaxState *totals, SoftmaxState *parts,
                          uint32_t count) {
    const uint32_t size = args->attention->head_size;
    for (uint32_t i = 0; i < count; i++) {
        args->kernel->merge(softmax_at(totals, size, i), softmax_at(parts, size, i), size);
    }
}

static void softmax_finish(const AttentionArgs *args, SoftmaxState *state, float *out) {
    args->cpu->kernels->scale(softmax_values(state), 1.0F / state->total, NULL, 0, out,
                              args->attention->head_size);
}

/* Loads a task's tile of queries. The first tasks get the last tokens, which take longest. */
static void query_tile_load(const AttentionArgs *args, uint32_t task, uint32_t thread,
                            QueryTile *tile) {
    const AttentionOp *attention = args->attention;
    const uint32_t size = attention->head_size;
    tile->kv_head = task / args->blocks * args->tile_heads;
    tile->first_row = (uint64_t)(args->blocks - 1 - task % args->blocks) * args->block_rows;
    const uint32_t count = (uint32_t)size_min(
        (uint64_t)args->span->tokens * args->group - tile->first_row, args->block_rows);
    tile->count = count * args->tile_heads;
    tile->totals = (SoftmaxState *)cpu_thread_scratch(args->cpu, thread);
    tile->parts = softmax_at(tile->totals, size, tile->count);
    float *plane = (float *)softmax_at(tile->parts, size, tile->count);
    float *scores = plane + plane_floats(size);
    float *queries = scores + (uint64_t)count * CACHE_PAGE_TOKENS;
    tile->block = (QueryBlock){size, count, attention->cap, tile->rows, queries, scores, plane};

    for (uint64_t i = 0; i < tile->count; i++) {
        const uint64_t row = tile->first_row + i % count;
        const uint64_t head = (tile->kv_head + i / count) * args->group + row % args->group;
        const uint32_t position = args->span->position + (uint32_t)(row / args->group);
        tile->heads[i] = row / args->group * attention->heads + head;
        const float step = args->kernel->load_query(args->queries + tile->heads[i] * size,
                                                    attention->scale, size, queries + i * size);
        tile->rows[i] = (QueryRow){window_start(attention, position), position,
                                   attention->slopes ? attention->slopes[head] : 0, step,
                                   args->tree ? args->tree + row / args->group : NULL};
    }
}

/* Reads the tile's heads of the page at `position`. `following` is what to prefetch after them. */
static void attend_heads(const AttentionArgs *args, const QueryTile *tile, uint32_t position,
                         const uint8_t *following, SoftmaxState *states) {
    QueryBlock block = tile->block;
    uint8_t *head = head_in_page(args, position, tile->kv_head);
    for (uint32_t i = 1; i <= args->tile_heads; i++, head += args->head_bytes) {
        const uint8_t *next = i < args->tile_heads ? head + args->head_bytes
                              : following          ? following
                                                   : head;
        const CachePlane keys = {args->span->types.key, head, next};
        const CachePlane values = {args->span->types.value, head + args->key_bytes,
                                   next + args->key_bytes};
        args->kernel->attend(&block, position, &keys, &values, states);
        block.rows += block.count;
        block.queries += (uint64_t)block.count * block.head_size;
        states = softmax_at(states, block.head_size, block.count);
    }
}

/* The task goes on to the segments before `end`, so their pages are worth prefetching. */
static void attend_segment(const AttentionArgs *args, const QueryTile *tile, uint32_t segment,
                           uint64_t end, SoftmaxState *states) {
    const QueryBlock *block = &tile->block;
    const uint64_t last =
        size_min(block->rows[block->count - 1].position, end * SEGMENT_TOKENS - 1);
    const uint64_t start = (uint64_t)segment * SEGMENT_TOKENS;
    softmax_clear(states, block->head_size, tile->count);
    for (uint64_t at = size_max(start, size_round_down(block->rows[0].first, CACHE_PAGE_TOKENS));
         at <= last && at < start + (uint64_t)SEGMENT_TOKENS; at += CACHE_PAGE_TOKENS) {
        const uint64_t next = at + CACHE_PAGE_TOKENS;
        attend_heads(args, tile, (uint32_t)at,
                     next <= last ? head_in_page(args, (uint32_t)next, tile->kv_head) : NULL,
                     states);
    }
}

/* The shared scratch is [1 + segments][heads] states. Set 0 holds the merged totals. A span that
 * comes in parts keeps its totals there instead, as [kv_heads][tokens][group]. */
static SoftmaxState *shared_state(const AttentionArgs *args, uint32_t set, uint64_t head) {
    return softmax_at((SoftmaxState *)args->cpu->shared_scratch, args->attention->head_size,
                      (uint64_t)set * args->attention->heads + head);
}

static void block_task(void *argument, uint32_t task, uint32_t thread) {
    const AttentionArgs *args = argument;
    QueryTile tile;
    query_tile_load(args, task, thread, &tile);
    const uint32_t size = tile.block.head_size;
    const uint32_t count = tile.count;
    if (!args->begins || !args->finishes) {
        const uint64_t rows = (uint64_t)args->span->tokens * args->group;
        tile.totals = shared_state(args, 0, tile.kv_head * rows + tile.first_row);
    }
    for (uint32_t i = 0; args->begins && i < count; i++) {
        softmax_begin(args, softmax_at(tile.totals, size, i), tile.heads[i]);
    }
    const uint64_t end =
        size_min(tile.block.rows[count - 1].position / SEGMENT_TOKENS + 1, args->end_segment);
    for (uint64_t segment =
             size_max(tile.block.rows[0].first / SEGMENT_TOKENS, args->first_segment);
         segment < end; segment++) {
        attend_segment(args, &tile, (uint32_t)segment, end, tile.parts);
        softmax_merge(args, tile.totals, tile.parts, count);
    }
    for (uint32_t i = 0; args->finishes && i < count; i++) {
        softmax_finish(args, softmax_at(tile.totals, size, i), args->out + tile.heads[i] * size);
    }
}

static uint32_t tile_count(const AttentionArgs *args) {
    return args->blocks * (args->attention->kv_heads / args->tile_heads);
}

static void segment_task(void *argument, uint32_t task, uint32_t thread) {
    const AttentionArgs *args = argument;
    const uint32_t index = task / tile_count(args);
    QueryTile tile;
    query_tile_load(args, task % tile_count(args), thread, &tile);
    attend_segment(args, &tile, args->wave + index, args->wave + index + 1,
                   shared_state(args, 1 + index, tile.heads[0]));
}

/* Flash-decoding: splits one token's context among threads, as its heads give too few tasks. */
static void attend_by_segments(AttentionArgs *args) {
    const AttentionOp *attention = args->attention;
    const uint32_t end = args->end_segment;
    for (uint64_t head = 0; args->begins && head < attention->heads; head++) {
        softmax_begin(args, shared_state(args, 0, head), head);
    }
    for (args->wave = args->first_segment; args->wave < end; args->wave += WAVE_SEGMENTS) {
        const uint32_t segments = (uint32_t)size_min(end - args->wave, WAVE_SEGMENTS);
        pool_run(args->cpu->pool, segments * tile_count(args), segment_task, args);
        for (uint32_t i = 0; i < segments; i++) {
            softmax_merge(args, shared_state(args, 0, 0), shared_state(args, 1 + i, 0),
                          attention->heads);
        }
    }
    for (uint64_t head = 0; args->finishes && head < attention->heads; head++) {
        softmax_finish(args, shared_state(args, 0, head), args->out + head * attention->head_size);
    }
}

/* The heads of a page are adjacent, and memory is fastest in long runs. A tile therefore takes as
 * many KV heads as fit and still leave `tiles` of them. */
static uint32_t choose_tile_heads(const AttentionArgs *args, uint64_t tiles) {
    const uint32_t kv_heads = args->attention->kv_heads;
    const uint64_t fitting = QUERY_BLOCK_ROWS / ((uint64_t)args->span->tokens * args->group);
    uint32_t heads =
        args->blocks > 1 ? 1 : (uint32_t)size_max(size_min(fitting, kv_heads / tiles), 1);
    while (kv_heads % heads != 0) {
        heads--;
    }
    return heads;
}

static void attend_spans(SpanBatch *run) {
    const AttentionOp *attention = run->spans[0].attention;
    const uint64_t all_tasks = (uint64_t)pool_threads(run->spans[0].cpu->pool) * TASKS_PER_THREAD;
    uint64_t tokens = 0;
    for (uint32_t i = 0; i < run->count; i++) {
        tokens += run->spans[i].span->tokens;
    }
    const uint32_t block_rows = (uint32_t)size_min(
        size_round_up(size_div_up(tokens * attention->heads, all_tasks), MIN_BLOCK_ROWS),
        QUERY_BLOCK_ROWS);
    uint64_t products = 0;
    for (uint32_t i = 0; i < run->count; i++) {
        AttentionArgs *args = &run->spans[i];
        const AttentionSpan *span = args->span;
        const uint32_t first = window_start(attention, span->position);
        const uint32_t last = span->position + span->tokens - 1;
        args->block_rows = block_rows;
        args->blocks = (uint32_t)size_div_up((uint64_t)span->tokens * args->group, block_rows);
        const uint64_t segments =
            size_min(size_sub(args->end_segment, args->first_segment), WAVE_SEGMENTS);
        const bool has_few_heads = (uint64_t)args->blocks * attention->kv_heads < all_tasks;
        if (span->tokens == 1 && segments >= (has_few_heads ? 2 : all_tasks)) {
            args->tile_heads = choose_tile_heads(args, size_div_up(all_tasks, segments));
            attend_by_segments(args);
            run->tasks[i] = 0;
        } else {
            args->tile_heads = choose_tile_heads(args, size_div_up(all_tasks, run->count));
            run->tasks[i] = tile_count(args);
            const uint64_t width = (uint64_t)attention->heads * attention->head_size;
            products = size_add(products, size_mul(span->tokens * width, last + 1 - first));
        }
    }
    span_batch_run(run, products >= MIN_SHARED_PRODUCTS, block_task);
}

/* Attends to those of the spans' segments that lie in [first, end). */
static void attend_within(const CpuBackend *cpu, const AttentionOp *attention,
                          const AttentionInput *input, uint32_t first, uint32_t end, float *out) {
    const uint64_t width = (uint64_t)attention->heads * attention->head_size;
    const uint64_t kv_width = (uint64_t)attention->kv_heads * attention->head_size;
    SpanBatch run;
    run.count = 0;
    uint64_t row = 0;
    for (uint32_t i = 0; i < input->span_count; i++) {
        const AttentionSpan *span = &input->spans[i];
        const uint32_t own_first = window_start(attention, span->position) / SEGMENT_TOKENS;
        const uint64_t own_end = size_div_up(span->position + span->tokens, SEGMENT_TOKENS);
        AttentionArgs *args = &run.spans[run.count];
        *args =
            (AttentionArgs){.cpu = cpu,
                            .kernel = cpu->kernels->attention(span->types, attention->head_size),
                            .attention = attention,
                            .span = span,
                            .queries = input->queries ? input->queries + row * width : NULL,
                            .keys = input->keys ? input->keys + row * kv_width : NULL,
                            .values = input->keys ? input->values + row * kv_width : NULL,
                            .sinks = input->sinks,
                            .tree = input->tree ? input->tree + row : NULL,
                            .group = attention->heads / attention->kv_heads,
                            .key_bytes = plane_bytes(attention, span->types.key),
                            .first_segment = (uint32_t)size_max(first, own_first),
                            .end_segment = (uint32_t)size_min(end, own_end),
                            .begins = first <= own_first,
                            .finishes = end >= own_end};
        args->out = input->queries ? out + row * width : NULL;
        args->head_bytes = args->key_bytes + plane_bytes(attention, span->types.value);
        row += span->tokens;
        run.count += span->tokens > 0;
        if (run.count == MAX_BATCH_SPANS || (run.count > 0 && i + 1 == input->span_count)) {
            if (input->keys) {
                store_spans(&run);
            }
            if (input->queries) {
                attend_spans(&run);
            }
            run.count = 0;
        }
    }
}

void cpu_attend(const CpuBackend *cpu, const AttentionOp *attention, const AttentionInput *input,
                float *out) {
    attend_within(cpu, attention, input, 0, UINT32_MAX, out);
}

void cpu_attend_part(const CpuBackend *cpu, const AttentionOp *attention,
                     const AttentionInput *input, uint32_t first, uint32_t end, float *out) {
    attend_within(cpu, attention, input, first, end, out);
}
