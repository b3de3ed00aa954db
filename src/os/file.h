/* Reading files. Functions that can fail return an errno value. */
#ifndef SNUG_OS_FILE_H
#define SNUG_OS_FILE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Direct reads need their offset, length and address to be multiples of this. */
#define OS_DIRECT_ALIGNMENT 4096

typedef enum OsPathKind {
    OS_PATH_ABSENT,
    OS_PATH_DANGLING_LINK,
    OS_PATH_FILE,
    OS_PATH_FOLDER,
    OS_PATH_OTHER /* a pipe or a device, or something that we may not look at */
} OsPathKind;

OsPathKind os_path_kind_of(const char *path);

typedef struct OsFileId {
    uint64_t device, inode;
} OsFileId;

/* False unless the path leads to a regular file. */
bool os_path_find_file(const char *path, OsFileId *id);

typedef struct OsFileFacts {
    OsFileId id;
    uint64_t size;
    int64_t modified_ns;
    int64_t changed_ns; /* also moves with its name and mode, and no program can set it back */
    uint64_t links;
    bool regular;
} OsFileFacts;

int os_file_open(const char *path, int *descriptor);
/* For a pipe or a device, which is read once from its start. Waits for a pipe's writer. */
int os_stream_open(const char *path, int *descriptor);
/* Reads until it has `capacity` bytes or the stream ends. A signal gives EINTR. */
int os_stream_read(int descriptor, void *out, size_t capacity, size_t *got);
/* Opens the same file again, for reads that bypass the page cache. Not every file system can. */
int os_file_reopen_direct(int descriptor, int *direct);
void os_file_close(int descriptor);
int os_file_describe(int descriptor, OsFileFacts *facts);

/* Reads up to `capacity` bytes, and stops once it has `needed` or the file ends. */
int os_file_read(int descriptor, uint64_t offset, void *out, size_t needed, size_t capacity,
                 size_t *got);

typedef enum OsFileAdvice {
    OS_ADVICE_NO_READAHEAD, /* for the whole descriptor */
    OS_ADVICE_NEEDED_SOON,
    OS_ADVICE_DROP_CACHE
} OsFileAdvice;

void os_file_advise(int descriptor, uint64_t offset, uint64_t bytes, OsFileAdvice advice);

/* Stops early where `visit` returns false. */
int os_folder_list(const char *path, bool (*visit)(void *user, const char *name), void *user);

#endif
