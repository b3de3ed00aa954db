/* SentencePiece's normaliser: a table of replacements, then its rules for spaces. */
#ifndef SNUG_TOKENIZER_PIECE_NORMALIZER_H
#define SNUG_TOKENIZER_PIECE_NORMALIZER_H

#include "tokenizer/added_tokens.h"

typedef enum prefix_scheme { PREFIX_NEVER, PREFIX_FIRST, PREFIX_ALWAYS } prefix_scheme;

typedef struct piece_normalizer {
    text_view trie, replacements; /* both empty for the identity */
    const added_set *exempt;      /* from replacement */
    bool squeeze_spaces;
} piece_normalizer;

/* Takes the model's precompiled_charsmap, which must outlive the normaliser. */
snug_status piece_normalizer_set_map(piece_normalizer *rules, text_view map, snug_error *error);

/* Appends to an empty `out`. False if memory runs out. */
bool piece_normalize(const piece_normalizer *rules, text_view text, bool add_prefix, buffer *out);

#endif
