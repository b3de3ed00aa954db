#include "weights/expert_timing.h"

#include "os/thread.h"
#include "weights/expert_loads.h"

#include <math.h>

#define MOST_ROUNDS 8
#define TIMING_SECONDS 0.06

/* Fills the transit slots once, with experts of the next layers. */
static snug_status read_round(expert_loads *loads, const graph *model, uint32_t *next_op,
                              snug_error *error) {
    while (expert_loads_have_room(loads)) {
        const op *step = &model->ops[(*next_op)++ % model->op_count];
        if (step->kind == OP_EXPERTS) {
            const uint32_t id = (uint32_t)(loads->started % step->experts.count);
            expert_loads_start(loads, &model->experts[step->experts.first + id], id, false, NULL);
        }
    }
    for (; expert_loads_pending(loads) > 0; expert_loads_end(loads, 1)) {
        expert_rows rows;
        TRY(expert_load_finish(expert_loads_at(loads, 0), NULL, &rows, error));
    }
    return SNUG_OK;
}

snug_status expert_time_disk(ledger *book, const checkpoint *source, const plan *chosen,
                             double *bytes_per_second, snug_error *error) {
    expert_loads loads = {0};
    snug_status status = expert_loads_init(&loads, book, source, chosen, error);
    const double deadline = os_seconds() + TIMING_SECONDS;
    uint32_t next_op = 0;
    *bytes_per_second = 0;
    /* The best round counts, since the first touches fresh memory and one stall ruins any. */
    for (uint32_t round = 0; status == SNUG_OK && round < MOST_ROUNDS; round++) {
        const double started = os_seconds();
        loads.read_bytes = 0;
        status = read_round(&loads, chosen->request.model, &next_op, error);
        const double ended = os_seconds();
        *bytes_per_second = fmax(*bytes_per_second, (double)loads.read_bytes / (ended - started));
        if (round > 0 && ended > deadline) {
            break;
        }
    }
    expert_loads_release(&loads);
    return status;
}
