/* Runs a subgraph for one pass, reusing a ggml graph from an earlier pass of the same shape. */
#include "backend/device/ggml/module.h"

#include "base/size.h"
#include "quant/half.h"

#include <math.h>

static GraphKey key_of(const WireScratch *layout, const WirePass *pass) {
    uint64_t end = 0;
    for (uint32_t i = 0; i < pass->shape.streams; i++) {
        end = size_max(end, (uint64_t)pass->positions[i] + pass->shape.tokens);
    }
    /* The KV length is rounded up, so that one cached graph serves WIRE_CELL_STEP decode steps. */
    end = pass->shape.warm_up ? SIZE_HUGE : size_round_up(end, WIRE_CELL_STEP);
    GraphKey key = {.shape = pass->shape};
    for (size_t i = 0; i < WIRE_MAX_MASKS; i++) {
        key.cells[i] = (uint32_t)size_min(end, layout->masks[i].cells);
    }
    return key;
}

/* Finds the pass's graph among the cached ones, or builds it over the least recently used. */
static snug_status find_graph(LoadedSubgraph *subgraph, const WirePass *pass, LoweredGraph **found,
                              snug_error *error) {
    OpenDevice *device = subgraph->device;
    const GraphKey key = key_of(&device->layout, pass);
    *found = subgraph->graphs;
    for (LoweredGraph *graph = *found; graph < subgraph->graphs + MODULE_GRAPHS; graph++) {
        if (memcmp(&graph->key, &key, sizeof key) == 0) {
            *found = graph;
            return SNUG_OK;
        }
        *found = graph->last_used < (*found)->last_used ? graph : *found;
    }
    device->usage.graphs_built++;
    (*found)->key = key;
    return lower_subgraph(subgraph, *found, error);
}

/* Returns the position of a row's token. Output rows are the last tokens of each stream. */
static uint32_t position_of(const WirePass *pass, bool outputs_only, uint32_t row) {
    const uint32_t each = rows_in_stream(&pass->shape, outputs_only);
    return pass->positions[row / each] + pass->shape.tokens - each + row % each;
}

/* Fills `list` with token positions, the indices of the tokens that get logits, or KV cell ids. */
static void write_list(Node *list, PassInput input, const WireScratch *layout, const WirePass *pass,
                       void *staging) {
    const PassShape *shape = &pass->shape;
    int32_t *narrow = staging;
    int64_t *wide = staging;
    for (uint32_t row = 0; row < list->ne[0]; row++) {
        if (input >= INPUT_CELL_IDS) {
            const int64_t cells = layout->masks[input - INPUT_CELL_IDS].cells;
            wide[row] = (shape->first_sequence + row / shape->tokens) * cells +
                        position_of(pass, false, row) % cells;
        } else if (input == INPUT_OUTPUT_IDS) {
            narrow[row] = (int32_t)((row / shape->outputs + 1) * shape->tokens - shape->outputs +
                                    row % shape->outputs);
        } else {
            narrow[row] = (int32_t)position_of(pass, input == INPUT_OUTPUT_POSITIONS, row);
        }
    }
    device_write(list, staging, 0, ggml_nbytes(list));
}

/* Writes cells [first, first + count) of the attention mask's row for a query at `position`. */
static void fill_mask(const WireMask *layout, uint32_t position, uint32_t first, uint32_t count,
                      uint16_t *out) {
    const uint16_t hidden = f16_from_float(-INFINITY);
    const uint32_t own = position % layout->cells;
    const uint32_t seen =
        (uint32_t)size_min(position + 1, layout->window ? layout->window : SIZE_HUGE);
    for (uint32_t cell = first; cell < first + count; cell++) {
        const uint32_t age = cell <= own ? own - cell : own + layout->cells - cell;
        const uint16_t bias = layout->alibi != 0 ? f16_from_float(-layout->alibi * (float)age) : 0;
        *out++ = age < seen ? bias : hidden;
    }
}

