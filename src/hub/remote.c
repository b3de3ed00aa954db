#include "hub/remote.h"

#include "base/size.h"

#include <stdio.h>
#include <string.h>

/* The read-ahead window doubles while reads are sequential, as in a GGUF file's vocabulary. So a
 * long header takes few requests, and a short one brings few weights with it. */
#define FIRST_WINDOW_BYTES (16 * KIB)
#define LARGEST_WINDOW_BYTES MIB

typedef struct RemoteFolder {
    Folder base;
    Repository *repository;
    bool owns_repository;
    uint32_t references; /* counts the folder and its open files, which close in any order */
    LongText prefix;     /* this folder's path in the repository, ending in a slash, or empty */
    LongText path;
    const ListedFile *window_file; /* the file that the window holds; all files share one window */
    uint64_t window_start, window_bytes;
    uint8_t *window;
} RemoteFolder;

typedef struct RemoteFile {
    File base;
    RemoteFolder *folder;
    const ListedFile *entry;
    char path[];
} RemoteFile;

static void release(RemoteFolder *folder) {
    if (--folder->references == 0) {
        repository_free(folder->owns_repository ? folder->repository : NULL);
        ledger_free(folder->window);
        ledger_free(folder);
    }
}

static snug_status fill_window(void *user, uint64_t offset, const void *data, size_t bytes,
                               snug_error *error) {
    (void)error;
    RemoteFolder *folder = user;
    memcpy(folder->window + (offset - folder->window_start), data, bytes);
    return SNUG_OK;
}

static snug_status move_window(RemoteFolder *folder, const ListedFile *entry, uint64_t offset,
                               size_t min_bytes, snug_error *error) {
    const bool is_sequential =
        folder->window_file == entry && offset == folder->window_start + folder->window_bytes;
    const uint64_t ahead =
        size_max(is_sequential ? 2 * folder->window_bytes : 0, FIRST_WINDOW_BYTES);
    folder->window_file = NULL;
    folder->window_start = offset;
    folder->window_bytes =
        size_min(size_min(size_max(min_bytes, ahead), LARGEST_WINDOW_BYTES), entry->size - offset);
    const HttpRequest request = {HTTP_RANGE, .offset = offset, .end = offset + folder->window_bytes,
                                 .write = fill_window, .user = folder};
    TRY(repository_read(folder->repository, entry, request, error));
    folder->window_file = entry;
    return SNUG_OK;
}

static snug_status read_file(File *file, uint64_t offset, void *out, size_t bytes,
                             snug_error *error) {
    const RemoteFile *opened = (RemoteFile *)file;
    RemoteFolder *folder = opened->folder;
    for (size_t done = 0; done < bytes;) {
        const uint64_t at = offset + done;
        if (folder->window_file != opened->entry || at < folder->window_start ||
            at >= folder->window_start + folder->window_bytes) {
            TRY(move_window(folder, opened->entry, at, bytes - done, error));
        }
        const size_t part =
            size_min(bytes - done, folder->window_start + folder->window_bytes - at);
        memcpy((uint8_t *)out + done, folder->window + (at - folder->window_start), part);
        done += part;
    }
    return SNUG_OK;
}

static void close_file(File *file) {
    release(((RemoteFile *)file)->folder);
    ledger_free(file);
}

static snug_status open_file(Folder *self, const char *name, File **opened, snug_error *error) {
    RemoteFolder *folder = (RemoteFolder *)self;
    Repository *repository = folder->repository;
    ListedFile *entry =
        listing_find(&repository->listing, text_format("%s%s", folder->prefix.text, name).text);
    *opened = NULL;
    if (!entry || entry->role == ROLE_UNUSED) {
        return SNUG_OK;
    }
    const LongText cached = hub_cache_file(&repository->cache, entry->name);
    if (entry->state == COPY_TRUSTED && os_path_kind_of(cached.text) == OS_PATH_FILE) {
        return file_open(repository->ledger, cached.text, opened, error);
    }
    if (!entry->hash[0]) {
        TRY(repository_describe(repository, entry, error));
    }
    const LongText path = text_format("%s/%s", self->path, name);
    RemoteFile *file = ledger_alloc(repository->ledger, sizeof *file + strlen(path.text) + 1);
    if (!file) {
        return FAIL_MEMORY(repository->ledger, "a remote file", error);
    }
    memcpy(file->path, path.text, strlen(path.text) + 1);
    file->base =
        (File){file->path, entry->size, OS_NO_FILE, .read = read_file, .close = close_file};
    file->folder = folder;
    file->entry = entry;
    folder->references++;
    *opened = &file->base;
    return SNUG_OK;
}

static snug_status list_files(Folder *self, Buffer *names, snug_error *error) {
    const RemoteFolder *folder = (RemoteFolder *)self;
    const Listing *listing = &folder->repository->listing;
    for (size_t i = 0; i < listing->count; i++) {
        /* All parts of a GGUF model lie in one folder. */
        const char *name = listing->files[i].name;
        if (listing->files[i].role != ROLE_UNUSED) {
            name += strlen(folder->prefix.text);
            if (!buffer_append(names, name, strlen(name) + 1)) {
                return FAIL_MEMORY(names->ledger, "the list of files", error);
            }
        }
    }
    return SNUG_OK;
}

static void close_folder(Folder *folder) {
    release((RemoteFolder *)folder);
}

snug_status remote_open(Repository *repository, bool takes_over, Location *location,
                        snug_error *error) {
    RemoteFolder *folder = ledger_alloc(repository->ledger, sizeof *folder);
    uint8_t *window = ledger_alloc(repository->ledger, LARGEST_WINDOW_BYTES);
    if (!folder || !window) {
        ledger_free(folder);
        ledger_free(window);
        return FAIL_MEMORY(repository->ledger, "reading remote files", error);
    }
    const char *gguf = repository->listing.gguf ? repository->listing.gguf : "",
               *slash = strrchr(gguf, '/');
    const int prefix = slash ? (int)(slash - gguf) : 0;
    folder->base = (Folder){folder->path.text, open_file, list_files, close_folder};
    folder->repository = repository;
    folder->owns_repository = takes_over;
    folder->references = 1;
    folder->window = window;
    folder->prefix = text_format("%.*s%s", prefix, gguf, slash ? "/" : "");
    folder->path = text_format("%s/%s%s%.*s", repository->name.owner, repository->name.repository,
                               slash ? "/" : "", prefix, gguf);
    *location = (Location){.folder = &folder->base};
    (void)snprintf(location->file_name, sizeof location->file_name, "%s", slash ? slash + 1 : gguf);
    return SNUG_OK;
}
