/* Follows a model's reply as it is generated. Constrained decoding holds it to a JSON schema or to
 * the offered tools, and a parser splits it into deltas of reasoning, content and tool calls. */
#ifndef SNUG_CHAT_REPLY_H
#define SNUG_CHAT_REPLY_H

#include "base/utf8.h"
#include "base/value.h"
#include "tokenizer/tokenizer.h"

/* What all replies of one model share. It is read-only, so threads may share it. */
typedef struct ReplyFormat ReplyFormat;
typedef struct Reply Reply;

/* The syntax of reasoning and tool calls is detected from `template_text`, which is NULL if there
 * is no chat template. Borrows `tokenizer` and `special`. Free `*created` after a failure too. */
snug_status reply_format_create(Ledger *ledger, const Tokenizer *tokenizer,
                                const SpecialTokens *special, const char *template_text,
                                ReplyFormat **created, snug_error *error);
void reply_format_free(ReplyFormat *format);

typedef struct ReplyRequest {
    const Value *body;  /* read for tools, tool_choice, parallel_tool_calls and response_format */
    const char *prompt; /* the rendered prompt, which may have opened the reasoning */
    size_t prompt_length;
    TextView prefix; /* the start of the reply, if the prompt already has it */
} ReplyRequest;

/* Borrows only `format`. Allocates what it keeps on `kept`, and never allocates afterwards. A
 * request that cannot be honoured is SNUG_BAD_USAGE. Free `*created` after a failure too. */
snug_status reply_create(Ledger *kept, Ledger *scratch, const ReplyFormat *format,
                         const ReplyRequest *request, Reply **created, snug_error *error);
void reply_free(Reply *reply);
void reply_restart(Reply *reply);

/* Whether the request has tools or a response_format, without which reply_mask does nothing. */
bool reply_is_constrained(const Reply *reply);
/* Sets the logits of tokens that may not come next to -infinity, end tokens included. */
void reply_mask(Reply *reply, float *logits, uint32_t count);

/* Lookahead for speculative decoding. `guesses` are tokens after those pushed so far. These calls
 * leave the reply as it is, and return at once if it is not constrained. */

/* How many leading guesses may come next, in this order. */
uint32_t reply_check_guesses(Reply *reply, const int32_t *guesses, uint32_t count);
/* reply_mask for the token after `guesses`, which must all be allowed. */
void reply_mask_after(Reply *reply, const int32_t *guesses, uint32_t guess_count, float *logits,
                      uint32_t count);
/* Appends to `guesses[count..]` up to `most` tokens that the schema forces or all but forces after
 * `guesses[0..count)`, and returns their number. */
uint32_t reply_guess_forced(Reply *reply, int32_t *guesses, uint32_t count, uint32_t most);

/* Streaming deltas, valid until the next call on the reply. */
typedef struct ReplyParts {
    const snug_part *items;
    size_t count;
    bool ended; /* this token ends the answer */
} ReplyParts;

/* Parses one generated token, and returns its deltas. Pass end tokens too. */
ReplyParts reply_push(Reply *reply, int32_t token);
/* Ends a reply that was cut short, and returns the deltas that were held back. */
ReplyParts reply_finish(Reply *reply);

/* The parser of the turn's reply, or NULL if the turn is `prompt_only`. */
Reply *turn_reply(snug_turn *turn);
/* The number of prompt tokens before the user's last message, or 0 if unknown. */
size_t turn_opening_count(const snug_turn *turn);

#endif
