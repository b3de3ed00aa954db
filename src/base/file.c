#include "base/file.h"

#include "base/size.h"
#include "os/limits.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

/* Writing to tmpfs also takes the writer's buffers, and the kernel's index of the file's pages. */
#define TMPFS_WORKING_BYTES (24 * MIB)
#define TMPFS_INDEX_DIVISOR 256

typedef struct LocalFile {
    File base;
    char path[];
} LocalFile;

typedef struct LocalFolder {
    Folder base;
    Ledger *ledger;
    char path[];
} LocalFolder;

snug_status file_explain_read(const File *file, int code, snug_error *error) {
    TRY(file_check_unchanged(file, error));
    return FAIL(error, SNUG_FAILED, "cannot read %s: %s. Check the disk, then try again",
                file->path, strerror(code != 0 ? code : EIO));
}

static snug_status read_local(File *file, uint64_t offset, void *out, size_t bytes,
                              snug_error *error) {
    size_t got;
    const int code = os_file_read(file->handle, offset, out, bytes, bytes, &got);
    return code == 0 && got == bytes ? SNUG_OK : file_explain_read(file, code, error);
}

static void close_local(File *file) {
    os_file_close(file->handle);
    ledger_free(file);
}

snug_status file_explain_open(const char *path, int code, snug_error *error) {
    if (os_path_kind_of(path) == OS_PATH_DANGLING_LINK) {
        return FAIL(
            error, SNUG_BAD_MODEL,
            "%s is a link to a file that is missing. Restore that, or download the model again",
            path);
    }
    if (code == EMFILE || code == ENFILE) {
        return FAIL(error, SNUG_FAILED, "cannot open %s: too many open files. Raise ulimit -n",
                    path);
    }
    return FAIL(error, code == EIO ? SNUG_FAILED : SNUG_BAD_MODEL,
                "cannot open %s: %s. Check the path and its permissions", path, strerror(code));
}

snug_status file_open(Ledger *ledger, const char *path, File **opened, snug_error *error) {
    *opened = NULL;
    OsFile handle;
    const int code = os_file_open(path, &handle);
    if (code != 0) {
        return file_explain_open(path, code, error);
    }
    OsFileInfo facts;
    if (os_file_describe(handle, &facts) != 0 || !facts.is_regular) {
        os_file_close(handle);
        return FAIL(error, SNUG_BAD_MODEL,
                    "%s is not a regular file. It is read in place, so save it to disk first",
                    path);
    }
    const size_t path_bytes = strlen(path) + 1;
    LocalFile *local = ledger_alloc(ledger, sizeof *local + path_bytes);
    if (local == NULL) {
        os_file_close(handle);
        return FAIL_MEMORY(ledger, "the checkpoint's files", error);
    }
    memcpy(local->path, path, path_bytes);
    local->base =
        (File){local->path, facts.size, handle, facts.modified_ns, read_local, close_local};
    *opened = &local->base;
    return SNUG_OK;
}

snug_status file_read(File *file, uint64_t offset, void *out, size_t bytes, snug_error *error) {
    if (size_add(offset, bytes) > file->size) {
        return FAIL_CORRUPT(error,
                            "%s is cut off: it has %" PRIu64 " bytes, but needs at least %" PRIu64
                            ". Download it again",
                            file->path, file->size, size_add(offset, bytes));
    }
    return bytes == 0 ? SNUG_OK : file->read(file, offset, out, bytes, error);
}

snug_status file_check_unchanged(const File *file, snug_error *error) {
    OsFileInfo now;
    if (!file_is_local(file) || os_file_describe(file->handle, &now) != 0) {
        return SNUG_OK;
    }
    if (now.size < file->size) {
        return FAIL(error, SNUG_FAILED,
                    "%s shrank from %" PRIu64 " to %" PRIu64
                    " bytes while in use. Restore the file and start again",
                    file->path, file->size, now.size);
    }
    if (now.modified_ns != file->modified_ns) {
        return FAIL(error, SNUG_FAILED,
                    "%s was changed while in use. Start again once it is completely written",
                    file->path);
    }
    return SNUG_OK;
}

