/* What the engine needs of a turn. */
#ifndef SNUG_CHAT_TURN_H
#define SNUG_CHAT_TURN_H

#include "chat/reply.h"

/* NULL for a turn that is `prompt_only`. */
Reply *turn_reply(snug_turn *turn);
/* Its prompt's tokens before the last question, or 0. */
size_t turn_opening_count(const snug_turn *turn);

#endif