/* The mask is written in chunks, since it has an entry for each pair of a token and a KV cell. */
static void write_mask(Node *mask, const WireMask *layout, const WirePass *pass,
                       uint16_t *staging) {
    const uint64_t cells = (uint64_t)mask->ne[0];
    const uint64_t total = (uint64_t)ggml_nelements(mask);
    for (uint64_t done = 0, end; done < total; done = end) {
        end = size_min(total, done + MODULE_COPY_BYTES / sizeof *staging);
        for (uint64_t at = done, count; at < end; at += count) {
            count = size_min(cells - at % cells, end - at);
            fill_mask(layout, position_of(pass, layout->outputs_only, (uint32_t)(at / cells)),
                      (uint32_t)(at % cells), (uint32_t)count, staging + (at - done));
        }
        device_write(mask, staging, done * sizeof *staging, (end - done) * sizeof *staging);
    }
}

/* Zeroes the recurrent states of a sequence that starts in this pass. */
static void clear_states(const LoadedSubgraph *subgraph, uint32_t sequence, void *staging) {
    for (const WireOp *at = subgraph->ops; at < subgraph->ops + subgraph->op_count; at++) {
        const uint64_t bytes = op_recurrent_floats(&at->op) * sizeof(float);
        memset(staging, 0, size_min(bytes, MODULE_COPY_BYTES));
        for (uint64_t done = 0; done < bytes; done += MODULE_COPY_BYTES) {
            device_write(subgraph->device->tensors[at->held[HELD_STATE]], staging,
                         sequence * bytes + done, size_min(MODULE_COPY_BYTES, bytes - done));
        }
    }
}

static uint8_t *rows_in(uint8_t *shared, const WireValue *value, const WirePass *pass) {
    const uint64_t rows = value->shape.outputs_only ? pass->earlier_outputs : pass->earlier_tokens;
    return shared + value->shared_offset + rows * value->shape.width * sizeof(float);
}

static void write_inputs(const LoadedSubgraph *subgraph, const LoweredGraph *graph,
                         const WirePass *pass, uint8_t *shared, void *staging) {
    for (uint32_t i = 0; i < subgraph->head.input_count; i++) {
        Node *in = graph->values[i];
        if (in != NULL) {
            device_write(in, rows_in(shared, &subgraph->head.in[i], pass), 0, ggml_nbytes(in));
        }
    }
    for (uint32_t i = 0; i < pass->shape.streams; i++) {
        if (pass->positions[i] == 0) {
            clear_states(subgraph, pass->shape.first_sequence + i, staging);
        }
    }
}

snug_status pass_run(LoadedSubgraph *subgraph, const WirePass *pass, uint8_t *shared, void *staging,
                     snug_error *error) {
    OpenDevice *device = subgraph->device;
    LoweredGraph *graph;
    TRY(find_graph(subgraph, pass, &graph, error));
    graph->last_used = ++device->usage.graphs_run;
    if (pass->shape.warm_up || memcmp(&device->latest, pass, sizeof *pass) != 0) {
        device->latest = *pass;
        device->inputs_written = 0;
    }
    if (pass->shape.warm_up) {
        /* A warm-up runs on zeros, so it leaves only finite numbers in the KV cache. */
        ggml_backend_buffer_clear(device->scratch, 0);
    } else {
        write_inputs(subgraph, graph, pass, shared, staging);
    }
    /* The subgraphs of one pass share positions, ids and masks, so each is written only once. */
    for (uint32_t i = 0; i < INPUT_COUNT; i++) {
        if (graph->inputs[i] == NULL || bit_is_set(device->inputs_written, i)) {
            continue;
        }
        device->inputs_written |= 1U << i;
        if (i >= INPUT_MASKS) {
            write_mask(graph->inputs[i], &device->layout.masks[i - INPUT_MASKS], pass, staging);
        } else {
            write_list(graph->inputs[i], i, &device->layout, pass, staging);
        }
    }
    TRY(device_compute(device, graph->nodes, error));
    for (uint32_t i = 0; i < subgraph->op_count && !pass->shape.warm_up; i++) {
        const Node *out = graph->values[OP_MAX_INPUTS + i];
        if (subgraph->ops[i].is_exported && out != NULL) {
            device_read(out, rows_in(shared, &subgraph->ops[i].out, pass));
        }
    }
    return SNUG_OK;
}
