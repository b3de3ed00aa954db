/* The parsers of flags' values. */
#include "cli/args/args.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define DIGITS "0123456789"
#define MAX_PROPORTION 1e15

enum { ITEM_BYTES = 48 };

bool word_next(Word *word) {
    word->start += word->length;
    word->start += *word->start != '\0' && word->length > 0;
    word->length = (int)strcspn(word->start, " |");
    return word->length > 0;
}

const char *flag_parse_switch(const CliFlag *flag, const char *text, void *field) {
    (void)flag, (void)text;
    *(bool *)field = true;
    return NULL;
}

const char *flag_parse_text(const CliFlag *flag, const char *text, void *field) {
    (void)flag;
    *(const char **)field = text;
    return NULL;
}

/* A shell leaves the ~ alone in --flag=~/folder. */
const char *flag_parse_folder(const CliFlag *flag, const char *text, void *field) {
    (void)flag;
    return *text && os_path_expand_home(text, field) ? NULL : "the path of a folder";
}

const char *flag_parse_integer(const CliFlag *flag, const char *text, void *field) {
    const char *digits = text + (*text == '-');
    errno = 0;
    const long long value = strtoll(text, NULL, 10);
    if (!*digits || digits[strspn(digits, DIGITS)] || errno || (double)value < flag->low ||
        (double)value > flag->high) {
        return "a whole number";
    }
    *(int64_t *)field = value;
    return NULL;
}

const char *flag_parse_count(const CliFlag *flag, const char *text, void *field) {
    int64_t value = 0;
    const char *expected = flag_parse_integer(flag, text, &value);
    *(uint32_t *)field = (uint32_t)value;
    return expected;
}

const char *flag_parse_real(const CliFlag *flag, const char *text, void *field) {
    char *end;
    const double value = strtod(text, &end);
    const bool decimal = *text && !text[strspn(text, DIGITS ".eE+-")];
    if (!decimal || *end || value < flag->low || value > flag->high) {
        return "a number";
    }
    *(float *)field = (float)value;
    return NULL;
}

/* The bytes in a unit such as "G" or "MB", or 0 if the unit is unknown. */
static long double unit_bytes(const char *unit) {
    if (strcasecmp(unit, "B") == 0) {
        return 1;
    }
    long double binary = 1, decimal = 1;
    for (const char *prefix = "KMGT"; *prefix; prefix++) {
        binary *= 1024, decimal *= 1000;
        if (strncasecmp(unit, prefix, 1) != 0) {
            continue;
        }
        if (!unit[1] || strcasecmp(unit + 1, "i") == 0 || strcasecmp(unit + 1, "iB") == 0) {
            return binary;
        }
        if (strcasecmp(unit + 1, "B") == 0) {
            return decimal;
        }
    }
    return 0;
}

const char *flag_parse_size(const CliFlag *flag, const char *text, void *field) {
    (void)flag;
    char *end;
    long double number = strtold(text, &end);
    const char *unit = end + (*end == ' ');
    if (end == text || end != text + strspn(text, DIGITS ".")) {
        return "a size such as 8G, 512M, 8GB or 75%";
    }
    if (!*unit) {
        return "a size with a unit, such as 8G, 512M or 123456B";
    }

    long double bytes = number * unit_bytes(unit);
    if (strcmp(unit, "%") == 0) {
        if (number > 100) {
            return "at most 100% of the available memory";
        }
        snug_machine machine = SNUG_MACHINE_INIT;
        snug_machine_read(&machine);
        bytes = number / 100 * (long double)machine.available_bytes;
    } else if (unit_bytes(unit) == 0) {
        return "a size in B, K, M, G or T (binary), KB, MB, GB or TB (decimal), or %";
    }
    if (bytes < 1 || bytes > 0x1p60L) {
        return "a size between 1B and 1048576T";
    }
    *(uint64_t *)field = (uint64_t)(bytes + 0.5L);
    return NULL;
}

const char *flag_parse_disk_size(const CliFlag *flag, const char *text, void *field) {
    uint64_t bytes = 0;
    if (strchr(text, '%') || flag_parse_size(flag, text, &bytes)) {
        return "a size with a unit, such as 8G, 512M or 8GB";
    }
    *(uint64_t *)field = bytes;
    return NULL;
}

