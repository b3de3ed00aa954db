#include "hub/download.h"

#include "base/size.h"
#include "os/thread.h"

#include <errno.h>
#include <string.h>

#define PARTIAL ".incomplete"
#define LOCK_POLL_SECONDS 0.1

typedef struct Download {
    Repository *repository;
    const ListedFile *entry;
    LongText partial, step;
    OsFile file;
    uint64_t done; /* bytes that are on the disk and in the hash */
    Hasher hash;
} Download;

static bool report_progress(void *user) {
    const Download *download = user;
    const snug_progress *progress = download->repository->progress;
    return !progress || !progress->report ||
           progress->report(progress->user, download->step.text, download->done,
                            download->entry->size);
}

static snug_status write_chunk(void *user, uint64_t offset, const void *data, size_t bytes,
                               snug_error *error) {
    Download *download = user;
    hash_add(&download->hash, data, bytes);
    download->done += bytes;
    return hub_cache_check_write(os_file_write(download->file, offset, data, bytes),
                                 download->partial.text, error);
}

static snug_status complete_partial(Download *download, snug_error *error) {
    Repository *repository = download->repository;
    const char *partial = download->partial.text;
    TRY(hub_cache_check_write(os_file_open_writable(partial, &download->file), partial, error));
    download->hash = checksum_start(download->entry);
    download->done = size_min(os_path_file_bytes(partial), download->entry->size);
    snug_status status = checksum_add_file(repository->ledger, &download->hash, download->entry,
                                           partial, download->done, repository->progress, error);
    if (status == SNUG_OK) {
        const HttpRequest request = {HTTP_REST,
                                     .offset = download->done,
                                     .end = download->entry->size,
                                     .write = write_chunk,
                                     .should_continue = report_progress,
                                     .user = download};
        status = repository_read(repository, download->entry, request, error);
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

static bool is_in_snapshot(const HubCache *cache, const ListedFile *entry) {
    return checksum_size_matches(entry, hub_cache_file(cache, entry->name).text);
}

/* The lock only saves a second download, so an error from a file system without locks is ignored.
 */
static snug_status fetch_locked(Download *download, OsFile lock, snug_error *error) {
    const HubCache *cache = &download->repository->cache;
    const ListedFile *entry = download->entry;
    download->step = text_format("Waiting for another download of %s", entry->name);
    while (os_file_try_lock(lock) == EWOULDBLOCK) {
        download->done = size_min(os_path_file_bytes(download->partial.text), entry->size);
        if (!report_progress(download)) {
            return FAIL(error, SNUG_FAILED, "the download was cancelled");
        }
        os_sleep(LOCK_POLL_SECONDS);
    }
    if (entry->state == COPY_MISSING && is_in_snapshot(cache, entry)) {
        return SNUG_OK;
    }
    const LongText blob = hub_cache_blob(cache, entry, "");
    bool intact;
    TRY(checksum_verify(cache->ledger, entry, blob.text, download->repository->progress, &intact,
                        error));
    if (!intact) {
        download->step = text_format("Downloading %s", entry->name);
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

snug_status download_survey(Repository *repository, FileRole role, bool verifies,
                            snug_error *error) {
    for (size_t i = 0; i < repository->listing.count; i++) {
        ListedFile *entry = &repository->listing.files[i];
        if (entry->role != role) {
            continue;
        }
        TRY(repository_describe(repository, entry, error));
        const bool present = is_in_snapshot(&repository->cache, entry);
        bool intact = present;
        if (present && verifies) {
            TRY(checksum_verify(repository->ledger, entry,
                                hub_cache_file(&repository->cache, entry->name).text,
                                repository->progress, &intact, error));
        }
        entry->state = intact ? COPY_TRUSTED : present ? COPY_DAMAGED : COPY_MISSING;
    }
    return SNUG_OK;
}

static bool needs_download(const ListedFile *entry, FileRole role) {
    return entry->role == role && entry->state != COPY_TRUSTED;
}

uint64_t download_missing_bytes(const Repository *repository, FileRole role) {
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

/* A damaged file stays until its replacement is whole, unless the disk cannot hold both. */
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

snug_status download_files(Repository *repository, FileRole role, snug_error *error) {
    const uint64_t needed = download_missing_bytes(repository, role);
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
