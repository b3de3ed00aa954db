/* Decides from their names which files of a folder hold the model. */
#include "base/size.h"
#include "base/text_view.h"
#include "format/diagnosis.h"
#include "format/directory.h"
#include "format/parsing.h"

#include <stdio.h>
#include <stdlib.h>

typedef struct Listing {
    Buffer text, pointers;
    const char **names; /* sorted */
    size_t count;
} Listing;

/* Leaves out hidden files, which include the "._" metadata files that macOS writes. After a
 * failure, the listing is empty. */
static snug_status listing_read(Ledger *ledger, Folder *folder, Listing *listing,
                                snug_error *error) {
    *listing = (Listing){.text = {.ledger = ledger}, .pointers = {.ledger = ledger}};
    TRY(folder->list(folder, &listing->text, error));
    const char *text = listing->text.data;
    for (size_t at = 0; at < listing->text.size; at += strlen(text + at) + 1) {
        const char *name = text + at;
        if (name[0] != '.' && !buffer_append(&listing->pointers, &name, sizeof name)) {
            return FAIL_MEMORY(ledger, "a folder's listing", error);
        }
    }
    listing->names = listing->pointers.data;
    listing->count = listing->pointers.size / sizeof *listing->names;
    if (listing->count > 1) {
        qsort(listing->names, listing->count, sizeof *listing->names, compare_names);
    }
    return SNUG_OK;
}

static void listing_release(Listing *listing) {
    buffer_release(&listing->text);
    buffer_release(&listing->pointers);
}

static const char *listing_find(const Listing *listing, const char *name) {
    for (size_t i = 0; i < listing->count; i++) {
        if (strcasecmp(listing->names[i], name) == 0) {
            return listing->names[i];
        }
    }
    return NULL;
}

static bool has_pytorch_extension(const char *name) {
    return ends_caseless(name, ".bin") || ends_caseless(name, ".pt") || ends_caseless(name, ".pth");
}

/* Whether a file is one that training, an adapter or another runtime leaves beside the weights. */
static bool is_auxiliary(const char *name) {
    return ends_caseless(name, "optim_states.pt") ||
           matches_any(name, starts_caseless,
                       STRING_LIST("training_args", "optimizer", "scheduler", "rng_state",
                                   "scaler.", "adapter_", "consolidated.", "openvino_",
                                   "random_states_", "tokenizer."));
}

static bool is_old_ggml(const char *name) {
    return ends_caseless(name, ".bin") && strcasestr(name, "ggml");
}

/* Returns the length of "llama-30b" in "llama-30b-4bit-128g.pt", or 0 for other names. */
static size_t model_name_length(const char *weights_name) {
    for (const char *at = strchr(weights_name, '-'); at; at = strchr(at + 1, '-')) {
        if (at[1] >= '2' && at[1] <= '8' && starts_caseless(at + 2, "bit")) {
            const bool needs_config =
                ends_caseless(weights_name, ".safetensors") || has_pytorch_extension(weights_name);
            return needs_config ? (size_t)(at - weights_name) : 0;
        }
    }
    return 0;
}

/* Whether two names differ at most in a shard's number. */
static bool are_in_same_set(const char *a, const char *b) {
    PartName first, second;
    if (!part_name_parse(a, &first) || !part_name_parse(b, &second)) {
        return strcmp(a, b) == 0;
    }
    return first.prefix_length == second.prefix_length &&
           strncmp(a, b, (size_t)first.prefix_length) == 0 &&
           strcmp(first.suffix, second.suffix) == 0;
}

/* Whether match_names accepts `name`. `hint` is a prefix, an unwanted word or a folder's name. */
typedef bool NameFilter(const char *name, const char *hint);

static bool is_safetensors(const char *name, const char *prefix) {
    return ends_caseless(name, ".safetensors") && !is_auxiliary(name) &&
           starts_caseless(name, prefix);
}

static bool is_pytorch(const char *name, const char *prefix) {
    return has_pytorch_extension(name) && !is_auxiliary(name) && !is_old_ggml(name) &&
           starts_caseless(name, prefix);
}

static bool is_gguf(const char *name, const char *unwanted) {
    return ends_caseless(name, ".gguf") && !strcasestr(name, "mmproj") &&
           !file_name_is_draft_head(name) && !(*unwanted && strcasestr(name, unwanted));
}

