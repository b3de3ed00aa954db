/* Models that Ollama has already downloaded. Its store is only read. */
#ifndef SNUG_HUB_OLLAMA_H
#define SNUG_HUB_OLLAMA_H

#include "base/file.h"
#include "hub/name.h"

/* `name` is [[host/]user/]model[:tag]. If no store has it, the status is SNUG_OK,
 * `location->folder` is NULL, and `other_tags` lists the tags that the model does have. */
snug_status ollama_locate(Ledger *ledger, const char *name, Location *location,
                          LongText *other_tags, snug_error *error);

#endif
