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

typedef struct MarkerGuard {
    const Tokenizer *tokenizer;
    uint8_t *barred_writers; /* for each id, the first writer who may not spell it, or 0 */
    AddedSet late_markers;   /* those that are otherwise found only after normalising */
    AddedSet first_tokens;   /* the same, with the tokens that are found before; empty if none */
} MarkerGuard;

/* Markers are the special tokens, and the added ones that the template names or that look like
 * them. Release the guard also on failure. */
snug_status marker_guard_init(MarkerGuard *guard, Ledger *ledger, const Tokenizer *tokenizer,
                              TextView template_text, snug_error *error);
void marker_guard_release(MarkerGuard *guard);

/* Appends the ids of valid UTF-8, with no token around them. `writers` has one for each byte, or is
 * NULL for foreign text. */
snug_status marker_guard_encode(const MarkerGuard *guard, TextView text, const uint8_t *writers,
                                Buffer *ids, snug_error *error);

#endif
