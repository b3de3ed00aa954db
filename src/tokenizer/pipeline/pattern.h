/* What a pipeline step looks for: a regular expression, a literal text or a kind of character. */
#ifndef SNUG_TOKENIZER_PIPELINE_PATTERN_H
#define SNUG_TOKENIZER_PIPELINE_PATTERN_H

#include "base/buffer.h"
#include "base/utf8.h"

#define PATTERN_MAX_BYTES 16384

/* Exactly one of `literal`, `is_member` and `regex` is set. */
typedef struct Pattern {
    TextView literal;
    bool (*is_member)(int32_t code);
    struct pcre2_real_code_8 *regex;
    TextView source; /* the regular expression's text; borrowed */
    Ledger *ledger;  /* pays for the JIT-compiled machine code */
    uint64_t machine_code_bytes;
} Pattern;

/* `source` is in Oniguruma's syntax, which is that of tokenizer.json. */
snug_status pattern_compile(Ledger *ledger, TextView source, Pattern *compiled, snug_error *error);
void pattern_release(Pattern *compiled);

/* A reusable iterator over matches. Start one zeroed, with `substituted.ledger` set. */
typedef struct PatternSearch {
    const Pattern *pattern;
    TextView text;
    size_t start, end; /* byte offsets of the latest match */
    bool matched;
    Buffer substituted; /* the text, with stand-ins for characters that PCRE2 misclassifies */
    struct pcre2_real_match_data_8 *match;
    struct pcre2_real_match_context_8 *limits;
    uint64_t allowance; /* backtracking steps left; grows with the text searched */
} PatternSearch;

/* `text` is valid UTF-8. */
snug_status pattern_search_begin(PatternSearch *search, const Pattern *pattern, TextView text,
                                 snug_error *error);
/* Moves to the next match, which may be empty, or clears `matched`. */
snug_status pattern_search_next(PatternSearch *search, snug_error *error);
void pattern_search_release(PatternSearch *search);

#endif
