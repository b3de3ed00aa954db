#include "hub/download.h"

#include "base/size.h"
#include "base/tmpfs.h"
#include "hub/checksum.h"
#include "os/fs.h"

#include <errno.h>
#include <string.h>

#define PARTIAL ".incomplete"
#define LOCK_POLL_MS 100

typedef struct download {
    repository *source;
    const listed_file *entry;
    long_text partial, step;
    int descriptor;
    uint64_t done; /* bytes that are on the disk and in the hash */
    hasher hash;
} download;

static bool report(void *user) {
    const download *job = user;
    const snug_progress *progress = job->source->progress;
    return !progress || !progress->report ||
           progress->report(progress->user, job->step.text, job->done, job->entry->size);
}

static snug_status store(void *user, uint64_t offset, const void *data, size_t bytes,
                         snug_error *error) {
    download *job = user;
    hash_add(&job->hash, data, bytes);
    job->done += bytes;
    return cache_check_write(fs_write(job->descriptor, offset, data, bytes), job->partial.text,
                             error);
}

static snug_status complete_partial(download *job, snug_error *error) {
    repository *source = job->source;
    const char *partial = job->partial.text;
    TRY(cache_check_write(fs_open(partial, &job->descriptor), partial, error));
    job->hash = checksum_start(job->entry);
    job->done = size_min(fs_file_bytes(partial), job->entry->size);
    snug_status status = checksum_add_file(source->book, &job->hash, job->entry, partial, job->done,
                                           source->progress, error);
    if (status == SNUG_OK) {
        const http_request request = {HTTP_REST,      .offset = job->done, .end = job->entry->size,
                                      .write = store, .go_on = report,     .user = job};
        status = repository_read(source, job->entry, request, error);
    }
    if (status == SNUG_OK) {
        status = cache_check_write(fs_sync(job->descriptor), partial, error);
    }
    os_file_close(job->descriptor);
    return status;
}

static snug_status fetch_blob(download *job, const char *blob, snug_error *error) {
    const char *partial = job->partial.text;
    /* If what an earlier run left proves damaged, the file gets a second try from its start. */
    for (bool resumed = true; resumed;) {
        resumed = fs_file_bytes(partial) > 0;
        TRY(complete_partial(job, error));
        if (checksum_matches(&job->hash, job->entry) && fs_has_size(partial, job->entry->size)) {
            return cache_check_write(fs_rename(partial, blob), blob, error);
        }
        TRY(cache_check_write(fs_remove(partial), partial, error));
    }
    return FAIL(error, SNUG_FAILED,
                "%s does not match its %s hash %s, and was discarded; try again, and if it "
                "happens again check HF_ENDPOINT and any proxy",
                job->entry->name, job->hash.algorithm->name, job->entry->hash);
}

static bool is_in_snapshot(const cache *home, const listed_file *entry) {
    return fs_has_size(cache_file(home, entry->name).text, entry->size);
}

/* The lock only saves a second download, so a file system without locks does without it. */
static snug_status fetch_locked(download *job, int lock, snug_error *error) {
    const cache *home = &job->source->store;
    const listed_file *entry = job->entry;
    job->step = text_format("Waiting for another download of %s", entry->name);
    while (fs_try_lock(lock) == EWOULDBLOCK) {
        job->done = size_min(fs_file_bytes(job->partial.text), entry->size);
        if (!report(job)) {
            return FAIL(error, SNUG_FAILED, "the download was cancelled");
        }
        fs_sleep_ms(LOCK_POLL_MS);
    }
    if (entry->state == COPY_MISSING && is_in_snapshot(home, entry)) {
        return SNUG_OK;
    }
    const long_text blob = cache_blob(home, entry, "");
    bool intact;
    TRY(checksum_verify(home->book, entry, blob.text, job->source->progress, &intact, error));
    if (!intact) {
        job->step = text_format("Downloading %s", entry->name);
        TRY(fetch_blob(job, blob.text, error));
    }
    return cache_link(home, entry, error);
}

