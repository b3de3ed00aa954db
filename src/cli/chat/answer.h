/* Generates one answer of `snug chat`, and shows it as it is decoded. */
#ifndef SNUG_CLI_CHAT_ANSWER_H
#define SNUG_CLI_CHAT_ANSWER_H

#include "cli/chat/chat.h"

/* Fills in the answer and the window of `exchange`, which comes after `earlier_turns` turns. */
snug_status answer_generate(Chat *chat, size_t earlier_turns, Exchange *exchange,
                            snug_error *error);

#endif
