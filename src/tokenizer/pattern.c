#include "tokenizer/pattern.h"

#include "base/size.h"
#include "tokenizer/unicode.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <string.h>

/* In PCRE2's steps. Each match has the first for free; more comes out of the search's allowance,
 * so that a bad expression cannot spend a large limit again at every match. */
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
    /* Where the system forbids machine code, PCRE2 interprets the expression. */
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
        pcre2_general_context_create(allocate, deallocate, search->disguised.ledger);
    if (memory != NULL) {
        search->match = pcre2_match_data_create(1, memory);
        search->limits = pcre2_match_context_create(memory);
        search->allowance = FIRST_ALLOWANCE;
        pcre2_general_context_free(memory);
    }
    return search->match != NULL && search->limits != NULL;
}

/* Copies the text only if it has a character that needs a stand-in. Offsets stay the same. */
static bool disguise(PatternSearch *search) {
    const TextView text = search->text;
    search->disguised.size = 0;
    for (size_t at = 0; at < text.length; at++) {
        const int32_t stand_in =
            (uint8_t)text.data[at] < 0xc0
                ? 0
                : unicode_stand_in(utf8_read(text.data + at, text.length - at).code);
        if (stand_in == 0) {
            continue;
        }
        if (search->disguised.size == 0 &&
            !buffer_append(&search->disguised, text.data, text.length)) {
            return false;
        }
        search->text.data = search->disguised.data;
        utf8_write(stand_in, (char *)search->disguised.data + at);
    }
    return true;
}

snug_status pattern_search_begin(PatternSearch *search, const Pattern *wanted, TextView text,
                                 snug_error *error) {
    search->wanted = wanted;
    search->text = text;
    search->start = search->end = 0;
    search->matched = false;
    if (wanted->regex == NULL) {
        return SNUG_OK;
    }
    if ((search->match == NULL && !create_match_state(search)) || !disguise(search)) {
        return FAIL_MEMORY(search->disguised.ledger, "splitting the text", error);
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
        result = pcre2_match(search->wanted->regex, (PCRE2_SPTR)search->text.data,
                             search->text.length, from, options, search->match, search->limits);
        if (result == PCRE2_ERROR_JIT_STACKLIMIT) {
            options |= PCRE2_NO_JIT; /* the interpreter backtracks on the ledger */
        } else if (result == PCRE2_ERROR_MATCHLIMIT && search->allowance >= 8 * steps) {
            steps *= 8;
            search->allowance -= steps;
        } else {
            break;
        }
    }
    if (result == PCRE2_ERROR_NOMEMORY) {
        return FAIL_MEMORY(search->disguised.ledger, "splitting the text", error);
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
    const Pattern *wanted = search->wanted;
    const TextView text = search->text;
    if (wanted->regex != NULL) {
        return next_regex(search, error);
    }
    search->matched = false;
    if (wanted->is_member != NULL) {
        while (!search->matched && search->end < text.length) {
            const Utf8Char next = utf8_read(text.data + search->end, text.length - search->end);
            search->start = search->end;
            search->end += next.length;
            search->matched = wanted->is_member(next.code);
        }
        return SNUG_OK;
    }
    const char *found = memmem(text.data + search->end, text.length - search->end,
                               wanted->literal.data, wanted->literal.length);
    if (found != NULL) {
        search->matched = true;
        search->start = (size_t)(found - text.data);
        search->end = search->start + wanted->literal.length;
    }
    return SNUG_OK;
}

void pattern_search_release(PatternSearch *search) {
    pcre2_match_data_free(search->match);
    pcre2_match_context_free(search->limits);
    buffer_release(&search->disguised);
}
