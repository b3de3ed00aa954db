/* Chooses each token's experts from a router's scores. */
#include "backend/cpu/kernels.h"

#include <math.h>

/* Smaller tasks cost more to hand out than to do. */
#define MIN_TASK_SCORES 4096

typedef struct RouteJob {
    const RouteOp *route;
    const float *scales, *scores;
    float *out;
    uint32_t tokens, task_tokens, count, used;
} RouteJob;

/* `ids` has room for one more than `used`. */
static void choose_best(const float *scores, uint32_t count, uint32_t used, uint32_t *ids) {
    for (uint32_t id = 0; id < count; id++) {
        uint32_t place = (uint32_t)size_min(id, used);
        for (; place > 0 && scores[id] > scores[ids[place - 1]]; place--) {
            ids[place] = ids[place - 1];
        }
        ids[place] = id;
    }
}

static void route_token(const RouteJob *job, const float *scores, float *out) {
    uint32_t ids[CPU_MAX_EXPERTS_USED + 1] = {0};
    choose_best(scores, job->count, job->used, ids);
    float highest = scores[ids[0]];
    /* A score that is NaN is never chosen, but must not go unnoticed. */
    for (uint32_t id = 0; id < job->count; id++) {
        highest = isnan(scores[id]) ? NAN : highest;
    }
    const bool chosen_only = job->route->renormalised;
    double total = 0;
    for (uint32_t i = 0; i < (chosen_only ? job->used : job->count); i++) {
        total += expf(scores[chosen_only ? ids[i] : i] - highest);
    }
    for (uint32_t i = 0; i < job->used; i++) {
        const float share = expf(scores[ids[i]] - highest) / (float)total;
        out[i] = (float)ids[i];
        out[job->used + i] = job->scales ? share * job->scales[ids[i]] : share;
    }
}

static void route_task(void *argument, uint32_t task, uint32_t thread) {
    (void)thread;
    const RouteJob *job = argument;
    const uint64_t first = (uint64_t)task * job->task_tokens;
    for (uint64_t token = first; token < size_min(first + job->task_tokens, job->tokens); token++) {
        route_token(job, job->scores + token * job->count, job->out + token * 2 * job->used);
    }
}

void cpu_route(const CpuBackend *cpu, const RouteOp *route, const float *scales,
               const float *scores, float *out, uint32_t tokens, uint32_t count, uint32_t used) {
    RouteJob job = {.route = route,
                    .scales = scales,
                    .scores = scores,
                    .tokens = tokens,
                    .task_tokens = (uint32_t)size_div_up(MIN_TASK_SCORES, count),
                    .count = count,
                    .used = used};
    job.out = out;
    pool_run(cpu->pool, (uint32_t)size_div_up(tokens, job.task_tokens), route_task, &job);
}
