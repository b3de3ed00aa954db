#include "graph/graph.h"

void graph_free(Graph *graph) {
    if (graph != NULL) {
        arena_release(&graph->arena);
        ledger_free(graph);
    }
}

ValueId graph_output(const Graph *graph, GraphOutput name) {
    for (uint32_t i = graph->op_count; i-- > 0;) {
        if (graph->ops[i].output == name) {
            return graph->ops[i].out;
        }
    }
    return NO_ID;
}

const Op *graph_head(const Graph *graph) {
    ValueId traced = graph_output(graph, GRAPH_OUTPUT_LOGITS);
    for (uint32_t i = graph->op_count; traced != NO_ID && i-- > 0;) {
        const Op *op = &graph->ops[i];
        if (op->out == traced && op_matrix(op) != NO_ID) {
            return op;
        }
        traced = op->out == traced ? op->in[0] : traced;
    }
    return NULL;
}

const Op *graph_kv_owner(const Graph *graph, const Op *attention) {
    const Op *owner = attention;
    while (owner > graph->ops &&
           (!op_stores_pages(owner) || op_state(owner) != op_state(attention))) {
        owner--;
    }
    return owner;
}

void graph_find_lifetimes(const Graph *graph, Lifetime *lifetimes) {
    /* Going backwards, the earliest writer is seen last and the last reader first. */
    for (uint32_t id = 0; id < graph->value_count; id++) {
        lifetimes[id] = (Lifetime){0};
    }
    for (uint32_t i = graph->op_count; i-- > 0;) {
        const Op *op = &graph->ops[i];
        Lifetime *result = &lifetimes[op->out];
        result->writer = i;
        if (op->output != GRAPH_OUTPUT_NONE) {
            result->last_use = graph->op_count;
        } else if (result->last_use == 0) {
            result->last_use = i;
        }
        for (size_t k = 0; k < OP_MAX_INPUTS; k++) {
            if (op->in[k] != NO_ID && lifetimes[op->in[k]].last_use == 0) {
                lifetimes[op->in[k]].last_use = i;
            }
        }
    }
}

bool layer_cuts_find(Arena *arena, const Graph *graph, LayerCuts *cuts) {
    *cuts = (LayerCuts){.graph = graph,
                        .first_ops = arena_alloc(arena, (graph->layers + 1) * sizeof(uint32_t)),
                        .is_tied = arena_alloc(arena, (graph->layers + 1) * sizeof(bool)),
                        .lifetimes = arena_alloc(arena, graph->value_count * sizeof(Lifetime))};
    if (cuts->first_ops == NULL || cuts->is_tied == NULL || cuts->lifetimes == NULL) {
        return false;
    }
    graph_find_lifetimes(graph, cuts->lifetimes);
    for (uint32_t i = 0; i < graph->op_count; i++) {
        const Op *op = &graph->ops[i];
        if (op->layer == NO_LAYER) {
            continue;
        }
        if (i == 0 || op[-1].layer != op->layer) {
            cuts->first_ops[cuts->layers++] = i;
        }
        cuts->first_ops[cuts->layers] = i + 1;
        const Op *owner = op_attention(op) != NULL ? graph_kv_owner(graph, op) : op;
        for (uint32_t back = 1; back <= op->layer - owner->layer; back++) {
            cuts->is_tied[cuts->layers - back] = true;
        }
    }
    return true;
}
