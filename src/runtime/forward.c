/* One forward pass: the op list, run on the CPU but for what the plan gave to devices. */
#include "runtime/runtime.h"

#include "plan/host/experts.h"
#include "runtime/cache_range.h"
#include "runtime/devices.h"
#include "runtime/early_route.h"
#include "runtime/relay.h"
#include "weights/rows.h"

#include <math.h>
#include <string.h>

#define SPANS_AT_ONCE 32

typedef struct Pass {
    Runtime *runtime;
    const Graph *graph;
    const TokenBatch *batch;
    uint32_t tokens, outputs;
    const Op *prepared; /* the matmul whose input the shared scratch holds, or NULL */
    bool attended;      /* the next matmul projects the result of attention */
} Pass;

static float *value_at(const Pass *run, ValueId id) {
    const Runtime *runtime = run->runtime;
    return (float *)(runtime->activations + runtime->plan->value_offsets[id]);
}

static size_t width_of(const Pass *run, ValueId id) {
    return run->graph->values[id].width;
}

static float *row_at(const Pass *run, ValueId id, size_t row) {
    return id == NO_ID ? NULL : value_at(run, id) + row * width_of(run, id);
}

static uint32_t rows_of(const Pass *run, ValueId id) {
    return run->graph->values[id].outputs_only ? run->outputs : run->tokens;
}

static const float *vector_at(const Pass *run, VectorId id) {
    return id == NO_ID ? NULL : run->runtime->weights.vectors[id];
}

static MatmulPath path_of(const Pass *run, const Op *op) {
    return run->graph->values[op->out].outputs_only ? run->batch->output_path : run->batch->path;
}

static uint32_t table_row(const Pass *run, const EmbedOp *embed, uint32_t token) {
    if (!embed->by_position) {
        return (uint32_t)run->batch->tokens[token];
    }
    const Span *span = run->batch->spans;
    for (; token >= span->count; span++) {
        token -= span->count;
    }
    return span->position + token + embed->position_offset;
}

/* A token needs one row of the table, so the table takes no memory: rows are read as needed. */
static snug_status run_embed(const Pass *run, const Op *op, snug_error *error) {
    const Weights *weights = &run->runtime->weights;
    const Weight *table = &run->graph->matrices[op->embed.table];
    const uint32_t resident_rows = weights->plan->placements[op->embed.table].resident_rows;
    for (uint32_t i = 0; i < run->tokens; i++) {
        const uint32_t row = table_row(run, &op->embed, i);
        if (row >= resident_rows) {
            rows_announce(weights->checkpoint, table, row);
        }
    }
    for (uint32_t i = 0; i < run->tokens; i++) {
        const uint32_t row = table_row(run, &op->embed, i);
        const uint8_t *stored = weights->staging;
        if (row < resident_rows) {
            stored = weights->matrices[op->embed.table].rows + row * table->format.bytes;
        } else {
            TRY(rows_read(weights->checkpoint, table, row, 1, weights->staging, error));
        }
        row_unpack(&table->format, stored, value_at(run, op->out) + i * width_of(run, op->out));
    }
    return SNUG_OK;
}

static bool input_is_prepared(const Pass *run, const Op *op, const MatmulInput *input) {
    if (run->prepared == NULL || run->prepared->in[0] != op->in[0]) {
        return false;
    }
    const MatrixId earlier = run->prepared->matmul.matrix;
    return run->runtime->weights.matrices[earlier].column_order == input->column_order &&
           cpu_matmul_shares_input(run->runtime->cpu.kernels, &run->graph->matrices[earlier].format,
                                   &run->graph->matrices[op->matmul.matrix].format, input->path);
}

