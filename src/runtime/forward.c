/* A forward pass: runs a graph's ops in order. For each it finds the values, weights and state, and
 * calls the CPU's kernel. */
#include "runtime/runtime.h"

#include "backend/cpu/cpu.h"
#include "base/size.h"
#include "runtime/copy.h"
#include "runtime/devices.h"
#include "runtime/fusion.h"
#include "runtime/trail.h"

#include <math.h>
#include <string.h>

/* The attention kernel is given at most this many sequences in one call. */
#define SPANS_AT_ONCE 32
/* A gated matmul skips the rows whose gate is zero, but only for up to this many tokens. With more,
 * some token needs most rows, and unpacking each row once for all tokens saves more. */
#define MAX_GATED_TOKENS 2
#define EARLY_ROUTE_MAX_STEPS 6
#define RESIDENT_COPY_PASSES 8

/* A forward pass that is under way. */
typedef struct Pass {
    Runtime *runtime;
    const Graph *graph;
    const TokenBatch *batch;
    uint32_t tokens, outputs; /* the rows of the batch, and those whose logits are wanted */
    const Op *prepared;       /* the matmul whose input the shared scratch holds, or NULL */
    bool attended;            /* the next matmul projects the result of attention */
    FusedOps fused;           /* the ops that the next matmul runs as it prepares its input */
    uint64_t copied_bytes;    /* what the pass has written of the low-bit copy */
    PageStream pages;
} Pass;

/* The place of a value in the activation arena, or NULL for NO_ID. */
static float *pass_value(const Pass *pass, ValueId id) {
    return id == NO_ID ? NULL : runtime_value(pass->runtime, id);
}

static uint32_t pass_rows(const Pass *pass, ValueId id) {
    return pass->graph->values[id].outputs_only ? pass->outputs : pass->tokens;
}

/* ---- One op ---- */

/* An op with the addresses of its inputs, output and vectors. One that is absent is NULL. */
typedef struct OpCall {
    const Op *op;
    CpuBackend cpu;
    float *in[OP_MAX_INPUTS], *out;
    uint32_t in_width[OP_MAX_INPUTS], width, rows;
    const float *vectors[OP_MAX_VECTORS]; /* in the order of the traits' vector_fields */
} OpCall;

static float *input_row(const OpCall *call, size_t input, size_t row) {
    return call->in[input] != NULL ? call->in[input] + row * call->in_width[input] : NULL;
}

/* The position of token `index` of a span, which is row `row` of the batch. */
static uint32_t token_position(const TokenBatch *batch, const Span *span, uint32_t index,
                               uint32_t row) {
    return batch->tree != NULL ? batch->tree[row].position : span->position + index;
}

static uint32_t table_row(const Pass *pass, const Op *op, uint32_t token) {
    if (op->input == GRAPH_INPUT_TOKENS) {
        return (uint32_t)pass->batch->tokens[token];
    }
    const Span *span = pass->batch->spans;
    uint32_t index = token;
    for (; index >= span->count; span++) {
        index -= span->count;
    }
    return token_position(pass->batch, span, index, token) + op->embed.position_offset;
}

/* Looks up each token's row of an embedding table. A row that is not resident is read now. */
static snug_status run_embed(const Pass *pass, const OpCall *call, snug_error *error) {
    const WeightStore *store = &pass->runtime->weights;
    const MatrixId id = op_table(call->op);
    for (uint32_t i = 0; i < call->rows; i++) {
        weight_store_prefetch_row(store, id, table_row(pass, call->op, i));
    }
    for (uint32_t i = 0; i < call->rows; i++) {
        const uint8_t *stored;
        TRY(weight_store_acquire_row(store, id, table_row(pass, call->op, i), &stored, error));
        row_unpack(&pass->graph->matrices[id].format, stored, call->out + (size_t)i * call->width);
    }
    return SNUG_OK;
}

static bool input_is_prepared(const Pass *pass, const Op *op, const MatmulInput *input) {
    if (pass->prepared == NULL || pass->prepared->in[0] != op->in[0]) {
        return false;
    }
    const MatrixId earlier = pass->prepared->matmul.matrix;
    const Weight *matrices = pass->graph->matrices;
    return pass->runtime->weights.matrices[earlier].column_order == input->column_order &&
           cpu_matmul_shares_input(pass->runtime->cpu.kernels, &matrices[earlier].format,
                                   &matrices[op->matmul.matrix].format);
}

