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

typedef struct pass {
    runtime *machine;
    const graph *model;
    const token_batch *work;
    uint32_t tokens, outputs;
    const op *prepared; /* the matmul whose input the shared scratch holds, or NULL */
    bool attended;      /* the next matmul projects the result of attention */
} pass;

static float *value_at(const pass *run, value_id id) {
    const runtime *machine = run->machine;
    return (float *)(machine->activations + machine->chosen->value_offsets[id]);
}

static size_t width_of(const pass *run, value_id id) {
    return run->model->values[id].width;
}

static float *row_at(const pass *run, value_id id, size_t row) {
    return id == NO_ID ? NULL : value_at(run, id) + row * width_of(run, id);
}

static uint32_t rows_of(const pass *run, value_id id) {
    return run->model->values[id].outputs_only ? run->outputs : run->tokens;
}

static const float *vector_at(const pass *run, vector_id id) {
    return id == NO_ID ? NULL : run->machine->loaded.vectors[id];
}

static matmul_path path_of(const pass *run, const op *step) {
    return run->model->values[step->out].outputs_only ? run->work->output_path : run->work->path;
}

static uint32_t table_row(const pass *run, const embed_op *embed, uint32_t token) {
    if (!embed->by_position) {
        return (uint32_t)run->work->tokens[token];
    }
    const span *part = run->work->spans;
    for (; token >= part->count; part++) {
        token -= part->count;
    }
    return part->position + token + embed->position_offset;
}

/* A token needs one row of the table, so the table takes no memory: rows are read as needed. */
static snug_status run_embed(const pass *run, const op *step, snug_error *error) {
    const weights *loaded = &run->machine->loaded;
    const weight *table = &run->model->matrices[step->embed.table];
    const uint32_t resident_rows = loaded->chosen->homes[step->embed.table].resident_rows;
    for (uint32_t i = 0; i < run->tokens; i++) {
        const uint32_t row = table_row(run, &step->embed, i);
        if (row >= resident_rows) {
            rows_announce(loaded->source, table, row);
        }
    }
    for (uint32_t i = 0; i < run->tokens; i++) {
        const uint32_t row = table_row(run, &step->embed, i);
        const uint8_t *stored = loaded->staging;
        if (row < resident_rows) {
            stored = loaded->matrices[step->embed.table].rows + row * table->format.bytes;
        } else {
            TRY(rows_read(loaded->source, table, row, 1, loaded->staging, error));
        }
        row_unpack(&table->format, stored, value_at(run, step->out) + i * width_of(run, step->out));
    }
    return SNUG_OK;
}

static bool input_is_prepared(const pass *run, const op *step, const matmul_input *input) {
    if (run->prepared == NULL || run->prepared->in[0] != step->in[0]) {
        return false;
    }
    const matrix_id earlier = run->prepared->matmul.matrix;
    return run->machine->loaded.matrices[earlier].column_order == input->column_order &&
           cpu_matmul_shares_input(run->machine->backend.kernels,
                                   &run->model->matrices[earlier].format,
                                   &run->model->matrices[step->matmul.matrix].format, input->path);
}

static snug_status run_matmul(pass *run, const op *step, const float *in, float *out,
                              snug_error *error) {
    runtime *machine = run->machine;
    const matmul_op *product = &step->matmul;
    const weight *view = &run->model->matrices[product->matrix];
    /* Rows that are streamed must round as those held by columns do. */
    const home *place = &machine->chosen->homes[product->matrix];
    const matmul_input input = {.values = in,
                                .tokens = rows_of(run, step->out),
                                .path = place->by_columns ? MATMUL_PANEL : path_of(run, step),
                                .column_order =
                                    machine->loaded.matrices[product->matrix].column_order};
    const bool needs_input = !place->by_columns || place->resident_rows < view->rows;
    if (needs_input && !input_is_prepared(run, step, &input)) {
        cpu_matmul_prepare(&machine->backend, &view->format, &input);
        run->prepared = step;
    }
    TRY(weights_multiply(&machine->loaded, &machine->backend, product->matrix, &input,
                         row_at(run, step->in[1], 0), out, error));
    if (run->attended) {
        cache_range_check_projection(machine, view, in, out, input.tokens);
        run->attended = false;
    }
    if (product->scale != NO_ID || product->bias != NO_ID) {
        cpu_scale_and_bias(&machine->backend, vector_at(run, product->scale),
                           vector_at(run, product->bias), out, input.tokens, view->rows);
    }
    return SNUG_OK;
}

