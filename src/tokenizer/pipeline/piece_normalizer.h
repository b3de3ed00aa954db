/* SentencePiece's normaliser: a table of replacements, then its rules for spaces. */
#ifndef SNUG_TOKENIZER_PIPELINE_PIECE_NORMALIZER_H
#define SNUG_TOKENIZER_PIPELINE_PIECE_NORMALIZER_H

#include "tokenizer/added_tokens.h"

typedef enum PrefixScheme { PREFIX_NEVER, PREFIX_FIRST, PREFIX_ALWAYS } PrefixScheme;

typedef struct PieceNormalizer {
    TextView trie, replacements; /* the replacement table; empty if there is none */
    const AddedSet *exempt;      /* tokens that are never replaced */
    bool squeeze_spaces;
} PieceNormalizer;

/* `map` is the model's precompiled_charsmap, which must outlive the normaliser. */
snug_status piece_normalizer_set_map(PieceNormalizer *rules, TextView map, snug_error *error);

/* Appends to an empty `out`. False if memory runs out. */
bool piece_normalize(const PieceNormalizer *rules, TextView text, bool add_prefix, Buffer *out);

#endif
