#include "hub/repository.h"

#include "base/json.h"
#include "base/size.h"

#include <stdio.h>
#include <string.h>

#define LISTING_MAX_BYTES (12 * MIB)
#define FILE_MAX_BYTES (UINT64_C(1) << 50)
#define TOKEN_PAGE "https://huggingface.co/settings/tokens"

snug_status repository_create(Ledger *ledger, const HubName *name, const snug_progress *progress,
                              Repository **created, snug_error *error) {
    HubCache cache;
    TRY(hub_cache_init(&cache, ledger, name, error));
    cache.progress = progress;
    *created = ledger_alloc(ledger, sizeof **created);
    if (!*created) {
        return FAIL_MEMORY(ledger, "a repository", error);
    }
    **created = (Repository){
        .references = 1, .name = *name, .cache = cache, .listing = listing_empty(ledger)};
    return SNUG_OK;
}

void repository_release(Repository *repository) {
    if (--repository->references == 0) {
        http_close(&repository->client);
        buffer_release(&repository->window.bytes);
        listing_release(&repository->listing);
        ledger_free(repository);
    }
}

/* `file_name` is NULL if the request was for the list of files. The hub answers 401 for a
 * repository that does not exist, so as not to reveal private ones. */
static snug_status explain_refusal(const Repository *repository, const char *file_name,
                                   const HttpReply *reply, snug_error *error) {
    const HubName *name = &repository->name;
    const char *host = repository->client.host.text;
    static const char *const token_fixes[] = {
        [TOKEN_NONE] = "set HF_TOKEN to a token from " TOKEN_PAGE,
        [TOKEN_SENT] = "check that your token (HF_TOKEN) may read it",
        [TOKEN_REJECTED] = "replace your token (HF_TOKEN), which is wrong or has expired, with "
                           "one from " TOKEN_PAGE};
    const char *token_fix = token_fixes[repository->client.token];
    if (strcmp(reply->error_code, "RevisionNotFound") == 0) {
        return FAIL(error, SNUG_BAD_MODEL,
                    "%s has no branch, tag or commit \"%s\" of it (HTTP %ld); check what follows @",
                    host, name->revision, reply->code);
    }
    if (file_name && reply->code == 404) {
        return FAIL(error, SNUG_BAD_MODEL, "%s lists this file but does not serve it (HTTP 404)",
                    host);
    }
    if (file_name || reply->code == 403 || strcmp(reply->error_code, "GatedRepo") == 0) {
        return FAIL(error, SNUG_FAILED,
                    "%s refuses access (HTTP %ld); if the model is gated, accept its terms at "
                    "https://huggingface.co/%s/%s and %s",
                    host, reply->code, name->owner, name->repository, token_fix);
    }
    return FAIL(error, SNUG_BAD_MODEL,
                "%s has no such repository (HTTP %ld); check the spelling, or if it is private, %s",
                host, reply->code, token_fix);
}

static snug_status send_request(Repository *repository, const char *file_name,
                                const HttpRequest *request, HttpReply *reply, snug_error *error) {
    snug_status status = http_send(&repository->client, request, reply, error);
    if (status != SNUG_OK && (reply->code == 401 || reply->code == 403 || reply->code == 404)) {
        status = explain_refusal(repository, file_name, reply, error);
    }
    if (status != SNUG_OK && file_name) {
        error_prefix(error, "%s", file_name);
    }
    return status;
}

static snug_status append_body(void *user, uint64_t offset, const void *data, size_t bytes,
                               snug_error *error) {
    Buffer *body = user;
    body->size = offset;
    if (offset + bytes > LISTING_MAX_BYTES) {
        return FAIL(error, SNUG_FAILED, "the list of files is over %s long",
                    size_format(LISTING_MAX_BYTES).text);
    }
    return buffer_append(body, data, bytes) ? SNUG_OK
                                            : FAIL_MEMORY(body->ledger, "the list of files", error);
}

