/* Which files are open for writing. It only looks: a lease would tell more, but makes a writer
 * wait, or fail if it opens without blocking. */
#ifndef SNUG_OS_WRITERS_H
#define SNUG_OS_WRITERS_H

#include "os/file.h"

/* Whether `is_wanted` holds for a file that a program has open for writing. Programs of other
 * users, containers and machines are not seen. */
bool os_find_written_file(bool (*is_wanted)(void *user, OsFileId id), void *user);

#endif