static void run_split(const pass *run, const op *step) {
    const split_op *split = &step->split;
    const size_t runs = width_of(run, step->out) / split->run;
    float *out = value_at(run, step->out);
    for (uint32_t row = 0; row < rows_of(run, step->out); row++) {
        const float *in = value_at(run, step->in[0]) + row * width_of(run, step->in[0]);
        for (size_t i = 0; i < runs; i++, out += split->run) {
            memcpy(out, in + split->first + i * split->stride, split->run * sizeof *out);
        }
    }
}

static void run_angles(const pass *run, const op *step) {
    const size_t pairs = width_of(run, step->out) / 2;
    float *out = value_at(run, step->out);
    for (uint32_t k = 0; k < run->work->span_count; k++) {
        const span *part = &run->work->spans[k];
        const rope_frequencies *rope =
            part->extended ? &step->angles.extended : &step->angles.usual;
        const float *divisors = vector_at(run, rope->divisors);
        for (uint32_t token = 0; token < part->count; token++, out += 2 * pairs) {
            for (size_t i = 0; i < pairs; i++) {
                /* In f32, like the training code, whose rounding matters at long positions. */
                const float radians = rope->radians[i] / (divisors != NULL ? divisors[i] : 1);
                const float angle = (float)(part->position + token) * radians;
                out[i] = cosf(angle) * rope->magnitude;
                out[pairs + i] = sinf(angle) * rope->magnitude;
            }
        }
    }
}

static void run_attention(pass *run, const op *step) {
    const attention_op *shape = &step->attention;
    /* An op that borrows its cache may come after OP_KEEP_OUTPUTS. */
    const bool outputs_only = run->model->values[step->out].outputs_only;
    cache_range_check_inputs(run->machine, shape, row_at(run, step->in[0], 0),
                             row_at(run, step->in[1], 0), row_at(run, step->in[2], 0),
                             rows_of(run, step->out));
    run->attended = true;
    size_t row = 0;
    for (uint32_t next = 0; next < run->work->span_count;) {
        attention_span places[SPANS_AT_ONCE];
        attention_input input = {.spans = places,
                                 .queries = row_at(run, step->in[0], row),
                                 .keys = row_at(run, step->in[1], row),
                                 .values = row_at(run, step->in[2], row),
                                 .sinks = shape->has_sinks ? vector_at(run, shape->sinks) : NULL};
        float *out = row_at(run, step->out, row);
        while (next < run->work->span_count && input.span_count < SPANS_AT_ONCE) {
            const span *part = &run->work->spans[next++];
            const uint32_t count = outputs_only ? part->outputs : part->count;
            if (count > 0) {
                places[input.span_count++] =
                    kv_cache_open(&run->machine->cache, shape->state, part->sequence,
                                  part->position + part->count - count, count);
            }
            row += count;
        }
        if (input.span_count > 0) {
            cpu_attend(&run->machine->backend, shape, &input, out);
        }
    }
    run->prepared = NULL;
}

