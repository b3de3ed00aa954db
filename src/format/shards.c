/* Reads a checkpoint's shards, which an index file or their numbered names tie together. */
#include "base/size.h"
#include "base/text_view.h"
#include "base/whole_file.h"
#include "format/diagnosis.h"
#include "format/directory.h"
#include "format/file_name.h"
#include "format/parsing.h"

#include <stdio.h>

#define MAX_INDEX_BYTES (64 * MIB)

static snug_status read_tensors(Directory *directory, File *file, snug_error *error) {
    if (directory->checkpoint->format == FORMAT_SAFETENSORS) {
        return safetensors_read(directory, file, error);
    }
    if (directory->checkpoint->format == FORMAT_PYTORCH) {
        return pytorch_read(directory, file, error);
    }
    return FAIL_DAMAGED(file, error, "it is not a safetensors or PyTorch file");
}

static snug_status read_shard(Directory *directory, const char *name, snug_error *error) {
    File *file;
    TRY(directory_add_shard(directory, name, &file, error));
    return read_tensors(directory, file, error);
}

/* ---- Sets with an index ---- */

typedef struct IndexEntry {
    const char *tensor;
    uint32_t shard;
} IndexEntry;

typedef struct ShardIndex {
    const File *file;
    Arena arena;
    Buffer shards;  /* the distinct file names, as const char * */
    Buffer entries; /* an IndexEntry for each tensor */
} ShardIndex;

enum { IN_WEIGHT_MAP = 1, IN_OTHER };

static int claim_weight_map(void *user, const char *const *keys, size_t depth) {
    (void)user;
    if (depth == 0) {
        return 0;
    }
    return keys[0] && strcmp(keys[0], "weight_map") == 0 ? IN_WEIGHT_MAP : IN_OTHER;
}

static bool stays_in_folder(const char *path) {
    char enclosed[FILE_NAME_BYTES + 2];
    snprintf(enclosed, sizeof enclosed, "/%s/", path);
    return path[0] != '/' && !strchr(path, '\\') && !strstr(enclosed, "/../");
}

static snug_status number_shard(ShardIndex *index, const char *name, uint32_t *number,
                                snug_error *error) {
    const char *const *names = index->shards.data;
    const uint32_t count = (uint32_t)(index->shards.size / sizeof *names);
    /* The search goes backwards, because neighbouring tensors mostly share a shard. */
    for (*number = count; (*number)-- > 0;) {
        if (strcmp(names[*number], name) == 0) {
            return SNUG_OK;
        }
    }
    if (!stays_in_folder(name)) {
        return FAIL(error, SNUG_BAD_MODEL,
                    "%s points to %s, which is outside its folder; put the shards beside the index "
                    "and name them without a path",
                    index->file->path, name);
    }
    if (count == MAX_FILES) {
        return FAIL_DAMAGED(index->file, error, "it names more than %d shards", MAX_FILES);
    }
    *number = count;
    const char *copy = arena_copy_text(&index->arena, name, strlen(name));
    if (!copy || !buffer_append(&index->shards, &copy, sizeof copy)) {
        return FAIL_MEMORY(index->arena.ledger, "the index of shards", error);
    }
    return SNUG_OK;
}

static snug_status add_index_entry(void *user, int tag, const Value *child, size_t key_length,
                                   snug_error *error) {
    ShardIndex *index = user;
    if (tag != IN_WEIGHT_MAP) {
        return SNUG_OK;
    }
    if (!child->key || child->kind != VALUE_STRING || child->count == 0 ||
        child->count >= FILE_NAME_BYTES || strlen(child->string) != child->count) {
        return FAIL_DAMAGED(index->file, error, "weight_map must map tensors to file names");
    }
    if (index->entries.size == MAX_TENSORS * sizeof(IndexEntry)) {
        return FAIL_DAMAGED(index->file, error, "it names more than %d tensors", MAX_TENSORS);
    }
    IndexEntry added = {.tensor = arena_copy_text(&index->arena, child->key, key_length)};
    TRY(number_shard(index, child->string, &added.shard, error));
    if (!added.tensor || !buffer_append(&index->entries, &added, sizeof added)) {
        return FAIL_MEMORY(index->arena.ledger, "the index of shards", error);
    }
    return SNUG_OK;
}