static snug_status read_listing(Repository *repository, const Buffer *body, Arena *arena,
                                snug_error *error) {
    const Value *root = NULL;
    if (body->size > 0 && json_parse(arena, "the list of files", body->data, body->size, &root,
                                     error) == SNUG_NO_FIT) {
        return SNUG_NO_FIT;
    }
    const char *commit = value_as_string(value_get(root, "sha"));
    const char *revision = repository->name.revision;
    const Value *files = value_get(root, "siblings");
    if (!commit || !text_is_hex(commit, COMMIT_DIGITS) || !files || files->kind != VALUE_ARRAY ||
        (text_is_hex(revision, COMMIT_DIGITS) && strcmp(revision, commit) != 0)) {
        return FAIL(error, SNUG_FAILED,
                    "%s did not answer with the revision's commit and files; check HF_ENDPOINT, "
                    "and whether this network wants you to sign in",
                    repository->client.host.text);
    }
    hub_cache_resolve(&repository->cache, commit);
    for (uint32_t i = 0; i < files->count; i++) {
        const char *name = value_as_string(value_get(&files->items[i], "rfilename"));
        TRY(listing_add(&repository->listing, name ? name : "", error));
    }
    return SNUG_OK;
}

snug_status repository_list(Repository *repository, snug_error *error) {
    Ledger *ledger = repository->cache.ledger;
    TRY(http_open(&repository->client, ledger, repository->cache.progress, error));
    const HubName *name = &repository->name;
    const LongText path = text_format("/api/models/%s/%s/revision/%s", name->owner,
                                      name->repository, http_escape(name->revision, false).text);
    Buffer body = {.ledger = ledger};
    Arena arena = {.ledger = ledger};
    const HttpRequest request = {HTTP_GET, path.text, .write = append_body, .user = &body};
    HttpReply reply;
    snug_status status = send_request(repository, NULL, &request, &reply, error);
    if (status == SNUG_OK) {
        status = read_listing(repository, &body, &arena, error);
    }
    arena_release(&arena);
    buffer_release(&body);
    return status;
}

/* Files are requested by commit, so that a push during a download cannot mix two revisions. */
static LongText file_path(const Repository *repository, const ListedFile *entry) {
    return text_format("/%s/%s/resolve/%s/%s", repository->name.owner, repository->name.repository,
                       repository->cache.commit, http_escape(entry->name, true).text);
}

snug_status repository_describe(Repository *repository, ListedFile *entry, snug_error *error) {
    const LongText path = file_path(repository, entry);
    HttpReply reply;
    TRY(send_request(repository, entry->name, &(HttpRequest){HTTP_HEAD, .path = path.text}, &reply,
                     error));
    if (reply.size > FILE_MAX_BYTES || !text_is_hash(reply.hash)) {
        return FAIL(error, SNUG_FAILED,
                    "%s gave no valid size and hash for %s, so a download could not be checked; "
                    "check HF_ENDPOINT and any proxy",
                    repository->client.host.text, entry->name);
    }
    entry->size = reply.size;
    memcpy(entry->hash, reply.hash, sizeof entry->hash);
    return SNUG_OK;
}

snug_status repository_read(Repository *repository, const ListedFile *entry, HttpRequest request,
                            snug_error *error) {
    const LongText path = file_path(repository, entry);
    request.path = path.text;
    request.file_bytes = entry->size;
    HttpReply reply;
    return request.offset < request.end
               ? send_request(repository, entry->name, &request, &reply, error)
               : SNUG_OK;
}

/* ---- The repository as a folder ---- */

/* The read-ahead window doubles while reads are sequential, as in a GGUF file's vocabulary. So a
 * long header takes few requests, and a short one brings few weights with it. */
#define FIRST_WINDOW_BYTES (16 * KIB)
#define LARGEST_WINDOW_BYTES MIB

/* A remote file and its path lie in the listing's arena, and are freed with the repository. */
typedef struct RemoteFile {
    File base;
    Repository *repository;
    const ListedFile *entry;
} RemoteFile;

static snug_status fill_window(void *user, uint64_t offset, const void *data, size_t bytes,
                               snug_error *error) {
    (void)error;
    const ReadWindow *window = user;
    memcpy((uint8_t *)window->bytes.data + (offset - window->start), data, bytes);
    return SNUG_OK;
}

