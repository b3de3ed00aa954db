#include "hub/download.h"

#include "base/size.h"
#include "hub/environment.h"
#include "hub/repository.h"
#include "os/thread.h"

#include <errno.h>
#include <string.h>

#define PARTIAL ".incomplete"
#define LOCK_POLL_SECONDS 0.1

typedef struct Download {
    Repository *repository;
    const ListedFile *entry;
    LongText partial;
    OsFile file;
    Hasher hash; /* covers the bytes of `partial` that are on the disk */
} Download;

static snug_status write_chunk(void *user, uint64_t offset, const void *data, size_t bytes,
                               snug_error *error) {
    Download *download = user;
    hash_add(&download->hash, data, bytes);
    return hub_cache_check_write(os_file_write(download->file, offset, data, bytes),
                                 download->partial.text, error);
}

static snug_status complete_partial(Download *download, snug_error *error) {
    const ListedFile *entry = download->entry;
    const char *partial = download->partial.text;
    TRY(hub_cache_check_write(os_file_open_writable(partial, &download->file), partial, error));
    download->hash = checksum_start(entry);
    const uint64_t done = size_min(os_path_file_bytes(partial), entry->size);
    snug_status status = checksum_add_file(&download->repository->cache, &download->hash, entry,
                                           partial, done, error);
    if (status == SNUG_OK) {
        const LongText step = text_format("Downloading %s", entry->name);
        const HttpRequest request = {HTTP_REST,          .offset = done,
                                     .end = entry->size, .write = write_chunk,
                                     .user = download,   .step = step.text};
        status = repository_read(download->repository, entry, request, error);
    }
    if (status == SNUG_OK) {
        status = hub_cache_check_write(os_file_sync(download->file), partial, error);
    }
    os_file_close(download->file);
    return status;
}

static snug_status fetch_blob(Download *download, const char *blob, snug_error *error) {
    const char *partial = download->partial.text;
    /* If what an earlier run left proves damaged, the file gets a second try from its start. */
    for (bool resumed = true; resumed;) {
        resumed = os_path_file_bytes(partial) > 0;
        TRY(complete_partial(download, error));
        if (checksum_matches(&download->hash, download->entry) &&
            checksum_size_matches(download->entry, partial)) {
            return hub_cache_check_write(os_path_rename(partial, blob), blob, error);
        }
        TRY(hub_cache_check_write(os_path_remove(partial), partial, error));
    }
    return FAIL(error, SNUG_FAILED,
                "%s does not match its %s hash %s, and was discarded; try again, and if it "
                "happens again check HF_ENDPOINT and any proxy",
                download->entry->name, download->hash.algorithm->name, download->entry->hash);
}

/* The lock only avoids downloading a file twice, so a file system without locks is no error. */
static snug_status fetch_locked(Download *download, OsFile lock, snug_error *error) {
    const HubCache *cache = &download->repository->cache;
    const ListedFile *entry = download->entry;
    const LongText step = text_format("Waiting for another download of %s", entry->name);
    while (os_file_try_lock(lock) == EWOULDBLOCK) {
        const uint64_t done = size_min(os_path_file_bytes(download->partial.text), entry->size);
        TRY(download_report(cache->progress, step.text, done, entry->size, error));
        os_sleep(LOCK_POLL_SECONDS);
    }
    if (entry->state == COPY_MISSING &&
        checksum_size_matches(entry, hub_cache_file(cache, entry->name).text)) {
        return SNUG_OK;
    }
    const LongText blob = hub_cache_blob(cache, entry, "");
    bool intact;
    TRY(checksum_verify(cache, entry, blob.text, &intact, error));
    if (!intact) {
        TRY(fetch_blob(download, blob.text, error));
    }
    return hub_cache_link(cache, entry, error);
}

static snug_status fetch(Repository *repository, ListedFile *entry, snug_error *error) {
    const LongText path = text_format("%s/%s.lock", repository->cache.locks.text, entry->hash);
    OsFile lock;
    TRY(hub_cache_check_write(os_path_make_parents(path.text), path.text, error));
    TRY(hub_cache_check_write(os_file_open_lock(path.text, &lock), path.text, error));
    Download download = {repository, entry,
                         .partial = hub_cache_blob(&repository->cache, entry, PARTIAL)};
    const snug_status status = fetch_locked(&download, lock, error);
    os_file_close(lock);
    entry->state = status == SNUG_OK ? COPY_TRUSTED : entry->state;
    return status;
}

