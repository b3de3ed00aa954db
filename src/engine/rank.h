/* One rank's side of planning: what it offers, and its plan for a share of the layers. */
#ifndef SNUG_ENGINE_RANK_H
#define SNUG_ENGINE_RANK_H

#include "cluster/protocol.h"
#include "engine/planning.h"

/* For a plan that plan_prepare has made. */
RankTerms rank_terms_of(const snug_plan *plan, const snug_plan_options *options);
/* Borrows `terms`. */
void rank_terms_apply(const RankTerms *terms, snug_plan_options *options);

/* Both put a failure into the answer. */
void rank_survey(const snug_plan *plan, bool reads_all, RankAnswer *answer);
void rank_plan(snug_plan *plan, RankShare share, RankAnswer *answer);

#endif
