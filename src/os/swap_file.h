/* A private file that stands in for memory. A function that returns an int gives 0 or an errno
 * value. */
#ifndef SNUG_OS_SWAP_FILE_H
#define SNUG_OS_SWAP_FILE_H

#include "os/file.h"

/* Whether this process may create files in a folder that exists. */
int os_swap_check_folder(const char *folder);
/* Opens a file in `folder` that has no name and cannot be given one. Only its owner may read it. */
int os_swap_open(const char *folder, OsFile *file);
/* Makes reads and writes bypass the page cache, or use it again. Not every file system can. */
int os_swap_set_direct(OsFile file, bool is_direct);
/* Lengthens or shortens a file of `old_bytes`. Where the file system can, it sets the space aside,
 * so that no later write finds the disk full. */
int os_swap_resize(OsFile file, uint64_t old_bytes, uint64_t new_bytes);

typedef struct OsDiskSpace {
    uint64_t total_bytes, free_bytes; /* the latter is what an unprivileged user may write */
} OsDiskSpace;

/* Returns false if the file system does not tell. */
bool os_swap_disk_space(OsFile file, OsDiskSpace *space);

#endif
