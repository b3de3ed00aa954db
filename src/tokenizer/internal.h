/* The inside of a Tokenizer, for its loaders and for the code that reads its vocabulary. */
#ifndef SNUG_TOKENIZER_INTERNAL_H
#define SNUG_TOKENIZER_INTERNAL_H

#include "tokenizer/bpe.h"
#include "tokenizer/pipeline/pipeline.h"
#include "tokenizer/tokenizer.h"

#define MAX_AFFIX_TOKENS 8

/* The tokens that encoding puts before or after every text, such as BOS. */
typedef struct TokenAffix {
    int32_t ids[MAX_AFFIX_TOKENS];
    size_t count;
} TokenAffix;

struct Tokenizer {
    Ledger *ledger;
    BpeModel model;
    /* The steps match `raw_tokens`, normalise, match `late_tokens`, and then pre-tokenize. */
    Pipeline pipeline;
    size_t normalizers_end;           /* the index of the step that matches `late_tokens` */
    AddedSet raw_tokens, late_tokens; /* the added tokens matched before and after normalising */
    PieceNormalizer piece_rules;
    TokenAffix before, after;
    bool has_post_processor;   /* tokenizer.json's post-processor set `before` and `after` */
    int32_t bos, eos, padding; /* -1 where there is none */
    bool byte_level;           /* tokens are spelled in GPT-2's byte-to-character alphabet */
    bool marks_spaces;         /* tokens have U+2581 for a space, as in SentencePiece */
    bool drops_first_space;    /* decoding drops the first space, which encoding added */
};

/* Appends the ids of valid UTF-8 to `output.ids`, without BOS or EOS. The filters in `output`
 * choose which added tokens are matched; `output.word` and `output.user` are ignored. */
snug_status tokenizer_encode_filtered(const Tokenizer *tokenizer, TextView text,
                                      PipelineOutput output, snug_error *error);

#endif
