#include "hub/listing.h"

#include "base/json.h"
#include "base/size.h"
#include "format/parsing.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#define DEFAULT_TAG "Q4_K_M"

static const char *const settings_files[] = {
    "config.json",           "generation_config.json",  "quantize_config.json",
    "quant_config.json",     "tokenizer.json",          "tokenizer.model",
    "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
    "chat_template.jinja",   "chat_template.json",      "additional_chat_templates/tool_use.jinja",
    "adapter_config.json",
};

/* The standard names of weights, in transformers' order of preference. */
static const char *const usual_weights[] = {"model.safetensors", "model.safetensors.index.json",
                                            "pytorch_model.bin", "pytorch_model.bin.index.json"};

/* Early quantisers gave their weights any name, so any file with such an ending may hold them. */
static const char *const weight_endings[] = {
    ".safetensors.index.json", ".safetensors", ".bin.index.json", ".bin", ".pt", ".pth"};

/* A file whose name starts with one of these holds no weights that Snug reads. */
static const char *const other_files[] = {"consolidated", "adapter_",  "training_args", "optimizer",
                                          "scheduler",    "rng_state", "scaler",        "openvino",
                                          "ggml",         NULL};

Listing listing_empty(Ledger *ledger) {
    return (Listing){.arena = {.ledger = ledger}, .storage = {.ledger = ledger}};
}

void listing_release(Listing *listing) {
    arena_release(&listing->arena);
    buffer_release(&listing->storage);
    *listing = listing_empty(listing->arena.ledger);
}

snug_status listing_add(Listing *listing, const char *name, snug_error *error) {
    if (!hub_path_is_safe(name)) {
        return SNUG_OK;
    }
    if (listing->count == LISTING_MAX_FILES) {
        return FAIL(error, SNUG_BAD_MODEL, "the repository has over %d files", LISTING_MAX_FILES);
    }
    const ListedFile entry = {.name = arena_copy_text(&listing->arena, name, strlen(name))};
    if (!entry.name || !buffer_append(&listing->storage, &entry, sizeof entry)) {
        return FAIL_MEMORY(listing->arena.ledger, "the list of files", error);
    }
    listing->files = listing->storage.data;
    listing->count++;
    return SNUG_OK;
}

ListedFile *listing_find(const Listing *listing, const char *name) {
    return listing->count
               ? bsearch(&name, listing->files, listing->count, sizeof(ListedFile), compare_names)
               : NULL;
}

static bool assign_role(Listing *listing, const char *name, FileRole role) {
    ListedFile *entry = listing_find(listing, name);
    if (entry && entry->role == ROLE_UNUSED) {
        entry->role = role;
    }
    return entry != NULL;
}

bool listing_has_tokenizer(const Listing *listing) {
    return listing_find(listing, "tokenizer.json") || listing_find(listing, "tokenizer.model") ||
           (listing_find(listing, "vocab.json") && listing_find(listing, "merges.txt"));
}

/* ---- Which GGUF file a tag such as Q4_K_M means ---- */

/* A GGUF model that could be chosen: a single file, or the first part of a split model. */
typedef struct Candidate {
    const char *name;
    size_t base;     /* the offset of the file name, after any folders */
    size_t stem_end; /* the offset of the part number or, without one, of the extension */
    PartName split;  /* `split.total` is 0 for a single file */
} Candidate;

static bool starts_word(const char *name, const char *at) {
    return at == name || !isalnum((unsigned char)at[-1]);
}

/* Whether `name` suggests a draft head or a LoRA adapter, which a full model's name may too. */
static bool names_add_on(const char *name) {
    static const char *const words[] = {"mtp",  "eagle3", "dflash",  "dspark",
                                        "lora", "loras",  "adapter", "adapters"};
    for (size_t i = 0; i < COUNT_OF(words); i++) {
        for (const char *at = name; (at = strcasestr(at, words[i])) != NULL; at++) {
            if (starts_word(name, at) && !isalpha((unsigned char)at[strlen(words[i])])) {
                return true;
            }
        }
    }
    return false;
}

