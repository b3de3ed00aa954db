/* How a device's plan treats an op that has no lowering. OP_EMBED is such an op, so the graph here
 * has one inside its layer, where no real model does. */
#include "base/size.h"
#include "plan/device/device_plan.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#define NONE NO_ID, NO_ID, NO_ID
#define LOOKUP(layer, out)                                                                         \
    { OP_EMBED, layer, {NONE}, out, .input = GRAPH_INPUT_TOKENS }

static const Op ops[] = {
    LOOKUP(NO_LAYER, 0),
    {OP_ANGLES,
     0,
     {NONE},
     1,
     .input = GRAPH_INPUT_POSITIONS,
     .angles = {.usual.divisors = NO_ID, .extended.divisors = NO_ID}},
    LOOKUP(0, 2),
    {OP_ADD, 0, {0, 2, NO_ID}, .out = 3},
    LOOKUP(0, 4),
    {OP_ADD, 0, {3, 4, NO_ID}, 5, .output = GRAPH_OUTPUT_SENT},
};
static const GraphValue values[] = {{8, false}, {8, false}, {8, false},
                                    {8, false}, {8, false}, {8, false}};
static const Weight table = {.rows = 4};
static const Graph graph = {.layers = 1,
                            .ops = ops,
                            .op_count = COUNT_OF(ops),
                            .first_output_op = COUNT_OF(ops),
                            .values = values,
                            .value_count = COUNT_OF(values),
                            .matrices = &table,
                            .matrix_count = 1};

static void an_op_without_a_lowering_stays_on_the_cpu_and_the_note_says_so(void **state) {
    (void)state;
    static const DeviceChoice choice = {
        .count = 1,
        .devices = {{.facts = {.alignment = 64,
                               .row_padding = 1,
                               .max_tensor_bytes = GIB,
                               .abilities = 1 << ABILITY_ARITHMETIC},
                     .budget_bytes = GIB}}};
    Ledger ledger;
    ledger_init(&ledger, GIB);
    DevicePlan *plan = device_plan_create(&ledger, &graph, &choice);
    assert_non_null(plan);
    plan->placement.workload.context = plan->placement.workload.batch = 1;
    placement_fill(&plan->placement, 2, false);
    device_plan_update(plan);

    const OpKind on_host[] = {OP_EMBED, OP_ANGLES, OP_EMBED, OP_DEVICE, OP_EMBED, OP_DEVICE};
    assert_int_equal(plan->host.op_count, COUNT_OF(on_host));
    for (size_t i = 0; i < COUNT_OF(on_host); i++) {
        assert_int_equal(plan->host.ops[i].kind, on_host[i]);
    }
    assert_int_equal(plan->subgraph_count, 2);
    assert_int_equal(graph_output(&plan->host, GRAPH_OUTPUT_SENT), 5);
    placement_explain(&plan->placement, "", plan->note);
    assert_string_equal(plan->note, "the op embed stays on the CPU: it has no lowering to ggml");
    device_plan_free(plan);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_op_without_a_lowering_stays_on_the_cpu_and_the_note_says_so),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