static bool belongs_to_folder(const char *weights_name, const char *folder_name) {
    const size_t length = model_name_length(weights_name);
    if (length == 0 || strncasecmp(weights_name, folder_name, length) != 0) {
        return false;
    }
    const char *rest = folder_name + length;
    const size_t stem_length = (size_t)(strrchr(weights_name, '.') - weights_name);
    return !rest[0] || strcasecmp(rest, "-hf") == 0 ||
           (strlen(folder_name) == stem_length && starts_caseless(weights_name, folder_name));
}

typedef struct Matches {
    const char *first;
    size_t count; /* a numbered set of shards counts once */
    char names[600];
} Matches;

static Matches match_names(const Listing *listing, NameFilter *accepts, const char *hint) {
    Matches matches = {0};
    const char *last = NULL;
    for (size_t i = 0; i < listing->count; i++) {
        const char *name = listing->names[i];
        if (!accepts(name, hint) || (last && are_in_same_set(last, name))) {
            continue;
        }
        const size_t used = strlen(matches.names);
        if (used + strlen(name) + sizeof ", , ..." <= sizeof matches.names) {
            snprintf(matches.names + used, sizeof matches.names - used, "%s%s", last ? ", " : "",
                     name);
        } else if (!ends_caseless(matches.names, "...")) {
            snprintf(matches.names + used, sizeof matches.names - used, ", ...");
        }
        matches.first = matches.first ? matches.first : name;
        matches.count++;
        last = name;
    }
    return matches;
}

/* The standard file names of each format, in the order that transformers prefers them. */
static const struct StandardNames {
    NameFilter *accepts;
    const char *single, *index;
} standard_names[] = {{is_safetensors, "model.safetensors", "model.safetensors.index.json"},
                      {is_pytorch, "pytorch_model.bin", "pytorch_model.bin.index.json"}};

/* Prefers the single file to the shard index, which is often left over from a conversion. */
static const char *find_standard(const Listing *listing, const struct StandardNames *standard) {
    const char *single = listing_find(listing, standard->single);
    const Matches all = match_names(listing, standard->accepts, "");
    PartName part;
    if (single || all.count == 0 || (all.count == 1 && !part_name_parse(all.first, &part))) {
        return single;
    }
    return listing_find(listing, standard->index);
}

static Matches match_preferred(const Listing *listing, NameFilter *accepts, const char *hint) {
    const Matches matches = match_names(listing, accepts, hint);
    return matches.count > 0 ? matches : match_names(listing, accepts, "");
}

static Matches find_transformers_weights(const Listing *listing, const char *base_name) {
    for (size_t i = 0; i < COUNT_OF(standard_names); i++) {
        const char *name = find_standard(listing, &standard_names[i]);
        if (name) {
            return (Matches){.first = name, .count = 1};
        }
    }
    char prefix[FILE_NAME_BYTES];
    snprintf(prefix, sizeof prefix, "%s.", base_name ? base_name : "");
    const Matches safetensors = match_preferred(listing, is_safetensors, prefix);
    return safetensors.count > 0 ? safetensors : match_preferred(listing, is_pytorch, prefix);
}

static snug_status pick_only_match(const Folder *folder, const Matches *matches,
                                   char name[FILE_NAME_BYTES], snug_error *error) {
    if (matches->count > 1) {
        return FAIL(error, SNUG_BAD_MODEL, "%s holds %zu models; give the path of one of them: %s",
                    folder->path, matches->count, matches->names);
    }
    snprintf(name, FILE_NAME_BYTES, "%s", matches->first ? matches->first : "");
    return SNUG_OK;
}

/* Looks beside the folder llama-30b for weights such as llama-30b-4bit.pt. The parent comes from
 * the path as given, because a link's target has other files beside it. */