/* Whether the name has a word such as Q4_K_M, IQ2XXS or MXFP4. */
static bool names_quantization(const char *name) {
    static const char *const starts[] = {"q", "iq", "tq", "mxfp", "nvfp"};
    for (const char *at = name; *at; at++) {
        for (size_t i = 0; starts_word(name, at) && i < COUNT_OF(starts); i++) {
            if (starts_caseless(at, starts[i]) && isdigit((unsigned char)at[strlen(starts[i])])) {
                return true;
            }
        }
    }
    return false;
}

/* An image projector, a draft head, or the importance matrix behind a quantisation, is no model.
 * A name with both "imatrix" and a type is a model that was quantised with such a matrix. */
static bool is_no_model(const char *name, const char *base) {
    return strcasestr(name, "mmproj") || file_name_is_draft_head(base) ||
           starts_caseless(name, "mtp/") || strcasestr(name, "/mtp/") ||
           (strcasestr(base, "imatrix") && !names_quantization(base));
}

/* Fills `*model` for a GGUF model or its first part, if names_add_on(name) equals `is_add_on`. */
static bool read_candidate(const char *name, bool is_add_on, Candidate *model) {
    const char *slash = strrchr(name, '/'), *base = slash ? slash + 1 : name;
    if (!ends_caseless(name, ".gguf") || is_no_model(name, base) ||
        names_add_on(name) != is_add_on) {
        return false;
    }
    *model = (Candidate){name, (size_t)(base - name), strlen(name) - strlen(".gguf"), {0}};
    if (!part_name_parse(name, &model->split)) {
        return true;
    }
    const size_t prefix = (size_t)model->split.prefix_length;
    model->stem_end = prefix > model->base ? prefix - 1 : prefix;
    return model->split.number == 1;
}

/* How well a tag matches a file's name. A later value is a better match. */
typedef enum Match { MATCH_NONE, MATCH_INSIDE, MATCH_END, MATCH_BASE_NAME, MATCH_PATH } Match;

/* A tag must be whole words. An underscore does not end a word, or Q4_K would match Q4_K_M. An
 * empty tag matches every name. */
static Match match_tag(const Candidate *model, const char *tag) {
    const char *name = model->name;
    const size_t length = strlen(tag);
    Match best = length == 0 ? MATCH_INSIDE : MATCH_NONE;
    for (size_t start = 0; length > 0 && name[start]; start++) {
        const size_t end = start + length;
        if ((start > 0 && !strchr("-._/ ", name[start - 1])) ||
            !starts_caseless(name + start, tag) || !strchr("-./ ", name[end])) {
            continue;
        }
        const Match found = end != model->stem_end && name[end] ? MATCH_INSIDE
                            : start == 0                        ? MATCH_PATH
                            : start == model->base              ? MATCH_BASE_NAME
                                                                : MATCH_END;
        best = found > best ? found : best;
    }
    return best;
}

/* Finds the GGUFs that match `tag` best, and at least as well as `least`. `is_add_on` says whether
 * to search names like a LoRA's or a draft head's, or the rest. Returns how many tie, and lists
 * their names in `ties`. */
static size_t find_best(const Listing *listing, const char *tag, bool is_add_on, Match least,
                        Candidate *best, LongText *ties) {
    size_t count = 0;
    Match best_match = least;
    Candidate model;
    for (size_t i = 0; i < listing->count; i++) {
        const Match found = read_candidate(listing->files[i].name, is_add_on, &model)
                                ? match_tag(&model, tag)
                                : MATCH_NONE;
        /* A split model is skipped if it is also there as one file, unless the tag is its path. */
        if (found < best_match ||
            (model.split.total > 0 && found != MATCH_PATH &&
             listing_find(listing,
                          text_format("%.*s.gguf", (int)model.stem_end, model.name).text))) {
            continue;
        }
        if (found > best_match || count == 0) {
            count = 0;
            ties->text[0] = '\0';
        }
        count++;
        best_match = found;
        *best = model;
        text_list_add(ties, model.name, strlen(model.name));
    }
    return count;
}

