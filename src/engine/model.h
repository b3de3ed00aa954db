/* An open checkpoint with its op list and tokenizer. */
#ifndef SNUG_ENGINE_MODEL_H
#define SNUG_ENGINE_MODEL_H

#include "model/model.h"
#include "tokenizer/tokenizer.h"

struct snug_model {
    Ledger *ledger; /* everything that the model holds, and the tokens and plans made from it */
    Checkpoint *checkpoint;
    Graph *ops;           /* NULL if it was opened only to tokenize */
    Tokenizer *tokenizer; /* or NULL, and then `no_tokenizer` says why */
    snug_error no_tokenizer;
    SpecialTokens special;
    PredictionChoice prediction;
    snug_error no_statistics; /* why its neurons are not ranked; or empty */
    snug_model_info info;
    snug_progress progress; /* the caller's while it opens; remote files point to it */
    uint64_t process_bytes; /* the program, its libraries and whatever it held before opening */
    uint64_t opened_bytes;  /* on `ledger`, once it was open */
    Ledger *chat_book;      /* its chat formats, which plans count too */
    Ledger own_book, own_chat_book;
};

/* Like checkpoint_open, but the refusal of a cached file says how to repair it. */
snug_status model_open_checkpoint(Ledger *ledger, const Location *where, bool settings_only,
                                  Checkpoint **opened, snug_error *error);

/* Whether its weights are on this machine rather than read by range. */
bool model_is_local(const snug_model *model);

#endif