/* Multiplies the prepared input by the whole matrix, one group of rows at a time. */
static snug_status multiply_groups(WeightStore *store, const OpCall *call, const MatmulInput *input,
                                   bool writes_copy, snug_error *error) {
    const Weight *weight = &store->graph->matrices[op_matrix(call->op)];
    const float *gates = call->in[1];
    const bool gated = gates != NULL && input->tokens <= MAX_GATED_TOKENS;
    for (MatrixScan scan = {.matrix = op_matrix(call->op)}; scan.done < weight->rows;) {
        TRY(weight_store_acquire_rows(store, &scan, error));
        if (scan.by_columns) {
            cpu_matmul_column_major(&call->cpu, &weight->format, input, scan.rows, scan.count,
                                    call->out, weight->rows);
        } else if (gated) {
            cpu_matmul_gated(&call->cpu, &weight->format, input, scan.rows, scan.count,
                             gates + scan.first, call->out + scan.first, weight->rows);
        } else {
            cpu_matmul(&call->cpu, &weight->format, input, scan.rows, scan.count,
                       call->out + scan.first, weight->rows);
        }
        if (writes_copy) {
            copy_write(store, &call->cpu, &scan);
        }
        weight_store_release_rows(store, &scan);
    }
    return SNUG_OK;
}

static void prepare_input(Pass *pass, const OpCall *call, const RowFormat *format,
                          const MatmulInput *input) {
    cpu_matmul_produce(&call->cpu, format, input, fusion_run, &pass->fused);
    pass->fused.count = 0;
    pass->prepared = input->column_scales == NULL ? call->op : NULL;
}

static void multiply_copy(Pass *pass, const OpCall *call) {
    const WeightStore *store = &pass->runtime->weights;
    const MatrixId id = op_matrix(call->op);
    const Weight *weight = &pass->graph->matrices[id];
    const RowFormat format = cpu_low_bit_format(&weight->format);
    const MatmulInput input = {.values = call->in[0],
                               .tokens = call->rows,
                               .column_scales = store->matrices[id].copy_scales};
    prepare_input(pass, call, &format, &input);
    cpu_matmul(&call->cpu, &format, &input, weight_store_copy(store, id)->data, weight->rows,
               call->out, weight->rows);
}

/* Whether the pass has not written its share of the low-bit copy yet. */
static bool may_write_copy(const Pass *pass) {
    const Plan *plan = pass->runtime->plan;
    return pass->batch->copy == COPY_WRITE &&
           (plan_streams_matrices(plan) ||
            pass->copied_bytes * RESIDENT_COPY_PASSES < plan->memory.regions[REGION_COPY]);
}

static snug_status multiply_matrix(Pass *pass, const OpCall *call, snug_error *error) {
    WeightStore *store = &pass->runtime->weights;
    const MatrixId id = op_matrix(call->op);
    const Weight *weight = &pass->graph->matrices[id];
    const Placement *placement = &pass->runtime->plan->placements[id];
    const MatmulInput input = {.values = call->in[0],
                               .tokens = call->rows,
                               .column_order = store->matrices[id].column_order};
    const bool needs_input = !placement->by_columns || placement->resident_rows < weight->rows;
    if (pass->fused.count > 0 || (needs_input && !input_is_prepared(pass, call->op, &input))) {
        prepare_input(pass, call, &weight->format, &input);
    }
    if (copy_is_due(store, id)) {
        copy_sample_inputs(store, id, input.values, input.tokens);
    }
    if (!copy_is_due(store, id) || !may_write_copy(pass)) {
        return multiply_groups(store, call, &input, false, error);
    }
    pass->copied_bytes += weight_store_copy(store, id)->bytes;
    copy_begin(store, id);
    TRY(multiply_groups(store, call, &input, true, error));
    copy_end(store, id);
    return SNUG_OK;
}

