#include "hub/checksum.h"

#include "base/progress.h"
#include "base/size.h"
#include "os/fs.h"

#include <inttypes.h>
#include <nettle/base16.h>
#include <string.h>

#define CHUNK_BYTES (256 * KIB)

hasher checksum_start(const listed_file *entry) {
    if (strlen(entry->hash) != SHA1_DIGITS) {
        return hash_sha256();
    }
    hasher hash = hash_sha1();
    const long_text header = text_format("blob %" PRIu64, entry->size);
    hash_add(&hash, header.text, strlen(header.text) + 1);
    return hash;
}

snug_status checksum_add_file(ledger *book, hasher *hash, const listed_file *entry,
                              const char *path, uint64_t bytes, const snug_progress *progress,
                              snug_error *error) {
    const long_text step = text_format("Checking %s", entry->name);
    file *source;
    TRY(file_open(book, path, &source, error));
    uint8_t *chunk = ledger_alloc(book, CHUNK_BYTES);
    snug_status status = chunk ? SNUG_OK : FAIL_MEMORY(book, "checking a file", error);
    for (uint64_t done = 0; status == SNUG_OK && done < bytes; done += CHUNK_BYTES) {
        const size_t count = size_min(CHUNK_BYTES, bytes - done);
        status = file_read(source, done, chunk, count, error);
        if (status == SNUG_OK) {
            hash_add(hash, chunk, count);
            status = progress_report(progress, step.text, done + count, entry->size, error);
        }
    }
    ledger_free(chunk);
    file_close(source);
    return status;
}

bool checksum_matches(hasher *hash, const listed_file *entry) {
    const hash_digest digest = hash_finish(hash);
    char digits[SHA256_DIGITS + 1] = "";
    base16_encode_update(digits, hash->algorithm->digest_size, digest.bytes);
    return strcmp(digits, entry->hash) == 0;
}

snug_status checksum_verify(ledger *book, const listed_file *entry, const char *path,
                            const snug_progress *progress, bool *intact, snug_error *error) {
    *intact = false;
    if (fs_has_size(path, entry->size)) {
        hasher hash = checksum_start(entry);
        TRY(checksum_add_file(book, &hash, entry, path, entry->size, progress, error));
        *intact = checksum_matches(&hash, entry);
    }
    return SNUG_OK;
}
