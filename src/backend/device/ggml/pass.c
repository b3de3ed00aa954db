#include "backend/device/ggml/pass.h"

#include "base/size.h"
#include "quant/half.h"

#include <math.h>

static GraphKey key_of(const WireScratch *layout, const WirePass *pass) {
    uint64_t end = 0;
    for (uint32_t i = 0; i < pass->shape.streams; i++) {
        end = size_max(end, (uint64_t)pass->positions[i] + pass->shape.tokens);
    }
    /* Rounding is what lets one graph serve that many tokens in a row. */
    end = pass->shape.rehearsal ? SIZE_HUGE : size_round_up(end, WIRE_CELL_STEP);
    GraphKey key = {.shape = pass->shape};
    for (size_t i = 0; i < WIRE_MAX_MASKS; i++) {
        key.cells[i] = (uint32_t)size_min(end, layout->masks[i].cells);
    }
    return key;
}

static snug_status find_graph(Runner *segment, const WirePass *pass, const Lowered **found,
                              snug_error *error) {
    Store *store = segment->program.store;
    const GraphKey key = key_of(&store->layout, pass);
    size_t chosen = 0;
    bool kept = false;
    for (size_t i = 0; !kept && i < MODULE_GRAPHS; i++) {
        kept = memcmp(&segment->graphs[i].key, &key, sizeof key) == 0;
        chosen = kept || segment->last_used[i] < segment->last_used[chosen] ? i : chosen;
    }
    segment->last_used[chosen] = ++store->usage.graphs_run;
    *found = &segment->graphs[chosen];
    if (kept) {
        return SNUG_OK;
    }
    store->usage.graphs_built++;
    segment->graphs[chosen].key = key;
    return lower_program(&segment->program, &segment->graphs[chosen], error);
}

/* The outputs are the last tokens of each stream. */
static uint32_t position_of(const WirePass *pass, bool outputs_only, uint32_t row) {
    const uint32_t each = rows_in_stream(&pass->shape, outputs_only);
    return pass->positions[row / each] + pass->shape.tokens - each + row % each;
}

enum {
    INPUT_POSITIONS,
    INPUT_OUTPUT_IDS = INPUT_POSITIONS + 2,
    INPUT_CELL_IDS,
    INPUT_MASKS = INPUT_CELL_IDS + WIRE_MAX_MASKS
};

/* Whether an input has yet to be written for this pass. With experts on the host, a device runs a
 * segment for each layer, and all have the same masks. */
static bool is_due(Store *store, const struct ggml_tensor *input, size_t which) {
    const bool due = input != NULL && !bit_is_set(store->inputs_written, which);
    store->inputs_written |= (uint32_t)due << which;
    return due;
}

static void write_lists(Store *store, const Lowered *built, const WirePass *pass, void *staging) {
    const PassShape *shape = &pass->shape;
    const uint32_t rows = shape->streams * shape->tokens;
    int32_t *narrow = staging;
    for (size_t kept = 0; kept < COUNT_OF(built->positions); kept++) {
        struct ggml_tensor *positions = built->positions[kept];
        if (is_due(store, positions, INPUT_POSITIONS + kept)) {
            for (uint32_t row = 0; row < positions->ne[0]; row++) {
                narrow[row] = (int32_t)position_of(pass, kept, row);
            }
            store_write(positions, narrow, 0, ggml_nbytes(positions));
        }
    }
    if (is_due(store, built->output_ids, INPUT_OUTPUT_IDS)) {
        for (uint32_t i = 0; i < shape->streams * shape->outputs; i++) {
            narrow[i] = (int32_t)((i / shape->outputs + 1) * shape->tokens - shape->outputs +
                                  i % shape->outputs);
        }
        store_write(built->output_ids, narrow, 0, ggml_nbytes(built->output_ids));
    }
    int64_t *wide = staging;
    for (size_t i = 0; i < WIRE_MAX_MASKS; i++) {
        if (!is_due(store, built->cell_ids[i], INPUT_CELL_IDS + i)) {
            continue;
        }
        const int64_t cells = store->layout.masks[i].cells;
        for (uint32_t row = 0; row < rows; row++) {
            wide[row] = (shape->first_sequence + row / shape->tokens) * cells +
                        position_of(pass, false, row) % cells;
        }
        store_write(built->cell_ids[i], wide, 0, ggml_nbytes(built->cell_ids[i]));
    }
}

