#include "plan/cluster/share.h"

#include "base/size.h"

#include <string.h>

#define OP_MAX_VECTORS 3

/* Angles follow from the positions, so each share works out its own. */
static bool crosses(const LayerCuts *cuts, ValueId id, uint32_t cut) {
    return cuts->writers[id] < cut && cut <= cuts->last_uses[id] &&
           cuts->graph->ops[cuts->writers[id]].kind != OP_ANGLES;
}

static void find_uses(LayerCuts *cuts) {
    for (uint32_t i = 0; i < cuts->graph->op_count; i++) {
        const Op *op = &cuts->graph->ops[i];
        cuts->writers[op->out] = cuts->last_uses[op->out] = i;
        for (size_t k = 0; k < OP_MAX_INPUTS; k++) {
            if (op->in[k] != NO_ID) {
                cuts->last_uses[op->in[k]] = i;
            }
        }
        cuts->layers += op_marks_layer(op);
    }
}

/* How much wider what crosses becomes when a cut moves past op `index`. */
static int64_t widening(const LayerCuts *cuts, uint32_t index) {
    const Op *op = &cuts->graph->ops[index];
    const GraphValue *values = cuts->graph->values;
    int64_t change = crosses(cuts, op->out, index + 1) ? values[op->out].width : 0;
    for (size_t k = 0; k < OP_MAX_INPUTS; k++) {
        const ValueId id = op->in[k];
        const bool repeated = (k > 0 && id == op->in[0]) || (k > 1 && id == op->in[1]);
        if (id != NO_ID && !repeated && crosses(cuts, id, index) && !crosses(cuts, id, index + 1)) {
            change -= values[id].width;
        }
    }
    return change;
}

/* A layer starts at the last of the narrowest places since the layer before mixed its tokens. */
static void find_starts(LayerCuts *cuts, uint32_t *layer_of_state) {
    const Graph *graph = cuts->graph;
    uint32_t layer = 0;
    int64_t width = 0;
    int64_t narrowest = INT64_MAX;
    for (uint32_t i = 0; layer < cuts->layers; width += widening(cuts, i++)) {
        const Op *op = &graph->ops[i];
        if (layer > 0 && width <= narrowest) {
            narrowest = width;
            cuts->first_ops[layer] = i;
        }
        if (op_stores_pages(op)) {
            layer_of_state[op->attention.state] = layer;
        } else if (op->kind == OP_ATTENTION) {
            for (uint32_t k = layer_of_state[op->attention.state] + 1; k <= layer; k++) {
                cuts->is_bound[k] = true;
            }
        }
        if (op_marks_layer(op)) {
            layer++;
            narrowest = INT64_MAX;
        }
    }
    cuts->first_ops[cuts->layers] = graph->op_count;
}

bool layer_cuts_find(Arena *arena, const Graph *graph, LayerCuts *found) {
    *found = (LayerCuts){.graph = graph,
                         .writers = arena_alloc(arena, graph->value_count * sizeof(uint32_t)),
                         .last_uses = arena_alloc(arena, graph->value_count * sizeof(uint32_t))};
    uint32_t *layer_of_state = arena_alloc(arena, graph->state_count * sizeof *layer_of_state);
    if (found->writers == NULL || found->last_uses == NULL || layer_of_state == NULL) {
        return false;
    }
    find_uses(found);
    found->first_ops = arena_alloc(arena, (found->layers + 1) * sizeof *found->first_ops);
    found->is_bound = arena_alloc(arena, found->layers + 1);
    if (found->first_ops == NULL || found->is_bound == NULL) {
        return false;
    }
    find_starts(found, layer_of_state);
    return true;
}

typedef struct References {
    MatrixId *matrix;
    VectorId *vectors[OP_MAX_VECTORS];
} References;

