#include "plan/host/refusal.h"

#include "base/size.h"
#include "plan/host/search.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* A machine's free memory drifts, so advice stays this far below it, to hold at the next start. */
#define DRIFT_DIVISOR 100
#define LEAST_DRIFT_BYTES MIB

typedef struct Advice {
    const Sizer *sizer;
    Plan *refused;
    uint64_t most_bytes; /* the most memory that a suggestion may need */
    uint32_t count;
} Advice;

bool cache_type_works(const Graph *graph, WeightType type) {
    for (const Op *op = graph->ops; op < graph->ops + graph->op_count; op++) {
        const AttentionOp *attention = op_attention(op);
        if (attention != NULL && attention->head_size % type_find(type)->block_values != 0) {
            return false;
        }
    }
    return true;
}

static PRINTF_LIKE(2) void append(Plan *refused, const char *format, ...) {
    const size_t used = strlen(refused->refusal);
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(refused->refusal + used, sizeof refused->refusal - used, format, arguments);
    va_end(arguments);
}

/* Returns whether the `changed` request fits, and if so starts a suggestion for the caller to end.
 */
static bool begin_suggestion(Advice *advice, const PlanRequest *changed) {
    if (changed->prompt_tokens > search_context_limit(changed) ||
        search_minimum_bytes(advice->sizer, changed) >
            size_min(changed->budget_bytes, advice->most_bytes)) {
        return false;
    }
    append(advice->refused, "%s", advice->count++ == 0 ? ". This would work: " : "; or ");
    return true;
}

static void suggest_budget(Advice *advice, uint64_t bytes, const char *note) {
    PlanRequest changed = advice->refused->request;
    changed.budget_bytes = size_round_up(bytes, MIB);
    if (changed.budget_bytes <= advice->most_bytes && begin_suggestion(advice, &changed)) {
        append(advice->refused, "--mem %" PRIu64 "M%s", changed.budget_bytes / MIB, note);
    }
}

static void suggest_cache_type(Advice *advice) {
    static const struct {
        WeightType type;
        const char *name;
    } types[] = {{TYPE_Q8_0, "q8_0"}, {TYPE_Q4_0, "q4_0"}};
    PlanRequest changed = advice->refused->request;
    for (size_t i = 0; i < COUNT_OF(types); i++) {
        changed.cache = (CacheTypes){types[i].type, types[i].type};
        bool possible = true;
        for (const PlanRequest *tenant = &changed; tenant != NULL; tenant = tenant->cotenant) {
            possible &= cache_type_works(tenant->graph, types[i].type);
        }
        if (possible && begin_suggestion(advice, &changed)) {
            append(advice->refused, "-ctk %s -ctv %s (changes answers slightly)", types[i].name,
                   types[i].name);
            return;
        }
    }
}

static void suggest_contexts(Advice *advice) {
    PlanRequest changed = advice->refused->request;
    changed.budget_bytes = size_min(changed.budget_bytes, advice->most_bytes);
    const uint32_t resident = search_largest_context(advice->sizer, &changed, false);
    const uint32_t streaming = search_largest_context(advice->sizer, &changed, true);
    changed.context = resident;
    if (resident != 0 && begin_suggestion(advice, &changed)) {
        append(advice->refused, "-c %u", resident);
    }
    changed.context = streaming;
    if (streaming > resident && begin_suggestion(advice, &changed)) {
        append(advice->refused, "-c %u (streams weights from disk)", streaming);
    }
}

static void suggest_less_scratch(Advice *advice) {
    const PlanRequest *request = &advice->refused->request;
    PlanRequest changed = *request;
    changed.batch = MIN_BATCH;
    if (begin_suggestion(advice, &changed)) {
        append(advice->refused, "-b %u", changed.batch);
    }
    changed = *request;
    while ((changed.threads /= 2) > 0) {
        if (begin_suggestion(advice, &changed)) {
            append(advice->refused, "-t %u", changed.threads);
            break;
        }
    }
}

/* The context for the prompt and `answer` more tokens, as far as the model can go. */
static uint32_t context_for(const PlanRequest *request, uint64_t answer) {
    uint64_t most = PLAN_MAX_CONTEXT;
    for (const PlanRequest *tenant = request; tenant != NULL; tenant = tenant->cotenant) {
        if (tenant->graph->context_is_hard_limit) {
            most = size_min(most, tenant->graph->trained_context);
        }
    }
    return (uint32_t)size_min(request->prompt_tokens + answer, most);
}