static snug_status run_matmul(Pass *pass, const OpCall *call, snug_error *error) {
    Runtime *runtime = pass->runtime;
    const MatrixId id = op_matrix(call->op);
    const Weight *weight = &pass->graph->matrices[id];
    if (pass->batch->copy == COPY_READ && runtime->weights.matrices[id].is_copied) {
        multiply_copy(pass, call);
    } else {
        TRY(multiply_matrix(pass, call, error));
    }
    if (call->vectors[0] != NULL) {
        cpu_scale_and_bias(&call->cpu, call->vectors[0], NULL, call->out, call->rows, weight->rows);
    }
    if (pass->attended) {
        cache_range_check_projection(runtime, weight, call->in[0], call->out, call->rows);
        pass->attended = false;
    }
    if (call->vectors[1] != NULL) {
        cpu_scale_and_bias(&call->cpu, NULL, call->vectors[1], call->out, call->rows, weight->rows);
    }
    return SNUG_OK;
}

static void run_split(const OpCall *call) {
    const SplitOp *split = &call->op->split;
    float *out = call->out;
    for (uint32_t row = 0; row < call->rows; row++) {
        const float *in = call->in[0] + (size_t)row * call->in_width[0] + split->first;
        for (size_t i = 0; i < call->width / split->run; i++, out += split->run) {
            memcpy(out, in + i * split->stride, split->run * sizeof *out);
        }
    }
}

static void run_angles(const TokenBatch *batch, const OpCall *call) {
    const AnglesOp *angles = &call->op->angles;
    const size_t pairs = call->width / 2;
    float *out = call->out;
    uint32_t row = 0;
    for (const Span *span = batch->spans; span < batch->spans + batch->span_count; span++) {
        const RopeFrequencies *rope = span->extended ? &angles->extended : &angles->usual;
        const float *divisors = call->vectors[span->extended];
        for (uint32_t token = 0; token < span->count; token++, out += 2 * pairs) {
            const uint32_t position = token_position(batch, span, token, row++);
            for (size_t i = 0; i < pairs; i++) {
                /* The training code works in f32, and its rounding matters at long positions. */
                const float radians = rope->radians[i] / (divisors != NULL ? divisors[i] : 1);
                const float angle = (float)(position + angles->position_offset) * radians;
                out[i] = cosf(angle) * rope->magnitude;
                out[pairs + i] = sinf(angle) * rope->magnitude;
            }
        }
    }
}

/* The op's inputs from `row` on. */
static AttentionInput attention_input(const Pass *pass, const OpCall *call,
                                      const AttentionSpan *spans, size_t row) {
    const TreeRow *tree = pass->batch->tree;
    return (AttentionInput){.spans = spans,
                            .tree = tree != NULL ? tree + row : NULL,
                            .queries = input_row(call, 0, row),
                            .keys = input_row(call, 1, row),
                            .values = input_row(call, 2, row),
                            .sinks = call->vectors[0]};
}

/* Attends for a span that has pages on the disk, as they arrive. */
static void attend_in_parts(Pass *pass, const OpCall *call, LayerScan *scan, size_t row) {
    AttentionInput input = attention_input(pass, call, &scan->span, row);
    input.span_count = 1;
    while (page_stream_acquire(&pass->pages, scan)) {
        cpu_attend_part(&call->cpu, &call->op->attention, &input, scan->first_segment,
                        scan->end_segment, call->out + row * call->width);
        input.keys = input.values = NULL;
    }
}

static void run_attention(Pass *pass, const OpCall *call) {
    const AttentionOp *attention = &call->op->attention;
    cache_range_check_inputs(pass->runtime, attention, call->in[0], call->in[1], call->in[2],
                             call->rows);
    pass->attended = call->in[0] != NULL;
    size_t row = 0;
    for (uint32_t next = 0; next < pass->batch->span_count;) {
        AttentionSpan spans[SPANS_AT_ONCE];
        AttentionInput input = attention_input(pass, call, spans, row);
        float *out = call->out + row * call->width;
        for (bool is_cut = false;
             !is_cut && next < pass->batch->span_count && input.span_count < SPANS_AT_ONCE;) {
            const Span *span = &pass->batch->spans[next++];
            LayerScan scan = page_stream_scan(&pass->pages, call->op, span);
            /* A further branch overwrites what this one attends to. */
            is_cut = scan.has_spilled ||
                     (next < pass->batch->span_count && span[1].sequence == span->sequence);
            if (scan.has_spilled) {
                attend_in_parts(pass, call, &scan, row);
            } else if (scan.span.tokens > 0) {
                spans[input.span_count++] = scan.span;
            }
            row += scan.span.tokens;
        }
        if (input.span_count > 0) {
            cpu_attend(&call->cpu, attention, &input, out);
        }
    }
}

