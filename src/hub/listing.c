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

Listing listing_empty(Ledger *ledger) {
    return (Listing){.names = {.ledger = ledger}, .storage = {.ledger = ledger}};
}

void listing_release(Listing *listing) {
    arena_release(&listing->names);
    buffer_release(&listing->storage);
    *listing = listing_empty(listing->names.ledger);
}

snug_status listing_add(Listing *listing, const char *name, snug_error *error) {
    if (!name_is_safe(name)) {
        return SNUG_OK;
    }
    if (listing->count == LISTING_MAX_FILES) {
        return FAIL(error, SNUG_BAD_MODEL, "the repository has over %d files", LISTING_MAX_FILES);
    }
    const ListedFile entry = {.name = arena_copy_text(&listing->names, name, strlen(name))};
    if (!entry.name || !buffer_append(&listing->storage, &entry, sizeof entry)) {
        return FAIL_MEMORY(listing->names.ledger, "the list of files", error);
    }
    listing->files = listing->storage.data;
    listing->count++;
    return SNUG_OK;
}

static int compare_names(const void *left, const void *right) {
    return strcmp(((const ListedFile *)left)->name, ((const ListedFile *)right)->name);
}

ListedFile *listing_find(const Listing *listing, const char *name) {
    const ListedFile key = {.name = name};
    return listing->count ? bsearch(&key, listing->files, listing->count, sizeof key, compare_names)
                          : NULL;
}

bool listing_has_tokenizer(const Listing *listing) {
    return listing_find(listing, "tokenizer.json") || listing_find(listing, "tokenizer.model") ||
           (listing_find(listing, "vocab.json") && listing_find(listing, "merges.txt"));
}

static void choose_setting(Listing *listing, const char *name) {
    ListedFile *entry = listing_find(listing, name);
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
    PartName shard;
    return ends_caseless(name, ending) && !strchr(name, '/') && !part_name_parse(name, &shard);
}

/* Returns how many files are equally good, with their names in `rivals`. */
static size_t find_weights(const Listing *listing, ListedFile **found, LongText *rivals) {
    for (size_t i = 0; i < COUNT_OF(usual_weights); i++) {
        *found = listing_find(listing, usual_weights[i]);
        if (*found) {
            return 1;
        }
    }
    size_t count = 0;
    for (size_t ending = 0; count == 0 && ending < COUNT_OF(weight_endings); ending++) {
        for (size_t i = 0; i < listing->count; i++) {
            if (may_hold_weights(listing->files[i].name, weight_endings[ending])) {
                *found = &listing->files[i];
                text_list_add(rivals, (*found)->name, strlen((*found)->name));
                count++;
            }
        }
    }
    return count;
}

snug_status listing_choose(Listing *listing, const char *tag, bool needs_weights,
                           snug_error *error) {
    if (listing->count > 0) {
        qsort(listing->files, listing->count, sizeof *listing->files, compare_names);
    }
    ListedFile *weights = NULL;
    LongText rivals = {""};
    const size_t sets =
        listing_find(listing, "config.json") ? find_weights(listing, &weights, &rivals) : 0;
    if (*tag || (sets != 1 && gguf_choice_exists(listing))) {
        return gguf_choose(listing, tag, error);
    }
    for (size_t i = 0; i < COUNT_OF(settings_files); i++) {
        choose_setting(listing, settings_files[i]);
    }
    if (!listing_find(listing, "tokenizer.json")) {
        choose_setting(listing, "vocab.json");
        choose_setting(listing, "merges.txt");
    }
    if (!needs_weights) {
        return listing_has_tokenizer(listing)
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
    listing->index = ends_caseless(weights->name, ".json") ? weights->name : NULL;
    weights->role = listing->index ? ROLE_SETTINGS : ROLE_WEIGHTS;
    return SNUG_OK;
}

static int claim_weight_map(void *user, const char *const *keys, size_t depth) {
    (void)user;
    return depth == 1 && keys[0] && strcmp(keys[0], "weight_map") == 0;
}

static snug_status choose_shard(void *user, int tag, const Value *child, size_t key_length,
                                snug_error *error) {
    (void)tag, (void)key_length;
    const Listing *listing = user;
    const char *name = value_as_string(child);
    ListedFile *shard = name ? listing_find(listing, name) : NULL;
    if (!shard) {
        return FAIL(error, SNUG_BAD_MODEL, "%s names the shard \"%s\", which is missing",
                    listing->index, name ? name : "");
    }
    shard->role = shard->role == ROLE_UNUSED ? ROLE_WEIGHTS : shard->role;
    return SNUG_OK;
}

snug_status listing_choose_shards(Listing *listing, const char *snapshot, snug_error *error) {
    if (!listing->index) {
        return SNUG_OK;
    }
    File *file;
    TRY(file_open(listing->names.ledger, text_format("%s/%s", snapshot, listing->index).text, &file,
                  error));
    const JsonVisitor visitor = {claim_weight_map, choose_shard, listing};
    const Value *root;
    const snug_status status =
        json_read(&listing->names, file, 0, file->size, &visitor, &root, error);
    file_close(file);
    TRY(status);
    for (size_t i = 0; i < listing->count; i++) {
        if (listing->files[i].role == ROLE_WEIGHTS) {
            return SNUG_OK;
        }
    }
    return FAIL(error, SNUG_BAD_MODEL, "%s names no shards in a weight_map", listing->index);
}
