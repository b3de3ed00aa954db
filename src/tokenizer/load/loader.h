/* The loader of each tokenizer format, and the helpers that the loaders share. */
#ifndef SNUG_TOKENIZER_LOAD_LOADER_H
#define SNUG_TOKENIZER_LOAD_LOADER_H

#include "tokenizer/internal.h"

/* A Hugging Face folder whose tokenizer is being loaded. */
typedef struct TokenizerFiles {
    Arena arena;
    Folder *folder;
    const Value *model_config; /* config.json, or NULL */
    const Value *config;       /* tokenizer_config.json, or NULL */
} TokenizerFiles;

/* Each of these four readers leaves the token table empty if the checkpoint lacks its format. */
snug_status tokenizer_read_gguf(Tokenizer *tokenizer, const Value *metadata, snug_error *error);
snug_status tokenizer_read_json(Tokenizer *tokenizer, TokenizerFiles *files, snug_error *error);
snug_status tokenizer_read_sentencepiece(Tokenizer *tokenizer, TokenizerFiles *files,
                                         snug_error *error);
snug_status tokenizer_read_vocab_and_merges(Tokenizer *tokenizer, TokenizerFiles *files,
                                            snug_error *error);

/* Applies tokenizer_config.json, special_tokens_map.json and added_tokens.json. */
snug_status tokenizer_read_config(Tokenizer *tokenizer, TokenizerFiles *files, snug_error *error);
/* Adds a token whose `description` is an entry of added_tokens or added_tokens_decoder. */
snug_status tokenizer_add_described(Tokenizer *tokenizer, int64_t id, const Value *description,
                                    snug_error *error);

/* Marks end tokens such as <|im_end|> as control tokens, which older GGUF converters did not. */
void end_tokens_mark(TokenTable *table);

/* Reads a member of `settings` that must be valid UTF-8 of at most TOKEN_MAX_BYTES. */
snug_status tokenizer_read_text(const Value *settings, const char *key, TextView *text,
                                snug_error *error);
/* If `settings` has `key`, sets `*choice` to its value's index in `names`, which ends in NULL. */
snug_status tokenizer_read_choice(const Value *settings, const char *key, const char *const *names,
                                  unsigned *choice, snug_error *error);
/* Adds the step that matches added tokens in normalised text. Call it after the last normaliser. */
snug_status tokenizer_end_normalizers(Tokenizer *tokenizer, snug_error *error);
/* Sets SentencePiece's BPE options, and adds its normaliser as the only one. */
snug_status tokenizer_use_sentencepiece(Tokenizer *tokenizer, PrefixScheme scheme,
                                        snug_error *error);
/* Chooses whether encoding adds BOS and EOS, provided that the vocabulary has them. */
void tokenizer_set_affixes(Tokenizer *tokenizer, bool add_bos, bool add_eos);
/* Returns `status`. If that is a failure, puts the file's path before the message. */
snug_status blame_file(const TokenizerFiles *files, const char *name, snug_status status,
                       snug_error *error);

#endif