static bool has_candidate(const Listing *listing, bool is_add_on) {
    return find_best(listing, "", is_add_on, MATCH_INSIDE, &(Candidate){0}, &(LongText){""}) > 0;
}

static bool has_gguf_model(const Listing *listing) {
    return has_candidate(listing, false) || has_candidate(listing, true);
}

/* Lists the last word of each name, which is usually its quantisation. */
static LongText list_tags(const Listing *listing, bool is_add_on) {
    LongText tags = {""};
    Candidate model;
    for (size_t i = 0; i < listing->count; i++) {
        if (read_candidate(listing->files[i].name, is_add_on, &model)) {
            size_t start = model.stem_end;
            while (start > model.base && !strchr("-.", model.name[start - 1])) {
                start--;
            }
            const LongText tag =
                text_format(" %.*s,", (int)(model.stem_end - start), model.name + start);
            if (!strstr(text_format(" %s,", tags.text).text, tag.text)) {
                text_list_add(&tags, model.name + start, model.stem_end - start);
            }
        }
    }
    return tags;
}

/* Selects the files activation/activation_* beside `model`: PowerInfer's neuron statistics. */
static void choose_statistics(Listing *listing, const Candidate *model) {
    const LongText start = text_format("%.*sactivation/activation_", (int)model->base, model->name);
    for (size_t i = 0; i < listing->count; i++) {
        ListedFile *entry = &listing->files[i];
        if (starts_caseless(entry->name, start.text) && ends_caseless(entry->name, ".pt")) {
            entry->role = ROLE_WEIGHTS;
        }
    }
}

/* Finds the best drafting head in the folder that is the first `length` characters of `model_path`,
 * or in its folder MTP. */
static ListedFile *find_head(const Listing *listing, const char *model_path, size_t length,
                             const char *model_name) {
    ListedFile *best = NULL;
    uint32_t best_rank = 0;
    for (ListedFile *entry = listing->files; entry < listing->files + listing->count; entry++) {
        if (strncmp(entry->name, model_path, length) != 0) {
            continue;
        }
        const bool is_inside = starts_caseless(entry->name + length, "mtp/");
        const char *name = entry->name + length + (is_inside ? strlen("mtp/") : 0);
        const uint32_t rank =
            strchr(name, '/') ? 0 : file_name_rank_head(model_name, name, is_inside);
        if (rank > best_rank) {
            best = entry;
            best_rank = rank;
        }
    }
    return best;
}

/* Selects the head that the model will find beside it. See engine/draft_head.c. */
static void choose_head(Listing *listing, const Candidate *model) {
    const char *name = model->name + model->base;
    ListedFile *head = find_head(listing, model->name, model->base, name);
    if (!head && model->split.total > 1 && model->base > 0) {
        const char *slash = memrchr(model->name, '/', model->base - 1);
        head = find_head(listing, model->name, slash ? (size_t)(slash + 1 - model->name) : 0, name);
    }
    if (head) {
        head->role = ROLE_DRAFT_HEAD;
    }
}

static snug_status choose_parts(Listing *listing, const Candidate *model, snug_error *error) {
    listing->gguf = model->name;
    assign_role(listing, model->name, ROLE_WEIGHTS);
    for (uint32_t part = 2; part <= model->split.total; part++) {
        char name[FILE_NAME_BYTES];
        part_name_format(&model->split, part, name);
        if (!assign_role(listing, name, ROLE_WEIGHTS)) {
            return FAIL(error, SNUG_BAD_MODEL, "the part %s is missing", name);
        }
    }
    return SNUG_OK;
}

