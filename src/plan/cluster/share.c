#include "plan/cluster/share.h"

#include "base/size.h"

#include <string.h>

#define OP_MAX_VECTORS 3

/* Angles follow from the positions, so each share works out its own. */
static bool crosses(const layer_cuts *cuts, value_id id, uint32_t cut) {
    return cuts->writers[id] < cut && cut <= cuts->last_uses[id] &&
           cuts->model->ops[cuts->writers[id]].kind != OP_ANGLES;
}

static void find_uses(layer_cuts *cuts) {
    for (uint32_t i = 0; i < cuts->model->op_count; i++) {
        const op *step = &cuts->model->ops[i];
        cuts->writers[step->out] = cuts->last_uses[step->out] = i;
        for (size_t k = 0; k < OP_MAX_INPUTS; k++) {
            if (step->in[k] != NO_ID) {
                cuts->last_uses[step->in[k]] = i;
            }
        }
        cuts->layers += op_marks_layer(step);
    }
}

/* How much wider what crosses becomes when a cut moves past op `index`. */
static int64_t widening(const layer_cuts *cuts, uint32_t index) {
    const op *step = &cuts->model->ops[index];
    const graph_value *values = cuts->model->values;
    int64_t change = crosses(cuts, step->out, index + 1) ? values[step->out].width : 0;
    for (size_t k = 0; k < OP_MAX_INPUTS; k++) {
        const value_id id = step->in[k];
        const bool repeated = (k > 0 && id == step->in[0]) || (k > 1 && id == step->in[1]);
        if (id != NO_ID && !repeated && crosses(cuts, id, index) && !crosses(cuts, id, index + 1)) {
            change -= values[id].width;
        }
    }
    return change;
}

/* A layer starts at the last of the narrowest places since the layer before mixed its tokens. */
static void find_starts(layer_cuts *cuts, uint32_t *layer_of_state) {
    const graph *model = cuts->model;
    uint32_t layer = 0;
    int64_t width = 0;
    int64_t narrowest = INT64_MAX;
    for (uint32_t i = 0; layer < cuts->layers; width += widening(cuts, i++)) {
        const op *step = &model->ops[i];
        if (layer > 0 && width <= narrowest) {
            narrowest = width;
            cuts->first_ops[layer] = i;
        }
        if (op_stores_pages(step)) {
            layer_of_state[step->attention.state] = layer;
        } else if (step->kind == OP_ATTENTION) {
            for (uint32_t k = layer_of_state[step->attention.state] + 1; k <= layer; k++) {
                cuts->is_bound[k] = true;
            }
        }
        if (op_marks_layer(step)) {
            layer++;
            narrowest = INT64_MAX;
        }
    }
    cuts->first_ops[cuts->layers] = model->op_count;
}

bool layer_cuts_find(arena *memory, const graph *model, layer_cuts *found) {
    *found = (layer_cuts){.model = model,
                          .writers = arena_alloc(memory, model->value_count * sizeof(uint32_t)),
                          .last_uses = arena_alloc(memory, model->value_count * sizeof(uint32_t))};
    uint32_t *layer_of_state = arena_alloc(memory, model->state_count * sizeof *layer_of_state);
    if (found->writers == NULL || found->last_uses == NULL || layer_of_state == NULL) {
        return false;
    }
    find_uses(found);
    found->first_ops = arena_alloc(memory, (found->layers + 1) * sizeof *found->first_ops);
    found->is_bound = arena_alloc(memory, found->layers + 1);
    if (found->first_ops == NULL || found->is_bound == NULL) {
        return false;
    }
    find_starts(found, layer_of_state);
    return true;
}

typedef struct references {
    matrix_id *matrix;
    vector_id *vectors[OP_MAX_VECTORS];
} references;

static references references_of(op *step) {
    switch (step->kind) {
    case OP_EMBED:
        return (references){.matrix = &step->embed.table};
    case OP_NORM:
        return (references){.vectors = {&step->norm.weight, &step->norm.bias}};
    case OP_MATMUL:
        return (references){&step->matmul.matrix, {&step->matmul.scale, &step->matmul.bias}};
    case OP_ANGLES:
        return (references){
            .vectors = {&step->angles.usual.divisors,
                        step->angles.extended.radians ? &step->angles.extended.divisors : NULL}};
    case OP_ATTENTION:
        return (references){.vectors = {step->attention.has_sinks ? &step->attention.sinks : NULL}};
    case OP_SCALE:
        return (references){.vectors = {&step->scale.vector}};
    case OP_ROUTE:
        return (references){.vectors = {&step->route.scales}};
    case OP_EXPERTS:
        return (references){.vectors = {&step->experts.biases[EXPERT_GATE],
                                        &step->experts.biases[EXPERT_UP],
                                        &step->experts.biases[EXPERT_DOWN]}};
    case OP_NEURONS:
        return (references){.vectors = {&step->neurons.gate_bias, &step->neurons.down_bias}};
    case OP_CONVOLVE:
        return (references){.vectors = {&step->convolve.kernel}};
    case OP_DELTA_NET:
        return (references){.vectors = {&step->delta_net.decay_rate, &step->delta_net.decay_bias}};
    case OP_SPLIT:
    case OP_ROPE:
    case OP_ACTIVATE:
    case OP_ADD:
    case OP_KEEP_OUTPUTS:
    case OP_DEVICE:
    case OP_RECEIVE:
    case OP_SEND:
        break;
    }
    return (references){0};
}

