/* Renders a request, with the fewest repairs that make its template take it and show what the
 * user, the system and the tools said. */
#ifndef SNUG_CHAT_ADAPT_H
#define SNUG_CHAT_ADAPT_H

#include "chat/request.h"

/* Notes the repairs in `request`. */
snug_status adapt_and_render(ChatRequest *request, Ledger *ledger, JinjaOutput *output,
                             snug_error *error);
/* With the repairs that `request` has, and no others. */
snug_status adapt_render_again(const ChatRequest *request, Ledger *ledger, JinjaOutput *output);

#endif
