/* Causal attention over the paged cache.
 *
 * A query takes in one page at a time with an online softmax, starts a new softmax for each segment
 * of pages, and merges the segments in order. Pages and segments lie at absolute positions, and one
 * that a query cannot see changes no bit. So a result does not depend on which queries are computed
 * together, and threads can take different segments when there are few queries. */
#include "backend/cpu/kernels.h"

#include <float.h>
#include <math.h>
#include <string.h>

#define SEGMENT_TOKENS (8 * CACHE_PAGE_TOKENS)
/* The segments of one token that are computed at once, and so held in the shared scratch. */
#define WAVE_SEGMENTS 16
#define BLOCK_ROWS 48
#define MIN_BLOCK_ROWS 12
#define TASKS_PER_THREAD 4
/* Spans whose tasks are shared out together. */
#define JOINT_SPANS 16
/* Smaller jobs cost more to hand out than to do: values stored, and products of keys. */
#define MIN_SHARED_VALUES 16384
#define MIN_SHARED_PRODUCTS 65536
/* Fetching a page of transposed keys costs about as much as storing this many tokens in it. */
#define PAGE_VISIT_TOKENS 8

/* A cache head's query rows are numbered by token, then by query head within its group. */
typedef struct AttentionJob {
    const CpuBackend *cpu;
    const AttentionOp *attention;
    const AttentionSpan *span;
    const float *queries, *keys, *values, *sinks;
    float *out;
    uint32_t group;              /* query heads for each cache head */
    uint32_t block_rows, blocks; /* of one cache head */
    uint32_t wave;               /* the first segment being computed */
    uint64_t key_bytes, head_bytes;
} AttentionJob;

/* The tasks of several spans, numbered in one run. */
typedef struct JointRun {
    AttentionJob jobs[JOINT_SPANS];
    uint32_t tasks[JOINT_SPANS];
    uint32_t count;
    PoolTask *task;
} JointRun;

/* A task's queries, laid out in its thread's scratch. */
typedef struct Workspace {
    QueryBlock block;
    QueryRow rows[BLOCK_ROWS];
    uint32_t kv_head;
    uint64_t first_row;
    SoftmaxState *totals, *parts;
} Workspace;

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
    return (uint64_t)attention_padded(head_size) * (CACHE_PAGE_TOKENS + MAX_LANES);
}

CpuScratchSize cpu_attention_scratch(const CpuKernels *kernels, const AttentionOp *attention,
                                     uint32_t tokens, uint32_t context) {
    (void)kernels;
    const uint64_t state = softmax_bytes(attention->head_size);
    const uint64_t rows =
        size_min((uint64_t)tokens * (attention->heads / attention->kv_heads), BLOCK_ROWS);
    const uint64_t floats =
        plane_floats(attention->head_size) + rows * (CACHE_PAGE_TOKENS + attention->head_size);
    const uint64_t segments = size_min(size_div_up(context, SEGMENT_TOKENS), WAVE_SEGMENTS);
    return (CpuScratchSize){segments > 1 ? size_mul((segments + 1) * attention->heads, state) : 0,
                            size_round_up(2 * rows * state + floats * sizeof(float), CACHE_LINE)};
}

static uint8_t *head_in_page(const AttentionJob *job, uint32_t position, uint32_t kv_head) {
    const AttentionSpan *span = job->span;
    const uint64_t page = span->pages[position / CACHE_PAGE_TOKENS % span->page_count];
    return span->cache + (page * job->attention->kv_heads + kv_head) * job->head_bytes;
}

static uint32_t first_seen(const AttentionOp *attention, uint32_t position) {
    return attention->window ? (uint32_t)size_sub(position + 1, attention->window) : 0;
}

static void joint_task(void *argument, uint32_t task, uint32_t thread) {
    JointRun *run = argument;
    uint32_t index = 0;
    for (; task >= run->tasks[index]; index++) {
        task -= run->tasks[index];
    }
    run->task(&run->jobs[index], task, thread);
}

