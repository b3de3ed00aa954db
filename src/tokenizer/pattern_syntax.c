/* Oniguruma and PCRE2 read some spellings differently. Each is rewritten or refused. */
#include "tokenizer/pattern.h"

#include "base/size.h"

#include <string.h>

#define WORD                                                                                       \
    "\\p{L}\\p{M}\\p{Nd}\\p{Nl}\\p{Pc}\\x{24b6}-\\x{24e9}\\x{1f130}-\\x{1f149}"                    \
    "\\x{1f150}-\\x{1f169}\\x{1f170}-\\x{1f189}"
/* Outside brackets, Oniguruma also counts the superscripts and fractions of Latin-1. */
#define BARE_WORD WORD "\\xb2\\xb3\\xb9\\xbc-\\xbe"

static const struct Rewrite {
    const char *from;
    const char *outside, *inside; /* of brackets; NULL is a refusal */
} rewrites[] = {
    {"\\w", "[" BARE_WORD "]", WORD},
    {"\\W", "[^" BARE_WORD "]", NULL},
    {"\\b", "(?(?<=[" BARE_WORD "])(?![" BARE_WORD "])|(?=[" BARE_WORD "]))", "\\b"},
    {"\\B", "(?(?<=[" BARE_WORD "])(?=[" BARE_WORD "])|(?![" BARE_WORD "]))", NULL},
    {"\\h", "[0-9A-Fa-f]", "0-9A-Fa-f"},
    {"\\H", "[^0-9A-Fa-f]", NULL},
    {"\\v", "\\x0b", "\\x0b"},
    {"\\V", NULL, NULL},
    {"\\K", NULL, NULL},
    {"\\G", NULL, NULL},
    {"\\Q", NULL, NULL},
    {"&&", "&&", NULL},
    {"[:", NULL, NULL},
    {"(*", NULL, "(*"},
    {"(?m", "(?s", "(?m"},
    {"(?im", "(?is", "(?im"},
    {"(?x", NULL, "(?x"},
};

typedef struct Translator {
    TextView rest;
    size_t depth; /* of brackets */
    Buffer *out;
    bool out_of_memory;
} Translator;

static void put(Translator *translator, TextView text) {
    translator->out_of_memory |= !buffer_append(translator->out, text.data, text.length);
}

static TextView take(Translator *translator, size_t length) {
    const TextView taken =
        text_slice(translator->rest, 0, size_min(length, translator->rest.length));
    translator->rest = text_slice(translator->rest, taken.length, translator->rest.length);
    return taken;
}

static bool is_next(const Translator *translator, const char *start) {
    return text_starts_with(translator->rest, text_of(start));
}

/* Through the next closing brace. */
static TextView take_braces(Translator *translator) {
    const char *end = memchr(translator->rest.data, '}', translator->rest.length);
    return take(translator,
                end != NULL ? (size_t)(end - translator->rest.data) + 1 : translator->rest.length);
}

static void translate_escape(Translator *translator) {
    if (is_next(translator, "\\u")) {
        take(translator, 2);
        put(translator, TEXT_LITERAL("\\x{"));
        put(translator, take(translator, 4));
        put(translator, TEXT_LITERAL("}"));
    } else if (is_next(translator, "\\p{") || is_next(translator, "\\P{")) {
        put(translator, take(translator, 3));
        put(translator, take(translator, is_next(translator, "^")));
        const TextView name = take_braces(translator);
        /* To PCRE2, a script's bare name includes what it shares with other scripts. */
        put(translator, text_of(name.length > strlen("Lu}") ? "sc:" : ""));
        put(translator, name);
    } else {
        put(translator,
            is_next(translator, "\\x{") ? take_braces(translator) : take(translator, 2));
    }
}

/* Brackets inside brackets are a union, so the inner ones can go. */
static bool translate_bracket(Translator *translator) {
    const bool opens = is_next(translator, "[");
    if (opens && translator->depth > 0 && is_next(translator, "[^")) {
        return false;
    }
    const TextView bracket = take(translator, is_next(translator, "[^") ? 2 : 1);
    if (opens ? translator->depth++ == 0 : translator->depth == 0 || --translator->depth == 0) {
        put(translator, bracket);
    }
    if (opens && is_next(translator, "]")) {
        put(translator, TEXT_LITERAL("\\"));
        put(translator, take(translator, 1));
    }
    return true;
}

/* A plus after a count repeats it, where PCRE2 would make it possessive; {n}? is optional. */
static bool translate_count(Translator *translator) {
    size_t length = 1;
    while (length < translator->rest.length && translator->rest.data[length] != '\0' &&
           strchr("0123456789,", translator->rest.data[length]) != NULL) {
        length++;
    }
    if (length == 1 || length == translator->rest.length || translator->rest.data[length] != '}') {
        put(translator, take(translator, 1));
        return true;
    }
    const TextView count = take(translator, length + 1);
    if (is_next(translator, "+")) {
        return text_starts_with(count, TEXT_LITERAL("{1,"));
    }
    put(translator, text_of(count.data[1] == ',' ? "{0" : "{"));
    put(translator, text_slice(count, 1, count.length));
    return !is_next(translator, "?") || memchr(count.data, ',', count.length) != NULL;
}

static bool translate_next(Translator *translator) {
    for (size_t i = 0; i < COUNT_OF(rewrites); i++) {
        if (is_next(translator, rewrites[i].from)) {
            const char *to = translator->depth > 0 ? rewrites[i].inside : rewrites[i].outside;
            take(translator, strlen(rewrites[i].from));
            put(translator, text_of(to != NULL ? to : ""));
            return to != NULL;
        }
    }
    if (is_next(translator, "[") || is_next(translator, "]")) {
        return translate_bracket(translator);
    }
    if (is_next(translator, "{") && translator->depth == 0) {
        return translate_count(translator);
    }
    if (is_next(translator, "\\")) {
        translate_escape(translator);
    } else {
        put(translator, take(translator, 1));
    }
    return true;
}

snug_status pattern_translate(TextView source, Buffer *out, snug_error *error) {
    if (source.length == 0 || source.length > PATTERN_MAX_BYTES) {
        return FAIL(error, SNUG_BAD_MODEL, "it has %zu bytes, not 1 to %d", source.length,
                    PATTERN_MAX_BYTES);
    }
    Translator translator = {.rest = source, .out = out};
    while (translator.rest.length > 0) {
        const TextView here = translator.rest;
        if (!translate_next(&translator)) {
            return FAIL(error, SNUG_BAD_MODEL, "the syntax at \"%.*s\" is not supported",
                        (int)size_min(here.length, 12), here.data);
        }
    }
    return translator.out_of_memory ? FAIL_MEMORY(out->ledger, "a regular expression", error)
                                    : SNUG_OK;
}
