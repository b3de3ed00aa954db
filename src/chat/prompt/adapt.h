/* Renders a request with its chat template. Applies the fewest repairs that make the template
 * accept the request and show what the user, the system and the tools said. */
#ifndef SNUG_CHAT_PROMPT_ADAPT_H
#define SNUG_CHAT_PROMPT_ADAPT_H

#include "chat/prompt/request.h"

/* Stores the chosen repairs in `request`. */
snug_status adapt_and_render(ChatRequest *request, Ledger *ledger, JinjaOutput *output,
                             snug_error *error);
/* Renders with the repairs that `request` already has, without a search. False on failure. */
bool adapt_render_again(const ChatRequest *request, Ledger *ledger, JinjaOutput *output);

#endif
