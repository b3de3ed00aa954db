/* Hashes all that decides the bits of a KV cache's page other than its tokens and their owner, so
 * that the prompt cache never gives a page to another model or to other arithmetic. */
#ifndef SNUG_ENGINE_PROMPT_IDENTITY_H
#define SNUG_ENGINE_PROMPT_IDENTITY_H

#include "base/hash.h"
#include "engine/model.h"
#include "plan/plan.h"

/* Call it before the weights are loaded. If the files change in between, the pages then go under an
 * identity that no later process has. `files` are the model's and those of a drafting head. */
snug_status prompt_identity_take(const snug_model *model, const Checkpoint *files, const Plan *plan,
                                 HashDigest *identity, snug_error *error);

#endif
