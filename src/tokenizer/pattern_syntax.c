/* Oniguruma and PCRE2 read some spellings differently. Each is rewritten or refused. */
#include "tokenizer/pattern.h"

#include "base/size.h"

#include <string.h>

#define WORD                                                                                       \
    "\\p{L}\\p{M}\\p{Nd}\\p{Nl}\\p{Pc}\\x{24b6}-\\x{24e9}\\x{1f130}-\\x{1f149}"                    \
    "\\x{1f150}-\\x{1f169}\\x{1f170}-\\x{1f189}"
/* Outside brackets, Oniguruma also counts the superscripts and fractions of Latin-1. */
#define BARE_WORD WORD "\\xb2\\xb3\\xb9\\xbc-\\xbe"

static const struct rewrite {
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

typedef struct translator {
    text_view rest;
    size_t depth; /* of brackets */
    buffer *out;
    bool out_of_memory;
} translator;

static void put(translator *work, text_view text) {
    work->out_of_memory |= !buffer_append(work->out, text.data, text.length);
}

static text_view take(translator *work, size_t length) {
    const text_view taken = text_slice(work->rest, 0, size_min(length, work->rest.length));
    work->rest = text_slice(work->rest, taken.length, work->rest.length);
    return taken;
}

static bool is_next(const translator *work, const char *start) {
    return text_starts_with(work->rest, text_of(start));
}

/* Through the next closing brace. */
static text_view take_braces(translator *work) {
    const char *end = memchr(work->rest.data, '}', work->rest.length);
    return take(work, end != NULL ? (size_t)(end - work->rest.data) + 1 : work->rest.length);
}

static void translate_escape(translator *work) {
    if (is_next(work, "\\u")) {
        take(work, 2);
        put(work, TEXT_LITERAL("\\x{"));
        put(work, take(work, 4));
        put(work, TEXT_LITERAL("}"));
    } else if (is_next(work, "\\p{") || is_next(work, "\\P{")) {
        put(work, take(work, 3));
        put(work, take(work, is_next(work, "^")));
        const text_view name = take_braces(work);
        /* To PCRE2, a script's bare name includes what it shares with other scripts. */
        put(work, text_of(name.length > strlen("Lu}") ? "sc:" : ""));
        put(work, name);
    } else {
        put(work, is_next(work, "\\x{") ? take_braces(work) : take(work, 2));
    }
}

/* Brackets inside brackets are a union, so the inner ones can go. */
static bool translate_bracket(translator *work) {
    const bool opens = is_next(work, "[");
    if (opens && work->depth > 0 && is_next(work, "[^")) {
        return false;
    }
    const text_view bracket = take(work, is_next(work, "[^") ? 2 : 1);
    if (opens ? work->depth++ == 0 : work->depth == 0 || --work->depth == 0) {
        put(work, bracket);
    }
    if (opens && is_next(work, "]")) {
        put(work, TEXT_LITERAL("\\"));
        put(work, take(work, 1));
    }
    return true;
}

/* A plus after a count repeats it, where PCRE2 would make it possessive; {n}? is optional. */
static bool translate_count(translator *work) {
    size_t length = 1;
    while (length < work->rest.length && work->rest.data[length] != '\0' &&
           strchr("0123456789,", work->rest.data[length]) != NULL) {
        length++;
    }
    if (length == 1 || length == work->rest.length || work->rest.data[length] != '}') {
        put(work, take(work, 1));
        return true;
    }
    const text_view count = take(work, length + 1);
    if (is_next(work, "+")) {
        return text_starts_with(count, TEXT_LITERAL("{1,"));
    }
    put(work, text_of(count.data[1] == ',' ? "{0" : "{"));
    put(work, text_slice(count, 1, count.length));
    return !is_next(work, "?") || memchr(count.data, ',', count.length) != NULL;
}

static bool translate_next(translator *work) {
    for (size_t i = 0; i < COUNT_OF(rewrites); i++) {
        if (is_next(work, rewrites[i].from)) {
            const char *to = work->depth > 0 ? rewrites[i].inside : rewrites[i].outside;
            take(work, strlen(rewrites[i].from));
            put(work, text_of(to != NULL ? to : ""));
            return to != NULL;
        }
    }
    if (is_next(work, "[") || is_next(work, "]")) {
        return translate_bracket(work);
    }
    if (is_next(work, "{") && work->depth == 0) {
        return translate_count(work);
    }
    if (is_next(work, "\\")) {
        translate_escape(work);
    } else {
        put(work, take(work, 1));
    }
    return true;
}

snug_status pattern_translate(text_view source, buffer *out, snug_error *error) {
    if (source.length == 0 || source.length > PATTERN_MAX_BYTES) {
        return FAIL(error, SNUG_BAD_MODEL, "it has %zu bytes, not 1 to %d", source.length,
                    PATTERN_MAX_BYTES);
    }
    translator work = {.rest = source, .out = out};
    while (work.rest.length > 0) {
        const text_view here = work.rest;
        if (!translate_next(&work)) {
            return FAIL(error, SNUG_BAD_MODEL, "the syntax at \"%.*s\" is not supported",
                        (int)size_min(here.length, 12), here.data);
        }
    }
    return work.out_of_memory ? FAIL_MEMORY(out->book, "a regular expression", error) : SNUG_OK;
}