static bool is_choice(const char *choices, const char *text) {
    for (Word choice = {choices, 0}; word_next(&choice);) {
        if (strncasecmp(choice.start, text, (size_t)choice.length) == 0 && !text[choice.length]) {
            return true;
        }
    }
    return false;
}

const char *flag_parse_choice(const CliFlag *flag, const char *text, void *field) {
    return is_choice(flag->value, text) ? flag_parse_text(flag, text, field) : flag->value;
}

const char *flag_parse_stop(const CliFlag *flag, const char *text, void *field) {
    (void)flag;
    StopList *stops = field;
    if (!*text) {
        return "some text";
    }
    if (stops->count == OPTIONS_MAX_STOPS) {
        return "at most 64 texts";
    }
    stops->items[stops->count++] = text;
    return NULL;
}

static const char *parse_list(const char *text, const char *separators, FlagParser *parse_item,
                              void *items, size_t item_bytes, uint32_t *count) {
    const char *expected = NULL;
    for (*count = 0; text && !expected; ++*count) {
        if (*count == OPTIONS_MAX_DEVICES) {
            return "at most 32 sizes";
        }
        text += strspn(text, " ");
        const size_t length = strcspn(text, separators);
        char item[ITEM_BYTES];
        snprintf(item, sizeof item, "%.*s", length < sizeof item ? (int)length : 0, text);
        text = text[length] ? text + length + 1 : NULL;
        expected = parse_item(&(CliFlag){.high = MAX_PROPORTION}, item,
                              (char *)items + *count * item_bytes);
    }
    return expected;
}

/* Parses a device's memory budget: a size, in GiB if it has no unit, or a percentage. */
static const char *parse_budget(const CliFlag *flag, const char *text, void *field) {
    snug_device_budget *out = field;
    char *end;
    const double number = strtod(text, &end);
    const bool is_number = end != text && end == text + strspn(text, DIGITS ".");
    *out = (snug_device_budget){0};
    if (is_number && number == 0 && (!*end || *end == '%' || unit_bytes(end) != 0)) {
        return NULL;
    }
    if (is_number && strcmp(end + (*end == ' '), "%") == 0) {
        out->share = number / 100;
        return number <= 100 ? NULL : "at most 100% of a device";
    }
    char with_unit[ITEM_BYTES + 1];
    snprintf(with_unit, sizeof with_unit, "%s%s", text, is_number && !*end ? "G" : "");
    return flag_parse_size(flag, with_unit, &out->bytes);
}

const char *flag_parse_budgets(const CliFlag *flag, const char *text, void *field) {
    (void)flag;
    BudgetList *list = field;
    return parse_list(text, ",", parse_budget, list->items, sizeof *list->items, &list->count);
}

const char *flag_parse_sizes(const CliFlag *flag, const char *text, void *field) {
    (void)flag;
    SizeList *list = field;
    return parse_list(text, ",", flag_parse_size, list->items, sizeof *list->items, &list->count);
}

const char *flag_parse_split(const CliFlag *flag, const char *text, void *field) {
    (void)flag;
    SplitList *split = field;
    if (parse_list(text, ",/", flag_parse_real, split->items, sizeof(float), &split->count)) {
        return "up to 32 proportions, such as 3,1";
    }
    bool has_share = false;
    for (uint32_t i = 0; i < split->count; i++) {
        has_share |= split->items[i] > 0;
    }
    /* As in llama.cpp, a list of only zeros selects the default split. */
    split->count = has_share ? split->count : 0;
    return NULL;
}

const char *flag_parse_layers(const CliFlag *flag, const char *text, void *field) {
    (void)flag;
    if (is_choice("all|auto", text)) {
        *(int64_t *)field = is_choice("all", text) ? INT32_MAX : -1;
        return NULL;
    }
    return flag_parse_integer(&(CliFlag){.low = -1, .high = INT32_MAX}, text, field)
               ? "a number of layers, all or auto"
               : NULL;
}
