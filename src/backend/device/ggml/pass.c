/* Runs a subgraph for one pass, reusing a ggml graph from an earlier pass of the same shape. */
#include "backend/device/ggml/subgraph.h"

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

static snug_status find_graph(GraphCache *cache, const WirePass *pass, const LoweredGraph **found,
                              snug_error *error) {
    OpenDevice *device = cache->subgraph.device;
    const GraphKey key = key_of(&device->layout, pass);
    size_t chosen = 0;
    bool cached = false;
    for (size_t i = 0; !cached && i < MODULE_GRAPHS; i++) {
        cached = memcmp(&cache->graphs[i].key, &key, sizeof key) == 0;
        chosen = cached || cache->last_used[i] < cache->last_used[chosen] ? i : chosen;
    }
    cache->last_used[chosen] = ++device->usage.graphs_run;
    *found = &cache->graphs[chosen];
    if (cached) {
        return SNUG_OK;
    }
    device->usage.graphs_built++;
    cache->graphs[chosen].key = key;
    return lower_subgraph(&cache->subgraph, &cache->graphs[chosen], error);
}

/* Returns the position of a row's token. Output rows are the last tokens of each stream. */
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

/* Returns true only the first time that a pass needs an input. With experts on the host, a device
 * runs a subgraph for each layer, and all of them use the same masks and positions. */
static bool needs_writing(OpenDevice *device, const Node *input, size_t which) {
    const bool needed = input != NULL && !bit_is_set(device->inputs_written, which);
    device->inputs_written |= (uint32_t)needed << which;
    return needed;
}

static void write_lists(OpenDevice *device, const LoweredGraph *graph, const WirePass *pass,
                        void *staging) {
    const PassShape *shape = &pass->shape;
    const uint32_t rows = shape->streams * shape->tokens;
    int32_t *narrow = staging;
    for (size_t outputs_only = 0; outputs_only < COUNT_OF(graph->positions); outputs_only++) {
        Node *positions = graph->positions[outputs_only];
        if (needs_writing(device, positions, INPUT_POSITIONS + outputs_only)) {
            for (uint32_t row = 0; row < positions->ne[0]; row++) {
                narrow[row] = (int32_t)position_of(pass, outputs_only, row);
            }
            device_write(positions, narrow, 0, ggml_nbytes(positions));
        }
    }
    if (needs_writing(device, graph->output_ids, INPUT_OUTPUT_IDS)) {
        for (uint32_t i = 0; i < shape->streams * shape->outputs; i++) {
            narrow[i] = (int32_t)((i / shape->outputs + 1) * shape->tokens - shape->outputs +
                                  i % shape->outputs);
        }
        device_write(graph->output_ids, narrow, 0, ggml_nbytes(graph->output_ids));
    }
    int64_t *wide = staging;
    for (size_t i = 0; i < WIRE_MAX_MASKS; i++) {
        if (!needs_writing(device, graph->cell_ids[i], INPUT_CELL_IDS + i)) {
            continue;
        }
        const int64_t cells = device->layout.masks[i].cells;
        for (uint32_t row = 0; row < rows; row++) {
            wide[row] = (shape->first_sequence + row / shape->tokens) * cells +
                        position_of(pass, false, row) % cells;
        }
        device_write(graph->cell_ids[i], wide, 0, ggml_nbytes(graph->cell_ids[i]));
    }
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

/* A sequence's recurrent state starts as zeros. */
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

snug_status pass_run(GraphCache *cache, const WirePass *pass, uint8_t *shared, void *staging,
                     snug_error *error) {
    const LoadedSubgraph *subgraph = &cache->subgraph;
    OpenDevice *device = subgraph->device;
    const LoweredGraph *graph;
    TRY(find_graph(cache, pass, &graph, error));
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
    write_lists(device, graph, pass, staging);
    for (size_t i = 0; i < WIRE_MAX_MASKS; i++) {
        if (needs_writing(device, graph->masks[i], INPUT_MASKS + i)) {
            write_mask(graph->masks[i], &device->layout.masks[i], pass, staging);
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