static snug_status run_experts(const Pass *pass, const OpCall *call, snug_error *error) {
    ExpertsRun run = {.cpu = &call->cpu,
                      .shape = op_experts_shape(pass->graph, call->op),
                      .biases = {call->vectors[0], call->vectors[1], call->vectors[2]},
                      .scales = {call->vectors[3], call->vectors[4]},
                      .in = call->in[0],
                      .routes = call->in[1],
                      .out = call->out,
                      .tokens = call->rows};
    WeightStore *store = &pass->runtime->weights;
    ExpertScan scan;
    cpu_experts_begin(&run);
    weight_store_begin_experts(store, call->op, &run, &scan);
    while (cpu_experts_next_wave(&run)) {
        for (uint32_t done = run.wave; done < run.wave_end; done += scan.count) {
            TRY(weight_store_acquire_experts(store, &scan, error));
            cpu_experts_compute(&run, scan.experts, scan.count);
            weight_store_release_experts(store, &scan);
        }
    }
    return weight_store_end_experts(store, &scan, error);
}

static snug_status run_neurons(const Pass *pass, const OpCall *call, snug_error *error) {
    NeuronsRun run = {.cpu = &call->cpu,
                      .neurons = &call->op->neurons,
                      .layer = op_neurons(pass->graph, call->op),
                      .gate_bias = call->vectors[0],
                      .down_bias = call->vectors[1],
                      .in = call->in[0],
                      .scores = call->in[1],
                      .out = call->out,
                      .tokens = call->rows};
    WeightStore *store = &pass->runtime->weights;
    cpu_neurons_begin(&run);
    for (NeuronScan scan = {.op = call->op, .run = &run}; scan.next < neurons_count(run.layer);) {
        TRY(weight_store_acquire_gates(store, &scan, error));
        cpu_neurons_fire(&run);
        TRY(weight_store_acquire_firing(store, &scan, error));
        cpu_neurons_add(&run);
        weight_store_release_neurons(store, &scan);
    }
    return SNUG_OK;
}

static void run_scale(const Graph *graph, const OpCall *call) {
    const ScaleOp *scale = &call->op->scale;
    const Weight *vector = scale->vector != NO_ID ? &graph->vectors[scale->vector].source : NULL;
    cpu_scale(&call->cpu, scale, call->vectors[0],
              vector != NULL ? vector->rows * vector->format.columns : 0, call->in[0], call->out,
              call->rows, call->width);
}

static void run_keep_outputs(const TokenBatch *batch, const OpCall *call) {
    const size_t width = call->width;
    const float *span_end = call->in[0];
    float *out = call->out;
    for (const Span *span = batch->spans; span < batch->spans + batch->span_count; span++) {
        span_end += span->count * width;
        memcpy(out, span_end - span->outputs * width, span->outputs * width * sizeof *out);
        out += span->outputs * width;
    }
}

static void run_concat(const OpCall *call) {
    for (uint32_t row = 0; row < call->rows; row++) {
        float *out = call->out + (size_t)row * call->width;
        memcpy(out, input_row(call, 0, row), call->in_width[0] * sizeof *out);
        memcpy(out + call->in_width[0], input_row(call, 1, row), call->in_width[1] * sizeof *out);
    }
}

