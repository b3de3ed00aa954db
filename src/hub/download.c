#include "hub/download.h"

#include "base/hash.h"
#include "base/size.h"
#include "os/fs.h"

#include <errno.h>
#include <inttypes.h>
#include <nettle/base16.h>
#include <string.h>

#define PARTIAL ".incomplete"
#define LOCK_POLL_MS 100
#define CHUNK_BYTES (256 * KIB)

typedef struct download {
    repository *source;
    const listed_file *entry;
    const snug_progress *progress;
    long_text partial, step;
    int descriptor;
    uint64_t done; /* bytes that are on the disk and in the hash */
    hasher hash;
} download;

static bool report(void *user) {
    const download *job = user;
    const snug_progress *progress = job->progress;
    return !progress || !progress->report ||
           progress->report(progress->user, job->step.text, job->done, job->entry->size);
}

static snug_status report_or_cancel(download *job, snug_error *error) {
    return report(job) ? SNUG_OK : FAIL(error, SNUG_FAILED, "the download was cancelled");
}

static void start_hash(download *job) {
    const bool in_git = strlen(job->entry->hash) == SHA1_DIGITS;
    job->done = 0;
    job->hash = in_git ? hash_sha1() : hash_sha256();
    if (in_git) {
        const long_text header = text_format("blob %" PRIu64, job->entry->size);
        hash_add(&job->hash, header.text, strlen(header.text) + 1);
    }
}

static void take(download *job, const void *data, size_t bytes) {
    hash_add(&job->hash, data, bytes);
    job->done += bytes;
}

static bool hash_matches(download *job) {
    const hash_digest digest = hash_finish(&job->hash);
    char digits[SHA256_DIGITS + 1] = "";
    base16_encode_update(digits, job->hash.algorithm->digest_size, digest.bytes);
    return strcmp(digits, job->entry->hash) == 0;
}

static snug_status hash_earlier_part(download *job, snug_error *error) {
    ledger *book = job->source->book;
    file *earlier;
    TRY(file_open(book, job->partial.text, &earlier, error));
    const uint64_t size = size_min(earlier->size, job->entry->size);
    uint8_t *chunk = ledger_alloc(book, CHUNK_BYTES);
    snug_status status = chunk ? SNUG_OK : FAIL_MEMORY(book, "a download", error);
    while (status == SNUG_OK && job->done < size) {
        const size_t bytes = size_min(CHUNK_BYTES, size - job->done);
        status = file_read(earlier, job->done, chunk, bytes, error);
        if (status == SNUG_OK) {
            take(job, chunk, bytes);
            status = report_or_cancel(job, error);
        }
    }
    ledger_free(chunk);
    file_close(earlier);
    return status;
}

static snug_status store(void *user, uint64_t offset, const void *data, size_t bytes,
                         snug_error *error) {
    download *job = user;
    take(job, data, bytes);
    return cache_check_write(fs_write(job->descriptor, offset, data, bytes), job->partial.text,
                             error);
}

static snug_status complete_partial(download *job, snug_error *error) {
    TRY(cache_check_write(fs_open(job->partial.text, &job->descriptor), job->partial.text, error));
    start_hash(job);
    snug_status status = hash_earlier_part(job, error);
    if (status == SNUG_OK) {
        const http_request request = {HTTP_REST,      .offset = job->done, .end = job->entry->size,
                                      .write = store, .go_on = report,     .user = job};
        status = repository_read(job->source, job->entry, request, error);
    }
    if (status == SNUG_OK) {
        status = cache_check_write(fs_sync(job->descriptor), job->partial.text, error);
    }
    os_file_close(job->descriptor);
    return status;
}

static bool has_size(const char *path, uint64_t size) {
    return os_path_kind_of(path) == OS_PATH_FILE && fs_file_bytes(path) == size;
}

static snug_status fetch_blob(download *job, const char *blob, snug_error *error) {
    const char *partial = job->partial.text;
    /* If what an earlier run left proves damaged, the file gets a second try from its start. */
    for (bool resumed = true; resumed;) {
        resumed = fs_file_bytes(partial) > 0;
        TRY(complete_partial(job, error));
        if (hash_matches(job) && has_size(partial, job->entry->size)) {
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
    return has_size(cache_file(home, entry->name).text, entry->size);
}

/* The lock only saves a second download, so a file system without locks does without it. */
static snug_status fetch_locked(download *job, int lock, snug_error *error) {
    const cache *home = &job->source->store;
    const listed_file *entry = job->entry;
    job->step = text_format("Waiting for another download of %s", entry->name);
    while (fs_try_lock(lock) == EWOULDBLOCK) {
        job->done = size_min(fs_file_bytes(job->partial.text), entry->size);
        TRY(report_or_cancel(job, error));
        fs_sleep_ms(LOCK_POLL_MS);
    }
    if (is_in_snapshot(home, entry)) {
        return SNUG_OK;
    }
    const long_text blob = cache_blob(home, entry, "");
    if (!has_size(blob.text, entry->size)) {
        job->step = text_format("Downloading %s", entry->name);
        TRY(fetch_blob(job, blob.text, error));
    }
    return cache_link(home, entry, error);
}

static snug_status fetch(repository *source, const listed_file *entry,
                         const snug_progress *progress, snug_error *error) {
    const long_text path = text_format("%s/%s.lock", source->store.locks.text, entry->hash);
    int lock;
    TRY(cache_check_write(fs_make_parents(path.text), path.text, error));
    TRY(cache_check_write(fs_open(path.text, &lock), path.text, error));
    download job = {source, entry, progress, .partial = cache_blob(&source->store, entry, PARTIAL)};
    const snug_status status = fetch_locked(&job, lock, error);
    os_file_close(lock);
    return status;
}

static uint64_t missing_bytes(const cache *home, const listed_file *entry) {
    if (is_in_snapshot(home, entry) || has_size(cache_blob(home, entry, "").text, entry->size)) {
        return 0;
    }
    return size_sub(entry->size, fs_file_bytes(cache_blob(home, entry, PARTIAL).text));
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
    return SNUG_OK;
}

snug_status download_files(repository *source, file_role role, const snug_progress *progress,
                           snug_error *error) {
    const listing *all = &source->all;
    uint64_t needed = 0;
    for (size_t i = 0; i < all->count; i++) {
        if (all->files[i].role == role) {
            TRY(repository_describe(source, &all->files[i], error));
            needed = size_add(needed, missing_bytes(&source->store, &all->files[i]));
        }
    }
    if (needed > 0) {
        TRY(check_room(&source->store, needed, error));
    }
    for (size_t i = 0; i < all->count; i++) {
        if (all->files[i].role == role && !is_in_snapshot(&source->store, &all->files[i])) {
            TRY(fetch(source, &all->files[i], progress, error));
        }
    }
    return SNUG_OK;
}
