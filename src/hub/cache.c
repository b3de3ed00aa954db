#include "hub/cache.h"

#include "base/affix.h"
#include "hub/checksum.h"
#include "hub/settings.h"

#include <string.h>

#define MAX_FOLDER_DEPTH 8
#define REPOSITORY_PREFIX "models--"
#define SNAPSHOTS "/snapshots/"

snug_status cache_init(HubCache *cache, Ledger *ledger, const HubName *name, snug_error *error) {
    LongText root;
    TRY(settings_cache_folder(&root, error));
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

LongText cache_snapshot(const HubCache *cache) {
    return text_format("%s" SNAPSHOTS "%s", cache->folder.text, cache->commit);
}

LongText cache_file(const HubCache *cache, const char *name) {
    return text_format("%s/%s", cache_snapshot(cache).text, name);
}

LongText cache_blob(const HubCache *cache, const ListedFile *entry, const char *suffix) {
    return text_format("%s/blobs/%s%s", cache->folder.text, entry->hash, suffix);
}

LongText cache_linked_hash(const HubCache *cache, const char *name) {
    LongText target;
    const bool linked =
        os_path_read_link(cache_file(cache, name).text, target.text, sizeof target.text);
    const char *slash = linked ? strrchr(target.text, '/') : NULL;
    return text_format("%s", slash && name_is_hash(slash + 1) ? slash + 1 : "");
}

void cache_resolve(HubCache *cache, const char *revision) {
    LongText word = text_format("%s", revision);
    if (!name_is_hex(revision, COMMIT_DIGITS)) {
        /* A damaged ref is as good as none: the hub is asked, and it is written again. */
        (void)settings_read_word(cache->ledger, ref_path(cache, revision).text, &word, NULL);
    }
    cache->commit[0] = '\0';
    if (name_is_hex(word.text, COMMIT_DIGITS)) {
        memcpy(cache->commit, word.text, sizeof cache->commit);
    }
}

static snug_status add_snapshot_files(const HubCache *cache, const char *inside, int depth,
                                      Listing *listing, snug_error *error) {
    Buffer names = {.ledger = cache->ledger};
    snug_status status = names_in_folder(cache_file(cache, inside).text, &names, error);
    for (const char *leaf = NULL; status == SNUG_OK && (leaf = names_next(&names, leaf));) {
        const LongText name = text_format("%s%s", inside, leaf);
        const OsPathKind kind = os_path_kind_of(cache_file(cache, name.text).text);
        if (kind == OS_PATH_FILE) {
            status = listing_add(listing, name.text, error);
        } else if (kind == OS_PATH_FOLDER && depth < MAX_FOLDER_DEPTH) {
            status = add_snapshot_files(cache, text_format("%s/", name.text).text, depth + 1,
                                        listing, error);
        }
    }
    buffer_release(&names);
    return status;
}

static snug_status add_recorded_files(const HubCache *cache, Listing *listing, snug_error *error) {
    File *file;
    TRY(file_open(cache->ledger, listing_path(cache).text, &file, error));
    Buffer names = {.ledger = cache->ledger};
    char *text = buffer_extend(&names, file->size + 1);
    snug_status status = text ? file_read(file, 0, text, file->size, error)
                              : FAIL_MEMORY(cache->ledger, "the list of files", error);
    if (status == SNUG_OK) {
        text[file->size] = '\0';
    }
    while (status == SNUG_OK && text) {
        status = listing_add(listing, strsep(&text, "\n"), error);
    }
    buffer_release(&names);
    file_close(file);
    return status;
}

static snug_status choose_cached(const HubCache *cache, const char *tag, bool needs_weights,
                                 bool strict, Listing *listing, snug_error *error) {
    const bool recorded = strict && os_path_kind_of(listing_path(cache).text) == OS_PATH_FILE;
    TRY(recorded ? add_recorded_files(cache, listing, error)
                 : add_snapshot_files(cache, "", 0, listing, error));
    TRY(listing_choose(listing, tag, needs_weights, error));
    TRY(listing_choose_shards(listing, cache_snapshot(cache).text, error));
    for (size_t i = 0; i < listing->count; i++) {
        const ListedFile *entry = &listing->files[i];
        if (entry->role != ROLE_UNUSED &&
            os_path_kind_of(cache_file(cache, entry->name).text) != OS_PATH_FILE) {
            return FAIL(error, SNUG_BAD_MODEL, "%s is missing", entry->name);
        }
    }
    /* transformers fetches a model and its tokenizer apart. */
    if (strict && !recorded && !listing->gguf && !listing_has_tokenizer(listing)) {
        return FAIL(error, SNUG_BAD_MODEL, "the tokenizer is missing");
    }
    return SNUG_OK;
}

snug_status cache_open_chosen(const HubCache *cache, const Listing *listing, Location *found,
                              snug_error *error) {
    const LongText path = listing->gguf ? cache_file(cache, listing->gguf) : cache_snapshot(cache);
    return location_open(cache->ledger, path.text, found, error);
}

snug_status cache_open(const HubCache *cache, const char *tag, bool needs_weights, bool strict,
                       Location *found, snug_error *error) {
    if (!cache->commit[0]) {
        return FAIL(error, SNUG_BAD_MODEL, "%s has no such revision", cache->folder.text);
    }
    Listing listing = listing_empty(cache->ledger);
    snug_status status = choose_cached(cache, tag, needs_weights, strict, &listing, error);
    if (status == SNUG_OK) {
        status = cache_open_chosen(cache, &listing, found, error);
    }
    listing_release(&listing);
    return status;
}

static snug_status verify_file(const HubCache *cache, ListedFile *entry,
                               const snug_progress *progress, snug_error *error) {
    const LongText hash = cache_linked_hash(cache, entry->name);
    const LongText path = cache_file(cache, entry->name);
    bool intact = true;
    if (hash.text[0]) {
        memcpy(entry->hash, hash.text, sizeof entry->hash);
        entry->size = os_path_file_bytes(path.text);
        TRY(checksum_verify(cache->ledger, entry, path.text, progress, &intact, error));
    }
    return intact
               ? SNUG_OK
               : FAIL(error, SNUG_FAILED,
                      "%s is damaged, and HF_HUB_OFFLINE forbids its repair; unset it", path.text);
}

snug_status cache_verify(const HubCache *cache, const char *tag, const snug_progress *progress,
                         snug_error *error) {
    Listing listing = listing_empty(cache->ledger);
    snug_status status = choose_cached(cache, tag, true, false, &listing, error);
    for (size_t i = 0; status == SNUG_OK && i < listing.count; i++) {
        if (listing.files[i].role != ROLE_UNUSED) {
            status = verify_file(cache, &listing.files[i], progress, error);
        }
    }
    listing_release(&listing);
    return status;
}

snug_status cache_check_write(int code, const char *path, snug_error *error) {
    return code == 0 ? SNUG_OK
                     : FAIL(error, SNUG_FAILED,
                            "cannot write %s: %s; set HF_HOME to a writable folder with room", path,
                            strerror(code));
}

snug_status cache_link(const HubCache *cache, const ListedFile *entry, snug_error *error) {
    const LongText path = cache_file(cache, entry->name);
    LongText target = text_format("../../blobs/%s", entry->hash);
    for (const char *slash = entry->name; (slash = strchr(slash, '/')); slash++) {
        target = text_format("../%s", target.text);
    }
    int code = os_path_make_parents(path.text);
    /* On a file system without links the snapshot holds the file itself. */
    if (code == 0 && os_path_link(target.text, path.text) != 0) {
        code = os_path_rename(cache_blob(cache, entry, "").text, path.text);
    }
    return cache_check_write(code, path.text, error);
}

void cache_begin(const HubCache *cache, const Listing *listing) {
    Buffer lines = {.ledger = cache->ledger};
    bool whole = true;
    for (size_t i = 0; whole && i < listing->count; i++) {
        const char *name = listing->files[i].name;
        whole = buffer_append(&lines, name, strlen(name)) && buffer_append(&lines, "\n", 1);
    }
    /* A read-only cache that already has the model does without. */
    if (whole && os_path_make_parents(cache_file(cache, "").text) == 0) {
        (void)os_path_write_file(listing_path(cache).text, lines.data, lines.size);
    }
    buffer_release(&lines);
}

snug_status cache_move_ref(const HubCache *cache, const char *revision, snug_error *error) {
    HubCache before = *cache;
    cache_resolve(&before, revision);
    if (strcmp(before.commit, cache->commit) == 0) {
        return SNUG_OK;
    }
    const LongText path = ref_path(cache, revision);
    return cache_check_write(os_path_write_file(path.text, cache->commit, COMMIT_DIGITS), path.text,
                             error);
}

bool cache_recognise(HubCache *cache, Ledger *ledger, const char *path) {
    *cache = (HubCache){.ledger = ledger, .folder = text_format("%s", path)};
    const LongText snapshots = cache_snapshot(cache);
    if (os_path_kind_of(snapshots.text) != OS_PATH_FOLDER ||
        os_path_kind_of(text_format("%s/config.json", path).text) != OS_PATH_ABSENT) {
        return false;
    }
    cache_resolve(cache, "main");
    Buffer names = {.ledger = ledger};
    const bool listed = names_in_folder(snapshots.text, &names, NULL) == SNUG_OK;
    bool any = false;
    for (const char *name = NULL; listed && (name = names_next(&names, name));) {
        any |= name_is_hex(name, COMMIT_DIGITS);
    }
    if (any && !cache->commit[0] && names.size == sizeof cache->commit) {
        cache_resolve(cache, names.data);
    }
    buffer_release(&names);
    return any;
}

LongText cache_name_of(Ledger *ledger, const char *path) {
    const char *leaf = strstr(path, REPOSITORY_PREFIX);
    const char *snapshot = leaf ? strstr(leaf, SNAPSHOTS) : NULL;
    const char *owner = leaf ? leaf + strlen(REPOSITORY_PREFIX) : NULL;
    const char *joint = snapshot ? strstr(owner, "--") : NULL;
    if (!joint || joint + 2 > snapshot) {
        return (LongText){""};
    }
    const char *commit = snapshot + strlen(SNAPSHOTS), *inside = strchrnul(commit, '/');
    const bool is_gguf = ends_caseless(inside, ".gguf");
    const LongText plain =
        text_format("%.*s/%.*s%s%s", (int)(joint - owner), owner, (int)(snapshot - joint - 2),
                    joint + 2, is_gguf ? ":" : "", is_gguf ? inside + 1 : "");
    HubName name;
    HubCache cache;
    if (!name_parse(plain.text, &name) || cache_init(&cache, ledger, &name, NULL) != SNUG_OK ||
        !starts_with(path, cache.folder.text)) {
        return (LongText){""};
    }
    cache_resolve(&cache, "main");
    return cache.commit[0] && starts_with(commit, cache.commit)
               ? plain
               : text_format("%s@%.*s", plain.text, (int)(inside - commit), commit);
}
