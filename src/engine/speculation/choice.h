/* Chooses a plan's drafter, and how many guesses a pass has room for, by expected tokens a second.
 * What the caller has not asked for never makes a plan fail, or shortens its context. */
#ifndef SNUG_ENGINE_SPECULATION_CHOICE_H
#define SNUG_ENGINE_SPECULATION_CHOICE_H

#include "engine/draft_head.h"

typedef enum DrafterKind {
    DRAFTER_NONE,
    DRAFTER_SUFFIX, /* all the others guess from texts and schemas too */
    DRAFTER_COPY,
    DRAFTER_MODEL,
    DRAFTER_HEAD,
    DRAFTER_AUTOMATIC
} DrafterKind;

typedef struct SpeculationChoice {
    DrafterKind asked, kind;
    const DraftHead *head; /* the model's own or `named_head`, whether or not it drafts; or NULL */
    DraftHead named_head;  /* the caller's `draft_model`, if that is a head */
    uint32_t least_guesses, most_guesses;
    bool has_fixed_guesses; /* the caller or a cluster has set `most_guesses` */
    snug_error advice;      /* what would be faster; or empty */
} SpeculationChoice;

/* Checks the options, and adds what the plan must have for them to `plan->inputs`. */
snug_status speculation_prepare(snug_plan *plan, const snug_plan_options *options,
                                snug_error *error);
/* Replaces `plan->plan` and its inputs by ones that speculate further, if that seems to pay. */
snug_status speculation_choose(snug_plan *plan, snug_error *error);
/* Fills in the fields of `plan->info` about drafts. */
void speculation_describe(snug_plan *plan);

#endif
