/* The inside of a tokenizer, shared by the readers of its formats. */
#ifndef SNUG_TOKENIZER_TOKENIZER_PARTS_H
#define SNUG_TOKENIZER_TOKENIZER_PARTS_H

#include "tokenizer/bpe.h"
#include "tokenizer/pipeline.h"
#include "tokenizer/tokenizer.h"

#define MAX_FRAME_TOKENS 8

/* GGUF's keys, and those that only Snug reads. */
#define GGML_KEY(name) "tokenizer.ggml." name
#define OWN_KEY(name) "tokenizer.snug." name

/* A GGUF file lists a token for each row of the embedding, and then apart any that have none. */
#define TOKEN_LISTS 2
typedef struct TokenKeys {
    const char *tokens, *types, *scores;
} TokenKeys;
extern const TokenKeys token_lists[TOKEN_LISTS];

/* What goes before or after every text. */
typedef struct TokenFrame {
    int32_t ids[MAX_FRAME_TOKENS];
    size_t count;
} TokenFrame;

struct Tokenizer {
    Ledger *ledger;
    BpeModel model;
    /* Raw added tokens, the normalisers, normalised added tokens, then the pre-tokenizers. */
    Pipeline pipeline;
    size_t normalizers_end;
    AddedSet raw_tokens, late_tokens;
    PieceNormalizer piece_rules;
    TokenFrame before, after;
    bool has_template;         /* tokenizer.json set the two frames */
    int32_t bos, eos, padding; /* or -1 */
    bool byte_level;           /* tokens are spelled in the byte alphabet */
    bool marks_spaces;         /* tokens have SPACE_MARK for a space */
    bool drops_first_space;    /* when decoding */
};

/* A Hugging Face folder while its tokenizer is read. */
typedef struct TokenizerFiles {
    Arena arena;
    Folder *folder;
    const Value *model_config; /* config.json; both may be NULL */
    const Value *config;       /* tokenizer_config.json */
} TokenizerFiles;

/* Each reader leaves the table empty if its files are not there. */
snug_status tokenizer_read_gguf(Tokenizer *tokenizer, const Value *metadata, snug_error *error);
snug_status tokenizer_read_json(Tokenizer *tokenizer, TokenizerFiles *files, snug_error *error);
snug_status tokenizer_read_sentencepiece(Tokenizer *tokenizer, TokenizerFiles *files,
                                         snug_error *error);
snug_status tokenizer_read_vocab_and_merges(Tokenizer *tokenizer, TokenizerFiles *files,
                                            snug_error *error);

/* The normalizer, pre_tokenizer, post_processor and decoder of tokenizer.json. */
snug_status tokenizer_read_components(Tokenizer *tokenizer, const Value *root, snug_error *error);

/* A member of `settings` that must be valid text, no longer than a token. */
snug_status tokenizer_read_text(const Value *settings, const char *key, TextView *text,
                                snug_error *error);
/* A member that must be one of `names`. Leaves `*choice` alone if it is absent. */
snug_status tokenizer_read_choice(const Value *settings, const char *key, const char *const *names,
                                  unsigned count, unsigned *choice, snug_error *error);

/* Applies tokenizer_config.json, special_tokens_map.json and added_tokens.json. */
snug_status tokenizer_read_config(Tokenizer *tokenizer, TokenizerFiles *files, snug_error *error);
/* `description` has "content" and flags, as in added_tokens and added_tokens_decoder. */
snug_status tokenizer_add_described(Tokenizer *tokenizer, int64_t id, const Value *description,
                                    snug_error *error);

/* Call it between adding the normalisers and the pre-tokenizers. */
snug_status tokenizer_end_normalizers(Tokenizer *tokenizer, snug_error *error);
/* Adds SentencePiece's normaliser, with `piece_rules`, as the only step. */
snug_status tokenizer_use_sentencepiece(Tokenizer *tokenizer, PrefixScheme scheme,
                                        snug_error *error);
/* Sets the frames to BOS and EOS, where there are such tokens. */
void tokenizer_set_frames(Tokenizer *tokenizer, bool add_bos, bool add_eos);

/* Encodes valid UTF-8 without frames, into the ids and with the filters of `output`. */
snug_status tokenizer_encode_filtered(const Tokenizer *tokenizer, TextView text,
                                      PipelineOutput output, snug_error *error);

/* Passes `status` on, with the file's path before the message of a failure. */
snug_status tokenizer_blame(const Folder *folder, const char *name, snug_status status,
                            snug_error *error);

#endif
