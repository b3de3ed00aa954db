#include "hub/remote.h"

#include "base/size.h"
#include "os/file.h"

#include <stdio.h>
#include <string.h>

/* The window doubles while reading goes straight on, as through a GGUF file's vocabulary, so a
 * long header takes few requests and a short one brings few weights with it. */
#define FIRST_WINDOW_BYTES (16 * KIB)
#define LARGEST_WINDOW_BYTES MIB

typedef struct remote_folder {
    folder base;
    repository *source;
    bool owns_source;
    uint32_t users;   /* the folder and its open files, which may be closed in any order */
    long_text inside; /* the subfolder of the repository that this is, with its slash */
    long_text path;
    const listed_file *window_file; /* one window serves all files */
    uint64_t window_start, window_bytes;
    uint8_t *window;
} remote_folder;

typedef struct remote_file {
    file base;
    remote_folder *home;
    const listed_file *entry;
    char path[];
} remote_file;

static void release(remote_folder *home) {
    if (--home->users == 0) {
        repository_free(home->owns_source ? home->source : NULL);
        ledger_free(home->window);
        ledger_free(home);
    }
}

static snug_status fill_window(void *user, uint64_t offset, const void *data, size_t bytes,
                               snug_error *error) {
    (void)error;
    remote_folder *home = user;
    memcpy(home->window + (offset - home->window_start), data, bytes);
    return SNUG_OK;
}

static snug_status move_window(remote_folder *home, const listed_file *entry, uint64_t offset,
                               size_t wanted, snug_error *error) {
    const bool straight_on =
        home->window_file == entry && offset == home->window_start + home->window_bytes;
    const uint64_t ahead = size_max(straight_on ? 2 * home->window_bytes : 0, FIRST_WINDOW_BYTES);
    home->window_file = NULL;
    home->window_start = offset;
    home->window_bytes =
        size_min(size_min(size_max(wanted, ahead), LARGEST_WINDOW_BYTES), entry->size - offset);
    const http_request request = {HTTP_RANGE, .offset = offset, .end = offset + home->window_bytes,
                                  .write = fill_window, .user = home};
    TRY(repository_read(home->source, entry, request, error));
    home->window_file = entry;
    return SNUG_OK;
}

static snug_status read_file(file *self, uint64_t offset, void *out, size_t bytes,
                             snug_error *error) {
    const remote_file *opened = (remote_file *)self;
    remote_folder *home = opened->home;
    for (size_t done = 0; done < bytes;) {
        const uint64_t at = offset + done;
        if (home->window_file != opened->entry || at < home->window_start ||
            at >= home->window_start + home->window_bytes) {
            TRY(move_window(home, opened->entry, at, bytes - done, error));
        }
        const size_t part = size_min(bytes - done, home->window_start + home->window_bytes - at);
        memcpy((uint8_t *)out + done, home->window + (at - home->window_start), part);
        done += part;
    }
    return SNUG_OK;
}

static void close_file(file *self) {
    release(((remote_file *)self)->home);
    ledger_free(self);
}

static snug_status open_file(folder *self, const char *name, file **opened, snug_error *error) {
    remote_folder *home = (remote_folder *)self;
    repository *source = home->source;
    listed_file *entry =
        listing_find(&source->all, text_format("%s%s", home->inside.text, name).text);
    *opened = NULL;
    if (!entry || entry->role == ROLE_UNUSED) {
        return SNUG_OK;
    }
    const long_text cached = cache_file(&source->store, entry->name);
    if (entry->state == COPY_TRUSTED && os_path_kind_of(cached.text) == OS_PATH_FILE) {
        return file_open(source->book, cached.text, opened, error);
    }
    if (!entry->hash[0]) {
        TRY(repository_describe(source, entry, error));
    }
    const long_text path = text_format("%s/%s", self->path, name);
    remote_file *made = ledger_alloc(source->book, sizeof *made + strlen(path.text) + 1);
    if (!made) {
        return FAIL_MEMORY(source->book, "a remote file", error);
    }
    memcpy(made->path, path.text, strlen(path.text) + 1);
    made->base = (file){made->path, entry->size, -1, .read = read_file, .close = close_file};
    made->home = home;
    made->entry = entry;
    home->users++;
    *opened = &made->base;
    return SNUG_OK;
}

static snug_status list_files(folder *self, buffer *names, snug_error *error) {
    const remote_folder *home = (remote_folder *)self;
    const listing *all = &home->source->all;
    for (size_t i = 0; i < all->count; i++) {
        /* All parts of a GGUF model lie in one folder. */
        const char *name = all->files[i].name;
        if (all->files[i].role != ROLE_UNUSED) {
            name += strlen(home->inside.text);
            if (!buffer_append(names, name, strlen(name) + 1)) {
                return FAIL_MEMORY(names->book, "the list of files", error);
            }
        }
    }
    return SNUG_OK;
}

static void close_folder(folder *self) {
    release((remote_folder *)self);
}

snug_status remote_open(repository *source, bool takes_over, location *found, snug_error *error) {
    remote_folder *home = ledger_alloc(source->book, sizeof *home);
    uint8_t *window = ledger_alloc(source->book, LARGEST_WINDOW_BYTES);
    if (!home || !window) {
        ledger_free(home);
        ledger_free(window);
        return FAIL_MEMORY(source->book, "reading remote files", error);
    }
    const char *gguf = source->all.gguf ? source->all.gguf : "", *slash = strrchr(gguf, '/');
    const int inside = slash ? (int)(slash - gguf) : 0;
    home->base = (folder){home->path.text, open_file, list_files, close_folder};
    home->source = source;
    home->owns_source = takes_over;
    home->users = 1;
    home->window = window;
    home->inside = text_format("%.*s%s", inside, gguf, slash ? "/" : "");
    home->path = text_format("%s/%s%s%.*s", source->name.owner, source->name.repository,
                             slash ? "/" : "", inside, gguf);
    *found = (location){.home = &home->base};
    (void)snprintf(found->file_name, sizeof found->file_name, "%s", slash ? slash + 1 : gguf);
    return SNUG_OK;
}