static snug_status find_in_parent(Directory *directory, char name[FILE_NAME_BYTES],
                                  snug_error *error) {
    const char *path = directory->weights->path;
    const char *slash = strrchr(path, '/'), *own_name = slash ? slash + 1 : path;
    char parent_path[OS_PATH_BYTES];
    snprintf(parent_path, sizeof parent_path, "%.*s", (int)(own_name - path), path);
    Folder *parent;
    if (folder_open(directory->ledger, slash ? parent_path : ".", &parent, NULL) != SNUG_OK) {
        return SNUG_OK;
    }
    Listing listing;
    (void)listing_read(directory->ledger, parent, &listing, NULL);
    const Matches matches = match_names(&listing, belongs_to_folder, own_name);
    const snug_status status = pick_only_match(parent, &matches, name, error);
    listing_release(&listing);
    if (name[0]) {
        directory->weights = parent;
    } else {
        folder_close(parent);
    }
    return status;
}

/* Called when a folder has nothing that can run. Picks a lone index or an old GGML file if there is
 * one, because reading that gives a better message than "no weights". */
static snug_status explain_no_weights(const Folder *folder, const Listing *listing,
                                      char name[FILE_NAME_BYTES], snug_error *error) {
    for (size_t i = 0; i < listing->count; i++) {
        TRY(diagnose_leftover(folder, listing->names[i], error));
    }
    for (size_t i = 0; i < listing->count; i++) {
        TRY(diagnose_name(folder, listing->names[i], error));
        if (is_old_ggml(listing->names[i]) || ends_caseless(listing->names[i], ".index.json")) {
            snprintf(name, FILE_NAME_BYTES, "%s", listing->names[i]);
            return SNUG_OK;
        }
    }
    return FAIL(error, SNUG_BAD_MODEL,
                "%s holds no weights (.gguf, .safetensors, .bin, .pt or .pth); download them "
                "into it, or give the folder that has them",
                folder->path);
}

static snug_status search(Directory *directory, const Listing *listing, const char *base_name,
                          char name[FILE_NAME_BYTES], snug_error *error) {
    const Folder *folder = directory->weights;
    const bool has_config = listing_find(listing, "config.json") != NULL;
    const Matches weights = find_transformers_weights(listing, base_name);
    /* A name with "imatrix" is calibration data or a model quantised with it: prefer others. */
    const Matches ggufs = match_preferred(listing, is_gguf, "imatrix");
    if (ggufs.count > 0 && !(has_config && weights.count > 0)) {
        return pick_only_match(folder, &ggufs, name, error);
    }
    if (directory->settings_only) {
        return SNUG_OK;
    }
    TRY(pick_only_match(folder, &weights, name, error));
    if (!name[0] && has_config) {
        TRY(find_in_parent(directory, name, error));
    }
    return name[0] ? SNUG_OK : explain_no_weights(folder, listing, name, error);
}

snug_status discover_weights(Directory *directory, const char *base_name,
                             char name[FILE_NAME_BYTES], snug_error *error) {
    Listing listing;
    snug_status status = listing_read(directory->ledger, directory->weights, &listing, error);
    if (status == SNUG_OK) {
        status = search(directory, &listing, base_name, name, error);
    } else if (status == SNUG_BAD_MODEL && directory->settings_only) {
        status = SNUG_OK; /* config.json can be read without permission to list the folder */
    }
    listing_release(&listing);
    return status;
}

static Folder *open_if_configured(Ledger *ledger, Folder *parent_folder, const char *name) {
    char path[OS_PATH_BYTES];
    snprintf(path, sizeof path, "%s/%s", parent_folder->path, name);
    Folder *inner;
    if (folder_open(ledger, path, &inner, NULL) != SNUG_OK) {
        return NULL;
    }
    File *config;
    if (inner->open(inner, "config.json", &config, NULL) != SNUG_OK || !config) {
        folder_close(inner);
        return NULL;
    }
    file_close(config);
    return inner;
}

snug_status discover_config_folder(Directory *directory, const char *weights_name,
                                   snug_error *error) {
    if (model_name_length(weights_name) == 0) {
        return SNUG_OK;
    }
    Listing listing;
    const snug_status status = listing_read(directory->ledger, directory->weights, &listing, error);
    Folder *found = NULL;
    for (size_t i = 0; i < listing.count && !found; i++) {
        if (belongs_to_folder(weights_name, listing.names[i])) {
            found = open_if_configured(directory->ledger, directory->weights, listing.names[i]);
        }
    }
    directory->checkpoint->folder = found ? found : directory->weights;
    listing_release(&listing);
    return status;
}