static void run_jointly(JointRun *run, bool worth_sharing, PoolTask *task) {
    uint32_t count = 0;
    for (uint32_t i = 0; i < run->count; i++) {
        count += run->tasks[i];
    }
    run->task = task;
    if (worth_sharing) {
        pool_run(run->jobs[0].cpu->pool, count, joint_task, run);
        return;
    }
    for (uint32_t i = 0; i < count; i++) {
        joint_task(run, i, 0);
    }
}

/* ---- Storing ---- */

/* One head's part of one page, since the slots of transposed keys share cache lines. */
static void store_task(void *argument, uint32_t task, uint32_t thread) {
    (void)thread;
    const AttentionJob *job = argument;
    const AttentionSpan *span = job->span;
    const uint32_t size = job->attention->head_size;
    const uint32_t kv_head = task % job->attention->kv_heads;
    const uint32_t start =
        (span->position / CACHE_PAGE_TOKENS + task / job->attention->kv_heads) * CACHE_PAGE_TOKENS;
    const uint64_t end = size_min(start + CACHE_PAGE_TOKENS, span->position + span->tokens);
    uint8_t *head = head_in_page(job, start, kv_head);
    const CachePlane keys = {span->types.key, head, NULL};
    const CachePlane values = {span->types.value, head + job->key_bytes, NULL};
    for (uint64_t position = size_max(start, span->position); position < end; position++) {
        const uint64_t at =
            ((position - span->position) * job->attention->kv_heads + kv_head) * size;
        const uint32_t slot = position % CACHE_PAGE_TOKENS;
        job->cpu->kernels->store_key(&keys, slot, job->keys + at, size);
        job->cpu->kernels->store_value(&values, slot, job->values + at, size);
    }
}

static void store_spans(JointRun *run) {
    const AttentionOp *attention = run->jobs[0].attention;
    uint64_t cost = 0;
    for (uint32_t i = 0; i < run->count; i++) {
        const AttentionSpan *span = run->jobs[i].span;
        const uint64_t pages =
            size_div_up(span->position % CACHE_PAGE_TOKENS + span->tokens, CACHE_PAGE_TOKENS);
        run->tasks[i] = (uint32_t)pages * attention->kv_heads;
        cost +=
            (span->tokens + pages * PAGE_VISIT_TOKENS) * attention->kv_heads * attention->head_size;
    }
    run_jointly(run, cost >= MIN_SHARED_VALUES, store_task);
}

/* ---- Attending ---- */

static void softmax_clear(SoftmaxState *states, uint32_t head_size, uint32_t count) {
    memset(states, 0, count * softmax_bytes(head_size));
    for (uint32_t i = 0; i < count; i++) {
        softmax_at(states, head_size, i)->highest = -FLT_MAX;
    }
}

/* A sink is a score with no value, which comes before all others. */
static void softmax_begin(const AttentionJob *job, SoftmaxState *state, uint64_t head) {
    softmax_clear(state, job->attention->head_size, 1);
    if (job->sinks) {
        const float sink = job->sinks[head % job->attention->heads];
        *state = (SoftmaxState){sink, isnan(sink) ? NAN : 1}; /* comparisons would drop a NaN */
    }
}

static void softmax_merge(const AttentionJob *job, SoftmaxState *totals, SoftmaxState *parts,
                          uint32_t count) {
    const uint32_t size = job->attention->head_size;
    for (uint32_t i = 0; i < count; i++) {
        job->cpu->kernels->merge(softmax_at(totals, size, i), softmax_at(parts, size, i), size);
    }
}

static void softmax_finish(const AttentionJob *job, SoftmaxState *state, float *out) {
    const float inverse = 1.0F / state->total;
    for (uint32_t i = 0; i < job->attention->head_size; i++) {
        out[i] = softmax_values(state)[i] * inverse;
    }
}

/* Which head of the whole batch a row of the workspace is. */
static uint64_t head_index(const AttentionJob *job, const Workspace *work, uint32_t i) {
    const uint64_t row = work->first_row + i;
    return (row / job->group * job->attention->kv_heads + work->kv_head) * job->group +
           row % job->group;
}

