/* Turns a request into the variables that its chat template sees: messages, tools and flags. */
#ifndef SNUG_CHAT_PROMPT_VARIABLES_H
#define SNUG_CHAT_PROMPT_VARIABLES_H

#include "chat/prompt/past_calls.h"
#include "chat/prompt/request.h"

snug_status variables_compose(Composer *composer, const ChatRequest *request,
                              const CallLinks *links, JinjaInput *variables, snug_error *error);

#endif
