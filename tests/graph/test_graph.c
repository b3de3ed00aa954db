/* The table of op traits, and the analyses of a graph, on a small graph that is built by hand. */
#include "base/size.h"
#include "plan/cluster/division.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#define NONE NO_ID, NO_ID, NO_ID

/* Three layers. The last shares the KV cache of the second. Op i writes value i. */
static const Op ops[] = {
    {OP_EMBED, NO_LAYER, {NONE}, 0, .input = GRAPH_INPUT_TOKENS, .embed = {.table = 0}},
    {OP_ANGLES,
     0,
     {NONE},
     1,
     .input = GRAPH_INPUT_POSITIONS,
     .angles = {.usual.divisors = NO_ID, .extended.divisors = NO_ID}},
    {OP_ROPE, 0, {0, 1, NO_ID}, .out = 2},
    {OP_ATTENTION, 0, {2, 2, 0}, 3, .attention = {.state = 0, .sinks = 0}},
    {OP_ROPE, 1, {3, 1, NO_ID}, .out = 4},
    {OP_ATTENTION, 1, {4, 4, 3}, 5, .attention = {.state = 1, .sinks = 1}},
    {OP_ATTENTION, 2, {5, NO_ID, NO_ID}, 6, .attention = {.state = 1, .sinks = NO_ID}},
    {OP_MATMUL, NO_LAYER, {6, NO_ID, NO_ID}, 7, .matmul = {1, NO_ID, NO_ID, false}},
    {OP_SCALE,
     NO_LAYER,
     {7, NO_ID, NO_ID},
     8,
     .output = GRAPH_OUTPUT_LOGITS,
     .scale.vector = NO_ID},
    {OP_ADD, NO_LAYER, {6, 6, NO_ID}, .out = 9},
};
static const GraphValue values[COUNT_OF(ops)];
static const Weight matrices[] = {{.rows = 10}, {.rows = 11}};
static const GraphVector vectors[] = {{.source.rows = 20}, {.source.rows = 21}};
static const Graph graph = {.layers = 3,
                            .ops = ops,
                            .op_count = COUNT_OF(ops),
                            .first_output_op = 6,
                            .values = values,
                            .value_count = COUNT_OF(values),
                            .matrices = matrices,
                            .matrix_count = COUNT_OF(matrices),
                            .vectors = vectors,
                            .vector_count = COUNT_OF(vectors)};

static void every_kind_of_op_has_a_complete_row(void **state) {
    (void)state;
    for (OpKind kind = 0; kind < OP_KIND_COUNT; kind++) {
        const OpTraits *row = op_traits(kind);
        if (row->name == NULL || row->scratch == 0) {
            fail_msg("op kind %d lacks its row of traits, or the row declares no scratch", kind);
        }
        assert_true(row->inputs <= OP_MAX_INPUTS && row->inputs >= row->in_place);
        assert_int_equal(row->matrix_field != 0,
                         row->weights == OP_WEIGHTS_MATRIX || row->weights == OP_WEIGHTS_TABLE);
        assert_int_equal(row->state_field != 0, row->state != OP_STATE_NONE);
        assert_int_equal(row->recurrent_floats != NULL, row->state == OP_STATE_RECURRENT);
    }
}

static void the_logits_are_found_by_name_and_outlive_later_ops(void **state) {
    (void)state;
    Lifetime lifetimes[COUNT_OF(ops)];
    graph_find_lifetimes(&graph, lifetimes);
    assert_int_equal(graph_output(&graph, GRAPH_OUTPUT_LOGITS), 8);
    assert_ptr_equal(graph_head(&graph), &ops[7]);
    const uint32_t last_uses[] = {3, 4, 3, 5, 5, 6, 9, 8, COUNT_OF(ops), 9};
    for (uint32_t id = 0; id < COUNT_OF(ops); id++) {
        assert_int_equal(lifetimes[id].writer, id);
        assert_int_equal(lifetimes[id].last_use, last_uses[id]);
    }
}

static void assert_kinds(const Graph *share, const OpKind *kinds, uint32_t count) {
    assert_int_equal(share->op_count, count);
    for (uint32_t i = 0; i < count; i++) {
        assert_int_equal(share->ops[i].kind, kinds[i]);
    }
}

static void shares_exchange_what_is_alive_at_a_cut(void **state) {
    (void)state;
    Ledger ledger;
    ledger_init(&ledger, MIB);
    Arena arena = {.ledger = &ledger};
    LayerCuts cuts;
    assert_true(layer_cuts_find(&arena, &graph, &cuts));
    assert_int_equal(cuts.layers, 3);
    assert_memory_equal(cuts.first_ops, ((uint32_t[]){1, 4, 6, 7}), 4 * sizeof(uint32_t));
    assert_memory_equal(cuts.is_tied, ((bool[]){false, false, true}), 3 * sizeof(bool));

    Graph first, last;
    assert_true(share_make(&arena, &cuts, 0, 1, &first));
    assert_true(share_make(&arena, &cuts, 1, 3, &last));
    assert_kinds(&first, (OpKind[]){OP_EMBED, OP_ANGLES, OP_ROPE, OP_ATTENTION, OP_SEND}, 5);
    assert_int_equal(graph_output(&first, GRAPH_OUTPUT_SENT), 3);
    assert_int_equal(graph_output(&first, GRAPH_OUTPUT_LOGITS), NO_ID);
    assert_null(graph_head(&first));
    assert_kinds(&last,
                 (OpKind[]){OP_RECEIVE, OP_ANGLES, OP_ROPE, OP_ATTENTION, OP_ATTENTION, OP_MATMUL,
                            OP_SCALE, OP_ADD},
                 8);
    assert_int_equal(last.ops[0].out, 3);
    /* A share lists only the weights of its own ops. */
    assert_int_equal(last.matrix_count, 1);
    assert_int_equal(last.matrices[op_matrix(graph_head(&last))].rows, 11);
    assert_int_equal(last.vector_count, 1);
    assert_int_equal(last.vectors[op_vector(&last.ops[3], 0)].source.rows, 21);
    arena_release(&arena);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_kind_of_op_has_a_complete_row),
        cmocka_unit_test(the_logits_are_found_by_name_and_outlive_later_ops),
        cmocka_unit_test(shares_exchange_what_is_alive_at_a_cut),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
