#include "hub/checksum.h"

#include "base/progress.h"
#include "base/size.h"

#include <inttypes.h>
#include <nettle/base16.h>
#include <string.h>

#define CHUNK_BYTES (256 * KIB)

Hasher checksum_start(const ListedFile *entry) {
    if (strlen(entry->hash) != SHA1_DIGITS) {
        return hash_sha256();
    }
    Hasher hash = hash_sha1();
    const LongText header = text_format("blob %" PRIu64, entry->size);
    hash_add(&hash, header.text, strlen(header.text) + 1);
    return hash;
}

snug_status checksum_add_file(Ledger *ledger, Hasher *hash, const ListedFile *entry,
                              const char *path, uint64_t bytes, const snug_progress *progress,
                              snug_error *error) {
    const LongText step = text_format("Checking %s", entry->name);
    File *file;
    TRY(file_open(ledger, path, &file, error));
    uint8_t *chunk = ledger_alloc(ledger, CHUNK_BYTES);
    snug_status status = chunk ? SNUG_OK : FAIL_MEMORY(ledger, "checking a file", error);
    for (uint64_t done = 0; status == SNUG_OK && done < bytes; done += CHUNK_BYTES) {
        const size_t count = size_min(CHUNK_BYTES, bytes - done);
        status = file_read(file, done, chunk, count, error);
        if (status == SNUG_OK) {
            hash_add(hash, chunk, count);
            status = progress_report(progress, step.text, done + count, entry->size, error);
        }
    }
    ledger_free(chunk);
    file_close(file);
    return status;
}

bool checksum_size_matches(const char *path, uint64_t bytes) {
    return os_path_kind_of(path) == OS_PATH_FILE && os_path_file_bytes(path) == bytes;
}

bool checksum_matches(Hasher *hash, const ListedFile *entry) {
    const HashDigest digest = hash_finish(hash);
    char digits[SHA256_DIGITS + 1] = "";
    base16_encode_update(digits, hash->algorithm->digest_size, digest.bytes);
    return strcmp(digits, entry->hash) == 0;
}

snug_status checksum_verify(Ledger *ledger, const ListedFile *entry, const char *path,
                            const snug_progress *progress, bool *intact, snug_error *error) {
    *intact = false;
    if (checksum_size_matches(path, entry->size)) {
        Hasher hash = checksum_start(entry);
        TRY(checksum_add_file(ledger, &hash, entry, path, entry->size, progress, error));
        *intact = checksum_matches(&hash, entry);
    }
    return SNUG_OK;
}
