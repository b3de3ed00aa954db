/* Changing the file system. Functions that return an int give 0 or an errno value. */
#ifndef SNUG_OS_FS_H
#define SNUG_OS_FS_H

#include "os/file.h"

/* Follows links; 0 if `path` is no file. */
uint64_t fs_file_bytes(const char *path);
bool fs_has_size(const char *path, uint64_t bytes);
/* False if `path` is no link, or its target does not fit. */
bool fs_read_link(const char *path, char *target, size_t capacity);

/* The user's home folder by the system's list of users. */
bool fs_account_home(char *path, size_t capacity);

/* What an unprivileged user may still write to the disk that holds `path`. */
int fs_free_bytes(const char *path, uint64_t *bytes);

/* The first range at or after `from` that was never written. False if the system knows of none. */
bool fs_next_hole(int descriptor, uint64_t from, uint64_t *start, uint64_t *end);

/* Makes every folder that leads to `path`. */
int fs_make_parents(const char *path);

/* Opens for writing, creating the file if need be and keeping what it holds. */
int fs_open(const char *path, int *descriptor);
/* Keeps little unwritten data in the page cache, where a cgroup could not reclaim it. */
int fs_write(int descriptor, uint64_t offset, const void *data, size_t bytes);
int fs_sync(int descriptor);

/* Opens or makes a file to lock, which the owner's group may use too, whatever the umask. */
int fs_open_lock(const char *path, int *descriptor);
/* Takes an exclusive lock that lasts until the file is closed; EWOULDBLOCK if another holds it. */
int fs_try_lock(int descriptor);
/* For the pause before another try. */
void fs_sleep_ms(uint32_t milliseconds);

/* Readers see the old content or the new, never a part. Makes the folders too. */
int fs_replace(const char *path, const void *data, size_t bytes);

/* Replaces whatever is at `path`. */
int fs_link(const char *target, const char *path);
int fs_rename(const char *from, const char *to);
int fs_remove(const char *path);

#endif
