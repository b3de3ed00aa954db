/* Files and folders. A function that returns an int gives 0 or an errno value. */
#ifndef SNUG_OS_FILE_H
#define SNUG_OS_FILE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The longest path, with its NUL. */
#define OS_PATH_BYTES 4096
/* Direct reads need their offset, length and address to be multiples of this. */
#define OS_DIRECT_ALIGNMENT 4096

/* An open file, pipe or device. Only os/ looks inside. A zeroed handle is not OS_NO_FILE. */
typedef struct OsFile {
    int native;
} OsFile;

#define OS_NO_FILE ((OsFile){-1})

static inline bool os_file_is_open(OsFile file) {
    return file.native != OS_NO_FILE.native;
}

/* The identity of a file, which all its names and handles share. */
typedef struct OsFileId {
    uint64_t device, inode;
} OsFileId;

static inline bool os_file_id_equals(OsFileId a, OsFileId b) {
    return a.device == b.device && a.inode == b.inode;
}

typedef struct OsFileInfo {
    OsFileId id;
    uint64_t size;
    int64_t modified_ns;
    int64_t changed_ns; /* also advances on a rename or chmod, and no program can set it back */
    uint64_t links;
    unsigned permissions; /* the nine rwx bits */
    bool is_regular, is_folder, is_device;
} OsFileInfo;

/* ---- Open files. A failed open leaves OS_NO_FILE in `file`. ---- */

/* Opens for reading, and never waits, even on a pipe. */
int os_file_open(const char *path, OsFile *file);
/* Opens for reading and writing. The file is created if it is absent, and is not truncated. */
int os_file_open_writable(const char *path, OsFile *file);
/* Like os_file_open_writable, but only its owner may use a file that this creates. */
int os_file_open_private(const char *path, OsFile *file);
/* Opens the same file again, for reads that bypass the page cache. Not every file system can. */
int os_file_reopen_direct(OsFile file, OsFile *direct);
/* Accepts OS_NO_FILE. The result needs checking only if the file was written to. */
int os_file_close(OsFile file);
int os_file_describe(OsFile file, OsFileInfo *facts);

/* Reads up to `capacity` bytes, and stops once it has `needed` bytes or the file ends. */
int os_file_read(OsFile file, uint64_t offset, void *out, size_t needed, size_t capacity,
                 size_t *got);
/* Writes every byte, and flushes as it goes, since a cgroup cannot reclaim dirty pages. */
int os_file_write(OsFile file, uint64_t offset, const void *data, size_t bytes);
int os_file_sync(OsFile file);

typedef enum OsFileAdvice {
    OS_ADVICE_NO_READAHEAD, /* applies to the whole handle, whatever the range */
    OS_ADVICE_NEEDED_SOON,
    OS_ADVICE_DROP_CACHE
} OsFileAdvice;

void os_file_advise(OsFile file, uint64_t offset, uint64_t bytes, OsFileAdvice advice);

/* Finds the first range at or after `from` that was never written. False if none is known. */
bool os_file_next_hole(OsFile file, uint64_t from, uint64_t *start, uint64_t *end);

/* Opens or creates a lock file, which the owner's group may use too, whatever the umask. */
int os_file_open_lock(const char *path, OsFile *file);
/* Takes an exclusive lock until the file is closed. EWOULDBLOCK means that the lock is taken. */
int os_file_try_lock(OsFile file);

/* Whether any program has a file open for writing for which `matches` returns true. Programs of
 * other users, containers and machines are not seen. */
bool os_find_written_file(bool (*matches)(void *user, OsFileId id), void *user);

/* ---- Streams: pipes, devices and files that are read or written once, in order ---- */

/* Opens for reading. On a pipe, this waits for a writer. */
int os_stream_open(const char *path, OsFile *file);
/* Opens an existing path for writing, and truncates it. On a pipe, this waits for a reader. */
int os_stream_open_output(const char *path, OsFile *file);
/* Reads until it has `capacity` bytes or the stream ends. A signal gives EINTR. */
int os_stream_read(OsFile file, void *out, size_t capacity, size_t *got);
/* Writes every byte. A signal gives EINTR, even after os_interrupt_resume_calls. */
int os_stream_write(OsFile file, const void *data, size_t bytes);

/* ---- Paths ---- */

typedef enum OsPathKind {
    OS_PATH_ABSENT,
    OS_PATH_DANGLING_LINK,
    OS_PATH_FILE,
    OS_PATH_FOLDER,
    OS_PATH_OTHER /* a pipe, a device, or a path that this process may not look at */
} OsPathKind;

OsPathKind os_path_kind_of(const char *path);
int os_path_describe(const char *path, bool follow_links, OsFileInfo *facts);
/* False unless `path` leads to a regular file. This never waits for a network file server. */
bool os_path_find_file(const char *path, OsFileId *id);
/* The size of the regular file that `path` leads to, or 0 if there is none. */
uint64_t os_path_file_bytes(const char *path);

/* Makes the path of something that exists absolute, and free of links. */
int os_path_resolve(const char *path, char resolved[OS_PATH_BYTES]);
/* False if `path` is not a symbolic link, or its target does not fit. */
bool os_path_read_link(const char *path, char *target, size_t capacity);
/* Copies a path, with the user's home folder for a leading ~. False if that folder is unknown or
 * the result is too long. */
bool os_path_expand_home(const char *path, char expanded[OS_PATH_BYTES]);
/* The bytes that an unprivileged user may still write to the disk that holds `path`. */
int os_path_free_bytes(const char *path, uint64_t *bytes);

/* Creates every folder that leads to `path`. */
int os_path_make_parents(const char *path);
/* Creates a folder that only its owner may use, and those that lead to it, unless it exists. */
int os_path_make_private_folder(const char *path);
/* Sets the time of modification, and follows no link. */
int os_path_set_modified(const char *path, int64_t modified_ns);
/* Writes a whole file atomically, and creates its folders. */
int os_path_write_file(const char *path, const void *data, size_t bytes);
/* Makes `path` a symbolic link to `target`, in place of whatever is there. */
int os_path_link(const char *target, const char *path);
int os_path_rename(const char *from, const char *to);
/* Removes a file, a link or an empty folder. */
int os_path_remove(const char *path);

/* Calls `visit` for each entry but "." and "..", until `visit` returns false. */
int os_folder_list(const char *path, bool (*visit)(void *user, const char *name), void *user);

#endif
