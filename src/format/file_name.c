#include "format/file_name.h"

#include "base/size.h"
#include "base/text_view.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MAX_DIGITS 9

bool file_name_is_draft_head(const char *name) {
    return matches_any(name, starts_caseless, STRING_LIST("mtp-", "eagle3-", "dflash-", "dspark-"));
}

/* Whether a word of a name is a type of weights, such as Q4_K_M, IQ2_XS or BF16. */
static bool starts_type(const char *word) {
    static const char *const starts[] = {"q", "iq", "tq", "f", "bf", "fp", "mxfp", "nvfp"};
    for (size_t i = 0; i < COUNT_OF(starts); i++) {
        if (starts_caseless(word, starts[i]) && isdigit((unsigned char)word[strlen(starts[i])])) {
            return true;
        }
    }
    return false;
}

static bool starts_head_word(const char *word) {
    return matches_any(word, starts_caseless,
                       STRING_LIST("mtp-", "mtp.", "assistant-", "assistant."));
}

/* Returns the start of the first word after the name's first that passes the test, or NULL. */
static const char *find_word(const char *name, bool (*test)(const char *word)) {
    for (const char *at = name; (at = strpbrk(at, "-.")) != NULL;) {
        if (test(++at)) {
            return at;
        }
    }
    return NULL;
}

static bool ends_model_name(const char *word) {
    return starts_type(word) || starts_head_word(word) || starts_caseless(word, "ud-") ||
           same_caseless(word, "gguf");
}

/* Whether two names start with the same model, such as the Qwen3.5-9B of Qwen3.5-9B-UD-Q4_K_XL. The
 * model may have further words, as a fine-tune has. */
static bool names_same_model(const char *model_name, const char *head_name) {
    const char *end = find_word(head_name, ends_model_name);
    const size_t length = end ? (size_t)(end - head_name) - 1 : 0;
    return length > 0 && strncasecmp(model_name, head_name, length) == 0 &&
           strchr("-.", model_name[length]) != NULL;
}

uint32_t file_name_rank_head(const char *model_name, const char *name, bool in_mtp_folder) {
    const bool has_prefix = starts_caseless(name, "mtp-");
    const char *rest = has_prefix ? name + strlen("mtp-") : name;
    const bool is_assistant =
        strcasestr(name, "-assistant") && !strcasestr(model_name, "-assistant");
    const bool is_related = names_same_model(model_name, rest);
    const bool is_only_choice = in_mtp_folder || (has_prefix && model_name[0] == '\0');
    PartName part;
    if (!ends_caseless(name, ".gguf") || name[0] == '.' || part_name_parse(name, &part) ||
        !(is_only_choice || (is_related && (has_prefix || is_assistant)))) {
        return 0;
    }
    /* A head of the model's own type costs in proportion to it, and a quantised one little more. */
    const char *type = find_word(name, starts_type), *wanted = find_word(model_name, starts_type);
    const size_t length = type ? strcspn(type, "-.") : 0;
    const bool is_same = type && wanted && strncasecmp(type, wanted, length) == 0;
    const bool is_quantised = type && matches_any(type, starts_caseless, STRING_LIST("q", "iq"));
    return (is_related ? 4 : 1) + (is_same ? 2 : is_quantised);
}

/* Returns the start of the number that ends at `end`, or NULL if there is no number. */
static const char *number_before(const char *name, const char *end) {
    const char *start = end;
    while (start > name && start[-1] >= '0' && start[-1] <= '9') {
        start--;
    }
    return start < end && end - start <= MAX_DIGITS ? start : NULL;
}

bool part_name_parse(const char *name, PartName *part) {
    static const char joint[] = "-of-";
    const char *extension = strrchr(name, '.');
    const char *total = extension ? number_before(name, extension) : NULL;
    if (!total || (size_t)(total - name) < strlen(joint)) {
        return false;
    }
    const char *suffix = total - strlen(joint);
    const char *number = number_before(name, suffix);
    if (!number || !starts_caseless(suffix, joint)) {
        return false;
    }
    *part = (PartName){.name = name,
                       .prefix_length = (int)(number - name),
                       .digits = *number == '0' ? (int)(suffix - number) : 1,
                       .suffix = suffix,
                       .number = (uint32_t)strtoul(number, NULL, 10),
                       .total = (uint32_t)strtoul(total, NULL, 10)};
    return true;
}

void part_name_format(const PartName *part, uint32_t number, char out[FILE_NAME_BYTES]) {
    snprintf(out, FILE_NAME_BYTES, "%.*s%0*u%s", part->prefix_length, part->name, part->digits,
             number, part->suffix);
}