static snug_status run_matmul(Pass *run, const Op *op, const float *in, float *out,
                              snug_error *error) {
    Runtime *runtime = run->runtime;
    const MatmulOp *product = &op->matmul;
    const Weight *weight = &run->graph->matrices[product->matrix];
    /* Rows that are streamed must round as those held by columns do. */
    const Placement *placement = &runtime->plan->placements[product->matrix];
    const MatmulInput input = {.values = in,
                               .tokens = rows_of(run, op->out),
                               .path = placement->by_columns ? MATMUL_PANEL : path_of(run, op),
                               .column_order =
                                   runtime->weights.matrices[product->matrix].column_order};
    const bool needs_input = !placement->by_columns || placement->resident_rows < weight->rows;
    if (needs_input && !input_is_prepared(run, op, &input)) {
        cpu_matmul_prepare(&runtime->cpu, &weight->format, &input);
        run->prepared = op;
    }
    TRY(weights_multiply(&runtime->weights, &runtime->cpu, product->matrix, &input,
                         row_at(run, op->in[1], 0), out, error));
    if (run->attended) {
        cache_range_check_projection(runtime, weight, in, out, input.tokens);
        run->attended = false;
    }
    if (product->scale != NO_ID || product->bias != NO_ID) {
        cpu_scale_and_bias(&runtime->cpu, vector_at(run, product->scale),
                           vector_at(run, product->bias), out, input.tokens, weight->rows);
    }
    return SNUG_OK;
}

static void run_split(const Pass *run, const Op *op) {
    const SplitOp *split = &op->split;
    const size_t runs = width_of(run, op->out) / split->run;
    float *out = value_at(run, op->out);
    for (uint32_t row = 0; row < rows_of(run, op->out); row++) {
        const float *in = value_at(run, op->in[0]) + row * width_of(run, op->in[0]);
        for (size_t i = 0; i < runs; i++, out += split->run) {
            memcpy(out, in + split->first + i * split->stride, split->run * sizeof *out);
        }
    }
}

static void run_angles(const Pass *run, const Op *op) {
    const size_t pairs = width_of(run, op->out) / 2;
    float *out = value_at(run, op->out);
    for (uint32_t k = 0; k < run->batch->span_count; k++) {
        const Span *span = &run->batch->spans[k];
        const RopeFrequencies *rope = span->extended ? &op->angles.extended : &op->angles.usual;
        const float *divisors = vector_at(run, rope->divisors);
        for (uint32_t token = 0; token < span->count; token++, out += 2 * pairs) {
            for (size_t i = 0; i < pairs; i++) {
                /* In f32, like the training code, whose rounding matters at long positions. */
                const float radians = rope->radians[i] / (divisors != NULL ? divisors[i] : 1);
                const float angle = (float)(span->position + token) * radians;
                out[i] = cosf(angle) * rope->magnitude;
                out[pairs + i] = sinf(angle) * rope->magnitude;
            }
        }
    }
}

static void run_attention(Pass *run, const Op *op) {
    const AttentionOp *attention = &op->attention;
    /* An op that borrows its cache may come after OP_KEEP_OUTPUTS. */
    const bool outputs_only = run->graph->values[op->out].outputs_only;
    cache_range_check_inputs(run->runtime, attention, row_at(run, op->in[0], 0),
                             row_at(run, op->in[1], 0), row_at(run, op->in[2], 0),
                             rows_of(run, op->out));
    run->attended = true;
    size_t row = 0;
    for (uint32_t next = 0; next < run->batch->span_count;) {
        AttentionSpan places[SPANS_AT_ONCE];
        AttentionInput input = {.spans = places,
                                .queries = row_at(run, op->in[0], row),
                                .keys = row_at(run, op->in[1], row),
                                .values = row_at(run, op->in[2], row),
                                .sinks =
                                    attention->has_sinks ? vector_at(run, attention->sinks) : NULL};
        float *out = row_at(run, op->out, row);
        while (next < run->batch->span_count && input.span_count < SPANS_AT_ONCE) {
            const Span *span = &run->batch->spans[next++];
            const uint32_t count = outputs_only ? span->outputs : span->count;
            if (count > 0) {
                places[input.span_count++] =
                    kv_cache_open(&run->runtime->cache, attention->state, span->sequence,
                                  span->position + span->count - count, count);
            }
            row += count;
        }
        if (input.span_count > 0) {
            cpu_attend(&run->runtime->cpu, attention, &input, out);
        }
    }
    run->prepared = NULL;
}

