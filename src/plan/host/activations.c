#include "plan/host/activations.h"

#include "base/size.h"

#include <string.h>

typedef struct placement {
    const activation_placer *placer;
    uint32_t batch, output_rows;
    uint32_t alive_count;
} placement;

bool activation_placer_init(activation_placer *placer, ledger *book, const graph *model) {
    const uint64_t count = model->value_count;
    *placer = (activation_placer){model, ledger_alloc(book, count * sizeof *placer->last_use),
                                  ledger_alloc(book, count * sizeof *placer->alive),
                                  ledger_alloc(book, count * sizeof *placer->offsets)};
    if (placer->last_use == NULL || placer->alive == NULL || placer->offsets == NULL) {
        return false;
    }
    for (uint32_t i = 0; i < model->op_count; i++) {
        const op *step = &model->ops[i];
        placer->last_use[step->out] = i;
        for (size_t k = 0; k < OP_MAX_INPUTS; k++) {
            if (step->in[k] != NO_ID) {
                placer->last_use[step->in[k]] = i;
            }
        }
    }
    return true;
}

void activation_placer_release(activation_placer *placer) {
    ledger_free(placer->last_use);
    ledger_free(placer->alive);
    ledger_free(placer->offsets);
}

static uint64_t value_bytes(const placement *state, value_id id) {
    const graph_value *shape = &state->placer->model->values[id];
    const uint64_t rows = shape->outputs_only ? state->output_rows : state->batch;
    return size_round_up(rows * shape->width * sizeof(float), 64);
}

static bool may_overwrite_input(const placement *state, uint32_t index) {
    const graph *model = state->placer->model;
    const op *step = &model->ops[index];
    const bool row_by_row = step->kind == OP_NORM || step->kind == OP_ROPE ||
                            step->kind == OP_ACTIVATE || step->kind == OP_ADD ||
                            step->kind == OP_SCALE;
    return row_by_row && state->placer->last_use[step->in[0]] == index &&
           step->in[1] != step->in[0] &&
           model->values[step->in[0]].width == model->values[step->out].width;
}

static void take_over(placement *state, value_id input, value_id output) {
    const activation_placer *placer = state->placer;
    placer->offsets[output] = placer->offsets[input];
    for (uint32_t i = 0; i < state->alive_count; i++) {
        if (placer->alive[i] == input) {
            placer->alive[i] = output;
        }
    }
}

static void put_in_first_gap(placement *state, value_id id) {
    const activation_placer *placer = state->placer;
    const uint64_t bytes = value_bytes(state, id);
    uint64_t offset = 0;
    uint32_t at = 0;
    for (; at < state->alive_count && placer->offsets[placer->alive[at]] < offset + bytes; at++) {
        offset = placer->offsets[placer->alive[at]] + value_bytes(state, placer->alive[at]);
    }
    memmove(&placer->alive[at + 1], &placer->alive[at],
            (state->alive_count++ - at) * sizeof *placer->alive);
    placer->alive[at] = id;
    placer->offsets[id] = offset;
}

static void forget_dead_values(placement *state, uint32_t index) {
    const activation_placer *placer = state->placer;
    uint32_t kept = 0;
    for (uint32_t i = 0; i < state->alive_count; i++) {
        if (placer->last_use[placer->alive[i]] > index) {
            placer->alive[kept++] = placer->alive[i];
        }
    }
    state->alive_count = kept;
}

uint64_t activations_place(const activation_placer *placer, uint32_t batch, uint32_t output_rows) {
    placement state = {placer, batch, output_rows, 0};
    uint64_t arena_bytes = 0;
    for (uint32_t i = 0; i < placer->model->op_count; i++) {
        const op *step = &placer->model->ops[i];
        if (may_overwrite_input(&state, i)) {
            take_over(&state, step->in[0], step->out);
        } else if (step->in[2] != step->out) { /* else it adds to a device's result */
            put_in_first_gap(&state, step->out);
        }
        arena_bytes =
            size_max(arena_bytes, placer->offsets[step->out] + value_bytes(&state, step->out));
        forget_dead_values(&state, i);
    }
    return arena_bytes;
}
