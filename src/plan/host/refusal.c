/* Says why a request does not fit, and suggests flags that are checked to make it fit. */
#include "base/size.h"
#include "plan/host/search.h"
#include "plan/host/state.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* Free memory drifts, so advice stays 1/100 below it, to still hold at the next start. */
#define DRIFT_DIVISOR 100
#define LEAST_DRIFT_BYTES MIB

typedef struct Advice {
    const Sizer *sizer;
    Plan *refused;
    uint64_t most_bytes; /* the most memory that a suggestion may need */
    uint32_t count;
} Advice;

static PRINTF_LIKE(2) void append(const Advice *advice, const char *format, ...) {
    Plan *refused = advice->refused;
    const size_t used = strlen(refused->refusal);
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(refused->refusal + used, sizeof refused->refusal - used, format, arguments);
    va_end(arguments);
}

/* Appends a budget: as --mem, or as the engine's budget where several models share an engine. */
static void append_budget(const Advice *advice, uint64_t bytes, bool follows_flags) {
    if (advice->refused->request.shares_engine) {
        append(advice, "%san engine with a budget of %" PRIu64 " MiB", follows_flags ? " in " : "",
               bytes / MIB);
    } else {
        append(advice, "%s--mem %" PRIu64 "M", follows_flags ? " " : "", bytes / MIB);
    }
}

/* Returns whether the `changed` request fits. If so, appends the words that open a suggestion. */
static bool begin_suggestion(Advice *advice, const PlanRequest *changed) {
    if (changed->prompt_tokens > search_context_targets(changed).limit ||
        search_minimum_bytes(advice->sizer, changed) >
            size_min(changed->budget_bytes, advice->most_bytes)) {
        return false;
    }
    append(advice, "%s", advice->count++ == 0 ? ". This would work: " : "; or ");
    return true;
}

static void suggest_budget(Advice *advice, uint64_t bytes, const char *note) {
    PlanRequest changed = advice->refused->request;
    changed.budget_bytes = size_round_up(bytes, MIB);
    if (changed.budget_bytes <= advice->most_bytes && begin_suggestion(advice, &changed)) {
        append_budget(advice, changed.budget_bytes, false);
        append(advice, "%s", note);
    }
}

static void suggest_cache_type(Advice *advice) {
    static const WeightType types[] = {TYPE_Q8_0, TYPE_Q4_0};
    static const char *const names[] = {"q8_0", "q4_0"};
    PlanRequest changed = advice->refused->request;
    for (size_t i = 0; i < COUNT_OF(types); i++) {
        changed.cache = (CacheTypes){types[i], types[i]};
        bool possible = true;
        for (const PlanRequest *tenant = &changed; tenant != NULL; tenant = tenant->cotenant) {
            possible &= state_type_works(tenant->graph, types[i]);
        }
        if (possible && begin_suggestion(advice, &changed)) {
            append(advice, "-ctk %s -ctv %s (changes answers slightly)", names[i], names[i]);
            return;
        }
    }
}

static void suggest_contexts(Advice *advice) {
    PlanRequest changed = advice->refused->request;
    changed.budget_bytes = size_min(changed.budget_bytes, advice->most_bytes);
    const uint32_t resident = search_largest_context(advice->sizer, &changed, RESIDENCY_FULL);
    const uint32_t streaming = search_largest_context(advice->sizer, &changed, RESIDENCY_ANY);
    changed.context = resident;
    if (resident != 0 && begin_suggestion(advice, &changed)) {
        append(advice, "-c %u", resident);
    }
    changed.context = streaming;
    if (streaming > resident && begin_suggestion(advice, &changed)) {
        append(advice, "-c %u (streams weights from disk)", streaming);
    }
}

static void suggest_less_scratch(Advice *advice) {
    const PlanRequest *request = &advice->refused->request;
    PlanRequest changed = *request;
    changed.batch = MIN_BATCH;
    if (begin_suggestion(advice, &changed)) {
        append(advice, "-b %u", changed.batch);
    }
    changed = *request;
    /* A shared engine has threads of its own, which its plans cannot change. */
    while (!request->shares_engine && (changed.threads /= 2) > 0) {
        if (begin_suggestion(advice, &changed)) {
            append(advice, "-t %u", changed.threads);
            break;
        }
    }
}

/* Suggests this context, with a smaller batch and a larger budget if it needs them. */
static void suggest_context_at_any_cost(Advice *advice, uint32_t context) {
    const PlanRequest *request = &advice->refused->request;
    PlanRequest changed = *request;
    changed.context = context;
    if (search_minimum_bytes(advice->sizer, &changed) > advice->most_bytes) {
        changed.batch = (uint32_t)size_min(changed.batch, MIN_BATCH);
    }
    const uint64_t needed = size_round_up(search_minimum_bytes(advice->sizer, &changed), MIB);
    changed.budget_bytes = size_max(changed.budget_bytes, needed);
    if (!begin_suggestion(advice, &changed)) {
        return;
    }
    append(advice, "-c %u", context);
    if (changed.batch != request->batch) {
        append(advice, " -b %u", changed.batch);
    }
    if (changed.budget_bytes != request->budget_bytes) {
        append_budget(advice, needed, true);
    }
    if (context > request->graph->trained_context) {
        append(advice, " (past the trained context, answers get worse)");
    }
}

/* If nothing else was suggested, tries contexts that leave ever less room for an answer. */
static void suggest_fitting_the_prompt(Advice *advice) {
    const PlanRequest *request = &advice->refused->request;
    const uint32_t most = search_context_targets(request).hard;
    for (uint64_t answer = search_answer_tokens(request); answer > 0 && advice->count == 0;
         answer /= 2) {
        suggest_context_at_any_cost(advice,
                                    (uint32_t)size_min(request->prompt_tokens + answer, most));
    }
}

static void refuse_memory(Advice *advice) {
    const Plan *refused = advice->refused;
    const PlanRequest *request = &refused->request;
    append(advice,
           "the model needs at least %s with a context of %u tokens (%s of it for the cache), but "
           "the budget is %s, which is %s short",
           size_format(refused->minimum_bytes).text, refused->context,
           size_format(refused->memory.use.cache).text, size_format(request->budget_bytes).text,
           size_format(refused->minimum_bytes - request->budget_bytes).text);
    if (request->machine_bound_by != NULL && refused->minimum_bytes > advice->most_bytes) {
        append(advice, ". This process can have %s, bound by %s",
               size_format(request->machine_bytes).text, request->machine_bound_by);
    }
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
    suggest_fitting_the_prompt(advice);
    if (advice->count == 0) {
        append(advice, ". Give it more memory, or use a shorter prompt or a smaller model");
    }
}

void refusal_write(const Sizer *sizer, Plan *refused) {
    const PlanRequest *request = &refused->request;
    Advice advice = {.sizer = sizer, .refused = refused, .most_bytes = SIZE_HUGE - 1};
    if (request->machine_bound_by != NULL) {
        const uint64_t drift = size_max(request->machine_bytes / DRIFT_DIVISOR, LEAST_DRIFT_BYTES);
        advice.most_bytes = size_sub(request->machine_bytes, drift);
    }
    const uint32_t limit = search_context_targets(request).limit;
    if (request->prompt_tokens > limit) {
        append(&advice, "the prompt has %u tokens, but the %s holds %u. Shorten the prompt",
               request->prompt_tokens,
               request->context != 0 ? "context" : "model's trained context", limit);
        suggest_fitting_the_prompt(&advice);
    } else {
        refuse_memory(&advice);
    }
}