static snug_status move_window(const RemoteFile *file, uint64_t offset, size_t min_bytes,
                               snug_error *error) {
    ReadWindow *window = &file->repository->window;
    const bool is_sequential = window->file == file->entry && offset == window->end;
    const uint64_t ahead =
        size_max(is_sequential ? 2 * (offset - window->start) : 0, FIRST_WINDOW_BYTES);
    const uint64_t bytes = size_min(size_max(min_bytes, ahead), LARGEST_WINDOW_BYTES);
    *window =
        (ReadWindow){NULL, offset, size_min(offset + bytes, file->entry->size), window->bytes};
    const HttpRequest request = {HTTP_RANGE, .offset = offset, .end = window->end,
                                 .write = fill_window, .user = window};
    TRY(repository_read(file->repository, file->entry, request, error));
    window->file = file->entry;
    return SNUG_OK;
}

static snug_status read_file(File *base, uint64_t offset, void *out, size_t bytes,
                             snug_error *error) {
    const RemoteFile *file = (RemoteFile *)base;
    const ReadWindow *window = &file->repository->window;
    for (size_t done = 0; done < bytes;) {
        const uint64_t at = offset + done;
        if (window->file != file->entry || at < window->start || at >= window->end) {
            TRY(move_window(file, at, bytes - done, error));
        }
        const size_t part = size_min(bytes - done, window->end - at);
        memcpy((uint8_t *)out + done, (uint8_t *)window->bytes.data + (at - window->start), part);
        done += part;
    }
    return SNUG_OK;
}

static void close_file(File *file) {
    repository_release(((RemoteFile *)file)->repository);
}

static snug_status open_file(Folder *folder, const char *name, File **opened, snug_error *error) {
    Repository *repository = (Repository *)folder;
    Listing *listing = &repository->listing;
    ListedFile *entry = listing_find(listing, text_format("%s%s", repository->prefix, name).text);
    *opened = NULL;
    if (!entry || !listed_file_is_needed(entry)) {
        return SNUG_OK;
    }
    const LongText cached = hub_cache_file(&repository->cache, entry->name);
    if (entry->state == COPY_TRUSTED && os_path_kind_of(cached.text) == OS_PATH_FILE) {
        return file_open(repository->cache.ledger, cached.text, opened, error);
    }
    if (!entry->hash[0]) {
        TRY(repository_describe(repository, entry, error));
    }
    const char *path = arena_format(&listing->arena, "%s/%s", folder->path, name);
    RemoteFile *file = arena_alloc(&listing->arena, sizeof *file);
    if (!path || !file) {
        return FAIL_MEMORY(repository->cache.ledger, "a remote file", error);
    }
    *file = (RemoteFile){
        {path, entry->size, OS_NO_FILE, .read = read_file, .close = close_file}, repository, entry};
    repository->references++;
    *opened = &file->base;
    return SNUG_OK;
}

static snug_status list_files(Folder *folder, Buffer *names, snug_error *error) {
    const Repository *repository = (Repository *)folder;
    for (size_t i = 0; i < repository->listing.count; i++) {
        const ListedFile *entry = &repository->listing.files[i];
        if (listed_file_is_needed(entry)) {
            /* Every chosen file lies under `repository->prefix`, the chosen GGUF's folder or "". */
            const char *name = entry->name + strlen(repository->prefix);
            if (!buffer_append(names, name, strlen(name) + 1)) {
                return FAIL_MEMORY(names->ledger, "the list of files", error);
            }
        }
    }
    return SNUG_OK;
}

static void close_folder(Folder *folder) {
    repository_release((Repository *)folder);
}

snug_status repository_open_remote(Repository *repository, Location *location, snug_error *error) {
    Arena *arena = &repository->listing.arena;
    const char *gguf = repository->listing.gguf ? repository->listing.gguf : "";
    const char *slash = strrchr(gguf, '/'), *leaf = slash ? slash + 1 : gguf;
    const char *path =
        arena_format(arena, "%s/%s%s%.*s", repository->name.owner, repository->name.repository,
                     slash ? "/" : "", slash ? (int)(slash - gguf) : 0, gguf);
    repository->prefix = arena_copy_text(arena, gguf, (size_t)(leaf - gguf));
    repository->window.bytes.ledger = arena->ledger;
    if (!path || !repository->prefix ||
        !buffer_extend(&repository->window.bytes, LARGEST_WINDOW_BYTES)) {
        return FAIL_MEMORY(arena->ledger, "reading remote files", error);
    }
    repository->folder = (Folder){path, open_file, list_files, close_folder};
    repository->references++;
    *location = (Location){.folder = &repository->folder};
    (void)snprintf(location->file_name, sizeof location->file_name, "%s", leaf);
    return SNUG_OK;
}
