/* The arguments of a call in a request's history, as an object. */
#ifndef SNUG_CHAT_ARGUMENTS_H
#define SNUG_CHAT_ARGUMENTS_H

#include "base/arena.h"
#include "base/value.h"

/* `given` may be NULL. JSON that was cut short is closed, and anything else that is no object
 * becomes the member "arguments" of one; both set `is_mended`. NULL if memory runs out. */
const Value *arguments_read(Arena *arena, const Value *given, bool *is_mended);

#endif