static References references_of(Op *op) {
    switch (op->kind) {
    case OP_EMBED:
        return (References){.matrix = &op->embed.table};
    case OP_NORM:
        return (References){.vectors = {&op->norm.weight, &op->norm.bias}};
    case OP_MATMUL:
        return (References){&op->matmul.matrix, {&op->matmul.scale, &op->matmul.bias}};
    case OP_ANGLES:
        return (References){
            .vectors = {&op->angles.usual.divisors,
                        op->angles.extended.radians ? &op->angles.extended.divisors : NULL}};
    case OP_ATTENTION:
        return (References){.vectors = {op->attention.has_sinks ? &op->attention.sinks : NULL}};
    case OP_SCALE:
        return (References){.vectors = {&op->scale.vector}};
    case OP_ROUTE:
        return (References){.vectors = {&op->route.scales}};
    case OP_EXPERTS:
        return (References){.vectors = {&op->experts.biases[EXPERT_GATE],
                                        &op->experts.biases[EXPERT_UP],
                                        &op->experts.biases[EXPERT_DOWN]}};
    case OP_NEURONS:
        return (References){.vectors = {&op->neurons.gate_bias, &op->neurons.down_bias}};
    case OP_CONVOLVE:
        return (References){.vectors = {&op->convolve.kernel}};
    case OP_DELTA_NET:
        return (References){.vectors = {&op->delta_net.decay_rate, &op->delta_net.decay_bias}};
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
    return (References){0};
}

/* The entries of one of the model's tables that a share uses, numbered anew. */
typedef struct Selection {
    const uint8_t *all;
    uint8_t *kept;
    size_t entry_bytes;
    uint32_t count;
    int32_t *new_ids; /* plus one; 0 for an entry that is not kept */
} Selection;

static bool selection_init(Selection *table, Arena *arena, const void *all, uint32_t count,
                           uint64_t most, size_t entry_bytes) {
    *table = (Selection){.all = all,
                         .kept = arena_alloc(arena, size_min(count, most) * entry_bytes + 1),
                         .entry_bytes = entry_bytes,
                         .new_ids = arena_alloc(arena, (count + 1) * sizeof(int32_t))};
    return table->kept != NULL && table->new_ids != NULL;
}

static void select_entry(Selection *table, int32_t *id) {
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
static bool keep_own_weights(Arena *arena, Op *ops, Graph *share) {
    Selection matrices;
    Selection vectors;
    if (!selection_init(&matrices, arena, share->matrices, share->matrix_count, share->op_count,
                        sizeof(Weight)) ||
        !selection_init(&vectors, arena, share->vectors, share->vector_count,
                        (uint64_t)share->op_count * OP_MAX_VECTORS, sizeof(GraphVector))) {
        return false;
    }
    for (Op *op = ops; op < ops + share->op_count; op++) {
        const References used = references_of(op);
        select_entry(&matrices, used.matrix);
        for (size_t k = 0; k < OP_MAX_VECTORS; k++) {
            select_entry(&vectors, used.vectors[k]);
        }
    }
    share->matrices = (const Weight *)matrices.kept;
    share->matrix_count = matrices.count;
    share->vectors = (const GraphVector *)vectors.kept;
    share->vector_count = vectors.count;
    return true;
}

static bool is_read(const Graph *graph, uint32_t first, uint32_t end, ValueId id) {
    for (const Op *op = graph->ops + first; op < graph->ops + end; op++) {
        if (op->in[0] == id || op->in[1] == id || op->in[2] == id) {
            return true;
        }
    }
    return false;
}

bool share_make(Arena *arena, const LayerCuts *cuts, uint32_t first_layer, uint32_t end_layer,
                Graph *made) {
    const Graph *graph = cuts->graph;
    const uint32_t first = cuts->first_ops[first_layer];
    const uint32_t end = cuts->first_ops[end_layer];
    uint64_t extra = 0;
    for (uint32_t i = 0; i < end; i++) {
        const ValueId id = graph->ops[i].out;
        extra +=
            crosses(cuts, id, first) + crosses(cuts, id, end) + (graph->ops[i].kind == OP_ANGLES);
    }
    Op *ops = arena_alloc(arena, (end - first + extra) * sizeof *ops);
    GraphValue *values = arena_alloc(arena, (graph->value_count + extra) * sizeof *values);
    if (ops == NULL || values == NULL) {
        return false;
    }
    *made = *graph;
    made->arena = (Arena){0};
    made->ops = ops;
    made->values = memcpy(values, graph->values, graph->value_count * sizeof *values);
    uint32_t count = 0;
    for (const Op *op = graph->ops; op < graph->ops + first; op++) {
        if (crosses(cuts, op->out, first)) {
            ops[count++] = (Op){.kind = OP_RECEIVE, .in = {NO_ID, NO_ID, NO_ID}, .out = op->out};
        }
    }
    for (uint32_t i = 0; i < end; i++) {
        const Op *op = &graph->ops[i];
        made->first_output_op = i == graph->first_output_op ? count : made->first_output_op;
        if (op->kind == OP_ANGLES ? is_read(graph, first, end, op->out) : i >= first) {
            ops[count++] = *op;
        }
    }
    for (const Op *op = graph->ops; op < graph->ops + end; op++) {
        if (crosses(cuts, op->out, end)) {
            values[made->value_count] = (GraphValue){.width = 1};
            ops[count++] = (Op){.kind = OP_SEND,
                                .in = {op->out, NO_ID, NO_ID},
                                .out = (ValueId)made->value_count++};
        }
    }
    made->op_count = count;
    made->first_output_op = end_layer < cuts->layers ? count : made->first_output_op;
    return keep_own_weights(arena, ops, made);
}