/* Cells [first, first + count) of the row for a query at `position`. */
static void fill_mask(const WireMask *ring, uint32_t position, uint32_t first, uint32_t count,
                      uint16_t *out) {
    const uint16_t hidden = f16_from_float(-INFINITY);
    const uint32_t own = position % ring->cells;
    const uint32_t seen = (uint32_t)size_min(position + 1, ring->window ? ring->window : SIZE_HUGE);
    for (uint32_t cell = first; cell < first + count; cell++) {
        const uint32_t age = cell <= own ? own - cell : own + ring->cells - cell;
        const uint16_t bias = ring->alibi != 0 ? f16_from_float(-ring->alibi * (float)age) : 0;
        *out++ = age < seen ? bias : hidden;
    }
}

/* A piece at a time, since a whole mask is as large as the batch times the context. */
static void write_mask(struct ggml_tensor *mask, const WireMask *ring, const WirePass *pass,
                       uint16_t *staging) {
    const uint64_t cells = (uint64_t)mask->ne[0];
    const uint64_t total = (uint64_t)ggml_nelements(mask);
    for (uint64_t done = 0, end; done < total; done = end) {
        end = size_min(total, done + MODULE_COPY_BYTES / sizeof *staging);
        for (uint64_t at = done, count; at < end; at += count) {
            count = size_min(cells - at % cells, end - at);
            fill_mask(ring, position_of(pass, ring->outputs_only, (uint32_t)(at / cells)),
                      (uint32_t)(at % cells), (uint32_t)count, staging + (at - done));
        }
        store_write(mask, staging, done * sizeof *staging, (end - done) * sizeof *staging);
    }
}

/* A sequence's recurrent state starts as zeros. */
static void clear_states(const Program *program, uint32_t sequence, void *staging) {
    for (const WireOp *at = program->ops; at < program->ops + program->op_count; at++) {
        const uint64_t bytes = op_recurrent_floats(&at->op) * sizeof(float);
        memset(staging, 0, size_min(bytes, MODULE_COPY_BYTES));
        for (uint64_t done = 0; done < bytes; done += MODULE_COPY_BYTES) {
            store_write(program->store->tensors[at->held[HELD_STATE]], staging,
                        sequence * bytes + done, size_min(MODULE_COPY_BYTES, bytes - done));
        }
    }
}

static uint8_t *rows_in(uint8_t *shared, const WireValue *form, const WirePass *pass) {
    const uint64_t rows = form->shape.outputs_only ? pass->earlier_outputs : pass->earlier_tokens;
    return shared + form->shared_offset + rows * form->shape.width * sizeof(float);
}

static void write_inputs(const Program *program, const Lowered *built, const WirePass *pass,
                         uint8_t *shared, void *staging) {
    for (uint32_t i = 0; i < program->head.input_count; i++) {
        struct ggml_tensor *in = built->values[i];
        if (in != NULL) {
            store_write(in, rows_in(shared, &program->head.in[i], pass), 0, ggml_nbytes(in));
        }
    }
    for (uint32_t i = 0; i < pass->shape.streams; i++) {
        if (pass->positions[i] == 0) {
            clear_states(program, pass->shape.first_sequence + i, staging);
        }
    }
}

snug_status pass_run(Runner *segment, const WirePass *pass, uint8_t *shared, void *staging,
                     snug_error *error) {
    const Program *program = &segment->program;
    Store *store = program->store;
    const Lowered *built;
    TRY(find_graph(segment, pass, &built, error));
    if (pass->shape.rehearsal || memcmp(&store->latest, pass, sizeof *pass) != 0) {
        store->latest = *pass;
        store->inputs_written = 0;
    }
    if (pass->shape.rehearsal) {
        /* Zeros stay finite, so what a rehearsal leaves in the cache is harmless. */
        ggml_backend_buffer_clear(store->scratch, 0);
    } else {
        write_inputs(program, built, pass, shared, staging);
    }
    write_lists(store, built, pass, staging);
    for (size_t i = 0; i < WIRE_MAX_MASKS; i++) {
        if (is_due(store, built->masks[i], INPUT_MASKS + i)) {
            write_mask(built->masks[i], &store->layout.masks[i], pass, staging);
        }
    }
    TRY(store_compute(store, built->nodes, error));
    for (uint32_t i = 0; i < program->op_count && !pass->shape.rehearsal; i++) {
        const struct ggml_tensor *out = built->values[OP_MAX_INPUTS + i];
        if (program->ops[i].leaves && out != NULL) {
            store_read(out, rows_in(shared, &program->ops[i].out, pass));
        }
    }
    return SNUG_OK;
}
