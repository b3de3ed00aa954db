#include "engine/file_watch.h"

#include "base/size.h"
#include "base/text_view.h"
#include "os/file.h"
#include "os/thread.h"

#include <math.h>
#include <string.h>

/* A limit on the header bytes hashed. If it is exceeded, any change counts as another model. */
#define MOST_LAYOUT_BYTES (256 * MIB)

typedef struct LayoutReader {
    Hasher hash;
    uint64_t bytes;
} LayoutReader;

static bool add_range(LayoutReader *reader, File *file, uint64_t start, uint64_t end) {
    reader->bytes = size_add(reader->bytes, end - start);
    uint8_t chunk[16 * KIB];
    for (uint64_t count; start < end; start += count) {
        count = size_min(end - start, sizeof chunk);
        if (reader->bytes > MOST_LAYOUT_BYTES ||
            file_read(file, start, chunk, count, NULL) != SNUG_OK) {
            return false;
        }
        hash_add(&reader->hash, chunk, count);
    }
    return true;
}

/* Hashes all that lies before a file's first tensor and after its last. */
static bool add_headers(LayoutReader *reader, const Checkpoint *checkpoint, uint32_t index) {
    File *file = checkpoint->files[index];
    uint64_t first = file->size, last = 0;
    for (const Tensor *at = checkpoint->tensors;
         at < checkpoint->tensors + checkpoint->tensor_count; at++) {
        if (at->file == index) {
            first = size_min(first, at->offset);
            last = size_max(last, at->offset + at->bytes);
        }
    }
    OsFileInfo now;
    return os_file_describe(file->handle, &now) == 0 && now.size == file->size &&
           add_range(reader, file, 0, first) &&
           add_range(reader, file, size_max(first, last), file->size);
}

static bool holds_settings(const char *name) {
    return ends_caseless(name, ".json") || ends_caseless(name, ".jinja") ||
           ends_caseless(name, ".model") || strcmp(name, "merges.txt") == 0;
}

/* Hashes the settings and tokenizer files. They are listed in no order, so digests are summed. */
static bool add_settings(LayoutReader *reader, const Checkpoint *checkpoint, HashDigest *sum) {
    Folder *folder = checkpoint->folder;
    Buffer names = {.ledger = checkpoint->arena.ledger};
    bool complete = folder->list(folder, &names, NULL) == SNUG_OK;
    for (size_t at = 0; complete && at < names.size; at += strlen((char *)names.data + at) + 1) {
        const char *name = (char *)names.data + at;
        File *settings = NULL;
        if (holds_settings(name) && folder->open(folder, name, &settings, NULL) == SNUG_OK &&
            settings != NULL) {
            complete = add_range(reader, settings, 0, settings->size);
            const HashDigest digest = hash_finish(&reader->hash);
            for (size_t i = 0; i < sizeof digest.bytes; i++) {
                sum->bytes[i] += digest.bytes[i];
            }
        }
        file_close(settings);
    }
    buffer_release(&names);
    return complete;
}

static bool read_layout(const Checkpoint *checkpoint, HashDigest *layout) {
    LayoutReader reader = {.hash = hash_sha256()};
    for (uint32_t i = 0; i < checkpoint->file_count; i++) {
        if (!add_headers(&reader, checkpoint, i)) {
            return false;
        }
    }
    *layout = hash_finish(&reader.hash);
    return checkpoint->format == FORMAT_GGUF || add_settings(&reader, checkpoint, layout);
}

static bool has_same_layout(const FileWatch *watch, const Checkpoint *checkpoint) {
    HashDigest layout;
    return watch->knows_layout && read_layout(checkpoint, &layout) &&
           memcmp(layout.bytes, watch->layout.bytes, sizeof layout.bytes) == 0;
}

/* Mixes a 64-bit word into a stamp, as one step of the FNV-1a hash. */
static uint64_t fold(uint64_t stamp, uint64_t word) {
    return (stamp ^ word) * UINT64_C(0x100000001b3);
}

static FileStamps read_stamps(const Checkpoint *checkpoint) {
    FileStamps stamps = {0};
    for (uint32_t i = 0; i < checkpoint->file_count; i++) {
        OsFileInfo now = {0};
        (void)os_file_describe(checkpoint->files[i]->handle, &now);
        stamps.contents = fold(fold(stamps.contents, now.size), (uint64_t)now.modified_ns);
        stamps.status = fold(stamps.status, (uint64_t)now.changed_ns);
        stamps.links = fold(stamps.links, now.links);
    }
    return stamps;
}

