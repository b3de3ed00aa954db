/* Searches text for patterns. Regular expressions are translated for PCRE2. */
#include "tokenizer/pipeline/pipeline.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <string.h>

#include "base/size.h"
#include "tokenizer/unicode.h"

/* ---- Oniguruma's syntax to PCRE2's: what differs is rewritten or refused ---- */

#define WORD                                                                                       \
    "\\p{L}\\p{M}\\p{Nd}\\p{Nl}\\p{Pc}\\x{24b6}-\\x{24e9}\\x{1f130}-\\x{1f149}"                    \
    "\\x{1f150}-\\x{1f169}\\x{1f170}-\\x{1f189}"
/* Outside brackets, Oniguruma's \w also matches the superscripts and fractions of Latin-1. */
#define BARE_WORD WORD "\\xb2\\xb3\\xb9\\xbc-\\xbe"

static const struct Rewrite {
    const char *from;
    const char *outside, *inside; /* the rewrite outside and inside brackets; NULL refuses it */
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
    size_t depth; /* how many brackets are open */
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

/* Takes the text up to and including the next closing brace. */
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
        /* A long name is a script. "sc:" keeps PCRE2 from using Script_Extensions. */
        put(translator, text_of(name.length > strlen("Lu}") ? "sc:" : ""));
        put(translator, name);
    } else {
        put(translator,
            is_next(translator, "\\x{") ? take_braces(translator) : take(translator, 2));
    }
}

/* Nested brackets are a union in Oniguruma, so the inner pair is dropped. */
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

/* Translates {n,m}. In Oniguruma, {n,m}+ repeats the counted group and {n}? makes it optional,
 * while PCRE2 reads them as possessive and lazy. Returns false where the meaning would change. */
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