/* Converters drop a tied output matrix and RoPE's buffers from the shards, but may leave them in
 * the index. If the output matrix is needed after all, binding the model reports it. */
static bool may_be_dropped(const char *name) {
    return strcmp(name, "lm_head.weight") == 0 || ends_caseless(name, ".inv_freq");
}

static snug_status follow_index(Directory *directory, File *file, ShardIndex *index,
                                snug_error *error) {
    if (file->size > MAX_INDEX_BYTES) {
        return FAIL_DAMAGED(file, error, "it is over the limit of %s for an index",
                            size_format(MAX_INDEX_BYTES).text);
    }
    TRY(file_check_not_placeholder(file, error));
    const JsonVisitor visitor = {
        .claim = claim_weight_map, .visit = add_index_entry, .user = index};
    TRY(quota_visit_json(directory->ledger, file, 0, file->size, &visitor, error));
    const char *const *shards = index->shards.data;
    if (!shards) {
        return FAIL_DAMAGED(file, error, "it has no weight_map, or an empty one");
    }
    for (size_t i = 0; i < index->shards.size / sizeof *shards; i++) {
        TRY(read_shard(directory, shards[i], error));
    }
    TRY(directory_finish(directory, error));
    const IndexEntry *entries = index->entries.data;
    for (size_t i = 0; i < index->entries.size / sizeof *entries; i++) {
        const Tensor *tensor = checkpoint_find(directory->checkpoint, entries[i].tensor);
        if (tensor ? tensor->file != entries[i].shard : !may_be_dropped(entries[i].tensor)) {
            return FAIL(error, SNUG_BAD_MODEL,
                        "%s puts tensor %s in %s, which lacks it; the index and the shards may be "
                        "from different versions, so download them again",
                        file->path, entries[i].tensor, shards[entries[i].shard]);
        }
    }
    return SNUG_OK;
}

/* Reads the shards that an index lists, and closes the index. */
static snug_status read_indexed(Directory *directory, File *file, snug_error *error) {
    ShardIndex index = {.file = file,
                        .arena = {.ledger = directory->ledger},
                        .shards = {.ledger = directory->ledger},
                        .entries = {.ledger = directory->ledger}};
    const snug_status status = follow_index(directory, file, &index, error);
    buffer_release(&index.entries);
    buffer_release(&index.shards);
    arena_release(&index.arena);
    file_close(file);
    return status;
}

/* ---- Sets that are named by one of their shards ---- */

static snug_status read_numbered(Directory *directory, const PartName *set, snug_error *error) {
    char name[FILE_NAME_BYTES + sizeof ".index.json"];
    const int stem_length = set->prefix_length > 0 ? set->prefix_length - 1 : 0;
    snprintf(name, sizeof name, "%.*s%s.index.json", stem_length, set->name,
             strrchr(set->name, '.'));
    File *index;
    TRY(directory->weights->open(directory->weights, name, &index, error));
    if (index) {
        return read_indexed(directory, index, error);
    }
    for (uint32_t number = 1; number <= set->total; number++) {
        part_name_format(set, number, name);
        TRY(read_shard(directory, name, error));
    }
    return directory_finish(directory, error);
}

snug_status shards_read(Directory *directory, const char *name, snug_error *error) {
    const bool is_index = ends_caseless(name, ".json");
    Folder *folder = directory->weights;
    File *file;
    TRY(is_index ? folder->open(folder, name, &file, error)
                 : directory_add_file(directory, name, &file, error));
    if (!file) {
        return FAIL(error, SNUG_BAD_MODEL, "%s/%s does not exist; check the path", folder->path,
                    name);
    }
    if (is_index) {
        return read_indexed(directory, file, error);
    }
    PartName set;
    if (directory->checkpoint->format == FORMAT_GGUF) {
        TRY(gguf_read(directory, file, name, error));
    } else if (directory->settings_only) {
        return SNUG_OK;
    } else if (part_name_parse(name, &set) && set.total > 1) {
        directory_drop_file(directory);
        return read_numbered(directory, &set, error);
    } else {
        TRY(read_tensors(directory, file, error));
    }
    return directory_finish(directory, error);
}
