/* Parsers of flags' values. Each takes the whole text or nothing. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "options.h"

#define DIGITS "0123456789"

const char *parse_switch(const cli_flag *flag, const char *text, void *field) {
    (void)flag, (void)text;
    *(bool *)field = true;
    return NULL;
}

const char *parse_text(const cli_flag *flag, const char *text, void *field) {
    (void)flag;
    *(const char **)field = text;
    return NULL;
}

const char *parse_integer(const cli_flag *flag, const char *text, void *field) {
    const char *digits = text + (*text == '-');
    errno = 0;
    long long value = strtoll(text, NULL, 10);
    if (!*digits || digits[strspn(digits, DIGITS)] || errno || (double)value < flag->low ||
        (double)value > flag->high)
        return "a whole number";
    *(int64_t *)field = value;
    return NULL;
}

const char *parse_real(const cli_flag *flag, const char *text, void *field) {
    char *end;
    double value = strtod(text, &end);
    bool decimal = *text && !text[strspn(text, DIGITS ".eE+-")];
    if (!decimal || *end || value < flag->low || value > flag->high)
        return "a number";
    *(float *)field = (float)value;
    return NULL;
}

/* Returns 0 for a unit that is not one. */
static long double unit_bytes(const char *unit) {
    if (strcasecmp(unit, "B") == 0)
        return 1;
    static const char prefixes[] = "KMGT";
    long double binary = 1, decimal = 1;
    for (const char *prefix = prefixes; *prefix; prefix++) {
        binary *= 1024, decimal *= 1000;
        if (strncasecmp(unit, prefix, 1) != 0)
            continue;
        if (!unit[1] || strcasecmp(unit + 1, "i") == 0 || strcasecmp(unit + 1, "iB") == 0)
            return binary;
        if (strcasecmp(unit + 1, "B") == 0)
            return decimal;
    }
    return 0;
}

const char *parse_size(const cli_flag *flag, const char *text, void *field) {
    (void)flag;
    char *end;
    long double number = strtold(text, &end);
    const char *unit = end + (*end == ' ');
    if (end == text || end != text + strspn(text, DIGITS "."))
        return "a size such as 8G, 512M, 8GB or 75%";
    if (!*unit)
        return "a size with a unit, such as 8G, 512M or 123456B";

    long double bytes = number * unit_bytes(unit);
    if (strcmp(unit, "%") == 0) {
        if (number > 100)
            return "at most 100% of the available memory";
        snug_machine machine = SNUG_MACHINE_INIT;
        snug_machine_read(&machine);
        bytes = number / 100 * (long double)machine.available_bytes;
    } else if (unit_bytes(unit) == 0) {
        return "a size in B, K, M, G or T (binary), KB, MB, GB or TB (decimal), or %";
    }
    if (bytes < 1 || bytes > 0x1p60L)
        return "a size between 1B and 1048576T";
    *(uint64_t *)field = (uint64_t)(bytes + 0.5L);
    return NULL;
}

static bool is_choice(const char *choices, const char *text) {
    for (const char *choice = choices; *choice; choice += *choice == '|') {
        size_t length = strcspn(choice, "|");
        if (strlen(text) == length && strncasecmp(choice, text, length) == 0)
            return true;
        choice += length;
    }
    return false;
}

const char *parse_choice(const cli_flag *flag, const char *text, void *field) {
    return is_choice(flag->value, text) ? parse_text(flag, text, field) : flag->value;
}

const char *parse_stop(const cli_flag *flag, const char *text, void *field) {
    (void)flag;
    stop_list *stops = field;
    if (!*text)
        return "some text";
    if (stops->count == OPTIONS_MAX_STOPS)
        return "at most 64 texts";
    stops->items[stops->count++] = text;
    return NULL;
}

const char *parse_no_accelerator(const cli_flag *flag, const char *text, void *field) {
    (void)field;
    return is_choice(flag->value, text) ? NULL : flag->value;
}