static snug_status pattern_translate(TextView source, Buffer *out, snug_error *error) {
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

/* ---- Compiling and searching ---- */

/* These limits count PCRE2's backtracking steps. Each match gets FREE_STEPS, and draws more from
 * the whole search's allowance, so a bad expression cannot spend a large limit at every match. */
#define FREE_STEPS 1024
#define FIRST_ALLOWANCE (1 << 24)
#define ALLOWANCE_PER_BYTE 256

static void *allocate(size_t bytes, void *ledger) {
    return ledger_alloc(ledger, bytes);
}

static void deallocate(void *memory, void *ledger) {
    (void)ledger;
    ledger_free(memory);
}

static snug_status compile(Ledger *ledger, const Buffer *translated, Pattern *compiled,
                           snug_error *error) {
    pcre2_general_context *memory = pcre2_general_context_create(allocate, deallocate, ledger);
    pcre2_compile_context *context = memory != NULL ? pcre2_compile_context_create(memory) : NULL;
    int failure = PCRE2_ERROR_HEAP_FAILED;
    if (context != NULL) {
        size_t offset;
        pcre2_set_newline(context, PCRE2_NEWLINE_LF);
        compiled->regex =
            pcre2_compile(translated->data, translated->size,
                          PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C,
                          &failure, &offset, context);
    }
    pcre2_compile_context_free(context);
    pcre2_general_context_free(memory);
    if (compiled->regex != NULL) {
        return SNUG_OK;
    }
    if (failure == PCRE2_ERROR_HEAP_FAILED) {
        return FAIL_MEMORY(ledger, "a regular expression", error);
    }
    PCRE2_UCHAR reason[160];
    pcre2_get_error_message(failure, reason, sizeof reason);
    return FAIL(error, SNUG_BAD_MODEL, "%s", (const char *)reason);
}

snug_status pattern_compile(Ledger *ledger, TextView source, Pattern *compiled, snug_error *error) {
    *compiled = (Pattern){.source = source, .ledger = ledger};
    Buffer translated = {.ledger = ledger};
    snug_status status = pattern_translate(source, &translated, error);
    if (status == SNUG_OK) {
        status = compile(ledger, &translated, compiled, error);
    }
    buffer_release(&translated);
    if (status != SNUG_OK) {
        error_prefix(error, "the pattern \"%.*s\"", (int)size_min(source.length, 200), source.data);
        return status;
    }
    /* Where the system forbids JIT compilation, PCRE2 interprets the expression. */
    size_t bytes = 0;
    if (pcre2_jit_compile(compiled->regex, PCRE2_JIT_COMPLETE) == 0) {
        pcre2_pattern_info(compiled->regex, PCRE2_INFO_JITSIZE, &bytes);
    }
    if (!ledger_charge(ledger, bytes)) {
        pattern_release(compiled);
        return FAIL_MEMORY(ledger, "a regular expression", error);
    }
    compiled->machine_code_bytes = bytes;
    return SNUG_OK;
}

void pattern_release(Pattern *compiled) {
    if (compiled->regex != NULL) {
        pcre2_code_free(compiled->regex);
        ledger_refund(compiled->ledger, compiled->machine_code_bytes);
        compiled->regex = NULL;
    }
}

static bool create_match_state(PatternSearch *search) {
    pcre2_general_context *memory =
        pcre2_general_context_create(allocate, deallocate, search->substituted.ledger);
    if (memory != NULL) {
        search->match = pcre2_match_data_create(1, memory);
        search->limits = pcre2_match_context_create(memory);
        search->allowance = FIRST_ALLOWANCE;
        pcre2_general_context_free(memory);
    }
    return search->match != NULL && search->limits != NULL;
}

/* Swaps characters that PCRE2 misclassifies for stand-ins of the same length, in a copy. */
static bool substitute_characters(PatternSearch *search) {
    const TextView text = search->text;
    search->substituted.size = 0;
    for (size_t at = 0; at < text.length; at++) {
        const int32_t stand_in =
            (uint8_t)text.data[at] < 0xc0
                ? 0
                : unicode_stand_in(utf8_read(text.data + at, text.length - at).code);
        if (stand_in == 0) {
            continue;
        }
        if (search->substituted.size == 0 &&
            !buffer_append(&search->substituted, text.data, text.length)) {
            return false;
        }
        search->text.data = search->substituted.data;
        utf8_write(stand_in, (char *)search->substituted.data + at);
    }
    return true;
}

snug_status pattern_search_begin(PatternSearch *search, const Pattern *pattern, TextView text,
                                 snug_error *error) {
    search->pattern = pattern;
    search->text = text;
    search->start = search->end = 0;
    search->matched = false;
    if (pattern->regex == NULL) {
        return SNUG_OK;
    }
    if ((search->match == NULL && !create_match_state(search)) || !substitute_characters(search)) {
        return FAIL_MEMORY(search->substituted.ledger, "splitting the text", error);
    }
    search->allowance += (uint64_t)text.length * ALLOWANCE_PER_BYTE;
    return SNUG_OK;
}

static snug_status match_regex(PatternSearch *search, size_t from, snug_error *error) {
    uint32_t options = PCRE2_NO_UTF_CHECK;
    uint64_t steps = FREE_STEPS;
    int result;
    for (;;) {
        pcre2_set_match_limit(search->limits, (uint32_t)size_min(steps, UINT32_MAX));
        result = pcre2_match(search->pattern->regex, (PCRE2_SPTR)search->text.data,
                             search->text.length, from, options, search->match, search->limits);
        if (result == PCRE2_ERROR_JIT_STACKLIMIT) {
            /* Retry without JIT: PCRE2's interpreter keeps its stack on the heap. */
            options |= PCRE2_NO_JIT;
        } else if (result == PCRE2_ERROR_MATCHLIMIT && search->allowance >= 8 * steps) {
            steps *= 8;
            search->allowance -= steps;
        } else {
            break;
        }
    }
    if (result == PCRE2_ERROR_NOMEMORY) {
        return FAIL_MEMORY(search->substituted.ledger, "splitting the text", error);
    }
    if (result < PCRE2_ERROR_NOMATCH) {
        return FAIL(error, SNUG_BAD_MODEL,
                    "the tokenizer's pattern backtracks too much on this text (PCRE2 error %d)",
                    result);
    }
    search->matched = result >= 0;
    if (search->matched) {
        search->start = pcre2_get_ovector_pointer(search->match)[0];
        search->end = pcre2_get_ovector_pointer(search->match)[1];
    }
    return SNUG_OK;
}

/* As in Oniguruma, an empty match right after another match does not count. */
static snug_status next_regex(PatternSearch *search, snug_error *error) {
    const bool after_match = search->matched;
    const size_t from = search->end;
    TRY(match_regex(search, from, error));
    if (!after_match || !search->matched || search->end > from) {
        return SNUG_OK;
    }
    if (from == search->text.length) {
        search->matched = false;
        return SNUG_OK;
    }
    const Utf8Char skipped = utf8_read(search->text.data + from, search->text.length - from);
    return match_regex(search, from + skipped.length, error);
}

snug_status pattern_search_next(PatternSearch *search, snug_error *error) {
    const Pattern *pattern = search->pattern;
    const TextView text = search->text;
    if (pattern->regex != NULL) {
        return next_regex(search, error);
    }
    search->matched = false;
    if (pattern->is_member != NULL) {
        while (!search->matched && search->end < text.length) {
            const Utf8Char next = utf8_read(text.data + search->end, text.length - search->end);
            search->start = search->end;
            search->end += next.length;
            search->matched = pattern->is_member(next.code);
        }
        return SNUG_OK;
    }
    const char *found = memmem(text.data + search->end, text.length - search->end,
                               pattern->literal.data, pattern->literal.length);
    if (found != NULL) {
        search->matched = true;
        search->start = (size_t)(found - text.data);
        search->end = search->start + pattern->literal.length;
    }
    return SNUG_OK;
}

void pattern_search_release(PatternSearch *search) {
    pcre2_match_data_free(search->match);
    pcre2_match_context_free(search->limits);
    buffer_release(&search->substituted);
}
