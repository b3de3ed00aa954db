#include "hub/cache.h"

#include "base/affix.h"
#include "hub/checksum.h"
#include "hub/settings.h"
#include "os/fs.h"

#include <string.h>

#define MAX_FOLDER_DEPTH 8
#define REPOSITORY_PREFIX "models--"
#define SNAPSHOTS "/snapshots/"

snug_status cache_init(cache *store, ledger *book, const hub_name *name, snug_error *error) {
    long_text root;
    TRY(settings_cache_folder(&root, error));
    const long_text leaf = text_format(REPOSITORY_PREFIX "%s--%s", name->owner, name->repository);
    *store = (cache){.book = book,
                     .folder = text_format("%s/%s", root.text, leaf.text),
                     .locks = text_format("%s/.locks/%s", root.text, leaf.text)};
    return SNUG_OK;
}

static long_text ref_path(const cache *store, const char *revision) {
    return text_format("%s/refs/%s", store->folder.text, revision);
}

static long_text listing_path(const cache *store) {
    return text_format("%s/.snug/%s", store->folder.text, store->commit);
}

long_text cache_snapshot(const cache *store) {
    return text_format("%s" SNAPSHOTS "%s", store->folder.text, store->commit);
}

long_text cache_file(const cache *store, const char *name) {
    return text_format("%s/%s", cache_snapshot(store).text, name);
}

long_text cache_blob(const cache *store, const listed_file *entry, const char *suffix) {
    return text_format("%s/blobs/%s%s", store->folder.text, entry->hash, suffix);
}

long_text cache_linked_hash(const cache *store, const char *name) {
    long_text target;
    const bool linked = fs_read_link(cache_file(store, name).text, target.text, sizeof target.text);
    const char *slash = linked ? strrchr(target.text, '/') : NULL;
    return text_format("%s", slash && name_is_hash(slash + 1) ? slash + 1 : "");
}

void cache_resolve(cache *store, const char *revision) {
    long_text word = text_format("%s", revision);
    if (!name_is_hex(revision, COMMIT_DIGITS)) {
        /* A damaged ref is as good as none: the hub is asked, and it is written again. */
        (void)settings_read_word(store->book, ref_path(store, revision).text, &word, NULL);
    }
    store->commit[0] = '\0';
    if (name_is_hex(word.text, COMMIT_DIGITS)) {
        memcpy(store->commit, word.text, sizeof store->commit);
    }
}

static snug_status add_snapshot_files(const cache *store, const char *inside, int depth,
                                      listing *all, snug_error *error) {
    buffer names = {.book = store->book};
    snug_status status = names_in_folder(cache_file(store, inside).text, &names, error);
    for (const char *leaf = NULL; status == SNUG_OK && (leaf = names_next(&names, leaf));) {
        const long_text name = text_format("%s%s", inside, leaf);
        const os_path_kind kind = os_path_kind_of(cache_file(store, name.text).text);
        if (kind == OS_PATH_FILE) {
            status = listing_add(all, name.text, error);
        } else if (kind == OS_PATH_FOLDER && depth < MAX_FOLDER_DEPTH) {
            status = add_snapshot_files(store, text_format("%s/", name.text).text, depth + 1, all,
                                        error);
        }
    }
    buffer_release(&names);
    return status;
}

static snug_status add_recorded_files(const cache *store, listing *all, snug_error *error) {
    file *source;
    TRY(file_open(store->book, listing_path(store).text, &source, error));
    buffer names = {.book = store->book};
    char *text = buffer_extend(&names, source->size + 1);
    snug_status status = text ? file_read(source, 0, text, source->size, error)
                              : FAIL_MEMORY(store->book, "the list of files", error);
    if (status == SNUG_OK) {
        text[source->size] = '\0';
    }
    while (status == SNUG_OK && text) {
        status = listing_add(all, strsep(&text, "\n"), error);
    }
    buffer_release(&names);
    file_close(source);
    return status;
}

static snug_status choose_cached(const cache *store, const char *tag, bool needs_weights,
                                 bool strict, listing *all, snug_error *error) {
    const bool recorded = strict && os_path_kind_of(listing_path(store).text) == OS_PATH_FILE;
    TRY(recorded ? add_recorded_files(store, all, error)
                 : add_snapshot_files(store, "", 0, all, error));
    TRY(listing_choose(all, tag, needs_weights, error));
    TRY(listing_choose_shards(all, cache_snapshot(store).text, error));
    for (size_t i = 0; i < all->count; i++) {
        const listed_file *entry = &all->files[i];
        if (entry->role != ROLE_UNUSED &&
            os_path_kind_of(cache_file(store, entry->name).text) != OS_PATH_FILE) {
            return FAIL(error, SNUG_BAD_MODEL, "%s is missing", entry->name);
        }
    }
    /* transformers fetches a model and its tokenizer apart. */
    if (strict && !recorded && !all->gguf && !listing_has_tokenizer(all)) {
        return FAIL(error, SNUG_BAD_MODEL, "the tokenizer is missing");
    }
    return SNUG_OK;
}

snug_status cache_open_chosen(const cache *store, const listing *all, location *found,
                              snug_error *error) {
    const long_text path = all->gguf ? cache_file(store, all->gguf) : cache_snapshot(store);
    return location_open(store->book, path.text, found, error);
}

