/* A model's answer as it is generated: holds it to a schema or to the tools that were offered, and
 * splits it into reasoning, content and tool calls. */
#ifndef SNUG_CHAT_REPLY_H
#define SNUG_CHAT_REPLY_H

#include "base/utf8.h"
#include "base/value.h"
#include "tokenizer/tokenizer.h"

/* What is the same for all of a model's answers. Read-only, so threads may share it. */
typedef struct reply_format reply_format;
typedef struct reply reply;

/* `template_text` tells the syntax of reasoning and of calls; it is NULL where there is no
 * template. Borrows `vocabulary` and `special`. */
snug_status reply_format_create(ledger *book, const tokenizer *vocabulary,
                                const special_tokens *special, const char *template_text,
                                reply_format **created, snug_error *error);
/* Accepts NULL. */
void reply_format_free(reply_format *format);

typedef struct reply_request {
    const value *body;  /* read for tools, tool_choice, parallel_tool_calls and response_format */
    const char *prompt; /* as rendered: it may have opened the reasoning */
    size_t prompt_length;
    text_view begun; /* what the prompt has of the answer already */
} reply_request;

/* Borrows only `format`. What it keeps is on `kept`, and it never allocates again. A request that
 * cannot be honoured is SNUG_BAD_USAGE. */
snug_status reply_create(ledger *kept, ledger *scratch, const reply_format *format,
                         const reply_request *request, reply **created, snug_error *error);
/* Accepts NULL. */
void reply_free(reply *answer);
void reply_restart(reply *answer);

/* Whether any token is ruled out at this point. */
bool reply_is_constrained(const reply *answer);
/* Sets the logits of tokens that may not come next to -infinity, end tokens included. */
void reply_mask(reply *answer, float *logits, uint32_t count);

/* Valid until the next call. */
typedef struct reply_parts {
    const snug_part *items;
    size_t count;
    bool ended; /* this token ends the answer */
} reply_parts;

/* Takes every new token, end tokens too. */
reply_parts reply_push(reply *answer, int32_t token);
/* Releases what is still held back. */
reply_parts reply_finish(reply *answer);

#endif
