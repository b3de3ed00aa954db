/* A request as its template sees it. */
#ifndef SNUG_CHAT_VARIABLES_H
#define SNUG_CHAT_VARIABLES_H

#include "chat/past_calls.h"
#include "chat/request.h"

snug_status variables_compose(Composer *composer, const ChatRequest *request,
                              const CallLinks *links, JinjaInput *variables, snug_error *error);

#endif
