/* A folder whose uncached files are read from the hub by range requests. */
#ifndef SNUG_HUB_REMOTE_H
#define SNUG_HUB_REMOTE_H

#include "hub/repository.h"

/* Opens a folder of the files that were chosen from the listing. If this succeeds with
 * `takes_over`, closing the folder frees `repository`. */
snug_status remote_open(Repository *repository, bool takes_over, Location *location,
                        snug_error *error);

#endif
