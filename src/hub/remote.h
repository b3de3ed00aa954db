/* A folder whose uncached files are read from the hub by range requests. */
#ifndef SNUG_HUB_REMOTE_H
#define SNUG_HUB_REMOTE_H

#include "hub/repository.h"

/* Shows the files that were chosen from the listing. Takes over `source` if it succeeds. */
snug_status remote_open(repository *source, location *found, snug_error *error);

#endif
