/* Learns a template's habits from small conversations. */
#ifndef SNUG_CHAT_PROBE_H
#define SNUG_CHAT_PROBE_H

#include "chat/format.h"

/* Sets the variant's flags. */
void probe_template(const snug_chat *chat, ChatVariant *variant);

#endif