/* Later tokens come first: they take longest. */
static void workspace_open(const AttentionJob *job, uint32_t task, uint32_t thread,
                           Workspace *work) {
    const AttentionOp *attention = job->attention;
    const uint32_t size = attention->head_size;
    work->kv_head = task / job->blocks;
    work->first_row = (uint64_t)(job->blocks - 1 - task % job->blocks) * job->block_rows;
    const uint32_t count = (uint32_t)size_min(
        (uint64_t)job->span->tokens * job->group - work->first_row, job->block_rows);
    work->totals = (SoftmaxState *)cpu_thread_scratch(job->cpu, thread);
    work->parts = softmax_at(work->totals, size, count);
    float *plane = (float *)softmax_at(work->parts, size, count);
    float *scores = plane + plane_floats(size);
    float *queries = scores + (uint64_t)count * CACHE_PAGE_TOKENS;
    work->block = (QueryBlock){size, count, attention->cap, work->rows, queries, scores, plane};

    for (uint32_t i = 0; i < count; i++) {
        const uint64_t head = head_index(job, work, i);
        const uint32_t position = job->span->position + (uint32_t)(head / attention->heads);
        work->rows[i] =
            (QueryRow){first_seen(attention, position), position,
                       attention->slopes ? attention->slopes[head % attention->heads] : 0};
        for (uint32_t d = 0; d < size; d++) {
            *queries++ = job->queries[head * size + d] * attention->scale;
        }
    }
}

static void attend_segment(const AttentionJob *job, const Workspace *work, uint32_t segment,
                           SoftmaxState *states) {
    const QueryBlock *block = &work->block;
    const uint32_t last = block->rows[block->count - 1].position;
    const uint64_t start = (uint64_t)segment * SEGMENT_TOKENS;
    softmax_clear(states, block->head_size, block->count);
    for (uint64_t at = size_max(start, size_round_down(block->rows[0].first, CACHE_PAGE_TOKENS));
         at <= last && at < start + (uint64_t)SEGMENT_TOKENS; at += CACHE_PAGE_TOKENS) {
        uint8_t *head = head_in_page(job, (uint32_t)at, work->kv_head);
        const uint8_t *next =
            head_in_page(job, (uint32_t)size_min(at + CACHE_PAGE_TOKENS, last), work->kv_head);
        const CachePlane keys = {job->span->types.key, head, next};
        const CachePlane values = {job->span->types.value, head + job->key_bytes,
                                   next + job->key_bytes};
        job->cpu->kernels->attend(block, (uint32_t)at, &keys, &values, states);
    }
}

static void block_task(void *argument, uint32_t task, uint32_t thread) {
    const AttentionJob *job = argument;
    Workspace work;
    workspace_open(job, task, thread, &work);
    const uint32_t size = work.block.head_size;
    const uint32_t count = work.block.count;
    for (uint32_t i = 0; i < count; i++) {
        softmax_begin(job, softmax_at(work.totals, size, i), head_index(job, &work, i));
    }
    for (uint32_t segment = work.block.rows[0].first / SEGMENT_TOKENS;
         segment <= work.block.rows[count - 1].position / SEGMENT_TOKENS; segment++) {
        attend_segment(job, &work, segment, work.parts);
        softmax_merge(job, work.totals, work.parts, count);
    }
    for (uint32_t i = 0; i < count; i++) {
        softmax_finish(job, softmax_at(work.totals, size, i),
                       job->out + head_index(job, &work, i) * size);
    }
}

/* The shared scratch holds a state for each head: first the totals, then each segment of a wave. */
static SoftmaxState *shared_state(const AttentionJob *job, uint32_t set, uint64_t head) {
    return softmax_at((SoftmaxState *)job->cpu->shared_scratch, job->attention->head_size,
                      (uint64_t)set * job->attention->heads + head);
}

static void segment_task(void *argument, uint32_t task, uint32_t thread) {
    const AttentionJob *job = argument;
    const uint32_t blocks = job->blocks * job->attention->kv_heads;
    Workspace work;
    workspace_open(job, task % blocks, thread, &work);
    attend_segment(job, &work, job->wave + task / blocks,
                   shared_state(job, 1 + task / blocks, head_index(job, &work, 0)));
}

