/* Downloads files into the cache. Each download takes a lock, can resume, and has its hash checked.
 */
#ifndef SNUG_HUB_DOWNLOAD_H
#define SNUG_HUB_DOWNLOAD_H

#include "hub/repository.h"

/* Sets the CopyState of every file that has `role`. If it `verifies`, it checks hashes as well as
 * sizes. */
snug_status download_survey(Repository *repository, FileRole role, bool verifies,
                            snug_error *error);
/* After download_survey: the bytes still to download for the files that have `role`. */
uint64_t download_missing_bytes(const Repository *repository, FileRole role);
/* After download_survey: downloads the missing and damaged files that have `role`. */
snug_status download_files(Repository *repository, FileRole role, snug_error *error);

#endif
