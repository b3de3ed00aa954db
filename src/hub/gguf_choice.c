#include "hub/gguf_choice.h"

#include "base/affix.h"
#include "base/size.h"

#include <ctype.h>
#include <string.h>

#define DEFAULT_TAG "Q4_K_M"
#define EXTENSION_BYTES (sizeof ".gguf" - 1)

/* A model: one file, or the first part of a split one. */
typedef struct Candidate {
    const char *name;
    size_t base, stem_end; /* where the name starts after its folders, and ends before any split */
    PartName split;        /* `total` is 0 for a single file */
    bool may_be_addition;  /* a draft head or an adapter, or else a model with one built in */
} Candidate;

static bool starts_word(const char *name, const char *at) {
    return at == name || !isalnum((unsigned char)at[-1]);
}

static bool names_addition(const char *name) {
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

/* Such as Q4_K_M, IQ2XXS or MXFP4. */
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
 * A model that was quantised with an imatrix names its type too. */
static bool is_no_model(const char *name, const char *base) {
    return strcasestr(name, "mmproj") || file_name_is_draft_head(base) ||
           starts_caseless(name, "mtp/") || strcasestr(name, "/mtp/") ||
           (strcasestr(base, "imatrix") && !names_quantization(base));
}

static bool read_candidate(const char *name, Candidate *model) {
    const char *slash = strrchr(name, '/'), *base = slash ? slash + 1 : name;
    if (!ends_caseless(name, ".gguf") || is_no_model(name, base)) {
        return false;
    }
    *model = (Candidate){name, (size_t)(base - name), strlen(name) - EXTENSION_BYTES,
                         .may_be_addition = names_addition(name)};
    if (!part_name_parse(name, &model->split)) {
        return true;
    }
    const size_t prefix = (size_t)model->split.prefix_length;
    model->stem_end = prefix > model->base ? prefix - 1 : prefix;
    return model->split.number == 1;
}

static bool read_candidate_of_sort(const char *name, bool may_be_addition, Candidate *model) {
    return read_candidate(name, model) && model->may_be_addition == may_be_addition;
}

static bool has_candidate(const Listing *listing, bool may_be_addition) {
    Candidate model;
    for (size_t i = 0; i < listing->count; i++) {
        if (read_candidate_of_sort(listing->files[i].name, may_be_addition, &model)) {
            return true;
        }
    }
    return false;
}

bool gguf_choice_exists(const Listing *listing) {
    return has_candidate(listing, false) || has_candidate(listing, true);
}

typedef enum Match { MATCH_NONE, MATCH_INSIDE, MATCH_END, MATCH_BASE_NAME, MATCH_PATH } Match;

/* A tag must be whole words. An underscore does not end one, or Q4_K would match Q4_K_M. */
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

/* Returns how many models of one sort match best, with their names in `rivals`. */
static size_t find_best(const Listing *listing, const char *tag, bool may_be_addition, Match least,
                        Candidate *best, LongText *rivals) {
    size_t count = 0;
    Match best_match = least;
    Candidate model;
    for (size_t i = 0; i < listing->count; i++) {
        const Match found = read_candidate_of_sort(listing->files[i].name, may_be_addition, &model)
                                ? match_tag(&model, tag)
                                : MATCH_NONE;
        /* Some repositories hold a model both whole and in parts. */
        if (found < best_match ||
            (model.split.total > 0 && found != MATCH_PATH &&
             listing_find(listing,
                          text_format("%.*s.gguf", (int)model.stem_end, model.name).text))) {
            continue;
        }
        if (found > best_match || count == 0) {
            count = 0;
            rivals->text[0] = '\0';
        }
        count++;
        best_match = found;
        *best = model;
        text_list_add(rivals, model.name, strlen(model.name));
    }
    return count;
}

/* The last word of each name, which is usually its quantisation. */
static LongText list_tags(const Listing *listing, bool may_be_addition) {
    LongText tags = {""};
    Candidate model;
    for (size_t i = 0; i < listing->count; i++) {
        if (read_candidate_of_sort(listing->files[i].name, may_be_addition, &model)) {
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

/* A PowerInfer file's neurons are placed by the statistics beside it. */
static void choose_statistics(Listing *listing, const Candidate *model) {
    const LongText start = text_format("%.*sactivation/activation_", (int)model->base, model->name);
    for (size_t i = 0; i < listing->count; i++) {
        ListedFile *entry = &listing->files[i];
        if (starts_caseless(entry->name, start.text) && ends_caseless(entry->name, ".pt")) {
            entry->role = ROLE_WEIGHTS;
        }
    }
}

static snug_status choose_parts(Listing *listing, const Candidate *model, snug_error *error) {
    listing->gguf = model->name;
    listing_find(listing, model->name)->role = ROLE_WEIGHTS;
    for (uint32_t part = 2; part <= model->split.total; part++) {
        char name[FILE_NAME_BYTES];
        part_name_format(&model->split, part, name);
        ListedFile *entry = listing_find(listing, name);
        if (!entry) {
            return FAIL(error, SNUG_BAD_MODEL, "the part %s is missing", name);
        }
        entry->role = ROLE_WEIGHTS;
    }
    return SNUG_OK;
}

snug_status gguf_choose(Listing *listing, const char *tag, snug_error *error) {
    if (!gguf_choice_exists(listing)) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "a tag picks a GGUF file, and the repository has none; leave out \":%s\"", tag);
    }
    Candidate model = {0};
    LongText rivals;
    /* Where every name has a word such as MTP or LoRA, it describes the model. Beside plainer
     * names, such a file is chosen only by a tag that ends its name and fits none of them. */
    const bool all_marked = !has_candidate(listing, false);
    size_t count = find_best(listing, tag, all_marked, MATCH_INSIDE, &model, &rivals);
    if (count > 1 && !*tag) {
        tag = DEFAULT_TAG;
        count = find_best(listing, tag, all_marked, MATCH_INSIDE, &model, &rivals);
    } else if (count == 0) {
        count = find_best(listing, tag, true, MATCH_END, &model, &rivals);
    }
    if (count == 0) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "no GGUF file has the tag %s; end the name with a colon and one of: %s", tag,
                    list_tags(listing, all_marked).text);
    }
    if (count > 1) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "%zu GGUF files have the tag %s; end the name with a colon and one of: %s",
                    count, tag, rivals.text);
    }
    choose_statistics(listing, &model);
    return choose_parts(listing, &model, error);
}