static void run_recurrent(Pass *run, const Op *op) {
    const CpuBackend *cpu = &run->runtime->cpu;
    size_t row = 0;
    for (uint32_t i = 0; i < run->batch->span_count; i++) {
        const Span *span = &run->batch->spans[i];
        float *state = kv_cache_open_recurrent(&run->runtime->cache, op_state(op), span->sequence,
                                               span->position, span->count);
        const float *in = row_at(run, op->in[0], row);
        float *out = row_at(run, op->out, row);
        if (op->kind == OP_CONVOLVE) {
            cpu_convolve(cpu, &op->convolve, vector_at(run, op->convolve.kernel), state, in, out,
                         span->count);
        } else {
            const DeltaNetInput input = {.mixed = in,
                                         .decays = row_at(run, op->in[1], row),
                                         .rates = row_at(run, op->in[2], row),
                                         .decay_rate = vector_at(run, op->delta_net.decay_rate),
                                         .decay_bias = vector_at(run, op->delta_net.decay_bias),
                                         .tokens = span->count};
            cpu_delta_net(cpu, &op->delta_net, &input, state, out);
            run->prepared = NULL;
        }
        row += span->count;
    }
}

static snug_status run_experts(Pass *run, const Op *op, snug_error *error) {
    ExpertsRun job = {.cpu = &run->runtime->cpu,
                      .shape = experts_shape_of(run->graph, op),
                      .in = value_at(run, op->in[0]),
                      .routes = value_at(run, op->in[1]),
                      .out = value_at(run, op->out),
                      .tokens = rows_of(run, op->out),
                      .path = path_of(run, op)};
    for (size_t i = 0; i < EXPERT_MATRICES; i++) {
        job.biases[i] = vector_at(run, op->experts.biases[i]);
    }
    run->prepared = NULL;
    return expert_cache_run(run->runtime->weights.experts, op, &job, error);
}

static snug_status run_neurons(Pass *run, const Op *op, snug_error *error) {
    NeuronsRun job = {.cpu = &run->runtime->cpu,
                      .neurons = &op->neurons,
                      .layer = &run->graph->neurons[op->neurons.layer],
                      .gate_bias = vector_at(run, op->neurons.gate_bias),
                      .down_bias = vector_at(run, op->neurons.down_bias),
                      .in = value_at(run, op->in[0]),
                      .scores = value_at(run, op->in[1]),
                      .out = value_at(run, op->out),
                      .tokens = rows_of(run, op->out)};
    run->prepared = NULL;
    return neuron_store_run(run->runtime->weights.neurons, op, &job, error);
}

static uint32_t vector_length(const Pass *run, VectorId id) {
    if (id == NO_ID) {
        return 0;
    }
    const Weight *source = &run->graph->vectors[id].source;
    return source->rows * source->format.columns;
}

static void run_keep_outputs(const Pass *run, const Op *op) {
    const size_t width = width_of(run, op->out);
    const float *span_end = value_at(run, op->in[0]);
    float *out = value_at(run, op->out);
    for (uint32_t i = 0; i < run->batch->span_count; i++) {
        const Span *span = &run->batch->spans[i];
        span_end += span->count * width;
        memcpy(out, span_end - span->outputs * width, span->outputs * width * sizeof *out);
        out += span->outputs * width;
    }
}

