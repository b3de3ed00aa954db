#include "engine/plan_request.h"

#include "base/size.h"
#include "engine/cluster.h"
#include "engine/session.h"

#include <stdio.h>
#include <string.h>
#include <strings.h>

/* What a caller may hold without declaring it: a prompt's ids, output, buffers. */
#define CALLER_BYTES MIB
#define CALLER_BYTES_PER_TOKEN 32
#define PLAN_BYTES_PER_ENTRY 32
/* What starting MPI adds to a process. A real rank measures it. */
#define MPI_START_BYTES (16 * MIB)

static const struct {
    const char *name;
    WeightType type;
} cache_type_names[] = {{"f16", TYPE_F16}, {"q8_0", TYPE_Q8_0}, {"q4_0", TYPE_Q4_0}};

/* Also turns `*name` into the static, lower-case spelling. */
static snug_status find_cache_type(const char **name, WeightType *type, snug_error *error) {
    for (size_t i = 0; i < COUNT_OF(cache_type_names); i++) {
        if (*name == NULL || strcasecmp(*name, cache_type_names[i].name) == 0) {
            *name = cache_type_names[i].name;
            *type = cache_type_names[i].type;
            return SNUG_OK;
        }
    }
    return FAIL(error, SNUG_BAD_USAGE, "there is no cache type '%s'. Use f16, q8_0 or q4_0", *name);
}

static void count_model(const snug_model *model, PlanRequest *request) {
    const uint64_t entries = (uint64_t)model->ops->value_count + model->ops->matrix_count;
    request->held_bytes =
        size_add(request->held_bytes, model->opened_bytes + atomic_load(&model->chat_book->used) +
                                          entries * PLAN_BYTES_PER_ENTRY);
    request->earlier_peak =
        size_add(request->earlier_peak,
                 atomic_load(&model->ledger->peak) + atomic_load(&model->chat_book->peak));
}

/* MPI, and the rank's share of the op list with the tables that it was made from. */
static uint64_t count_cluster(const snug_plan *plan) {
    const Graph *ops = plan->model->ops;
    const uint64_t share = ops->op_count * sizeof(Op) + ops->matrix_count * sizeof(Weight) +
                           ops->vector_count * sizeof(GraphVector);
    return CLUSTER_GROWTH_BYTES + 2 * share + (plan->cluster == NULL ? MPI_START_BYTES : 0);
}

static snug_status describe_state(const snug_plan *plan, const snug_plan_options *options,
                                  PlanRequest *request, snug_error *error) {
    /* A recurrent model has one more for a prompt's opening, and one to take back guesses. */
    request->snapshots = options->snapshots;
    if (state_is_recurrent(request->graph)) {
        request->snapshots += options->snapshots + (plan->draft_tokens > 0);
    }
    if (!options->shared_cache && options->cache_tokens == 0) {
        return SNUG_OK;
    }
    request->shared_tokens = (uint32_t)size_max(options->cache_tokens, 1);
    if (options->cache_tokens != 0 && options->cache_tokens < options->context) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "a cache of %u tokens cannot hold a context of %u. Raise --cache-tokens, or "
                    "lower -c",
                    options->cache_tokens, options->context);
    }
    if (options->cache_tokens != 0 && options->context == 0) {
        request->context =
            (uint32_t)size_min(options->cache_tokens, request->graph->trained_context);
    }
    return SNUG_OK;
}

static snug_status refuse_kernels(const char *name, snug_error *error) {
    char choices[64] = "";
    for (uint32_t i = 0; cpu_kernels_at(i) != NULL; i++) {
        const size_t used = strlen(choices);
        snprintf(choices + used, sizeof choices - used, "%s%s", i > 0 ? ", " : "",
                 cpu_kernels_name(cpu_kernels_at(i)));
    }
    return FAIL(error, SNUG_BAD_USAGE, "this CPU has no kernels named '%s'. It runs these: %s",
                name, choices);
}

snug_status plan_request_make(snug_plan *plan, const snug_plan_options *options,
                              PlanRequest *request, snug_error *error) {
    const snug_model *model = plan->model;
    const uint32_t sequences = (uint32_t)size_max(options->sequences, 1);
    const uint64_t process_bytes = size_add(model->process_bytes, options->host_bytes);
    *request = (PlanRequest){
        .graph = model->ops,
        .cotenant = plan->draft_model != NULL ? &plan->draft_request : NULL,
        .kernels = cpu_kernels_find(options->kernels),
        .budget_bytes = size_min(plan->info.budget_bytes, SIZE_HUGE - 1),
        .held_bytes = size_add(process_bytes, CALLER_BYTES),
        .token_bytes = (uint64_t)CALLER_BYTES_PER_TOKEN + options->host_token_bytes,
        .earlier_peak = process_bytes,
        .context = options->context,
        .batch = options->batch,
        .threads = options->threads != 0 ? options->threads : plan->machine.threads,
        .sequences = sequences,
        .output_rows = options->all_logits ? PLAN_MAX_BATCH
                                           : (uint32_t)size_max(sequences, plan->draft_tokens + 1),
        .prompt_tokens = options->prompt_tokens,
        .new_tokens = options->new_tokens};
    request->held_bytes = size_add(request->held_bytes, session_fixed_bytes(plan, request));
    if (plan->ranks > 1) {
        request->held_bytes = size_add(request->held_bytes, count_cluster(plan));
    }
    request->token_bytes += session_token_bytes(request);
    TRY(describe_state(plan, options, request, error));
    count_model(model, request);
    if (plan->draft_model != NULL) {
        const Graph *graph = plan->draft_model->ops;
        plan->draft_request = (PlanRequest){.graph = graph,
                                            .sequences = 1,
                                            .output_rows = 1,
                                            .snapshots = state_is_recurrent(graph)};
        count_model(plan->draft_model, request);
    }
    if (request->kernels == NULL) {
        return refuse_kernels(options->kernels, error);
    }
    TRY(find_cache_type(&plan->info.cache_type_k, &request->cache.key, error));
    return find_cache_type(&plan->info.cache_type_v, &request->cache.value, error);
}
