#include "hub/remote.h"

#include "base/size.h"

#include <stdio.h>
#include <string.h>

/* The window doubles while reading goes straight on, as through a GGUF file's vocabulary, so a
 * long header takes few requests and a short one brings few weights with it. */
#define FIRST_WINDOW_BYTES (16 * KIB)
#define LARGEST_WINDOW_BYTES MIB

typedef struct RemoteFolder {
    Folder base;
    Repository *repository;
    bool owns_source;
    uint32_t users;  /* the folder and its open files, which may be closed in any order */
    LongText inside; /* the subfolder of the repository that this is, with its slash */
    LongText path;
    const ListedFile *window_file; /* one window serves all files */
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
    if (--folder->users == 0) {
        repository_free(folder->owns_source ? folder->repository : NULL);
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
                               size_t wanted, snug_error *error) {
    const bool straight_on =
        folder->window_file == entry && offset == folder->window_start + folder->window_bytes;
    const uint64_t ahead = size_max(straight_on ? 2 * folder->window_bytes : 0, FIRST_WINDOW_BYTES);
    folder->window_file = NULL;
    folder->window_start = offset;
    folder->window_bytes =
        size_min(size_min(size_max(wanted, ahead), LARGEST_WINDOW_BYTES), entry->size - offset);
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

static snug_status open_file(Folder *folder, const char *name, File **opened, snug_error *error) {
    RemoteFolder *home = (RemoteFolder *)folder;
    Repository *repository = home->repository;
    ListedFile *entry =
        listing_find(&repository->listing, text_format("%s%s", home->inside.text, name).text);
    *opened = NULL;
    if (!entry || entry->role == ROLE_UNUSED) {
        return SNUG_OK;
    }
    const LongText cached = cache_file(&repository->cache, entry->name);
    if (entry->state == COPY_TRUSTED && os_path_kind_of(cached.text) == OS_PATH_FILE) {
        return file_open(repository->ledger, cached.text, opened, error);
    }
    if (!entry->hash[0]) {
        TRY(repository_describe(repository, entry, error));
    }
    const LongText path = text_format("%s/%s", folder->path, name);
    RemoteFile *made = ledger_alloc(repository->ledger, sizeof *made + strlen(path.text) + 1);
    if (!made) {
        return FAIL_MEMORY(repository->ledger, "a remote file", error);
    }
    memcpy(made->path, path.text, strlen(path.text) + 1);
    made->base =
        (File){made->path, entry->size, {OS_NO_FILE}, .read = read_file, .close = close_file};
    made->folder = home;
    made->entry = entry;
    home->users++;
    *opened = &made->base;
    return SNUG_OK;
}

static snug_status list_files(Folder *self, Buffer *names, snug_error *error) {
    const RemoteFolder *folder = (RemoteFolder *)self;
    const Listing *listing = &folder->repository->listing;
    for (size_t i = 0; i < listing->count; i++) {
        /* All parts of a GGUF model lie in one folder. */
        const char *name = listing->files[i].name;
        if (listing->files[i].role != ROLE_UNUSED) {
            name += strlen(folder->inside.text);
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

snug_status remote_open(Repository *repository, bool takes_over, Location *found,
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
    const int inside = slash ? (int)(slash - gguf) : 0;
    folder->base = (Folder){folder->path.text, open_file, list_files, close_folder};
    folder->repository = repository;
    folder->owns_source = takes_over;
    folder->users = 1;
    folder->window = window;
    folder->inside = text_format("%.*s%s", inside, gguf, slash ? "/" : "");
    folder->path = text_format("%s/%s%s%.*s", repository->name.owner, repository->name.repository,
                               slash ? "/" : "", inside, gguf);
    *found = (Location){.folder = &folder->base};
    (void)snprintf(found->file_name, sizeof found->file_name, "%s", slash ? slash + 1 : gguf);
    return SNUG_OK;
}