/* The switch has no default, so that a kind of op without a case does not compile. */
static snug_status call_kernel(Pass *pass, const OpCall *call, snug_error *error) {
    const Op *op = call->op;
    const CpuBackend *cpu = &call->cpu;
    RankLink *ranks = pass->runtime->ranks;
    float *const *in = call->in;
    const uint32_t rows = call->rows, width = call->width;
    switch (op->kind) {
    case OP_EMBED:
        return run_embed(pass, call, error);
    case OP_NORM:
        cpu_norm(cpu, &op->norm, call->vectors[0], call->vectors[1], in[0], call->out, rows, width);
        break;
    case OP_MATMUL:
        return run_matmul(pass, call, error);
    case OP_SPLIT:
        run_split(call);
        break;
    case OP_ANGLES:
        run_angles(pass->batch, call);
        break;
    case OP_ROPE:
        cpu_rope(cpu, &op->rope, in[1], call->in_width[1], in[0], call->out, rows, width);
        break;
    case OP_ATTENTION:
        run_attention(pass, call);
        break;
    case OP_ACTIVATE:
        (call->in_width[0] == width ? cpu_activate : cpu_activate_broadcast)(
            cpu, op->activate, in[0], in[1], call->out, rows, width);
        break;
    case OP_ADD:
        cpu_add(cpu, in[0], in[1], call->out, rows, width);
        break;
    case OP_SCALE:
        run_scale(pass->graph, call);
        break;
    case OP_ROUTE:
        cpu_route(cpu, &op->route, call->vectors[0], in[0], call->out, rows, call->in_width[0],
                  width / 2);
        break;
    case OP_EXPERTS:
        return run_experts(pass, call, error);
    case OP_NEURONS:
        return run_neurons(pass, call, error);
    case OP_CONVOLVE:
    case OP_DELTA_NET:
        rewind_run_op(pass->runtime, op, pass->batch->spans, pass->batch->span_count, in,
                      call->out);
        break;
    case OP_KEEP_OUTPUTS:
        run_keep_outputs(pass->batch, call);
        break;
    case OP_DEVICE:
        return devices_run(pass->runtime, op, pass->batch, error);
    case OP_RECEIVE:
        return ranks->receive(ranks, call->out, (uint64_t)rows * width, error);
    case OP_SEND:
        /* Values computed from a file that has changed must not reach another rank. */
        TRY(weight_store_check_files(&pass->runtime->weights, error));
        return ranks->send(ranks, in[0], (uint64_t)rows * width, error);
    case OP_CONCAT:
        run_concat(call);
        break;
    case OP_RECALL:
        trail_recall(pass->runtime, pass->batch, in[0], call->out);
        break;
    case OP_KIND_COUNT:
        break;
    }
    return SNUG_OK;
}

/* Runs an op. Its first input and its output are passed in, so prefetching can redirect them. */
static snug_status run_op(Pass *pass, const Op *op, float *first_input, float *out,
                          snug_error *error) {
    const OpTraits *traits = op_traits(op->kind);
    const GraphValue *values = pass->graph->values;
    OpCall call = {.op = op,
                   .cpu = pass->runtime->cpu,
                   .out = out,
                   .width = values[op->out].width,
                   .rows = pass_rows(pass, op->out)};
    for (uint32_t i = 0; i < OP_MAX_INPUTS; i++) {
        call.in[i] = i == 0 ? first_input : pass_value(pass, op->in[i]);
        call.in_width[i] = op->in[i] != NO_ID ? values[op->in[i]].width : 0;
    }
    for (uint32_t i = 0; i < OP_MAX_VECTORS; i++) {
        const VectorId id = op_vector(op, i);
        call.vectors[i] = id != NO_ID ? pass->runtime->weights.vectors[id] : NULL;
    }
    if (traits->scratch == OP_SCRATCH_NONE) {
        /* The op gets no scratch pointer, so a kernel that uses scratch anyway crashes at once
         * instead of corrupting memory. */
        call.cpu = (CpuBackend){.kernels = call.cpu.kernels, .pool = call.cpu.pool};
    } else if (traits->scratch != OP_SCRATCH_MATMUL) {
        pass->prepared = NULL;
    }
    return call_kernel(pass, &call, error);
}

/* ---- Prefetching experts ---- */

/* A layer's router, applied to the residual stream before the layer's attention, names most of the
 * experts that it will choose afterwards. The disk can start reading those while attention runs. */
typedef struct EarlyRoute {
    const Op *after; /* the op that writes that residual stream; NULL if no guess can be made */
    const Op *experts;
    const Op *steps[EARLY_ROUTE_MAX_STEPS]; /* the router's ops, the last one first */
    uint32_t step_count;
    uint64_t value_bytes; /* the size of their widest result; REGION_STAGING must hold two */
} EarlyRoute;

/* Returns the op in [first, reader) that writes a value, or NULL. */
static const Op *writer_of(ValueId id, const Op *first, const Op *reader) {
    while (reader > first) {
        if ((--reader)->out == id) {
            return reader;
        }
    }
    return NULL;
}

