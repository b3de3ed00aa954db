/* A request's answers in OpenAI's shapes, written from their logs as the client takes them. These
 * take its first choice. */
#ifndef SNUG_SERVER_DIALECTS_COMPLETION_H
#define SNUG_SERVER_DIALECTS_COMPLETION_H

#include "server/exchange.h"

/* Why one of its choices failed, or NULL. */
const Rejection *completion_failure(const Exchange *first);
/* Whether the response can begin: it has failed or finished, or it is streamed and has text. */
bool completion_is_ready(const Exchange *first);
/* Whether a stream has more to write. */
bool completion_has_news(const Exchange *first);
bool completion_has_ended(const Exchange *first);

/* Returns how many bytes it wrote: 0 if the response has ended, or if a stream has no news. */
size_t completion_write(const ServedModel *served, Exchange *first, char *out, size_t capacity);
/* Of a response that is not streamed. */
uint64_t completion_length(const ServedModel *served, const Exchange *first);

typedef struct Usage {
    size_t prompt_tokens, cached_tokens, new_tokens;
} Usage;

/* Of the choices that have finished. A prompt counts once, however many answers it has. */
Usage completion_usage(const Exchange *first);

#endif
