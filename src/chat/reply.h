/* A model's answer as it is generated: holds it to a schema or to the tools that were offered, and
 * splits it into reasoning, content and tool calls. */
#ifndef SNUG_CHAT_REPLY_H
#define SNUG_CHAT_REPLY_H

#include "base/utf8.h"
#include "base/value.h"
#include "tokenizer/tokenizer.h"

/* What is the same for all of a model's answers. Read-only, so threads may share it. */
typedef struct ReplyFormat ReplyFormat;
typedef struct Reply Reply;

/* `template_text` tells the syntax of reasoning and of calls; it is NULL where there is no
 * template. Borrows `tokenizer` and `special`. */
snug_status reply_format_create(Ledger *ledger, const Tokenizer *tokenizer,
                                const SpecialTokens *special, const char *template_text,
                                ReplyFormat **created, snug_error *error);
/* Accepts NULL. */
void reply_format_free(ReplyFormat *format);

typedef struct ReplyRequest {
    const Value *body;  /* read for tools, tool_choice, parallel_tool_calls and response_format */
    const char *prompt; /* as rendered: it may have opened the reasoning */
    size_t prompt_length;
    TextView begun; /* what the prompt has of the answer already */
} ReplyRequest;

/* Borrows only `format`. What it keeps is on `kept`, and it never allocates again. A request that
 * cannot be honoured is SNUG_BAD_USAGE. */
snug_status reply_create(Ledger *kept, Ledger *scratch, const ReplyFormat *format,
                         const ReplyRequest *request, Reply **created, snug_error *error);
/* Accepts NULL. */
void reply_free(Reply *answer);
void reply_restart(Reply *answer);

/* Whether any token is ruled out at this point. */
bool reply_is_constrained(const Reply *answer);
/* Sets the logits of tokens that may not come next to -infinity, end tokens included. */
void reply_mask(Reply *answer, float *logits, uint32_t count);

/* Valid until the next call. */
typedef struct ReplyParts {
    const snug_part *items;
    size_t count;
    bool ended; /* this token ends the answer */
} ReplyParts;

/* Takes every new token, end tokens too. */
ReplyParts reply_push(Reply *answer, int32_t token);
/* Releases what is still held back. */
ReplyParts reply_finish(Reply *answer);

#endif
