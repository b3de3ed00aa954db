#include "weights/expert_timing.h"

#include "os/thread.h"
#include "weights/expert_loads.h"

#include <math.h>

#define MOST_ROUNDS 8
#define TIMING_SECONDS 0.06

/* Fills the transit slots once, with experts of the next layers. */
static snug_status read_round(ExpertLoads *loads, const Graph *graph, uint32_t *next_op,
                              snug_error *error) {
    while (expert_loads_have_room(loads)) {
        const Op *op = &graph->ops[(*next_op)++ % graph->op_count];
        if (op->kind == OP_EXPERTS) {
            const uint32_t id = (uint32_t)(loads->started % op->experts.count);
            expert_loads_start(loads, &graph->experts[op->experts.first + id], id, false, NULL);
        }
    }
    for (; expert_loads_pending(loads) > 0; expert_loads_end(loads, 1)) {
        ExpertRows rows;
        TRY(expert_load_finish(expert_loads_at(loads, 0), NULL, &rows, error));
    }
    return SNUG_OK;
}

snug_status expert_time_disk(Ledger *ledger, const Checkpoint *checkpoint, const Plan *plan,
                             double *bytes_per_second, snug_error *error) {
    ExpertLoads loads = {0};
    snug_status status = expert_loads_init(&loads, ledger, checkpoint, plan, error);
    const double deadline = os_seconds() + TIMING_SECONDS;
    uint32_t next_op = 0;
    *bytes_per_second = 0;
    /* The best round counts, since the first touches fresh memory and one stall ruins any. */
    for (uint32_t round = 0; status == SNUG_OK && round < MOST_ROUNDS; round++) {
        const double started = os_seconds();
        loads.read_bytes = 0;
        status = read_round(&loads, plan->request.graph, &next_op, error);
        const double ended = os_seconds();
        *bytes_per_second = fmax(*bytes_per_second, (double)loads.read_bytes / (ended - started));
        if (round > 0 && ended > deadline) {
            break;
        }
    }
    expert_loads_release(&loads);
    return status;
}