/* Whether an op can run an extra time. A streamed matrix cannot, as it arrives only once a pass. */
static bool can_run_early(const Plan *plan, const Op *op) {
    const OpTraits *traits = op_traits(op->kind);
    const MatrixId id = op_matrix(op);
    return id != NO_ID
               ? plan->placements[id].resident_rows == plan->request.graph->matrices[id].rows
               : traits->inputs == 1 && traits->state == OP_STATE_NONE;
}

/* Finds the EarlyRoute for the next experts op at or after op `first`. A pass of several tokens
 * gets none, since it has enough uncached experts to keep the disk busy without a guess. */
static EarlyRoute next_early_route(const Pass *pass, uint32_t first) {
    const Plan *plan = pass->runtime->plan;
    if (!plan->experts.on_demand || pass->tokens != 1 || pass->outputs != 1) {
        return (EarlyRoute){0};
    }
    const Graph *graph = pass->graph;
    const Op *const start = graph->ops + first;
    const Op *const end = graph->ops + graph_pass_op_count(graph);
    EarlyRoute found = {.experts = start};
    while (found.experts < end && op_experts(found.experts) == NULL) {
        found.experts++;
    }
    const Op *op =
        found.experts < end ? writer_of(found.experts->in[1], start, found.experts) : NULL;
    while (op != NULL && can_run_early(plan, op) && found.step_count < EARLY_ROUTE_MAX_STEPS) {
        found.steps[found.step_count++] = op;
        found.value_bytes = size_max(
            found.value_bytes, size_round_up(graph->values[op->out].width * sizeof(float), 64));
        op = writer_of(op->in[0], start, op);
    }
    if (op != NULL && op->kind == OP_ADD &&
        2 * found.value_bytes <= plan->memory.regions[REGION_STAGING]) {
        /* The residual stream is the older input of the addition, so it has the lower id. */
        found.after = writer_of(op->in[0] < op->in[1] ? op->in[0] : op->in[1], start, op);
    }
    return found;
}

static snug_status prefetch_experts(Pass *pass, const EarlyRoute *route, snug_error *error) {
    WeightStore *weights = &pass->runtime->weights;
    float *in = pass_value(pass, route->after->out);
    for (uint32_t i = route->step_count; i-- > 0;) {
        float *out = (float *)(weights->staging + i % 2 * route->value_bytes);
        pass->prepared = NULL;
        TRY(run_op(pass, route->steps[i], in, out, error));
        in = out;
    }
    pass->prepared = NULL;
    weight_store_prefetch_experts(weights, route->experts, in,
                                  op_experts_used(pass->graph, route->experts));
    return SNUG_OK;
}

/* ---- The pass ---- */

static bool reads_weights(const Graph *graph, const Op *op) {
    return op_matrix(op) != NO_ID || op_table(op) != NO_ID || op_experts(op) != NULL ||
           op_neurons(graph, op) != NULL;
}

/* Runs op `index`. If its weights were shed meanwhile, loads what memory now allows and repeats the
 * op, whose result never overwrites its inputs. */
static snug_status run_op_whole(Pass *pass, uint32_t index, EarlyRoute *route, snug_error *error) {
    Runtime *runtime = pass->runtime;
    const Op *op = &pass->graph->ops[index];
    const bool attended = pass->attended;
    for (;;) {
        TRY(run_op(pass, op, pass_value(pass, op->in[0]), pass_value(pass, op->out), error));
        if (!weight_store_was_shed(&runtime->weights) || !reads_weights(pass->graph, op)) {
            return SNUG_OK;
        }
        if (pass->batch->copy == COPY_READ) {
            return SNUG_OK;
        }
        TRY(runtime->reload_weights(runtime->user, error));
        weight_store_begin_pass(&runtime->weights, index, pass->pages.op_count);
        pass->prepared = NULL;
        pass->attended = attended;
        *route = next_early_route(pass, index);
    }
}

