/* Read-only files and folders. This module opens local ones, and hub/ opens remote ones. */
#ifndef SNUG_BASE_FILE_H
#define SNUG_BASE_FILE_H

#include "base/buffer.h"
#include "os/file.h"

typedef struct File File;
struct File {
    const char *path; /* for a remote file, a name for messages */
    uint64_t size;
    OsFile handle;       /* OS_NO_FILE unless the file is local */
    int64_t modified_ns; /* the modification time at opening, or at the last file_accept_changes */
    /* Reads exactly `bytes`, which lie inside the file. */
    snug_status (*read)(File *file, uint64_t offset, void *out, size_t bytes, snug_error *error);
    void (*close)(File *file);
};

/* Whether the file is on this machine's disk, and not on the hub or held in memory. */
static inline bool file_is_local(const File *file) {
    return os_file_is_open(file->handle);
}

/* Opens a regular file. A file that is missing or unreadable gives SNUG_BAD_MODEL. */
snug_status file_open(Ledger *ledger, const char *path, File **opened, snug_error *error);
/* Sets the error for a path whose opening failed with the errno value `code`. */
snug_status file_explain_open(const char *path, int code, snug_error *error);
/* A range past the end is SNUG_BAD_MODEL ("cut off"); a failing disk is SNUG_FAILED. */
snug_status file_read(File *file, uint64_t offset, void *out, size_t bytes, snug_error *error);
/* Gives SNUG_FAILED if a local file was shortened or rewritten since it was opened. */
snug_status file_check_unchanged(const File *file, snug_error *error);
/* Makes file_check_unchanged accept the local file's current modification time. */
void file_accept_changes(File *file);
/* Sets the error for a failed read. `code` is its errno value, or 0 for a short read. */
snug_status file_explain_read(const File *file, int code, snug_error *error);
/* Accepts NULL. */
void file_close(File *file);

typedef struct Folder Folder;
struct Folder {
    const char *path;
    /* `name` is relative. An absent file gives SNUG_OK and NULL; a dangling link is an error. */
    snug_status (*open)(Folder *folder, const char *name, File **opened, snug_error *error);
    /* Appends the name of each entry, NUL-terminated, in no order. */
    snug_status (*list)(Folder *folder, Buffer *names, snug_error *error);
    void (*close)(Folder *folder);
};

snug_status folder_open(Ledger *ledger, const char *path, Folder **opened, snug_error *error);
/* Accepts NULL. */
void folder_close(Folder *folder);

/* Where a checkpoint is: one file of a folder, or the whole folder if `file_name` is empty. */
typedef struct Location {
    Folder *folder;
    char file_name[512];
} Location;

snug_status location_open(Ledger *ledger, const char *path, Location *location, snug_error *error);

/* Gives SNUG_NO_FIT if `folder` is on tmpfs and writing `bytes` there would leave too little memory
 * to work in. Such a write would not fail at a cgroup's limit: the process would be killed. */
snug_status tmpfs_check_room(const char *folder, uint64_t bytes, snug_error *error);

#endif