/* Only the ops of an early route may be given other places than the planned ones. */
static snug_status run_op(Pass *run, const Op *op, const float *first, float *out,
                          snug_error *error) {
    const CpuBackend *cpu = &run->runtime->cpu;
    const float *second = row_at(run, op->in[1], 0);
    const uint32_t rows = rows_of(run, op->out);
    const uint32_t width = run->graph->values[op->out].width;
    switch (op->kind) {
    case OP_EMBED:
        return run_embed(run, op, error);
    case OP_MATMUL:
        return run_matmul(run, op, first, out, error);
    case OP_EXPERTS:
        return run_experts(run, op, error);
    case OP_NEURONS:
        return run_neurons(run, op, error);
    case OP_DEVICE:
        return devices_run(run->runtime, op, run->batch, error);
    case OP_RECEIVE:
        return relay_receive(run->runtime->relay, out, (uint64_t)rows * width, error);
    case OP_SEND:
        /* What came of a file that changed must not become another rank's token. */
        TRY(weights_check_files(&run->runtime->weights, error));
        return relay_send(run->runtime->relay, first, rows * width_of(run, op->in[0]), error);
    case OP_NORM:
        cpu_norm(cpu, &op->norm, vector_at(run, op->norm.weight), vector_at(run, op->norm.bias),
                 first, out, rows, width);
        break;
    case OP_SPLIT:
        run_split(run, op);
        break;
    case OP_ANGLES:
        run_angles(run, op);
        break;
    case OP_ROPE:
        cpu_rope(cpu, &op->rope, second, run->graph->values[op->in[1]].width, first, out, rows,
                 width);
        break;
    case OP_ATTENTION:
        run_attention(run, op);
        break;
    case OP_ACTIVATE:
        (width_of(run, op->in[0]) == width ? cpu_activate : cpu_activate_broadcast)(
            cpu, op->activate, first, second, out, rows, width);
        break;
    case OP_SCALE:
        cpu_scale(cpu, &op->scale, vector_at(run, op->scale.vector),
                  vector_length(run, op->scale.vector), first, out, rows, width);
        break;
    case OP_ROUTE:
        cpu_route(cpu, &op->route, vector_at(run, op->route.scales), first, out, rows,
                  run->graph->values[op->in[0]].width, width / 2);
        break;
    case OP_CONVOLVE:
    case OP_DELTA_NET:
        run_recurrent(run, op);
        break;
    case OP_ADD:
        cpu_add(cpu, first, second, out, rows, width);
        break;
    case OP_KEEP_OUTPUTS:
        run_keep_outputs(run, op);
        break;
    }
    return SNUG_OK;
}

static snug_status guess_experts(Pass *run, const EarlyRoute *route, snug_error *error) {
    const Weights *weights = &run->runtime->weights;
    const float *in = value_at(run, route->after->out);
    for (uint32_t i = route->step_count; i-- > 0;) {
        float *out = (float *)(weights->staging + i % 2 * route->value_bytes);
        run->prepared = NULL;
        TRY(run_op(run, route->steps[i], in, out, error));
        in = out;
    }
    run->prepared = NULL;
    expert_cache_guess(weights->experts, route->experts, in,
                       (uint32_t)width_of(run, route->steps[0]->out) / 2);
    return SNUG_OK;
}

/* Several tokens miss enough experts to keep the disk busy without a guess. */
static EarlyRoute next_early_route(const Pass *run, uint32_t first) {
    const Plan *plan = run->runtime->plan;
    return plan->experts.on_demand && run->tokens == 1 && run->outputs == 1
               ? early_route_find(plan, first)
               : (EarlyRoute){0};
}

static snug_status run_pass(Pass *run, snug_error *error) {
    const Graph *graph = run->graph;
    const PassWatcher *watcher = run->runtime->watcher;
    const uint32_t op_count = watcher != NULL    ? watcher->op_count
                              : run->outputs > 0 ? graph->op_count
                                                 : graph->first_output_op;
    weights_begin_pass(&run->runtime->weights, op_count);
    EarlyRoute route = next_early_route(run, 0);
    for (uint32_t i = 0; i < op_count; i++) {
        const Op *op = &graph->ops[i];
        TRY(run_op(run, op, row_at(run, op->in[0], 0), value_at(run, op->out), error));
        if (watcher != NULL) {
            TRY(watcher->see(watcher->user, op->out, value_at(run, op->out), rows_of(run, op->out),
                             error));
        }
        if (route.after != NULL && op == route.after) {
            TRY(guess_experts(run, &route, error));
        } else if (op == route.experts) {
            route = next_early_route(run, i + 1);
        }
    }
    return weights_check_files(&run->runtime->weights, error);
}

snug_status runtime_forward(Runtime *runtime, const TokenBatch *batch, const float **logits,
                            snug_error *error) {
    Pass run = {.runtime = runtime, .graph = runtime->plan->request.graph, .batch = batch};
    for (uint32_t i = 0; i < batch->span_count; i++) {
        run.tokens += batch->spans[i].count;
        run.outputs += batch->spans[i].outputs;
    }
    *logits = value_at(&run, run.graph->ops[run.graph->op_count - 1].out);
    if (runtime->fault.status != SNUG_OK || run_pass(&run, &runtime->fault) != SNUG_OK) {
        return FAIL(error, runtime->fault.status, "%s", runtime->fault.message);
    }
    return SNUG_OK;
}