/* Chooses one GGUF model, with all its parts. An empty tag means the only model, or else Q4_K_M. */
static snug_status choose_gguf(Listing *listing, const char *tag, snug_error *error) {
    if (!has_gguf_model(listing)) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "a tag picks a GGUF file, and the repository has none; leave out \":%s\"", tag);
    }
    Candidate model = {0};
    LongText ties;
    /* If every name has a word such as MTP or LoRA, the files are models and not add-ons. Otherwise
     * such a file is chosen only by a tag that ends its name and matches no other file. */
    const bool all_add_ons = !has_candidate(listing, false);
    size_t count = find_best(listing, tag, all_add_ons, MATCH_INSIDE, &model, &ties);
    if (count > 1 && !*tag) {
        tag = DEFAULT_TAG;
        count = find_best(listing, tag, all_add_ons, MATCH_INSIDE, &model, &ties);
    } else if (count == 0) {
        count = find_best(listing, tag, true, MATCH_END, &model, &ties);
    }
    if (count == 0) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "no GGUF file has the tag %s; end the name with a colon and one of: %s", tag,
                    list_tags(listing, all_add_ons).text);
    }
    if (count > 1) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "%zu GGUF files have the tag %s; end the name with a colon and one of: %s",
                    count, tag, ties.text);
    }
    choose_statistics(listing, &model);
    choose_head(listing, &model);
    return choose_parts(listing, &model, error);
}

/* ---- Which files a safetensors or PyTorch checkpoint needs ---- */

static bool may_hold_weights(const char *name, const char *ending) {
    /* A shard is of no use without its index. */
    PartName shard;
    return ends_caseless(name, ending) && !strchr(name, '/') && !part_name_parse(name, &shard) &&
           !matches_any(name, starts_caseless, other_files);
}

/* Returns how many files are equally likely to hold the weights, and lists them in `ties`. */
static size_t find_weights(const Listing *listing, ListedFile **found, LongText *ties) {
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
                text_list_add(ties, (*found)->name, strlen((*found)->name));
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
    LongText ties = {""};
    const size_t sets =
        listing_find(listing, "config.json") ? find_weights(listing, &weights, &ties) : 0;
    if (*tag || (sets != 1 && has_gguf_model(listing))) {
        return choose_gguf(listing, tag, error);
    }
    for (size_t i = 0; i < COUNT_OF(settings_files); i++) {
        assign_role(listing, settings_files[i], ROLE_SETTINGS);
    }
    if (!listing_find(listing, "tokenizer.json")) {
        assign_role(listing, "vocab.json", ROLE_SETTINGS);
        assign_role(listing, "merges.txt", ROLE_SETTINGS);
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
                    ties.text);
    }
    listing->index = ends_caseless(weights->name, ".json") ? weights->name : NULL;
    weights->role = listing->index ? ROLE_SETTINGS : ROLE_WEIGHTS;
    choose_head(listing, &(Candidate){.name = ""});
    return SNUG_OK;
}

static int claim_weight_map(void *user, const char *const *keys, size_t depth) {
    (void)user;
    return depth == 1 && keys[0] && strcmp(keys[0], "weight_map") == 0;
}

static snug_status choose_shard(void *user, int tag, const Value *child, size_t key_length,
                                snug_error *error) {
    (void)tag, (void)key_length;
    Listing *listing = user;
    const char *name = value_as_string(child);
    if (!name || !assign_role(listing, name, ROLE_WEIGHTS)) {
        return FAIL(error, SNUG_BAD_MODEL, "%s names the shard \"%s\", which is missing",
                    listing->index, name ? name : "");
    }
    return SNUG_OK;
}

snug_status listing_choose_shards(Listing *listing, const char *snapshot, snug_error *error) {
    if (!listing->index) {
        return SNUG_OK;
    }
    File *file;
    TRY(file_open(listing->arena.ledger, text_format("%s/%s", snapshot, listing->index).text, &file,
                  error));
    const JsonVisitor visitor = {claim_weight_map, choose_shard, listing};
    const Value *root;
    const snug_status status =
        json_read(&listing->arena, file, 0, file->size, &visitor, &root, error);
    file_close(file);
    TRY(status);
    for (size_t i = 0; i < listing->count; i++) {
        if (listing->files[i].role == ROLE_WEIGHTS) {
            return SNUG_OK;
        }
    }
    return FAIL(error, SNUG_BAD_MODEL, "%s names no shards in a weight_map", listing->index);
}