/* Suggests this context, with a smaller batch and a larger budget if it needs them. */
static bool suggest_context_at_any_cost(Advice *advice, uint32_t context) {
    const PlanRequest *request = &advice->refused->request;
    PlanRequest changed = *request;
    changed.context = context;
    if (search_minimum_bytes(advice->sizer, &changed) > advice->most_bytes) {
        changed.batch = (uint32_t)size_min(changed.batch, MIN_BATCH);
    }
    const uint64_t needed = size_round_up(search_minimum_bytes(advice->sizer, &changed), MIB);
    changed.budget_bytes = size_max(changed.budget_bytes, needed);
    if (!begin_suggestion(advice, &changed)) {
        return false;
    }
    append(advice->refused, "-c %u", context);
    if (changed.batch != request->batch) {
        append(advice->refused, " -b %u", changed.batch);
    }
    if (changed.budget_bytes != request->budget_bytes) {
        append(advice->refused, " --mem %" PRIu64 "M", needed / MIB);
    }
    if (context > request->graph->trained_context) {
        append(advice->refused, " (past the trained context, answers get worse)");
    }
    return true;
}

static void suggest_fitting_the_prompt(Advice *advice) {
    const PlanRequest *request = &advice->refused->request;
    uint64_t answer = search_answer_tokens(request);
    while (answer > 0 && !suggest_context_at_any_cost(advice, context_for(request, answer))) {
        answer /= 2;
    }
}

static void refuse_prompt(Advice *advice) {
    const PlanRequest *request = &advice->refused->request;
    append(advice->refused, "the prompt has %u tokens, but the %s holds %u. Shorten the prompt",
           request->prompt_tokens, request->context != 0 ? "context" : "model's trained context",
           search_context_limit(request));
    suggest_fitting_the_prompt(advice);
}

static void state_shortfall(const Advice *advice) {
    Plan *refused = advice->refused;
    const PlanRequest *request = &refused->request;
    append(
        refused,
        "the model needs at least %s with a context of %u tokens (%s of it for the cache), but the "
        "budget is %s, which is %s short",
        size_format(refused->minimum_bytes).text, refused->context,
        size_format(refused->memory.use.cache).text, size_format(request->budget_bytes).text,
        size_format(refused->minimum_bytes - request->budget_bytes).text);
    if (request->machine_bound_by != NULL && refused->minimum_bytes > advice->most_bytes) {
        append(refused, ". This process can have %s, bound by %s",
               size_format(request->machine_bytes).text, request->machine_bound_by);
    }
}

static void refuse_memory(Advice *advice) {
    const Plan *refused = advice->refused;
    state_shortfall(advice);
    const bool streams = refused->streamed_bytes_per_token > 0;
    if (!streams || size_round_up(refused->minimum_bytes, MIB) < refused->resident_bytes) {
        suggest_budget(advice, refused->minimum_bytes,
                       streams ? " (streams weights from disk)" : "");
    }
    if (streams) {
        suggest_budget(advice, refused->resident_bytes, " (keeps them all in memory)");
    }
    suggest_contexts(advice);
    suggest_less_scratch(advice);
    suggest_cache_type(advice);
    if (advice->count == 0) {
        suggest_fitting_the_prompt(advice);
    }
    if (advice->count == 0) {
        append(advice->refused,
               ". Give it more memory, or use a shorter prompt or a smaller model");
    }
}

void refusal_write(const Sizer *sizer, Plan *refused) {
    const PlanRequest *request = &refused->request;
    Advice advice = {.sizer = sizer, .refused = refused, .most_bytes = SIZE_HUGE - 1};
    if (request->machine_bound_by != NULL) {
        const uint64_t drift = size_max(request->machine_bytes / DRIFT_DIVISOR, LEAST_DRIFT_BYTES);
        advice.most_bytes = size_sub(request->machine_bytes, drift);
    }
    if (request->prompt_tokens > search_context_limit(request)) {
        refuse_prompt(&advice);
    } else {
        refuse_memory(&advice);
    }
}