static void run_recurrent(pass *run, const op *step) {
    const cpu *backend = &run->machine->backend;
    size_t row = 0;
    for (uint32_t i = 0; i < run->work->span_count; i++) {
        const span *part = &run->work->spans[i];
        float *state = kv_cache_open_recurrent(&run->machine->cache, op_state(step), part->sequence,
                                               part->position, part->count);
        const float *in = row_at(run, step->in[0], row);
        float *out = row_at(run, step->out, row);
        if (step->kind == OP_CONVOLVE) {
            cpu_convolve(backend, &step->convolve, vector_at(run, step->convolve.kernel), state, in,
                         out, part->count);
        } else {
            const delta_net_input input = {.mixed = in,
                                           .decays = row_at(run, step->in[1], row),
                                           .rates = row_at(run, step->in[2], row),
                                           .decay_rate = vector_at(run, step->delta_net.decay_rate),
                                           .decay_bias = vector_at(run, step->delta_net.decay_bias),
                                           .tokens = part->count};
            cpu_delta_net(backend, &step->delta_net, &input, state, out);
            run->prepared = NULL;
        }
        row += part->count;
    }
}

static snug_status run_experts(pass *run, const op *step, snug_error *error) {
    experts_run job = {.backend = &run->machine->backend,
                       .shape = experts_shape_of(run->model, step),
                       .in = value_at(run, step->in[0]),
                       .routes = value_at(run, step->in[1]),
                       .out = value_at(run, step->out),
                       .tokens = rows_of(run, step->out),
                       .path = path_of(run, step)};
    for (size_t i = 0; i < EXPERT_MATRICES; i++) {
        job.biases[i] = vector_at(run, step->experts.biases[i]);
    }
    run->prepared = NULL;
    return expert_cache_run(run->machine->loaded.experts, step, &job, error);
}

static snug_status run_neurons(pass *run, const op *step, snug_error *error) {
    neurons_run job = {.backend = &run->machine->backend,
                       .shape = &step->neurons,
                       .layer = &run->model->neurons[step->neurons.layer],
                       .gate_bias = vector_at(run, step->neurons.gate_bias),
                       .down_bias = vector_at(run, step->neurons.down_bias),
                       .in = value_at(run, step->in[0]),
                       .scores = value_at(run, step->in[1]),
                       .out = value_at(run, step->out),
                       .tokens = rows_of(run, step->out)};
    run->prepared = NULL;
    return neuron_store_run(run->machine->loaded.neurons, step, &job, error);
}

static uint32_t vector_length(const pass *run, vector_id id) {
    if (id == NO_ID) {
        return 0;
    }
    const weight *source = &run->model->vectors[id].source;
    return source->rows * source->format.columns;
}

static void run_keep_outputs(const pass *run, const op *step) {
    const size_t width = width_of(run, step->out);
    const float *span_end = value_at(run, step->in[0]);
    float *out = value_at(run, step->out);
    for (uint32_t i = 0; i < run->work->span_count; i++) {
        const span *part = &run->work->spans[i];
        span_end += part->count * width;
        memcpy(out, span_end - part->outputs * width, part->outputs * width * sizeof *out);
        out += part->outputs * width;
    }
}