snug_status cache_open(const cache *store, const char *tag, bool needs_weights, bool strict,
                       location *found, snug_error *error) {
    if (!store->commit[0]) {
        return FAIL(error, SNUG_BAD_MODEL, "%s has no such revision", store->folder.text);
    }
    listing all = listing_empty(store->book);
    snug_status status = choose_cached(store, tag, needs_weights, strict, &all, error);
    if (status == SNUG_OK) {
        status = cache_open_chosen(store, &all, found, error);
    }
    listing_release(&all);
    return status;
}

static snug_status verify_file(const cache *store, listed_file *entry,
                               const snug_progress *progress, snug_error *error) {
    const long_text hash = cache_linked_hash(store, entry->name);
    const long_text path = cache_file(store, entry->name);
    bool intact = true;
    if (hash.text[0]) {
        memcpy(entry->hash, hash.text, sizeof entry->hash);
        entry->size = fs_file_bytes(path.text);
        TRY(checksum_verify(store->book, entry, path.text, progress, &intact, error));
    }
    return intact
               ? SNUG_OK
               : FAIL(error, SNUG_FAILED,
                      "%s is damaged, and HF_HUB_OFFLINE forbids its repair; unset it", path.text);
}

snug_status cache_verify(const cache *store, const char *tag, const snug_progress *progress,
                         snug_error *error) {
    listing all = listing_empty(store->book);
    snug_status status = choose_cached(store, tag, true, false, &all, error);
    for (size_t i = 0; status == SNUG_OK && i < all.count; i++) {
        if (all.files[i].role != ROLE_UNUSED) {
            status = verify_file(store, &all.files[i], progress, error);
        }
    }
    listing_release(&all);
    return status;
}

snug_status cache_check_write(int code, const char *path, snug_error *error) {
    return code == 0 ? SNUG_OK
                     : FAIL(error, SNUG_FAILED,
                            "cannot write %s: %s; set HF_HOME to a writable folder with room", path,
                            strerror(code));
}

snug_status cache_link(const cache *store, const listed_file *entry, snug_error *error) {
    const long_text path = cache_file(store, entry->name);
    long_text target = text_format("../../blobs/%s", entry->hash);
    for (const char *slash = entry->name; (slash = strchr(slash, '/')); slash++) {
        target = text_format("../%s", target.text);
    }
    int code = fs_make_parents(path.text);
    /* On a file system without links the snapshot holds the file itself. */
    if (code == 0 && fs_link(target.text, path.text) != 0) {
        code = fs_rename(cache_blob(store, entry, "").text, path.text);
    }
    return cache_check_write(code, path.text, error);
}

void cache_begin(const cache *store, const listing *all) {
    buffer lines = {.book = store->book};
    bool whole = true;
    for (size_t i = 0; whole && i < all->count; i++) {
        const char *name = all->files[i].name;
        whole = buffer_append(&lines, name, strlen(name)) && buffer_append(&lines, "\n", 1);
    }
    /* A read-only cache that already has the model does without. */
    if (whole && fs_make_parents(cache_file(store, "").text) == 0) {
        (void)fs_replace(listing_path(store).text, lines.data, lines.size);
    }
    buffer_release(&lines);
}

snug_status cache_move_ref(const cache *store, const char *revision, snug_error *error) {
    cache before = *store;
    cache_resolve(&before, revision);
    if (strcmp(before.commit, store->commit) == 0) {
        return SNUG_OK;
    }
    const long_text path = ref_path(store, revision);
    return cache_check_write(fs_replace(path.text, store->commit, COMMIT_DIGITS), path.text, error);
}

bool cache_recognise(cache *store, ledger *book, const char *path) {
    *store = (cache){.book = book, .folder = text_format("%s", path)};
    const long_text snapshots = cache_snapshot(store);
    if (os_path_kind_of(snapshots.text) != OS_PATH_FOLDER ||
        os_path_kind_of(text_format("%s/config.json", path).text) != OS_PATH_ABSENT) {
        return false;
    }
    cache_resolve(store, "main");
    buffer names = {.book = book};
    const bool listed = names_in_folder(snapshots.text, &names, NULL) == SNUG_OK;
    bool any = false;
    for (const char *name = NULL; listed && (name = names_next(&names, name));) {
        any |= name_is_hex(name, COMMIT_DIGITS);
    }
    if (any && !store->commit[0] && names.size == sizeof store->commit) {
        cache_resolve(store, names.data);
    }
    buffer_release(&names);
    return any;
}

long_text cache_name_of(ledger *book, const char *path) {
    const char *leaf = strstr(path, REPOSITORY_PREFIX);
    const char *snapshot = leaf ? strstr(leaf, SNAPSHOTS) : NULL;
    const char *owner = leaf ? leaf + strlen(REPOSITORY_PREFIX) : NULL;
    const char *joint = snapshot ? strstr(owner, "--") : NULL;
    if (!joint || joint + 2 > snapshot) {
        return (long_text){""};
    }
    const char *commit = snapshot + strlen(SNAPSHOTS), *inside = strchrnul(commit, '/');
    const bool is_gguf = ends_caseless(inside, ".gguf");
    const long_text plain =
        text_format("%.*s/%.*s%s%s", (int)(joint - owner), owner, (int)(snapshot - joint - 2),
                    joint + 2, is_gguf ? ":" : "", is_gguf ? inside + 1 : "");
    hub_name name;
    cache store;
    if (!name_parse(plain.text, &name) || cache_init(&store, book, &name, NULL) != SNUG_OK ||
        !starts_with(path, store.folder.text)) {
        return (long_text){""};
    }
    cache_resolve(&store, "main");
    return store.commit[0] && starts_with(commit, store.commit)
               ? plain
               : text_format("%s@%.*s", plain.text, (int)(inside - commit), commit);
}
