/* What --logits may be written over. */
#ifndef SNUG_CLI_LOGITS_TARGET_H
#define SNUG_CLI_LOGITS_TARGET_H

#include "cli/cli.h"

/* Whether `path` leads to the file or pipe that `descriptor` has open. A device does not count. */
bool logits_target_is_stream(const char *path, int descriptor);
/* Refuses an input of this run, and a file of any checkpoint. Earlier logits pass under any name.
 */
snug_status logits_target_check(Cli *cli, const char *path);

#endif