/* Only the ops of an early route may be given other places than the planned ones. */
static snug_status run_op(pass *run, const op *step, const float *first, float *out,
                          snug_error *error) {
    const cpu *backend = &run->machine->backend;
    const float *second = row_at(run, step->in[1], 0);
    const uint32_t rows = rows_of(run, step->out);
    const uint32_t width = run->model->values[step->out].width;
    switch (step->kind) {
    case OP_EMBED:
        return run_embed(run, step, error);
    case OP_MATMUL:
        return run_matmul(run, step, first, out, error);
    case OP_EXPERTS:
        return run_experts(run, step, error);
    case OP_NEURONS:
        return run_neurons(run, step, error);
    case OP_DEVICE:
        return devices_run(run->machine, step, run->work, error);
    case OP_RECEIVE:
        return relay_receive(run->machine->pipe, out, (uint64_t)rows * width, error);
    case OP_SEND:
        /* What came of a file that changed must not become another rank's token. */
        TRY(weights_check_files(&run->machine->loaded, error));
        return relay_send(run->machine->pipe, first, rows * width_of(run, step->in[0]), error);
    case OP_NORM:
        cpu_norm(backend, &step->norm, vector_at(run, step->norm.weight),
                 vector_at(run, step->norm.bias), first, out, rows, width);
        break;
    case OP_SPLIT:
        run_split(run, step);
        break;
    case OP_ANGLES:
        run_angles(run, step);
        break;
    case OP_ROPE:
        cpu_rope(backend, &step->rope, second, run->model->values[step->in[1]].width, first, out,
                 rows, width);
        break;
    case OP_ATTENTION:
        run_attention(run, step);
        break;
    case OP_ACTIVATE:
        (width_of(run, step->in[0]) == width ? cpu_activate : cpu_activate_broadcast)(
            backend, step->activate, first, second, out, rows, width);
        break;
    case OP_SCALE:
        cpu_scale(backend, &step->scale, vector_at(run, step->scale.vector),
                  vector_length(run, step->scale.vector), first, out, rows, width);
        break;
    case OP_ROUTE:
        cpu_route(backend, &step->route, vector_at(run, step->route.scales), first, out, rows,
                  run->model->values[step->in[0]].width, width / 2);
        break;
    case OP_CONVOLVE:
    case OP_DELTA_NET:
        run_recurrent(run, step);
        break;
    case OP_ADD:
        cpu_add(backend, first, second, out, rows, width);
        break;
    case OP_KEEP_OUTPUTS:
        run_keep_outputs(run, step);
        break;
    }
    return SNUG_OK;
}

static snug_status guess_experts(pass *run, const early_route *route, snug_error *error) {
    const weights *loaded = &run->machine->loaded;
    const float *in = value_at(run, route->after->out);
    for (uint32_t i = route->step_count; i-- > 0;) {
        float *out = (float *)(loaded->staging + i % 2 * route->value_bytes);
        run->prepared = NULL;
        TRY(run_op(run, route->steps[i], in, out, error));
        in = out;
    }
    run->prepared = NULL;
    expert_cache_guess(loaded->experts, route->experts, in,
                       (uint32_t)width_of(run, route->steps[0]->out) / 2);
    return SNUG_OK;
}

/* Several tokens miss enough experts to keep the disk busy without a guess. */
static early_route next_early_route(const pass *run, uint32_t first) {
    const plan *chosen = run->machine->chosen;
    return chosen->experts.on_demand && run->tokens == 1 && run->outputs == 1
               ? early_route_find(chosen, first)
               : (early_route){0};
}

static snug_status run_pass(pass *run, snug_error *error) {
    const graph *model = run->model;
    const pass_watcher *watcher = run->machine->watcher;
    const uint32_t op_count = watcher != NULL    ? watcher->op_count
                              : run->outputs > 0 ? model->op_count
                                                 : model->first_output_op;
    weights_begin_pass(&run->machine->loaded, op_count);
    early_route route = next_early_route(run, 0);
    for (uint32_t i = 0; i < op_count; i++) {
        const op *step = &model->ops[i];
        TRY(run_op(run, step, row_at(run, step->in[0], 0), value_at(run, step->out), error));
        if (watcher != NULL) {
            TRY(watcher->see(watcher->user, step->out, value_at(run, step->out),
                             rows_of(run, step->out), error));
        }
        if (route.after != NULL && step == route.after) {
            TRY(guess_experts(run, &route, error));
        } else if (step == route.experts) {
            route = next_early_route(run, i + 1);
        }
    }
    return weights_check_files(&run->machine->loaded, error);
}

snug_status runtime_forward(runtime *machine, const token_batch *work, const float **logits,
                            snug_error *error) {
    pass run = {.machine = machine, .model = machine->chosen->request.model, .work = work};
    for (uint32_t i = 0; i < work->span_count; i++) {
        run.tokens += work->spans[i].count;
        run.outputs += work->spans[i].outputs;
    }
    *logits = value_at(&run, run.model->ops[run.model->op_count - 1].out);
    if (machine->fault.status != SNUG_OK || run_pass(&run, &machine->fault) != SNUG_OK) {
        return FAIL(error, machine->fault.status, "%s", machine->fault.message);
    }
    return SNUG_OK;
}