/* For a single token, whose heads alone are too few tasks. */
static void attend_by_segments(AttentionJob *job, uint32_t first, uint32_t end) {
    const AttentionOp *attention = job->attention;
    for (uint64_t head = 0; head < attention->heads; head++) {
        softmax_begin(job, shared_state(job, 0, head), head);
    }
    for (job->wave = first; job->wave < end; job->wave += WAVE_SEGMENTS) {
        const uint32_t segments = (uint32_t)size_min(end - job->wave, WAVE_SEGMENTS);
        pool_run(job->cpu->pool, segments * job->blocks * attention->kv_heads, segment_task, job);
        for (uint32_t i = 0; i < segments; i++) {
            softmax_merge(job, shared_state(job, 0, 0), shared_state(job, 1 + i, 0),
                          attention->heads);
        }
    }
    for (uint64_t head = 0; head < attention->heads; head++) {
        softmax_finish(job, shared_state(job, 0, head), job->out + head * attention->head_size);
    }
}

static void attend_spans(JointRun *run) {
    const AttentionOp *attention = run->jobs[0].attention;
    const uint64_t all_tasks = (uint64_t)pool_threads(run->jobs[0].cpu->pool) * TASKS_PER_THREAD;
    uint64_t tokens = 0;
    for (uint32_t i = 0; i < run->count; i++) {
        tokens += run->jobs[i].span->tokens;
    }
    const uint32_t block_rows = (uint32_t)size_min(
        size_round_up(size_div_up(tokens * attention->heads, all_tasks), MIN_BLOCK_ROWS),
        BLOCK_ROWS);
    uint64_t products = 0;
    for (uint32_t i = 0; i < run->count; i++) {
        AttentionJob *job = &run->jobs[i];
        const AttentionSpan *span = job->span;
        const uint32_t first = first_seen(attention, span->position);
        const uint32_t last = span->position + span->tokens - 1;
        job->block_rows = block_rows;
        job->blocks = (uint32_t)size_div_up((uint64_t)span->tokens * job->group, block_rows);
        run->tasks[i] = job->blocks * attention->kv_heads;
        if (span->tokens == 1 && run->tasks[i] < all_tasks &&
            first / SEGMENT_TOKENS < last / SEGMENT_TOKENS) {
            attend_by_segments(job, first / SEGMENT_TOKENS, last / SEGMENT_TOKENS + 1);
            run->tasks[i] = 0;
        } else {
            const uint64_t width = (uint64_t)attention->heads * attention->head_size;
            products = size_add(products, size_mul(span->tokens * width, last + 1 - first));
        }
    }
    run_jointly(run, products >= MIN_SHARED_PRODUCTS, block_task);
}

void cpu_attend(const CpuBackend *cpu, const AttentionOp *attention, const AttentionInput *input,
                float *out) {
    const uint64_t width = (uint64_t)attention->heads * attention->head_size;
    const uint64_t kv_width = (uint64_t)attention->kv_heads * attention->head_size;
    JointRun run;
    run.count = 0;
    uint64_t row = 0;
    for (uint32_t i = 0; i < input->span_count; i++) {
        const AttentionSpan *span = &input->spans[i];
        AttentionJob *job = &run.jobs[run.count];
        *job = (AttentionJob){.cpu = cpu,
                              .attention = attention,
                              .span = span,
                              .queries = input->queries + row * width,
                              .keys = input->keys ? input->keys + row * kv_width : NULL,
                              .values = input->keys ? input->values + row * kv_width : NULL,
                              .sinks = input->sinks,
                              .group = attention->heads / attention->kv_heads,
                              .key_bytes = plane_bytes(attention, span->types.key)};
        job->out = out + row * width;
        job->head_bytes = job->key_bytes + plane_bytes(attention, span->types.value);
        row += span->tokens;
        run.count += span->tokens > 0;
        if (run.count == JOINT_SPANS || (run.count > 0 && i + 1 == input->span_count)) {
            if (input->keys) {
                store_spans(&run);
            }
            attend_spans(&run);
            run.count = 0;
        }
    }
}
