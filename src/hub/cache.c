#include "hub/cache.h"

#include "base/size.h"
#include "hub/environment.h"

#include <inttypes.h>
#include <nettle/base16.h>
#include <string.h>

#define CHUNK_BYTES (256 * KIB)
#define MAX_FOLDER_DEPTH 8
#define REPOSITORY_PREFIX "models--"
#define SNAPSHOTS "/snapshots/"

snug_status hub_cache_init(HubCache *cache, Ledger *ledger, const HubName *name,
                           snug_error *error) {
    LongText root;
    TRY(hub_env_cache_folder(&root, error));
    const LongText leaf = text_format(REPOSITORY_PREFIX "%s--%s", name->owner, name->repository);
    *cache = (HubCache){.ledger = ledger,
                        .folder = text_format("%s/%s", root.text, leaf.text),
                        .locks = text_format("%s/.locks/%s", root.text, leaf.text)};
    return SNUG_OK;
}

static LongText ref_path(const HubCache *cache, const char *revision) {
    return text_format("%s/refs/%s", cache->folder.text, revision);
}

static LongText listing_path(const HubCache *cache) {
    return text_format("%s/.snug/%s", cache->folder.text, cache->commit);
}

LongText hub_cache_snapshot(const HubCache *cache) {
    return text_format("%s" SNAPSHOTS "%s", cache->folder.text, cache->commit);
}

LongText hub_cache_file(const HubCache *cache, const char *name) {
    return text_format("%s/%s", hub_cache_snapshot(cache).text, name);
}

LongText hub_cache_blob(const HubCache *cache, const ListedFile *entry, const char *suffix) {
    return text_format("%s/blobs/%s%s", cache->folder.text, entry->hash, suffix);
}

LongText hub_cache_linked_hash(const HubCache *cache, const char *name) {
    LongText target;
    const bool linked =
        os_path_read_link(hub_cache_file(cache, name).text, target.text, sizeof target.text);
    const char *slash = linked ? strrchr(target.text, '/') : NULL;
    return text_format("%s", slash && text_is_hash(slash + 1) ? slash + 1 : "");
}

void hub_cache_resolve(HubCache *cache, const char *revision) {
    LongText word = text_format("%s", revision);
    if (!text_is_hex(revision, COMMIT_DIGITS)) {
        /* An unreadable ref counts as absent: the hub is asked, and the ref is written again. */
        (void)hub_env_read_word(cache->ledger, ref_path(cache, revision).text, &word, NULL);
    }
    cache->commit[0] = '\0';
    if (text_is_hex(word.text, COMMIT_DIGITS)) {
        memcpy(cache->commit, word.text, sizeof cache->commit);
    }
}

/* Adds the files under the snapshot's subfolder `inside`, which is empty or ends in a slash. */
static bool add_snapshot_files(const HubCache *cache, const char *inside, int depth,
                               Listing *listing) {
    Buffer names = {.ledger = cache->ledger};
    bool added = names_in_folder(hub_cache_file(cache, inside).text, &names);
    for (const char *leaf = NULL; added && (leaf = names_next(&names, leaf));) {
        const LongText name = text_format("%s%s", inside, leaf);
        const OsPathKind kind = os_path_kind_of(hub_cache_file(cache, name.text).text);
        if (kind == OS_PATH_FILE) {
            added = listing_add(listing, name.text, NULL) == SNUG_OK;
        } else if (kind == OS_PATH_FOLDER && depth < MAX_FOLDER_DEPTH) {
            added =
                add_snapshot_files(cache, text_format("%s/", name.text).text, depth + 1, listing);
        }
    }
    buffer_release(&names);
    return added;
}

static bool add_recorded_files(const HubCache *cache, Listing *listing) {
    File *file;
    (void)file_open(cache->ledger, listing_path(cache).text, &file, NULL);
    char *names = file ? ledger_alloc(cache->ledger, size_add(file->size, 1)) : NULL;
    bool added = names && file_read(file, 0, names, file->size, NULL) == SNUG_OK;
    for (char *rest = names; added && rest;) {
        added = listing_add(listing, strsep(&rest, "\n"), NULL) == SNUG_OK;
    }
    ledger_free(names);
    file_close(file);
    return added;
}

