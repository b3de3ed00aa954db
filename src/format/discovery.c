#include "format/discovery.h"

#include "base/affix.h"
#include "base/size.h"
#include "format/diagnosis.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define PATH_BYTES 4096

typedef struct Listing {
    Buffer text, pointers;
    const char **names; /* sorted */
    size_t count;
} Listing;

static int compare_names(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

/* Leaves out hidden files, among them the "._" twins that macOS writes. */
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

/* What training, adapters and other runtimes leave beside a model. */
static bool is_bystander(const char *name) {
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

/* The length of "llama-30b" in "llama-30b-4bit-128g.pt", or 0. */
static size_t model_name_length(const char *weights_name) {
    for (const char *at = strchr(weights_name, '-'); at; at = strchr(at + 1, '-')) {
        if (at[1] >= '2' && at[1] <= '8' && starts_caseless(at + 2, "bit")) {
            return needs_config(weights_name) ? (size_t)(at - weights_name) : 0;
        }
    }
    return 0;
}

/* The filters of `choose`. */
typedef bool NameFilter(const char *name, const char *hint);

static bool is_safetensors(const char *name, const char *prefix) {
    return ends_caseless(name, ".safetensors") && !is_bystander(name) &&
           starts_caseless(name, prefix);
}

static bool is_pytorch(const char *name, const char *prefix) {
    return has_pytorch_extension(name) && !is_bystander(name) && !is_old_ggml(name) &&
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

typedef struct Choice {
    const char *first;
    size_t count; /* a numbered set counts once */
    char names[600];
} Choice;

static Choice choose(const Listing *listing, NameFilter *accepts, const char *hint) {
    Choice made = {0};
    const char *last = NULL;
    for (size_t i = 0; i < listing->count; i++) {
        const char *name = listing->names[i];
        if (!accepts(name, hint) || (last && part_name_same_set(last, name))) {
            continue;
        }
        const size_t used = strlen(made.names);
        if (used + strlen(name) + sizeof ", , ..." <= sizeof made.names) {
            snprintf(made.names + used, sizeof made.names - used, "%s%s", last ? ", " : "", name);
        } else if (!ends_caseless(made.names, "...")) {
            snprintf(made.names + used, sizeof made.names - used, ", ...");
        }
        made.first = made.first ? made.first : name;
        made.count++;
        last = name;
    }
    return made;
}

static void take(Discovery *discovery, const char *name) {
    snprintf(discovery->name, sizeof discovery->name, "%s", name ? name : "");
}

static snug_status take_only(const Folder *folder, const Choice *made, Discovery *discovery,
                             snug_error *error) {
    if (made->count > 1) {
        return FAIL(error, SNUG_BAD_MODEL, "%s holds %zu models; give the path of one of them: %s",
                    folder->path, made->count, made->names);
    }
    take(discovery, made->first);
    return SNUG_OK;
}

/* In the order of transformers. */
static const struct Family {
    NameFilter *accepts;
    const char *whole, *index;
} families[] = {{is_safetensors, "model.safetensors", "model.safetensors.index.json"},
                {is_pytorch, "pytorch_model.bin", "pytorch_model.bin.index.json"}};

/* An index is often left over from the model that a single file was made from. */
static const char *find_usual(const Listing *listing, const struct Family *kind) {
    const char *whole = listing_find(listing, kind->whole);
    const Choice all = choose(listing, kind->accepts, "");
    PartName part;
    if (whole || all.count == 0 || (all.count == 1 && !part_name_parse(all.first, &part))) {
        return whole;
    }
    return listing_find(listing, kind->index);
}

static snug_status find_configured(const Folder *folder, const Listing *listing,
                                   const char *base_name, Discovery *discovery, snug_error *error) {
    char preferred[FILE_NAME_BYTES];
    snprintf(preferred, sizeof preferred, "%s.", base_name ? base_name : "");
    for (size_t i = 0; i < COUNT_OF(families) && !discovery->name[0]; i++) {
        take(discovery, find_usual(listing, &families[i]));
    }
    for (size_t i = 0; i < COUNT_OF(families) && !discovery->name[0]; i++) {
        Choice made = choose(listing, families[i].accepts, preferred);
        if (made.count == 0) {
            made = choose(listing, families[i].accepts, "");
        }
        TRY(take_only(folder, &made, discovery, error));
    }
    return SNUG_OK;
}

static snug_status find_gguf(const Folder *folder, const Listing *listing, Discovery *discovery,
                             snug_error *error) {
    /* "imatrix" names calibration data, but also the models that were quantised with it. */
    Choice made = choose(listing, is_gguf, "imatrix");
    if (made.count == 0) {
        made = choose(listing, is_gguf, NULL);
    }
    discovery->is_gguf = made.count > 0;
    return take_only(folder, &made, discovery, error);
}

/* Splits a folder's path as it is written, since a link's target has other neighbours. */
static const char *split_parent(const char *path, char text[PATH_BYTES], const char **parent) {
    snprintf(text, PATH_BYTES, "%s", path);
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

static snug_status find_beside(Ledger *ledger, const Folder *folder, Discovery *discovery,
                               snug_error *error) {
    char text[PATH_BYTES];
    const char *parent;
    const char *folder_name = split_parent(folder->path, text, &parent);
    Folder *outer;
    if (folder_open(ledger, parent, &outer, NULL) != SNUG_OK) {
        return SNUG_OK;
    }
    Listing listing;
    snug_status status = SNUG_OK;
    if (listing_read(ledger, outer, &listing, NULL) == SNUG_OK) {
        const Choice made = choose(&listing, belongs_to_folder, folder_name);
        status = take_only(outer, &made, discovery, error);
    }
    listing_release(&listing);
    if (discovery->name[0]) {
        discovery->outer = outer;
    } else {
        folder_close(outer);
    }
    return status;
}

/* Nothing here can run. Reading a lone index or an old file says why better than "no weights". */
static snug_status find_culprit(const Folder *folder, const Listing *listing, Discovery *discovery,
                                snug_error *error) {
    for (size_t i = 0; i < listing->count; i++) {
        TRY(diagnose_leftover(folder, listing->names[i], error));
    }
    for (size_t i = 0; i < listing->count && !discovery->name[0]; i++) {
        const char *name = listing->names[i];
        TRY(diagnose_name(folder, name, error));
        if (is_old_ggml(name) || ends_caseless(name, ".index.json")) {
            take(discovery, name);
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
        TRY(find_configured(folder, listing, base_name, discovery, error));
    }
    if (!discovery->name[0]) {
        TRY(find_gguf(folder, listing, discovery, error));
    }
    if (!discovery->name[0]) {
        TRY(has_config ? find_beside(ledger, folder, discovery, error)
                       : find_configured(folder, listing, base_name, discovery, error));
    }
    return discovery->name[0] ? SNUG_OK : find_culprit(folder, listing, discovery, error);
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

static Folder *open_if_configured(Ledger *ledger, Folder *outer, const char *name) {
    char path[PATH_BYTES];
    snprintf(path, sizeof path, "%s/%s", outer->path, name);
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

snug_status discover_config_folder(Ledger *ledger, Folder *outer, const char *weights_name,
                                   Folder **found, snug_error *error) {
    *found = NULL;
    if (model_name_length(weights_name) == 0) {
        return SNUG_OK;
    }
    Listing listing;
    const snug_status status = listing_read(ledger, outer, &listing, error);
    for (size_t i = 0; i < listing.count && !*found; i++) {
        if (belongs_to_folder(weights_name, listing.names[i])) {
            *found = open_if_configured(ledger, outer, listing.names[i]);
        }
    }
    listing_release(&listing);
    return status;
}