static snug_status run_ops(Pass *pass, uint32_t op_count, snug_error *error) {
    const PassWatcher *watcher = pass->runtime->watcher;
    if (pass->batch->copy != COPY_READ) {
        weight_store_begin_pass(&pass->runtime->weights, 0, op_count);
    } else if (!weight_store_has_copy(&pass->runtime->weights)) {
        return SNUG_OK; /* the KV cache has just taken the copy's room */
    }
    EarlyRoute route = next_early_route(pass, 0);
    for (uint32_t i = 0; i < op_count; i++) {
        const Op *op = &pass->graph->ops[i];
        /* A watcher, and the early router, look at a value as soon as its op has run. */
        const Op *end = watcher != NULL                            ? op
                        : route.after != NULL && route.after >= op ? route.after
                                                                   : pass->graph->ops + op_count;
        pass->fused = fusion_find(pass->runtime, op, end);
        i += pass->fused.count;
        op += pass->fused.count;
        TRY(run_op_whole(pass, i, &route, error));
        if (watcher != NULL) {
            TRY(watcher->see(watcher->user, op->out, pass_value(pass, op->out),
                             pass_rows(pass, op->out), error));
        }
        if (route.after != NULL && op == route.after) {
            TRY(prefetch_experts(pass, &route, error));
        } else if (op == route.experts) {
            route = next_early_route(pass, i + 1);
        }
    }
    return weight_store_check_files(&pass->runtime->weights, error);
}

static snug_status run_pass(Pass *pass, snug_error *error) {
    Runtime *runtime = pass->runtime;
    const TokenBatch *batch = pass->batch;
    const Graph *graph = pass->graph;
    const uint32_t op_count = runtime->watcher != NULL ? runtime->watcher->op_count
                              : pass->outputs > 0      ? graph_pass_op_count(graph)
                                                       : graph->first_output_op;
    rewind_begin(runtime, batch->spans, batch->span_count);
    TRY(kv_pass_begin(&runtime->cache, batch->spans, batch->span_count, error));
    page_stream_begin(&pass->pages, &runtime->cache, graph, 0, op_count, batch->spans,
                      batch->span_count);
    runtime->is_computing = true;
    const snug_status status = run_ops(pass, op_count, error);
    runtime->is_computing = false;
    page_stream_end(&pass->pages);
    kv_pass_end(&runtime->cache, batch->spans, batch->span_count);
    if (status != SNUG_OK) {
        runtime->cache.store.trouble = TROUBLE_NONE;
        return status;
    }
    runtime->ran_last_pass = true;
    trail_remember(runtime, batch);
    *error = pass->pages.failure;
    return error->status;
}

static Pass pass_start(Runtime *runtime, const TokenBatch *batch) {
    Pass pass = {.runtime = runtime,
                 .graph = runtime->plan->request.graph,
                 .batch = batch,
                 .fused.runtime = runtime};
    for (uint32_t i = 0; i < batch->span_count; i++) {
        pass.tokens += batch->spans[i].count;
        pass.outputs += batch->spans[i].outputs;
    }
    return pass;
}

snug_status runtime_run_head(Runtime *runtime, const TokenBatch *batch, snug_error *error) {
    Pass pass = pass_start(runtime, batch);
    const Graph *graph = pass.graph;
    const GraphHead *head = &graph->draft_head;
    page_stream_begin(&pass.pages, &runtime->cache, graph, head->first_op, graph->op_count,
                      batch->spans, batch->span_count);
    runtime->is_computing = true;
    snug_status status = SNUG_OK;
    for (uint32_t i = head->recall_op + 1; i < graph->op_count && status == SNUG_OK; i++) {
        const Op *op = &graph->ops[i];
        if (graph_op_drafts(graph, i) && i != head->output_op) {
            status =
                run_op(&pass, op, pass_value(&pass, op->in[0]), pass_value(&pass, op->out), error);
        }
    }
    runtime->is_computing = false;
    page_stream_end(&pass.pages);
    return status;
}

snug_status runtime_forward(Runtime *runtime, const TokenBatch *batch, const float **logits,
                            snug_error *error) {
    Pass pass = pass_start(runtime, batch);
    *logits = pass_value(&pass, graph_output(pass.graph, GRAPH_OUTPUT_LOGITS));
    runtime->ran_last_pass = false;
    snug_error cause = runtime->fault;
    if (cause.status == SNUG_OK && run_pass(&pass, &cause) == SNUG_OK) {
        return SNUG_OK;
    }
    /* The other ranks have gone on with the pass, so a cluster cannot take it back. */
    if (runtime->cache.store.trouble == TROUBLE_NONE || runtime->ranks != NULL) {
        runtime->fault = cause;
    }
    return FAIL(error, cause.status, "%s", cause.message);
}
