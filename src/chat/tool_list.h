/* A request's tools as its template sees them. */
#ifndef SNUG_CHAT_TOOL_LIST_H
#define SNUG_CHAT_TOOL_LIST_H

#include "chat/compose.h"

/* `tools` is NULL if there are none. The repairs change only what the prompt shows: calls are still
 * held to the request's own schemas. */
JinjaInput tool_list_compose(Composer *composer, const Value *tools);

#endif
