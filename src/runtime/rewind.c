#include "runtime/rewind.h"

#include "runtime/runtime.h"

#include <string.h>

static uint64_t width_of(const Graph *graph, ValueId id) {
    return id != NO_ID ? graph->values[id].width : 0;
}

static void run_span(const Runtime *runtime, const Op *op, const Span *span,
                     const float *const in[OP_MAX_INPUTS], float *out) {
    const float *const *vectors = runtime->weights.vectors;
    float *state = kv_pass_recurrent_state(&runtime->cache, op_state(op), span);
    if (op->kind == OP_CONVOLVE) {
        cpu_convolve(&runtime->cpu, &op->convolve, vectors[op->convolve.kernel], state, in[0], out,
                     span->count);
        return;
    }
    const DeltaNetInput input = {.mixed = in[0],
                                 .decays = in[1],
                                 .rates = in[2],
                                 .decay_rate = vectors[op->delta_net.decay_rate],
                                 .decay_bias = vectors[op->delta_net.decay_bias],
                                 .tokens = span->count};
    cpu_delta_net(&runtime->cpu, &op->delta_net, &input, state, out);
}

/* ---- Keeping inputs. Each has a block of `rows` rows, in the order of the ops. ---- */

void rewind_begin(Runtime *runtime, const Span *spans, uint32_t count) {
    Rewind *rewind = &runtime->rewind;
    const uint32_t room = state_rewind_rows(&runtime->plan->request, runtime->plan->batch);
    rewind->span_count = rewind->rows = 0;
    rewind->next = (float *)rewind->memory;
    rewind->previous = NULL;
    uint32_t row = 0;
    for (const Span *span = spans; rewind->memory != NULL && span < spans + count; span++) {
        if (span->outputs > 1 && span->count - 1 <= room - rewind->rows) {
            rewind->spans[rewind->span_count++] =
                (KeptSpan){span->sequence, span->position, span->count, row, rewind->rows};
            rewind->rows += span->count - 1;
        }
        row += span->count;
    }
}

static void keep_inputs(Rewind *rewind, const Graph *graph, const Op *op,
                        float *const in[OP_MAX_INPUTS]) {
    for (uint32_t i = 0; i < OP_MAX_INPUTS; i++) {
        if (!state_rewind_keeps(op, i, rewind->previous)) {
            continue;
        }
        const uint64_t width = width_of(graph, op->in[i]);
        for (const KeptSpan *span = rewind->spans; span < rewind->spans + rewind->span_count;
             span++) {
            memcpy(rewind->next + span->kept_row * width, in[i] + span->pass_row * width,
                   (span->count - 1) * width * sizeof(float));
        }
        rewind->next += rewind->rows * width;
    }
    rewind->previous = op;
}

void rewind_run_op(Runtime *runtime, const Op *op, const Span *spans, uint32_t count,
                   float *const in[OP_MAX_INPUTS], float *out) {
    const Graph *graph = runtime->plan->request.graph;
    if (runtime->rewind.span_count > 0) {
        keep_inputs(&runtime->rewind, graph, op, in);
    }
    uint64_t row = 0;
    for (const Span *span = spans; span < spans + count; row += span++->count) {
        const float *rows[OP_MAX_INPUTS];
        for (uint32_t i = 0; i < OP_MAX_INPUTS; i++) {
            rows[i] = in[i] != NULL ? in[i] + row * width_of(graph, op->in[i]) : NULL;
        }
        run_span(runtime, op, span, rows, out + row * width_of(graph, op->out));
    }
}

/* ---- Replay ---- */

static void replay(const Runtime *runtime, const KeptSpan *kept, uint32_t count) {
    const Graph *graph = runtime->plan->request.graph;
    const Span span = {.sequence = kept->sequence, .position = kept->position, .count = count};
    const uint64_t rows = runtime->rewind.rows;
    const RewindRow sizes = state_rewind_row(graph);
    float *next = (float *)runtime->rewind.memory;
    /* Two results follow the inputs, so that an op can read one and write the other. */
    float *earlier = next + rows * sizes.input_floats, *out = earlier + rows * sizes.result_floats;
    const Op *previous = NULL;
    for (const Op *op = graph->ops; op < graph->ops + graph->op_count; op++) {
        if (op_recurrent_floats(op) == 0) {
            continue;
        }
        const float *in[OP_MAX_INPUTS];
        for (uint32_t i = 0; i < OP_MAX_INPUTS; i++) {
            const uint64_t width = width_of(graph, op->in[i]);
            const bool is_kept = state_rewind_keeps(op, i, previous);
            in[i] = is_kept ? next + kept->kept_row * width : earlier;
            next += is_kept ? rows * width : 0;
        }
        run_span(runtime, op, &span, in, out);
        float *written = out;
        out = earlier;
        earlier = written;
        previous = op;
    }
}

static const KeptSpan *find_kept(const Rewind *rewind, const Sequence *sequence, uint32_t length) {
    for (const KeptSpan *span = rewind->spans; span < rewind->spans + rewind->span_count; span++) {
        if (span->sequence == sequence->index && span->position + span->count == sequence->length &&
            span->position < length && length < sequence->length) {
            return span;
        }
    }
    return NULL;
}

void runtime_take_back(Runtime *runtime, Sequence *sequence, uint32_t length) {
    const KeptSpan *kept = find_kept(&runtime->rewind, sequence, length);
    if (kept != NULL && runtime->weights.vectors != NULL &&
        kv_cache_rewind(sequence->cache, sequence->index, kept->position, length)) {
        replay(runtime, kept, length - kept->position);
        sequence->length = length;
    } else {
        sequence_trim(sequence, length);
    }
}
