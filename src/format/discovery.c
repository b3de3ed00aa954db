#include "format/discovery.h"

#include "base/size.h"
#include "base/text_view.h"
#include "format/diagnosis.h"
#include "format/parsing.h"

#include <stdio.h>
#include <stdlib.h>

typedef struct Listing {
    Buffer text, pointers;
    const char **names; /* sorted */
    size_t count;
} Listing;

/* Leaves out hidden files, which include the "._" metadata files that macOS writes. */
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

/* ---- What a name says ---- */

static bool has_pytorch_extension(const char *name) {
    return ends_caseless(name, ".bin") || ends_caseless(name, ".pt") || ends_caseless(name, ".pth");
}

static bool needs_config(const char *name) {
    return ends_caseless(name, ".safetensors") || has_pytorch_extension(name);
}

/* Whether a file is one that training, an adapter or another runtime leaves beside the weights. */
static bool is_auxiliary(const char *name) {
    static const char *const prefixes[] = {
        "training_args", "optimizer",     "scheduler", "rng_state",      "scaler.",
        "adapter_",      "consolidated.", "openvino_", "random_states_", "tokenizer."};
    for (size_t i = 0; i < COUNT_OF(prefixes); i++) {
        if (starts_caseless(name, prefixes[i])) {
            return true;
        }
    }
    return ends_caseless(name, "optim_states.pt");
}

static bool is_old_ggml(const char *name) {
    return ends_caseless(name, ".bin") && strcasestr(name, "ggml");
}

/* Returns the length of "llama-30b" in "llama-30b-4bit-128g.pt", or 0 for other names. */
static size_t model_name_length(const char *weights_name) {
    for (const char *at = strchr(weights_name, '-'); at; at = strchr(at + 1, '-')) {
        if (at[1] >= '2' && at[1] <= '8' && starts_caseless(at + 2, "bit")) {
            return needs_config(weights_name) ? (size_t)(at - weights_name) : 0;
        }
    }
    return 0;
}

/* A filter for match_names. Each filter gives `hint` its own meaning. */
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
           !file_name_is_draft_head(name) && !(unwanted && strcasestr(name, unwanted));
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