void file_accept_changes(File *file) {
    OsFileInfo now;
    if (os_file_describe(file->handle, &now) == 0) {
        file->modified_ns = now.modified_ns;
    }
}

void file_close(File *file) {
    if (file != NULL) {
        file->close(file);
    }
}

static snug_status open_in_folder(Folder *folder, const char *name, File **opened,
                                  snug_error *error) {
    *opened = NULL;
    char path[OS_PATH_BYTES];
    const int length = snprintf(path, sizeof path, "%s/%s", folder->path, name);
    if (length < 0 || (size_t)length >= sizeof path || os_path_kind_of(path) == OS_PATH_ABSENT) {
        return SNUG_OK;
    }
    return file_open(((LocalFolder *)folder)->ledger, path, opened, error);
}

typedef struct NameList {
    Buffer *names;
    bool complete;
} NameList;

static bool add_name(void *user, const char *name) {
    NameList *list = user;
    list->complete = buffer_append(list->names, name, strlen(name) + 1);
    return list->complete;
}

static snug_status list_folder(Folder *folder, Buffer *names, snug_error *error) {
    NameList list = {names, true};
    const int code = os_folder_list(folder->path, add_name, &list);
    if (code != 0) {
        return file_explain_open(folder->path, code, error);
    }
    return list.complete ? SNUG_OK : FAIL_MEMORY(names->ledger, "a folder's listing", error);
}

static void close_folder(Folder *folder) {
    ledger_free(folder);
}

static snug_status make_folder(Ledger *ledger, const char *path, size_t length, Folder **opened,
                               snug_error *error) {
    while (length > 1 && path[length - 1] == '/') {
        length--;
    }
    LocalFolder *local = ledger_alloc(ledger, sizeof *local + length + 1);
    if (local == NULL) {
        return FAIL_MEMORY(ledger, "the checkpoint's files", error);
    }
    memcpy(local->path, path, length);
    local->ledger = ledger;
    local->base = (Folder){local->path, open_in_folder, list_folder, close_folder};
    *opened = &local->base;
    return SNUG_OK;
}

snug_status folder_open(Ledger *ledger, const char *path, Folder **opened, snug_error *error) {
    *opened = NULL;
    if (os_path_kind_of(path) != OS_PATH_FOLDER) {
        return FAIL(error, SNUG_BAD_MODEL, "%s is not a folder. Check the path", path);
    }
    return make_folder(ledger, path, strlen(path), opened, error);
}

void folder_close(Folder *folder) {
    if (folder != NULL) {
        folder->close(folder);
    }
}

snug_status location_open(Ledger *ledger, const char *path, Location *location, snug_error *error) {
    *location = (Location){0};
    const OsPathKind kind = os_path_kind_of(path);
    if (kind == OS_PATH_FOLDER) {
        return folder_open(ledger, path, &location->folder, error);
    }
    const char *slash = strrchr(path, '/');
    const char *name = slash != NULL ? slash + 1 : path;
    if (kind == OS_PATH_ABSENT || strlen(name) >= sizeof location->file_name) {
        return file_explain_open(path, ENOENT, error);
    }
    memcpy(location->file_name, name, strlen(name) + 1);
    return slash != NULL
               ? make_folder(ledger, path, (size_t)(name - path), &location->folder, error)
               : make_folder(ledger, ".", 1, &location->folder, error);
}

snug_status tmpfs_check_room(const char *folder, uint64_t bytes, snug_error *error) {
    if (!os_folder_is_in_memory(folder)) {
        return SNUG_OK;
    }
    const OsMemoryLimits limits = os_read_memory_limits("");
    const uint64_t room =
        size_sub(limits.tmpfs_room_bytes, TMPFS_WORKING_BYTES + bytes / TMPFS_INDEX_DIVISOR);
    return bytes <= room
               ? SNUG_OK
               : FAIL(error, SNUG_NO_FIT,
                      "%.600s is on tmpfs, so the %s to be written there are memory, of which only "
                      "%s can be spared. Choose a folder on a disk, or raise the memory limit",
                      folder, size_format(bytes).text, size_format(room).text);
}
