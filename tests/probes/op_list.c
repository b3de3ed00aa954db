/* Prints a checkpoint's op list, an op a line: kind, "all" or "outputs" rows, and the weight. */
#include "base/size.h"
#include "model/model.h"

#include <stdio.h>

static void print_op(const Graph *graph, const Op *op) {
    const MatrixId matrix = op_matrix(op) != NO_ID ? op_matrix(op) : op_table(op);
    printf("%s %s", op_traits(op->kind)->name,
           graph->values[op->out].outputs_only ? "outputs" : "all");
    if (matrix != NO_ID) {
        printf(" %s#%d", graph->matrices[matrix].name, matrix);
    }
    putchar('\n');
}

static snug_status print_ops(Ledger *ledger, const char *path, snug_error *error) {
    Location where;
    Checkpoint *checkpoint;
    Graph *graph;
    TRY(location_open(ledger, path, &where, error));
    TRY(checkpoint_open(ledger, &where, false, &checkpoint, error));
    const snug_status status =
        model_describe(ledger, checkpoint, (PredictionChoice){0}, &graph, error);
    for (uint32_t i = 0; graph && i < graph->op_count; i++) {
        print_op(graph, &graph->ops[i]);
    }
    graph_free(graph);
    checkpoint_close(checkpoint);
    return status;
}

/* Under every smaller limit, the same call must fail cleanly and give everything back. */
int main(int count, char **arguments) {
    Ledger ledger;
    snug_error error = {0};
    for (uint64_t limit = 0; count == 2; limit += KIB) {
        ledger_init(&ledger, limit);
        const snug_status status = print_ops(&ledger, arguments[1], &error);
        if (ledger.used != 0) {
            return SNUG_FAILED;
        }
        if (status != SNUG_NO_FIT) {
            fputs(status == SNUG_OK ? "" : error.message, stderr);
            return (int)status;
        }
    }
    return SNUG_BAD_USAGE;
}
