/* Brings files into the cache: locked, resumed and checked. */
#ifndef SNUG_HUB_DOWNLOAD_H
#define SNUG_HUB_DOWNLOAD_H

#include "hub/repository.h"

/* Notes the state of every file that has `role`: by its hash if it `verifies`, else by its size. */
snug_status download_survey(Repository *repository, FileRole role, bool verifies,
                            snug_error *error);
/* After a survey: how much of those files has yet to arrive. */
uint64_t download_missing_bytes(const Repository *repository, FileRole role);
/* After a survey: completes the snapshot with them. */
snug_status download_files(Repository *repository, FileRole role, snug_error *error);

#endif
