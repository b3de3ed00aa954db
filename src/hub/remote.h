/* A folder whose uncached files are read from the hub by range requests. */
#ifndef SNUG_HUB_REMOTE_H
#define SNUG_HUB_REMOTE_H

#include "hub/repository.h"

/* Shows the files that were chosen from the listing. With `takes_over`, success makes `repository`
 * the folder's to free. */
snug_status remote_open(Repository *repository, bool takes_over, Location *found,
                        snug_error *error);

#endif
