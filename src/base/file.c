#include "base/file.h"

#include "base/size.h"
#include "os/file.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#define MAX_PATH_BYTES 4096

typedef struct local_file {
    file base;
    char path[];
} local_file;

typedef struct local_folder {
    folder base;
    ledger *book;
    char path[];
} local_folder;

snug_status file_explain_read(const file *source, int code, snug_error *error) {
    TRY(file_check_unchanged(source, error));
    return FAIL(error, SNUG_FAILED, "cannot read %s: %s. Check the disk, then try again",
                source->path, strerror(code != 0 ? code : EIO));
}

static snug_status read_local(file *self, uint64_t offset, void *out, size_t bytes,
                              snug_error *error) {
    size_t got;
    const int code = os_file_read(self->descriptor, offset, out, bytes, bytes, &got);
    return code == 0 && got == bytes ? SNUG_OK : file_explain_read(self, code, error);
}

static void close_local(file *self) {
    os_file_close(self->descriptor);
    ledger_free(self);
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

snug_status file_open(ledger *book, const char *path, file **opened, snug_error *error) {
    *opened = NULL;
    int descriptor;
    const int code = os_file_open(path, &descriptor);
    if (code != 0) {
        return file_explain_open(path, code, error);
    }
    os_file_facts facts;
    if (os_file_describe(descriptor, &facts) != 0 || !facts.regular) {
        os_file_close(descriptor);
        return FAIL(error, SNUG_BAD_MODEL,
                    "%s is not a regular file. It is read in place, so save it to disk first",
                    path);
    }
    const size_t path_bytes = strlen(path) + 1;
    local_file *local = ledger_alloc(book, sizeof *local + path_bytes);
    if (local == NULL) {
        os_file_close(descriptor);
        return FAIL_MEMORY(book, "the checkpoint's files", error);
    }
    memcpy(local->path, path, path_bytes);
    local->base =
        (file){local->path, facts.size, descriptor, facts.modified_ns, read_local, close_local};
    *opened = &local->base;
    return SNUG_OK;
}

snug_status file_read(file *source, uint64_t offset, void *out, size_t bytes, snug_error *error) {
    if (size_add(offset, bytes) > source->size) {
        return FAIL(error, SNUG_BAD_MODEL,
                    "%s is cut off: it has %" PRIu64 " bytes, but needs at least %" PRIu64
                    ". Download it again",
                    source->path, source->size, size_add(offset, bytes));
    }
    return bytes == 0 ? SNUG_OK : source->read(source, offset, out, bytes, error);
}

snug_status file_check_unchanged(const file *source, snug_error *error) {
    os_file_facts now;
    if (source->descriptor < 0 || os_file_describe(source->descriptor, &now) != 0) {
        return SNUG_OK;
    }
    if (now.size < source->size) {
        return FAIL(error, SNUG_FAILED,
                    "%s shrank from %" PRIu64 " to %" PRIu64
                    " bytes while in use. Restore the file and start again",
                    source->path, source->size, now.size);
    }
    if (now.modified_ns != source->modified_ns) {
        return FAIL(error, SNUG_FAILED,
                    "%s was changed while in use. Start again once it is completely written",
                    source->path);
    }
    return SNUG_OK;
}

void file_accept_changes(file *source) {
    os_file_facts now;
    if (os_file_describe(source->descriptor, &now) == 0) {
        source->modified_ns = now.modified_ns;
    }
}

void file_close(file *source) {
    if (source != NULL) {
        source->close(source);
    }
}

static snug_status open_in_folder(folder *self, const char *name, file **opened,
                                  snug_error *error) {
    *opened = NULL;
    char path[MAX_PATH_BYTES];
    const int length = snprintf(path, sizeof path, "%s/%s", self->path, name);
    if (length < 0 || (size_t)length >= sizeof path || os_path_kind_of(path) == OS_PATH_ABSENT) {
        return SNUG_OK;
    }
    return file_open(((local_folder *)self)->book, path, opened, error);
}

typedef struct listing {
    buffer *names;
    bool complete;
} listing;

static bool add_name(void *user, const char *name) {
    listing *list = user;
    list->complete = buffer_append(list->names, name, strlen(name) + 1);
    return list->complete;
}

static snug_status list_folder(folder *self, buffer *names, snug_error *error) {
    listing list = {names, true};
    const int code = os_folder_list(self->path, add_name, &list);
    if (code != 0) {
        return file_explain_open(self->path, code, error);
    }
    return list.complete ? SNUG_OK : FAIL_MEMORY(names->book, "a folder's listing", error);
}

static void close_folder(folder *self) {
    ledger_free(self);
}

static snug_status make_folder(ledger *book, const char *path, size_t length, folder **opened,
                               snug_error *error) {
    while (length > 1 && path[length - 1] == '/') {
        length--;
    }
    local_folder *local = ledger_alloc(book, sizeof *local + length + 1);
    if (local == NULL) {
        return FAIL_MEMORY(book, "the checkpoint's files", error);
    }
    memcpy(local->path, path, length);
    local->book = book;
    local->base = (folder){local->path, open_in_folder, list_folder, close_folder};
    *opened = &local->base;
    return SNUG_OK;
}

snug_status folder_open(ledger *book, const char *path, folder **opened, snug_error *error) {
    *opened = NULL;
    if (os_path_kind_of(path) != OS_PATH_FOLDER) {
        return FAIL(error, SNUG_BAD_MODEL, "%s is not a folder. Check the path", path);
    }
    return make_folder(book, path, strlen(path), opened, error);
}

void folder_close(folder *source) {
    if (source != NULL) {
        source->close(source);
    }
}

snug_status location_open(ledger *book, const char *path, location *found, snug_error *error) {
    *found = (location){0};
    const os_path_kind kind = os_path_kind_of(path);
    if (kind == OS_PATH_FOLDER) {
        return folder_open(book, path, &found->home, error);
    }
    const char *slash = strrchr(path, '/');
    const char *name = slash != NULL ? slash + 1 : path;
    if (kind == OS_PATH_ABSENT || strlen(name) >= sizeof found->file_name) {
        return file_explain_open(path, ENOENT, error);
    }
    memcpy(found->file_name, name, strlen(name) + 1);
    return slash != NULL ? make_folder(book, path, (size_t)(name - path), &found->home, error)
                         : make_folder(book, ".", 1, &found->home, error);
}
