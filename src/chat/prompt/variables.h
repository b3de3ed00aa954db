/* Turns a request into the variables that its chat template sees: messages, tools and flags. */
#ifndef SNUG_CHAT_PROMPT_VARIABLES_H
#define SNUG_CHAT_PROMPT_VARIABLES_H

#include "chat/prompt/compose.h"

JinjaInput variables_compose(Composer *composer);

#endif
