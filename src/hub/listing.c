#include "hub/listing.h"

#include "base/affix.h"
#include "base/json.h"
#include "base/size.h"
#include "hub/gguf_choice.h"

#include <stdlib.h>
#include <string.h>

static const char *const settings_files[] = {
    "config.json",           "generation_config.json",  "quantize_config.json",
    "quant_config.json",     "tokenizer.json",          "tokenizer.model",
    "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
    "chat_template.jinja",   "chat_template.json",      "additional_chat_templates/tool_use.jinja",
    "adapter_config.json",
};

/* In transformers' order of preference. */
static const char *const usual_weights[] = {"model.safetensors", "model.safetensors.index.json",
                                            "pytorch_model.bin", "pytorch_model.bin.index.json"};

/* Early quantisers named their file as they liked. */
static const char *const weight_endings[] = {
    ".safetensors.index.json", ".safetensors", ".bin.index.json", ".bin", ".pt", ".pth"};

static const char *const other_files[] = {"consolidated", "adapter_",  "training_args",
                                          "optimizer",    "scheduler", "rng_state",
                                          "scaler",       "openvino",  "ggml"};

listing listing_empty(ledger *book) {
    return (listing){.names = {.book = book}, .storage = {.book = book}};
}

void listing_release(listing *all) {
    arena_release(&all->names);
    buffer_release(&all->storage);
    *all = listing_empty(all->names.book);
}

snug_status listing_add(listing *all, const char *name, snug_error *error) {
    if (!name_is_safe(name)) {
        return SNUG_OK;
    }
    if (all->count == LISTING_MAX_FILES) {
        return FAIL(error, SNUG_BAD_MODEL, "the repository has over %d files", LISTING_MAX_FILES);
    }
    const listed_file entry = {.name = arena_copy_text(&all->names, name, strlen(name))};
    if (!entry.name || !buffer_append(&all->storage, &entry, sizeof entry)) {
        return FAIL_MEMORY(all->names.book, "the list of files", error);
    }
    all->files = all->storage.data;
    all->count++;
    return SNUG_OK;
}

static int compare_names(const void *left, const void *right) {
    return strcmp(((const listed_file *)left)->name, ((const listed_file *)right)->name);
}

listed_file *listing_find(const listing *all, const char *name) {
    const listed_file key = {.name = name};
    return all->count ? bsearch(&key, all->files, all->count, sizeof key, compare_names) : NULL;
}

bool listing_has_tokenizer(const listing *all) {
    return listing_find(all, "tokenizer.json") || listing_find(all, "tokenizer.model") ||
           (listing_find(all, "vocab.json") && listing_find(all, "merges.txt"));
}

static void choose_setting(listing *all, const char *name) {
    listed_file *entry = listing_find(all, name);
    if (entry) {
        entry->role = ROLE_SETTINGS;
    }
}

static bool may_hold_weights(const char *name, const char *ending) {
    for (size_t i = 0; i < COUNT_OF(other_files); i++) {
        if (starts_caseless(name, other_files[i])) {
            return false;
        }
    }
    /* A shard is of no use without its index. */
    part_name shard;
    return ends_caseless(name, ending) && !strchr(name, '/') && !part_name_parse(name, &shard);
}

/* Returns how many files are equally good, with their names in `rivals`. */
static size_t find_weights(const listing *all, listed_file **found, long_text *rivals) {
    for (size_t i = 0; i < COUNT_OF(usual_weights); i++) {
        *found = listing_find(all, usual_weights[i]);
        if (*found) {
            return 1;
        }
    }
    size_t count = 0;
    for (size_t ending = 0; count == 0 && ending < COUNT_OF(weight_endings); ending++) {
        for (size_t i = 0; i < all->count; i++) {
            if (may_hold_weights(all->files[i].name, weight_endings[ending])) {
                *found = &all->files[i];
                text_list_add(rivals, (*found)->name, strlen((*found)->name));
                count++;
            }
        }
    }
    return count;
}

snug_status listing_choose(listing *all, const char *tag, bool needs_weights, snug_error *error) {
    if (all->count > 0) {
        qsort(all->files, all->count, sizeof *all->files, compare_names);
    }
    listed_file *weights = NULL;
    long_text rivals = {""};
    const size_t sets = listing_find(all, "config.json") ? find_weights(all, &weights, &rivals) : 0;
    if (*tag || (sets != 1 && gguf_choice_exists(all))) {
        return gguf_choose(all, tag, error);
    }
    for (size_t i = 0; i < COUNT_OF(settings_files); i++) {
        choose_setting(all, settings_files[i]);
    }
    if (!listing_find(all, "tokenizer.json")) {
        choose_setting(all, "vocab.json");
        choose_setting(all, "merges.txt");
    }
    if (!needs_weights) {
        return listing_has_tokenizer(all)
                   ? SNUG_OK
                   : FAIL(error, SNUG_BAD_MODEL,
                          "it has no tokenizer.json, tokenizer.model or vocab.json");
    }
    if (sets == 0) {
        return FAIL(error, SNUG_BAD_MODEL,
                    "it has no GGUF file, nor a config.json with safetensors or PyTorch weights "
                    "beside it; if it is an adapter, name a model with the adapter merged in");
    }
    if (sets > 1) {
        return FAIL(error, SNUG_BAD_MODEL,
                    "it has several sets of weights (%s); download one with its config.json and "
                    "tokenizer, and give the path",
                    rivals.text);
    }
    all->index = ends_caseless(weights->name, ".json") ? weights->name : NULL;
    weights->role = all->index ? ROLE_SETTINGS : ROLE_WEIGHTS;
    return SNUG_OK;
}

static int claim_weight_map(void *user, const char *const *keys, size_t depth) {
    (void)user;
    return depth == 1 && keys[0] && strcmp(keys[0], "weight_map") == 0;
}

static snug_status choose_shard(void *user, int tag, const value *child, size_t key_length,
                                snug_error *error) {
    (void)tag, (void)key_length;
    const listing *all = user;
    const char *name = value_as_string(child);
    listed_file *shard = name ? listing_find(all, name) : NULL;
    if (!shard) {
        return FAIL(error, SNUG_BAD_MODEL, "%s names the shard \"%s\", which is missing",
                    all->index, name ? name : "");
    }
    shard->role = shard->role == ROLE_UNUSED ? ROLE_WEIGHTS : shard->role;
    return SNUG_OK;
}

snug_status listing_choose_shards(listing *all, const char *snapshot, snug_error *error) {
    if (!all->index) {
        return SNUG_OK;
    }
    file *source;
    TRY(file_open(all->names.book, text_format("%s/%s", snapshot, all->index).text, &source,
                  error));
    const json_visitor visitor = {claim_weight_map, choose_shard, all};
    const value *root;
    const snug_status status =
        json_read(&all->names, source, 0, source->size, &visitor, &root, error);
    file_close(source);
    TRY(status);
    for (size_t i = 0; i < all->count; i++) {
        if (all->files[i].role == ROLE_WEIGHTS) {
            return SNUG_OK;
        }
    }
    return FAIL(error, SNUG_BAD_MODEL, "%s names no shards in a weight_map", all->index);
}