/* The entries of one of the model's tables that a share uses, numbered anew. */
typedef struct selection {
    const uint8_t *all;
    uint8_t *kept;
    size_t entry_bytes;
    uint32_t count;
    int32_t *new_ids; /* plus one; 0 for an entry that is not kept */
} selection;

static bool selection_init(selection *table, arena *memory, const void *all, uint32_t count,
                           uint64_t most, size_t entry_bytes) {
    *table = (selection){.all = all,
                         .kept = arena_alloc(memory, size_min(count, most) * entry_bytes + 1),
                         .entry_bytes = entry_bytes,
                         .new_ids = arena_alloc(memory, (count + 1) * sizeof(int32_t))};
    return table->kept != NULL && table->new_ids != NULL;
}

static void select_entry(selection *table, int32_t *id) {
    if (id == NULL || *id == NO_ID) {
        return;
    }
    if (table->new_ids[*id] == 0) {
        memcpy(table->kept + table->count * table->entry_bytes,
               table->all + (size_t)*id * table->entry_bytes, table->entry_bytes);
        table->new_ids[*id] = (int32_t)++table->count;
    }
    *id = table->new_ids[*id] - 1;
}

/* The runtime loads whatever a graph lists, so a share lists only its own. */
static bool keep_own_weights(arena *memory, op *ops, graph *share) {
    selection matrices;
    selection vectors;
    if (!selection_init(&matrices, memory, share->matrices, share->matrix_count, share->op_count,
                        sizeof(weight)) ||
        !selection_init(&vectors, memory, share->vectors, share->vector_count,
                        (uint64_t)share->op_count * OP_MAX_VECTORS, sizeof(graph_vector))) {
        return false;
    }
    for (op *step = ops; step < ops + share->op_count; step++) {
        const references used = references_of(step);
        select_entry(&matrices, used.matrix);
        for (size_t k = 0; k < OP_MAX_VECTORS; k++) {
            select_entry(&vectors, used.vectors[k]);
        }
    }
    share->matrices = (const weight *)matrices.kept;
    share->matrix_count = matrices.count;
    share->vectors = (const graph_vector *)vectors.kept;
    share->vector_count = vectors.count;
    return true;
}

static bool is_read(const graph *model, uint32_t first, uint32_t end, value_id id) {
    for (const op *step = model->ops + first; step < model->ops + end; step++) {
        if (step->in[0] == id || step->in[1] == id || step->in[2] == id) {
            return true;
        }
    }
    return false;
}

bool share_make(arena *memory, const layer_cuts *cuts, uint32_t first_layer, uint32_t end_layer,
                graph *made) {
    const graph *model = cuts->model;
    const uint32_t first = cuts->first_ops[first_layer];
    const uint32_t end = cuts->first_ops[end_layer];
    uint64_t extra = 0;
    for (uint32_t i = 0; i < end; i++) {
        const value_id id = model->ops[i].out;
        extra +=
            crosses(cuts, id, first) + crosses(cuts, id, end) + (model->ops[i].kind == OP_ANGLES);
    }
    op *ops = arena_alloc(memory, (end - first + extra) * sizeof *ops);
    graph_value *values = arena_alloc(memory, (model->value_count + extra) * sizeof *values);
    if (ops == NULL || values == NULL) {
        return false;
    }
    *made = *model;
    made->memory = (arena){0};
    made->ops = ops;
    made->values = memcpy(values, model->values, model->value_count * sizeof *values);
    uint32_t count = 0;
    for (const op *step = model->ops; step < model->ops + first; step++) {
        if (crosses(cuts, step->out, first)) {
            ops[count++] = (op){.kind = OP_RECEIVE, .in = {NO_ID, NO_ID, NO_ID}, .out = step->out};
        }
    }
    for (uint32_t i = 0; i < end; i++) {
        const op *step = &model->ops[i];
        made->first_output_op = i == model->first_output_op ? count : made->first_output_op;
        if (step->kind == OP_ANGLES ? is_read(model, first, end, step->out) : i >= first) {
            ops[count++] = *step;
        }
    }
    for (const op *step = model->ops; step < model->ops + end; step++) {
        if (crosses(cuts, step->out, end)) {
            values[made->value_count] = (graph_value){.width = 1};
            ops[count++] = (op){.kind = OP_SEND,
                                .in = {step->out, NO_ID, NO_ID},
                                .out = (value_id)made->value_count++};
        }
    }
    made->op_count = count;
    made->first_output_op = end_layer < cuts->layers ? count : made->first_output_op;
    return keep_own_weights(memory, ops, made);
}
