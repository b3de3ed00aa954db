/* Prevents prompt injection through special tokens. A marker, such as <|im_start|>, becomes its
 * token only if an allowed writer wrote it; otherwise it is tokenized as ordinary text. */
#ifndef SNUG_TOKENIZER_MARKER_GUARD_H
#define SNUG_TOKENIZER_MARKER_GUARD_H

#include "tokenizer/added_tokens.h"
#include "tokenizer/tokenizer.h"

/* Who wrote a byte of a prompt, from the most trusted to the least. */
enum {
    WRITER_TEMPLATE,
    WRITER_TRUSTED, /* the system or the assistant, who may write non-special markers */
    WRITER_FOREIGN  /* anyone else */
};

typedef struct MarkerGuard {
    const Tokenizer *tokenizer;
    uint8_t *barred_writers; /* by token id: the lowest WRITER_ barred from it; 0 bars nobody */
    AddedSet late_markers;   /* markers that the tokenizer matches only after normalising */
    /* `late_markers` plus the tokens matched before normalising; empty if `late_markers` is. */
    AddedSet first_tokens;
} MarkerGuard;

/* Markers are the special tokens, added tokens like <|...|> or <think>, and added tokens in the
 * template that mix letters and symbols. Release the guard even on failure. */
snug_status marker_guard_init(MarkerGuard *guard, Ledger *ledger, const Tokenizer *tokenizer,
                              TextView template_text, snug_error *error);
void marker_guard_release(MarkerGuard *guard);

/* Appends the ids of valid UTF-8, without BOS or EOS. `writers` has an entry for each byte, or is
 * NULL if all the text is foreign. */
snug_status marker_guard_encode(const MarkerGuard *guard, TextView text, const uint8_t *writers,
                                Buffer *ids, snug_error *error);

#endif