bool hub_cache_choose(const HubCache *cache, const char *tag, bool needs_weights, bool strict,
                      Listing *listing) {
    const bool recorded = strict && os_path_kind_of(listing_path(cache).text) == OS_PATH_FILE;
    bool is_complete =
        cache->commit[0] &&
        (recorded ? add_recorded_files(cache, listing)
                  : add_snapshot_files(cache, "", 0, listing)) &&
        listing_choose(listing, tag, needs_weights, NULL) == SNUG_OK &&
        listing_choose_shards(listing, hub_cache_snapshot(cache).text, NULL) == SNUG_OK;
    for (size_t i = 0; is_complete && i < listing->count; i++) {
        const ListedFile *entry = &listing->files[i];
        is_complete = !listed_file_is_needed(entry) ||
                      os_path_kind_of(hub_cache_file(cache, entry->name).text) == OS_PATH_FILE;
    }
    /* transformers fetches tokenizers separately, so a snapshot that it made may lack one. */
    if (is_complete && (!strict || recorded || listing->gguf || listing_has_tokenizer(listing))) {
        return true;
    }
    listing_release(listing);
    return false;
}

snug_status hub_cache_open(const HubCache *cache, const Listing *listing, Location *location,
                           snug_error *error) {
    const LongText path =
        listing->gguf ? hub_cache_file(cache, listing->gguf) : hub_cache_snapshot(cache);
    return location_open(cache->ledger, path.text, location, error);
}

snug_status hub_cache_verify(const HubCache *cache, Listing *listing, snug_error *error) {
    for (size_t i = 0; i < listing->count; i++) {
        ListedFile *entry = &listing->files[i];
        const LongText hash = hub_cache_linked_hash(cache, entry->name);
        if (!listed_file_is_needed(entry) || !hash.text[0]) {
            continue;
        }
        const LongText path = hub_cache_file(cache, entry->name);
        memcpy(entry->hash, hash.text, sizeof entry->hash);
        entry->size = os_path_file_bytes(path.text);
        bool intact;
        TRY(checksum_verify(cache, entry, path.text, &intact, error));
        if (!intact) {
            return FAIL(error, SNUG_FAILED,
                        "%s is damaged, and HF_HUB_OFFLINE forbids its repair; unset it",
                        path.text);
        }
    }
    return SNUG_OK;
}

snug_status hub_cache_check_write(int code, const char *path, snug_error *error) {
    return code == 0 ? SNUG_OK
                     : FAIL(error, SNUG_FAILED,
                            "cannot write %s: %s; set HF_HOME to a writable folder with room", path,
                            strerror(code));
}

snug_status hub_cache_link(const HubCache *cache, const ListedFile *entry, snug_error *error) {
    const LongText path = hub_cache_file(cache, entry->name);
    LongText target = text_format("../../blobs/%s", entry->hash);
    for (const char *slash = entry->name; (slash = strchr(slash, '/')); slash++) {
        target = text_format("../%s", target.text);
    }
    int code = os_path_make_parents(path.text);
    /* On a file system without links the snapshot holds the file itself. */
    if (code == 0 && os_path_link(target.text, path.text) != 0) {
        code = os_path_rename(hub_cache_blob(cache, entry, "").text, path.text);
    }
    return hub_cache_check_write(code, path.text, error);
}

void hub_cache_begin(const HubCache *cache, const Listing *listing) {
    Buffer lines = {.ledger = cache->ledger};
    bool is_complete = true;
    for (size_t i = 0; is_complete && i < listing->count; i++) {
        const char *name = listing->files[i].name;
        is_complete = buffer_append(&lines, name, strlen(name)) && buffer_append(&lines, "\n", 1);
    }
    /* Failures are ignored, so that a read-only cache which already has the model still works. */
    if (is_complete && os_path_make_parents(hub_cache_file(cache, "").text) == 0) {
        (void)os_path_write_file(listing_path(cache).text, lines.data, lines.size);
    }
    buffer_release(&lines);
}

snug_status hub_cache_move_ref(const HubCache *cache, const char *revision, snug_error *error) {
    HubCache before = *cache;
    hub_cache_resolve(&before, revision);
    if (strcmp(before.commit, cache->commit) == 0) {
        return SNUG_OK;
    }
    const LongText path = ref_path(cache, revision);
    return hub_cache_check_write(os_path_write_file(path.text, cache->commit, COMMIT_DIGITS),
                                 path.text, error);
}

