/* What a pipeline step looks for: a regular expression, a literal text or a kind of character. */
#ifndef SNUG_TOKENIZER_PATTERN_H
#define SNUG_TOKENIZER_PATTERN_H

#include "base/buffer.h"
#include "base/utf8.h"

#define PATTERN_MAX_BYTES 16384

/* Exactly one of the first three is set. */
typedef struct Pattern {
    TextView literal;
    bool (*is_member)(int32_t code);
    struct pcre2_real_code_8 *regex;
    TextView source; /* of the expression; borrowed */
    Ledger *ledger;  /* is charged for the expression's machine code */
    uint64_t machine_code_bytes;
} Pattern;

/* `source` is in Oniguruma's syntax, which is that of tokenizer.json. */
snug_status pattern_compile(Ledger *ledger, TextView source, Pattern *compiled, snug_error *error);
void pattern_release(Pattern *compiled);

/* Appends the same expression in PCRE2's syntax. */
snug_status pattern_translate(TextView source, Buffer *out, snug_error *error);

/* Walks the matches in a text. Start one zeroed, with `disguised.ledger` set; it can be reused. */
typedef struct PatternSearch {
    const Pattern *wanted;
    TextView text;
    size_t start, end; /* of the last match */
    bool matched;
    Buffer disguised; /* the text with stand-ins for characters that PCRE2 does not know */
    struct pcre2_real_match_data_8 *match;
    struct pcre2_real_match_context_8 *limits;
    uint64_t allowance; /* of backtracking, which grows with the text searched */
} PatternSearch;

/* `text` is valid UTF-8. */
snug_status pattern_search_begin(PatternSearch *search, const Pattern *wanted, TextView text,
                                 snug_error *error);
/* Moves to the next match, which may be empty, or clears `matched`. */
snug_status pattern_search_next(PatternSearch *search, snug_error *error);
void pattern_search_release(PatternSearch *search);

#endif
