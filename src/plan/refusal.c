#include "plan/refusal.h"

#include "base/size.h"
#include "plan/ladder.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

typedef struct advice {
    const sizer *sizes;
    plan *refused;
    uint32_t count;
} advice;

bool cache_type_works(const graph *model, weight_type type) {
    for (const op *step = model->ops; step < model->ops + model->op_count; step++) {
        if (step->kind == OP_ATTENTION &&
            step->attention.head_size % type_find(type)->block_values != 0) {
            return false;
        }
    }
    return true;
}

static PRINTF_LIKE(2) void say(plan *refused, const char *format, ...) {
    const size_t used = strlen(refused->refusal);
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(refused->refusal + used, sizeof refused->refusal - used, format, arguments);
    va_end(arguments);
}

/* If `changed` fits, starts a suggestion for the caller to finish. */
static bool works(advice *list, const plan_request *changed) {
    if (changed->prompt_tokens > ladder_context_limit(changed) ||
        !ladder_climb(list->sizes, changed).fits) {
        return false;
    }
    say(list->refused, "%s", list->count++ == 0 ? ". This would work: " : "; or ");
    return true;
}

static void suggest_budget(advice *list, uint64_t bytes, const char *note) {
    plan_request changed = list->refused->request;
    changed.budget_bytes = size_round_up(bytes, MIB);
    if (changed.budget_bytes != SIZE_HUGE && works(list, &changed)) {
        say(list->refused, "--mem %" PRIu64 "M%s", changed.budget_bytes / MIB, note);
    }
}

static void suggest_cache_type(advice *list) {
    static const struct {
        weight_type type;
        const char *name;
    } types[] = {{TYPE_Q8_0, "q8_0"}, {TYPE_Q4_0, "q4_0"}};
    plan_request changed = list->refused->request;
    for (size_t i = 0; i < COUNT_OF(types); i++) {
        changed.cache = (cache_types){types[i].type, types[i].type};
        const bool possible = cache_type_works(changed.model, types[i].type) &&
                              (!changed.draft || cache_type_works(changed.draft, types[i].type));
        if (possible && works(list, &changed)) {
            say(list->refused, "-ctk %s -ctv %s (changes answers slightly)", types[i].name,
                types[i].name);
            return;
        }
    }
}

static void suggest_smaller_shapes(advice *list) {
    const plan_request *request = &list->refused->request;
    plan_request changed = *request;
    changed.context = list->refused->largest_context;
    if (changed.context != 0 && works(list, &changed)) {
        say(list->refused, "-c %u", changed.context);
    }
    changed = *request;
    changed.batch = LEAST_BATCH;
    if (works(list, &changed)) {
        say(list->refused, "-b %u", changed.batch);
    }
    changed = *request;
    while ((changed.threads /= 2) > 0) {
        if (works(list, &changed)) {
            say(list->refused, "-t %u", changed.threads);
            break;
        }
    }
}

static void refuse_prompt(advice *list) {
    plan_request changed = list->refused->request;
    say(list->refused, "the prompt has %u tokens, but the %s holds %u. Shorten the prompt",
        changed.prompt_tokens, changed.context != 0 ? "context" : "model's trained context",
        ladder_context_limit(&changed));
    const graph *model = changed.model;
    const uint64_t needed = changed.prompt_tokens + size_max(changed.new_tokens, 1);
    changed.context = (uint32_t)size_min(
        needed, model->context_is_hard_limit ? model->trained_context : PLAN_MAX_CONTEXT);
    if (works(list, &changed)) {
        const bool past_training = changed.context > model->trained_context;
        say(list->refused, "-c %u%s", changed.context,
            past_training ? " (past the trained context, answers get worse)" : "");
    }
}

void refusal_write(const sizer *sizes, plan *refused) {
    advice list = {sizes, refused, 0};
    if (refused->request.prompt_tokens > ladder_context_limit(&refused->request)) {
        refuse_prompt(&list);
        return;
    }
    say(refused,
        "the model needs at least %s with a context of %u tokens (%s of it for the cache), but the "
        "budget is %s, which is %s short",
        size_format(refused->minimum_bytes).text, refused->context,
        size_format(refused->memory.use.cache).text,
        size_format(refused->request.budget_bytes).text,
        size_format(refused->minimum_bytes - refused->request.budget_bytes).text);
    const bool streams = refused->streamed_bytes_per_token > 0;
    suggest_budget(&list, refused->minimum_bytes, streams ? " (streams weights from disk)" : "");
    if (streams) {
        suggest_budget(&list, refused->resident_bytes, " (keeps them all in memory)");
    }
    suggest_smaller_shapes(&list);
    suggest_cache_type(&list);
}