bool hub_cache_recognise(HubCache *cache, Ledger *ledger, const char *path) {
    *cache = (HubCache){.ledger = ledger, .folder = text_format("%s", path)};
    const LongText snapshots = hub_cache_snapshot(cache);
    if (os_path_kind_of(snapshots.text) != OS_PATH_FOLDER ||
        os_path_kind_of(text_format("%s/config.json", path).text) != OS_PATH_ABSENT) {
        return false;
    }
    hub_cache_resolve(cache, "main");
    Buffer names = {.ledger = ledger};
    const bool listed = names_in_folder(snapshots.text, &names);
    bool any = false;
    for (const char *name = NULL; listed && (name = names_next(&names, name));) {
        any |= text_is_hex(name, COMMIT_DIGITS);
    }
    if (any && !cache->commit[0] && names.size == sizeof cache->commit) {
        hub_cache_resolve(cache, names.data);
    }
    buffer_release(&names);
    return any;
}

LongText hub_cache_name_of(Ledger *ledger, const char *path) {
    const char *leaf = strstr(path, REPOSITORY_PREFIX);
    const char *snapshot = leaf ? strstr(leaf, SNAPSHOTS) : NULL;
    const char *owner = leaf ? leaf + strlen(REPOSITORY_PREFIX) : NULL;
    const char *separator = snapshot ? strstr(owner, "--") : NULL;
    if (!separator || separator + 2 > snapshot) {
        return (LongText){""};
    }
    const char *commit = snapshot + strlen(SNAPSHOTS), *inside = strchrnul(commit, '/');
    const bool is_gguf = ends_caseless(inside, ".gguf");
    const LongText plain = text_format("%.*s/%.*s%s%s", (int)(separator - owner), owner,
                                       (int)(snapshot - separator - 2), separator + 2,
                                       is_gguf ? ":" : "", is_gguf ? inside + 1 : "");
    HubName name;
    HubCache cache;
    if (!hub_name_parse(plain.text, &name) ||
        hub_cache_init(&cache, ledger, &name, NULL) != SNUG_OK ||
        !starts_with(path, cache.folder.text)) {
        return (LongText){""};
    }
    hub_cache_resolve(&cache, "main");
    return cache.commit[0] && starts_with(commit, cache.commit)
               ? plain
               : text_format("%s@%.*s", plain.text, (int)(inside - commit), commit);
}

Hasher checksum_start(const ListedFile *entry) {
    if (strlen(entry->hash) != SHA1_DIGITS) {
        return hash_sha256();
    }
    Hasher hash = hash_sha1();
    const LongText header = text_format("blob %" PRIu64, entry->size);
    hash_add(&hash, header.text, strlen(header.text) + 1);
    return hash;
}

snug_status checksum_add_file(const HubCache *cache, Hasher *hash, const ListedFile *entry,
                              const char *path, uint64_t bytes, snug_error *error) {
    const LongText step = text_format("Checking %s", entry->name);
    File *file;
    TRY(file_open(cache->ledger, path, &file, error));
    uint8_t *chunk = ledger_alloc(cache->ledger, CHUNK_BYTES);
    snug_status status = chunk ? SNUG_OK : FAIL_MEMORY(cache->ledger, "checking a file", error);
    for (uint64_t done = 0; status == SNUG_OK && done < bytes; done += CHUNK_BYTES) {
        const size_t count = size_min(CHUNK_BYTES, bytes - done);
        status = file_read(file, done, chunk, count, error);
        if (status == SNUG_OK) {
            hash_add(hash, chunk, count);
            status = progress_report(cache->progress, step.text, done + count, entry->size, error);
        }
    }
    ledger_free(chunk);
    file_close(file);
    return status;
}

bool checksum_size_matches(const ListedFile *entry, const char *path) {
    return os_path_kind_of(path) == OS_PATH_FILE && os_path_file_bytes(path) == entry->size;
}

bool checksum_matches(Hasher *hash, const ListedFile *entry) {
    const HashDigest digest = hash_finish(hash);
    char digits[SHA256_DIGITS + 1] = "";
    base16_encode_update(digits, hash->algorithm->digest_size, digest.bytes);
    return strcmp(digits, entry->hash) == 0;
}

snug_status checksum_verify(const HubCache *cache, const ListedFile *entry, const char *path,
                            bool *intact, snug_error *error) {
    *intact = false;
    if (checksum_size_matches(entry, path)) {
        Hasher hash = checksum_start(entry);
        TRY(checksum_add_file(cache, &hash, entry, path, entry->size, error));
        *intact = checksum_matches(&hash, entry);
    }
    return SNUG_OK;
}