static snug_status fetch(repository *source, listed_file *entry, snug_error *error) {
    const long_text path = text_format("%s/%s.lock", source->store.locks.text, entry->hash);
    int lock;
    TRY(cache_check_write(fs_make_parents(path.text), path.text, error));
    TRY(cache_check_write(fs_open_lock(path.text, &lock), path.text, error));
    download job = {source, entry, .partial = cache_blob(&source->store, entry, PARTIAL)};
    const snug_status status = fetch_locked(&job, lock, error);
    os_file_close(lock);
    entry->state = status == SNUG_OK ? COPY_TRUSTED : entry->state;
    return status;
}

snug_status download_survey(repository *source, file_role role, bool verifies, snug_error *error) {
    for (size_t i = 0; i < source->all.count; i++) {
        listed_file *entry = &source->all.files[i];
        if (entry->role != role) {
            continue;
        }
        TRY(repository_describe(source, entry, error));
        const bool present = is_in_snapshot(&source->store, entry);
        bool intact = present;
        if (present && verifies) {
            TRY(checksum_verify(source->book, entry, cache_file(&source->store, entry->name).text,
                                source->progress, &intact, error));
        }
        entry->state = intact ? COPY_TRUSTED : present ? COPY_DAMAGED : COPY_MISSING;
    }
    return SNUG_OK;
}

static bool is_wanted(const listed_file *entry, file_role role) {
    return entry->role == role && entry->state != COPY_TRUSTED;
}

uint64_t download_missing_bytes(const repository *source, file_role role) {
    const cache *home = &source->store;
    uint64_t bytes = 0;
    for (size_t i = 0; i < source->all.count; i++) {
        const listed_file *entry = &source->all.files[i];
        if (is_wanted(entry, role) &&
            (entry->state == COPY_DAMAGED ||
             !fs_has_size(cache_blob(home, entry, "").text, entry->size))) {
            const uint64_t arrived = fs_file_bytes(cache_blob(home, entry, PARTIAL).text);
            bytes = size_add(bytes, size_sub(entry->size, arrived));
        }
    }
    return bytes;
}

/* A damaged file stays until its replacement is whole, unless the disk cannot hold both. */
static void discard_damaged(const repository *source, file_role role) {
    for (size_t i = 0; i < source->all.count; i++) {
        const listed_file *entry = &source->all.files[i];
        if (is_wanted(entry, role) &&
            strcmp(cache_linked_hash(&source->store, entry->name).text, entry->hash) == 0) {
            (void)fs_remove(cache_blob(&source->store, entry, "").text);
        }
    }
}

static snug_status check_room(const cache *home, uint64_t needed, snug_error *error) {
    const long_text blobs = text_format("%s/blobs/", home->folder.text);
    TRY(cache_check_write(fs_make_parents(blobs.text), blobs.text, error));
    uint64_t room;
    if (fs_free_bytes(blobs.text, &room) == 0 && room < needed) {
        return FAIL(error, SNUG_FAILED,
                    "the download needs %s of disk space, and %s has %s free; make room, or set "
                    "HF_HOME to a folder on a larger disk",
                    size_format(needed).text, home->folder.text, size_format(room).text);
    }
    return tmpfs_check_room(blobs.text, needed, error);
}

snug_status download_files(repository *source, file_role role, snug_error *error) {
    const uint64_t needed = download_missing_bytes(source, role);
    if (needed > 0 && check_room(&source->store, needed, NULL) != SNUG_OK) {
        discard_damaged(source, role);
        TRY(check_room(&source->store, needed, error));
    }
    for (size_t i = 0; i < source->all.count; i++) {
        if (is_wanted(&source->all.files[i], role)) {
            TRY(fetch(source, &source->all.files[i], error));
        }
    }
    return SNUG_OK;
}
