/* A long conversation without its repetitions. Some templates take quadratic time, so what they
 * refuse or leave out is found on this. */
#ifndef SNUG_CHAT_DIGEST_H
#define SNUG_CHAT_DIGEST_H

#include "chat/past_calls.h"

/* Keeps both ends, and one of each way in which a kind of message follows another. A short
 * conversation is its own digest. NULL if memory runs out. */
const Value *digest_messages(Arena *arena, const Value *messages, const CallLinks *links);

#endif