/* ---- Choosing ---- */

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
        if (!accepts(name, hint) || (last && part_name_same_set(last, name))) {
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

static void set_name(Discovery *discovery, const char *name) {
    snprintf(discovery->name, sizeof discovery->name, "%s", name ? name : "");
}

static snug_status pick_only_match(const Folder *folder, const Matches *matches,
                                   Discovery *discovery, snug_error *error) {
    if (matches->count > 1) {
        return FAIL(error, SNUG_BAD_MODEL, "%s holds %zu models; give the path of one of them: %s",
                    folder->path, matches->count, matches->names);
    }
    set_name(discovery, matches->first);
    return SNUG_OK;
}

/* The standard file names of each format, in the order that transformers prefers them. */
static const struct StandardNames {
    NameFilter *accepts;
    const char *single, *index;
} standard_names[] = {{is_safetensors, "model.safetensors", "model.safetensors.index.json"},
                      {is_pytorch, "pytorch_model.bin", "pytorch_model.bin.index.json"}};

/* Prefers a single file to an index, which is often left over from the model before conversion. */
static const char *find_standard(const Listing *listing, const struct StandardNames *standard) {
    const char *single = listing_find(listing, standard->single);
    const Matches all = match_names(listing, standard->accepts, "");
    PartName part;
    if (single || all.count == 0 || (all.count == 1 && !part_name_parse(all.first, &part))) {
        return single;
    }
    return listing_find(listing, standard->index);
}

static snug_status find_transformers_weights(const Folder *folder, const Listing *listing,
                                             const char *base_name, Discovery *discovery,
                                             snug_error *error) {
    char preferred[FILE_NAME_BYTES];
    snprintf(preferred, sizeof preferred, "%s.", base_name ? base_name : "");
    for (size_t i = 0; i < COUNT_OF(standard_names) && !discovery->name[0]; i++) {
        set_name(discovery, find_standard(listing, &standard_names[i]));
    }
    for (size_t i = 0; i < COUNT_OF(standard_names) && !discovery->name[0]; i++) {
        Matches matches = match_names(listing, standard_names[i].accepts, preferred);
        if (matches.count == 0) {
            matches = match_names(listing, standard_names[i].accepts, "");
        }
        TRY(pick_only_match(folder, &matches, discovery, error));
    }
    return SNUG_OK;
}

static snug_status find_gguf(const Folder *folder, const Listing *listing, Discovery *discovery,
                             snug_error *error) {
    /* "imatrix" names calibration data, but also the models that were quantised with it. */
    Matches matches = match_names(listing, is_gguf, "imatrix");
    if (matches.count == 0) {
        matches = match_names(listing, is_gguf, NULL);
    }
    discovery->is_gguf = matches.count > 0;
    return pick_only_match(folder, &matches, discovery, error);
}

/* Returns a folder's own name, and sets `*parent`. Links are not resolved, because the target of a
 * link has other files beside it. */
static const char *split_parent(const char *path, char text[OS_PATH_BYTES], const char **parent) {
    snprintf(text, OS_PATH_BYTES, "%s", path);
    for (size_t length = strlen(text); length > 1 && text[length - 1] == '/'; length--) {
        text[length - 1] = '\0';
    }
    char *slash = strrchr(text, '/');
    if (!slash) {
        *parent = ".";
        return text;
    }
    *slash = '\0';
    *parent = slash == text ? "/" : text;
    return slash + 1;
}

static snug_status find_in_parent(Ledger *ledger, const Folder *folder, Discovery *discovery,
                                  snug_error *error) {
    char text[OS_PATH_BYTES];
    const char *parent;
    const char *folder_name = split_parent(folder->path, text, &parent);
    Folder *parent_folder;
    if (folder_open(ledger, parent, &parent_folder, NULL) != SNUG_OK) {
        return SNUG_OK;
    }
    Listing listing;
    snug_status status = SNUG_OK;
    if (listing_read(ledger, parent_folder, &listing, NULL) == SNUG_OK) {
        const Matches matches = match_names(&listing, belongs_to_folder, folder_name);
        status = pick_only_match(parent_folder, &matches, discovery, error);
    }
    listing_release(&listing);
    if (discovery->name[0]) {
        discovery->parent_folder = parent_folder;
    } else {
        folder_close(parent_folder);
    }
    return status;
}

/* Called when a folder has nothing that can run. Picks a lone index or an old GGML file if there is
 * one, because reading that gives a better message than "no weights". */
static snug_status explain_no_weights(const Folder *folder, const Listing *listing,
                                      Discovery *discovery, snug_error *error) {
    for (size_t i = 0; i < listing->count; i++) {
        TRY(diagnose_leftover(folder, listing->names[i], error));
    }
    for (size_t i = 0; i < listing->count && !discovery->name[0]; i++) {
        const char *name = listing->names[i];
        TRY(diagnose_name(folder, name, error));
        if (is_old_ggml(name) || ends_caseless(name, ".index.json")) {
            set_name(discovery, name);
        }
    }
    if (!discovery->name[0]) {
        return FAIL(error, SNUG_BAD_MODEL,
                    "%s holds no weights (.gguf, .safetensors, .bin, .pt or .pth); download them "
                    "into it, or give the folder that has them",
                    folder->path);
    }
    return SNUG_OK;
}

static snug_status search(Ledger *ledger, const Folder *folder, const Listing *listing,
                          const char *base_name, Discovery *discovery, snug_error *error) {
    const bool has_config = listing_find(listing, "config.json") != NULL;
    if (has_config) {
        TRY(find_transformers_weights(folder, listing, base_name, discovery, error));
    }
    if (!discovery->name[0]) {
        TRY(find_gguf(folder, listing, discovery, error));
    }
    if (!discovery->name[0]) {
        TRY(has_config ? find_in_parent(ledger, folder, discovery, error)
                       : find_transformers_weights(folder, listing, base_name, discovery, error));
    }
    return discovery->name[0] ? SNUG_OK : explain_no_weights(folder, listing, discovery, error);
}

snug_status discover_weights(Ledger *ledger, Folder *folder, const char *base_name,
                             Discovery *discovery, snug_error *error) {
    *discovery = (Discovery){0};
    Listing listing;
    snug_status status = listing_read(ledger, folder, &listing, error);
    if (status == SNUG_OK) {
        status = search(ledger, folder, &listing, base_name, discovery, error);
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

snug_status discover_config_folder(Ledger *ledger, Folder *parent_folder, const char *weights_name,
                                   Folder **found, snug_error *error) {
    *found = NULL;
    if (model_name_length(weights_name) == 0) {
        return SNUG_OK;
    }
    Listing listing;
    const snug_status status = listing_read(ledger, parent_folder, &listing, error);
    for (size_t i = 0; i < listing.count && !*found; i++) {
        if (belongs_to_folder(weights_name, listing.names[i])) {
            *found = open_if_configured(ledger, parent_folder, listing.names[i]);
        }
    }
    listing_release(&listing);
    return status;
}
