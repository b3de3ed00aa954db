/* Tokenizes a prompt so that only its template can spell the tokens that give it structure. */
#ifndef SNUG_TOKENIZER_MARKER_GUARD_H
#define SNUG_TOKENIZER_MARKER_GUARD_H

#include "tokenizer/added_tokens.h"
#include "tokenizer/tokenizer.h"

/* Who wrote a byte of a prompt. */
enum {
    WRITER_TEMPLATE,
    WRITER_TRUSTED, /* the system or the assistant: may spell markers that are not special */
    WRITER_FOREIGN  /* anyone else */
};

typedef struct marker_guard {
    const tokenizer *vocabulary;
    uint8_t *barred_writers; /* for each id, the first writer who may not spell it, or 0 */
    added_set late_markers;  /* those that are otherwise found only after normalising */
    added_set first_tokens;  /* the same, with the tokens that are found before; empty if none */
} marker_guard;

/* Markers are the special tokens, and the added ones that the template names or that look like
 * them. Release the guard also on failure. */
snug_status marker_guard_init(marker_guard *guard, ledger *book, const tokenizer *vocabulary,
                              text_view template_text, snug_error *error);
void marker_guard_release(marker_guard *guard);

/* Appends the ids of valid UTF-8, with no token around them. `writers` has one for each byte, or is
 * NULL for foreign text. */
snug_status marker_guard_encode(const marker_guard *guard, text_view text, const uint8_t *writers,
                                buffer *ids, snug_error *error);

#endif
