/* A rank's share of a model is a range of layers as a graph of its own, planned and run like any
 * model. It receives the values alive where it starts, and sends those alive where it ends. */
#include "plan/cluster/division.h"

#include "base/size.h"

#include <string.h>

/* Collects and renumbers the entries that a share uses from the model's matrices or vectors. */
typedef struct Selection {
    const uint8_t *all;
    uint8_t *kept;
    size_t entry_bytes;
    uint32_t count;
    int32_t *new_ids; /* for each entry, its new id plus one, or 0 if it is not kept */
} Selection;

static bool selection_init(Selection *table, Arena *arena, const void *all, uint32_t count,
                           uint64_t most, size_t entry_bytes) {
    *table = (Selection){.all = all,
                         .kept = arena_alloc(arena, size_min(count, most) * entry_bytes + 1),
                         .entry_bytes = entry_bytes,
                         .new_ids = arena_alloc(arena, (count + 1) * sizeof(int32_t))};
    return table->kept != NULL && table->new_ids != NULL;
}

/* Keeps the weight whose id is at byte offset `field` of `op`, and writes its new id there. */
static void select_entry(Selection *table, Op *op, uint8_t field) {
    int32_t *id = (int32_t *)((char *)op + field);
    if (field == 0 || *id == NO_ID) {
        return;
    }
    if (table->new_ids[*id] == 0) {
        memcpy(table->kept + table->count * table->entry_bytes,
               table->all + (size_t)*id * table->entry_bytes, table->entry_bytes);
        table->new_ids[*id] = (int32_t)++table->count;
    }
    *id = table->new_ids[*id] - 1;
}

/* The runtime loads every weight that a graph lists, so a share must list only its own. */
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
        const OpTraits *traits = op_traits(op->kind);
        select_entry(&matrices, op, traits->matrix_field);
        for (size_t k = 0; k < OP_MAX_VECTORS; k++) {
            select_entry(&vectors, op, traits->vector_fields[k]);
        }
    }
    share->matrices = (const Weight *)matrices.kept;
    share->matrix_count = matrices.count;
    share->vectors = (const GraphVector *)vectors.kept;
    share->vector_count = vectors.count;
    return true;
}

/* Every rank knows the positions, so each computes RoPE's angles instead of receiving them. */
static bool is_recomputed(const Op *op) {
    return op->input == GRAPH_INPUT_POSITIONS && op_traits(op->kind)->weights == OP_WEIGHTS_NONE;
}

/* Whether the result of `op` must be sent across a cut that lies before op number `cut`. */
static bool crosses(const LayerCuts *cuts, const Op *op, uint32_t cut) {
    const Lifetime life = cuts->lifetimes[op->out];
    return life.writer < cut && cut <= life.last_use && cut < cuts->graph->op_count &&
           !is_recomputed(op);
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
                Graph *share) {
    const Graph *graph = cuts->graph;
    const uint32_t first = first_layer > 0 ? cuts->first_ops[first_layer] : 0;
    const uint32_t end = end_layer < cuts->layers ? cuts->first_ops[end_layer] : graph->op_count;
    uint64_t capacity = end - first;
    for (const Op *op = graph->ops; op < graph->ops + end; op++) {
        capacity += crosses(cuts, op, first) + crosses(cuts, op, end) + is_recomputed(op);
    }
    Op *ops = arena_alloc(arena, capacity * sizeof *ops);
    if (ops == NULL) {
        return false;
    }
    *share = *graph;
    share->arena = (Arena){0};
    share->ops = ops;
    uint32_t count = 0;
    for (const Op *op = graph->ops; op < graph->ops + first; op++) {
        if (crosses(cuts, op, first)) {
            ops[count] = (Op){OP_RECEIVE, NO_LAYER, {NO_ID, NO_ID, NO_ID}, .out = op->out};
            ops[count++].input = GRAPH_INPUT_RECEIVED;
        }
    }
    for (uint32_t i = 0; i < end; i++) {
        const Op *op = &graph->ops[i];
        share->first_output_op = i == graph->first_output_op ? count : share->first_output_op;
        if (is_recomputed(op) ? is_read(graph, first, end, op->out) : i >= first) {
            ops[count] = *op;
            ops[count++].layer = i < first ? first_layer : op->layer;
        }
    }
    for (const Op *op = graph->ops; op < graph->ops + end; op++) {
        if (crosses(cuts, op, end)) {
            ops[count++] = (Op){
                OP_SEND, NO_LAYER, {op->out, NO_ID, NO_ID}, op->out, .output = GRAPH_OUTPUT_SENT};
        }
    }
    share->op_count = count;
    share->first_output_op = end_layer < cuts->layers ? count : share->first_output_op;
    return keep_own_weights(arena, ops, share);
}