static bool differ(FileStamps a, FileStamps b) {
    return a.contents != b.contents || a.status != b.status || a.links != b.links;
}

/* Records the files' stamps and layout, on the first call only. If the files have changed since the
 * model opened, the original layout is unknown, and a change counts as another model. */
static void begin_once(FileWatch *watch, const Checkpoint *checkpoint) {
    if (watch->begun) {
        return;
    }
    watch->begun = true;
    watch->seen = read_stamps(checkpoint);
    watch->seen_at = os_seconds();
    const bool is_read = read_layout(checkpoint, &watch->layout);
    for (uint32_t i = 0; i < checkpoint->file_count; i++) {
        if (file_check_unchanged(checkpoint->files[i], NULL) != SNUG_OK) {
            return;
        }
    }
    watch->knows_layout = is_read;
    watch->loaded = watch->seen;
}

static bool is_same_file(const File *file, OsFileId id) {
    OsFileInfo now;
    return os_file_describe(file->handle, &now) == 0 && os_file_id_equals(now.id, id);
}

typedef struct WriterSearch {
    const Checkpoint *checkpoint;
    const File *found;
} WriterSearch;

static bool is_changed_file(void *user, OsFileId id) {
    WriterSearch *search = user;
    for (uint32_t i = 0; i < search->checkpoint->file_count; i++) {
        const File *each = search->checkpoint->files[i];
        if (is_same_file(each, id) && file_check_unchanged(each, NULL) != SNUG_OK) {
            search->found = each;
            return true;
        }
    }
    return false;
}

static snug_session_state classify_change(const FileWatch *watch, const Checkpoint *checkpoint,
                                          snug_error *cause) {
    WriterSearch search = {.checkpoint = checkpoint};
    if (os_find_written_file(is_changed_file, &search)) {
        error_set(cause, SNUG_FAILED, "%s has changed, and a program has it open for writing",
                  search.found->path);
        return SNUG_SESSION_WRITING;
    }
    const bool same = has_same_layout(watch, checkpoint);
    error_set(cause, SNUG_FAILED, "%s was %s while in use", checkpoint->path,
              same ? "touched or rewritten" : "cut short or overwritten with another model");
    return same ? SNUG_SESSION_CHANGED : SNUG_SESSION_REPLACED;
}

/* A file that was deleted, moved or renamed over stays open here with its old contents. That
 * changes its ctime too, which in this case must not be taken for a write. */
static void follow_names(FileWatch *watch, const Checkpoint *checkpoint, FileStamps now) {
    uint32_t moved = 0;
    watch->moved_path = NULL;
    for (uint32_t i = 0; i < checkpoint->file_count; i++) {
        const File *each = checkpoint->files[i];
        OsFileId id;
        if (!os_path_find_file(each->path, &id) || !is_same_file(each, id)) {
            watch->moved_path = each->path;
            moved++;
        }
    }
    if (now.contents == watch->loaded.contents &&
        (now.links != watch->loaded.links || moved != watch->moved_count)) {
        watch->loaded = watch->seen = now;
    }
    watch->moved_count = moved;
}

void file_watch_check(FileWatch *watch, const Checkpoint *checkpoint, snug_session_health *health) {
    begin_once(watch, checkpoint);
    const FileStamps now = read_stamps(checkpoint);
    if (differ(now, watch->loaded)) {
        follow_names(watch, checkpoint, now);
    }
    if (watch->moved_path != NULL) {
        health->moved_path = watch->moved_path;
    }
    if (!differ(now, watch->loaded)) {
        return;
    }
    if (differ(now, watch->seen)) {
        watch->seen = now;
        watch->seen_at = os_seconds();
    }
    health->quiet_seconds = fmin(health->quiet_seconds, os_seconds() - watch->seen_at);
    snug_error cause;
    const snug_session_state found = classify_change(watch, checkpoint, &cause);
    if (found > health->state) {
        health->state = found;
        health->cause = cause;
    }
}

snug_status file_watch_accept(FileWatch *watch, const Checkpoint *checkpoint, snug_error *error) {
    begin_once(watch, checkpoint);
    const FileStamps now = read_stamps(checkpoint);
    if (differ(now, watch->loaded) &&
        classify_change(watch, checkpoint, error) != SNUG_SESSION_CHANGED) {
        return SNUG_FAILED;
    }
    for (uint32_t i = 0; i < checkpoint->file_count; i++) {
        file_accept_changes(checkpoint->files[i]);
    }
    watch->loaded = now;
    return SNUG_OK;
}
