/* The scheduler, whose entry point is snug_session_step. */
#ifndef SNUG_ENGINE_GENERATION_SCHEDULER_H
#define SNUG_ENGINE_GENERATION_SCHEDULER_H

#include "snug.h"

/* The most tokens that one pass prefills of a prompt that has `prompt_tokens` uncached tokens.
 * `others_decode` says that other jobs are waiting for their next token. */
uint32_t scheduler_chunk_tokens(const snug_session *session, uint32_t prompt_tokens,
                                bool others_decode);

#endif