/* Marks each file of `role` trusted, missing or damaged, by size and, with `verifies`, by hash. */
static snug_status survey(Repository *repository, FileRole role, bool verifies, snug_error *error) {
    for (size_t i = 0; i < repository->listing.count; i++) {
        ListedFile *entry = &repository->listing.files[i];
        if (entry->role != role) {
            continue;
        }
        TRY(repository_describe(repository, entry, error));
        const LongText path = hub_cache_file(&repository->cache, entry->name);
        const bool present = checksum_size_matches(entry, path.text);
        bool intact = present;
        if (present && verifies) {
            TRY(checksum_verify(&repository->cache, entry, path.text, &intact, error));
        }
        entry->state = intact ? COPY_TRUSTED : present ? COPY_DAMAGED : COPY_MISSING;
    }
    return SNUG_OK;
}

static bool needs_download(const ListedFile *entry, FileRole role) {
    return entry->role == role && entry->state != COPY_TRUSTED;
}

static uint64_t missing_bytes(const Repository *repository, FileRole role) {
    const HubCache *cache = &repository->cache;
    uint64_t bytes = 0;
    for (size_t i = 0; i < repository->listing.count; i++) {
        const ListedFile *entry = &repository->listing.files[i];
        if (needs_download(entry, role) &&
            (entry->state == COPY_DAMAGED ||
             !checksum_size_matches(entry, hub_cache_blob(cache, entry, "").text))) {
            const uint64_t arrived = os_path_file_bytes(hub_cache_blob(cache, entry, PARTIAL).text);
            bytes = size_add(bytes, size_sub(entry->size, arrived));
        }
    }
    return bytes;
}

/* Deletes damaged blobs early, for a disk that cannot hold both them and their replacements. */
static void discard_damaged(const Repository *repository, FileRole role) {
    for (size_t i = 0; i < repository->listing.count; i++) {
        const ListedFile *entry = &repository->listing.files[i];
        if (needs_download(entry, role) &&
            strcmp(hub_cache_linked_hash(&repository->cache, entry->name).text, entry->hash) == 0) {
            (void)os_path_remove(hub_cache_blob(&repository->cache, entry, "").text);
        }
    }
}

static snug_status check_room(const HubCache *cache, uint64_t needed, snug_error *error) {
    const LongText blobs = text_format("%s/blobs/", cache->folder.text);
    TRY(hub_cache_check_write(os_path_make_parents(blobs.text), blobs.text, error));
    uint64_t free_bytes;
    if (os_path_free_bytes(blobs.text, &free_bytes) == 0 && free_bytes < needed) {
        return FAIL(error, SNUG_FAILED,
                    "the download needs %s of disk space, and %s has %s free; make room, or set "
                    "HF_HOME to a folder on a larger disk",
                    size_format(needed).text, cache->folder.text, size_format(free_bytes).text);
    }
    return tmpfs_check_room(blobs.text, needed, error);
}

/* Downloads the files with this role that `survey` found to be missing or damaged. */
static snug_status download_files(Repository *repository, FileRole role, snug_error *error) {
    const uint64_t needed = missing_bytes(repository, role);
    if (needed > 0 && check_room(&repository->cache, needed, NULL) != SNUG_OK) {
        discard_damaged(repository, role);
        TRY(check_room(&repository->cache, needed, error));
    }
    for (size_t i = 0; i < repository->listing.count; i++) {
        if (needs_download(&repository->listing.files[i], role)) {
            TRY(fetch(repository, &repository->listing.files[i], error));
        }
    }
    return SNUG_OK;
}

static snug_status check_headers(Repository *repository, const HubRequest *request,
                                 snug_error *error) {
    if (!request->check_headers || missing_bytes(repository, ROLE_WEIGHTS) == 0) {
        return SNUG_OK;
    }
    Location remote;
    TRY(repository_open_remote(repository, &remote, error));
    const snug_status status = request->check_headers(request->user, &remote, error);
    buffer_release(&repository->window.bytes);
    /* A mirror that ignores HTTP ranges cannot send a model's header alone: skip the check. */
    return repository->client.ignores_ranges ? SNUG_OK : status;
}

