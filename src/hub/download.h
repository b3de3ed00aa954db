/* Brings files into the cache: locked, resumed and checked. */
#ifndef SNUG_HUB_DOWNLOAD_H
#define SNUG_HUB_DOWNLOAD_H

#include "hub/repository.h"

/* Completes the snapshot with every file that has `role`. `progress` may be NULL. */
snug_status download_files(repository *source, file_role role, const snug_progress *progress,
                           snug_error *error);

#endif
