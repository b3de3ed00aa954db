/* Settings that change the arithmetic in ways that we do not implement. None is ever ignored. */
#ifndef SNUG_MODEL_CONFIG_UNSUPPORTED_H
#define SNUG_MODEL_CONFIG_UNSUPPORTED_H

#include "model/config/settings.h"

/* Refuses `item` unless it is NULL or equals `neutral`. False is 0, and a list is its length. */
void unsupported_unless(SettingsReader *reader, const Value *item, double neutral);

/* In config.json, refuses the known such keys, but for the architecture's `own_keys`. In GGUF,
 * refuses every key of the architecture that is set and was not read, so call it once the design is
 * read. */
void unsupported_check(SettingsReader *reader, const char *own_keys);

#endif