/* The model runs without its drafting head, so only `snug pull` fails for the lack of it. */
static snug_status fetch_head(Repository *repository, HubNeed need, snug_error *error) {
    snug_status status = survey(repository, ROLE_DRAFT_HEAD, need == HUB_NEED_LATEST, error);
    if (status == SNUG_OK) {
        status = download_files(repository, ROLE_DRAFT_HEAD, error);
    }
    if (status == SNUG_OK) {
        return SNUG_OK;
    }
    error_prefix(error, "the model is in the cache, but its drafting head is not");
    /* The report lets a caller that has cancelled the download say so again. */
    return need == HUB_NEED_LATEST
               ? status
               : download_report(repository->cache.progress, "Going on without the drafting head",
                                 0, 0, error);
}

/* Downloads what the request needs. The branch's ref moves last, so an interrupted update leaves
 * the earlier revision in use. */
static snug_status fetch_listed(Repository *repository, const HubRequest *request, bool was_cached,
                                Location *location, snug_error *error) {
    Listing *listing = &repository->listing;
    const HubNeed need = request->need;
    const bool fetches_weights = need == HUB_NEED_WEIGHTS || need == HUB_NEED_LATEST;
    TRY(listing_choose(listing, repository->name.tag, need != HUB_NEED_TOKENIZER, error));
    if (fetches_weights || !listing->gguf) {
        hub_cache_begin(&repository->cache, listing);
    }
    TRY(survey(repository, ROLE_SETTINGS, true, error));
    TRY(download_files(repository, ROLE_SETTINGS, error));
    TRY(listing_choose_shards(listing, hub_cache_snapshot(&repository->cache).text, error));
    if (fetches_weights) {
        TRY(survey(repository, ROLE_WEIGHTS, need == HUB_NEED_LATEST, error));
        TRY(check_headers(repository, request, error));
        TRY(download_files(repository, ROLE_WEIGHTS, error));
    }
    if (fetches_weights || (!listing->gguf && !was_cached)) {
        TRY(hub_cache_move_ref(&repository->cache, repository->name.revision, error));
    }
    TRY(fetches_weights ? fetch_head(repository, need, error) : SNUG_OK);
    if (fetches_weights || (need == HUB_NEED_TOKENIZER && !listing->gguf)) {
        return hub_cache_open(&repository->cache, listing, location, error);
    }
    return repository_open_remote(repository, location, error);
}

static snug_status open_repository(Repository *repository, const HubRequest *request,
                                   Location *location, snug_error *error) {
    Listing *listing = &repository->listing;
    const char *tag = repository->name.tag;
    const bool needs_weights = request->need != HUB_NEED_TOKENIZER;
    const bool updates = request->need == HUB_NEED_LATEST;
    hub_cache_resolve(&repository->cache, repository->name.revision);
    const HubCache earlier = repository->cache;
    if (!updates && hub_cache_choose(&earlier, tag, needs_weights, true, listing)) {
        return hub_cache_open(&earlier, listing, location, error);
    }
    const bool offline = hub_env_offline();
    const snug_status status =
        offline ? FAIL(error, SNUG_FAILED,
                       "HF_HUB_OFFLINE forbids a download, and %s does not hold the whole model; "
                       "unset it, or copy the cache from a machine that has run `snug pull`",
                       earlier.folder.text)
                : repository_list(repository, error);
    if (status == SNUG_OK) {
        return fetch_listed(repository, request, earlier.commit[0] != '\0', location, error);
    }
    /* The hub could not list the files, so fall back on a cached model that matches the tag. */
    listing_release(listing);
    if ((offline || !updates) && hub_cache_choose(&earlier, tag, needs_weights, false, listing)) {
        TRY(updates ? hub_cache_verify(&earlier, listing, error) : SNUG_OK);
        return hub_cache_open(&earlier, listing, location, error);
    }
    if (!repository->name.has_host && !earlier.commit[0]) {
        error_prefix(error, "no such file or folder, and as a Hugging Face name");
    }
    return status;
}

snug_status download_model(Ledger *ledger, const HubName *name, const HubRequest *request,
                           Location *location, snug_error *error) {
    Repository *repository;
    TRY(repository_create(ledger, name, request->progress, &repository, error));
    const snug_status status = open_repository(repository, request, location, error);
    repository_release(repository);
    return status;
}
