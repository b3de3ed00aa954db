#include "format/file_name.h"

#include "base/text_view.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MAX_DIGITS 9

bool file_name_is_draft_head(const char *name) {
    return matches_any(name, starts_caseless, STRING_LIST("mtp-", "eagle3-", "dflash-", "dspark-"));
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
