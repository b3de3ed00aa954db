/* What the engine reads from a snug_turn: one request's prompt, and the parser of its reply. */
#ifndef SNUG_CHAT_TURN_H
#define SNUG_CHAT_TURN_H

#include "chat/reply.h"

/* NULL for a turn that is `prompt_only`. */
Reply *turn_reply(snug_turn *turn);
/* The number of prompt tokens before the user's last message, or 0 if unknown. */
size_t turn_opening_count(const snug_turn *turn);

#endif
