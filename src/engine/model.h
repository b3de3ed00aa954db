/* An open checkpoint with its graph and tokenizer. It holds no weights. */
#ifndef SNUG_ENGINE_MODEL_H
#define SNUG_ENGINE_MODEL_H

#include "engine/draft_head.h"
#include "engine/lease.h"
#include "tokenizer/tokenizer.h"

/* The memory that a caller may hold without declaring it in a plan, as for a prompt's ids. */
#define CALLER_BYTES (UINT64_C(1) << 20)

struct snug_model {
    Checkpoint *checkpoint;
    Graph *graph;         /* NULL if the model was opened only to tokenize, or is a head */
    Tokenizer *tokenizer; /* or NULL, and then `no_tokenizer` says why */
    snug_error no_tokenizer;
    SpecialTokens special;
    PredictionChoice prediction;
    snug_error no_statistics; /* why a PowerInfer model's neurons are unranked; or empty */
    DraftHead head;           /* the one that ships with the model */
    snug_error no_head;       /* why such a head is not used; or empty */
    const char *lone_head;    /* if the checkpoint is a drafting head alone, its kind; or NULL */
    snug_model_info info;
    snug_progress progress; /* the caller's, while the model opens; remote files point to it */

    /* These are pointers so that a const model can allocate. `ledger` pays for the model and for
     * the tokens and plans made from it, and `chat_ledger` for its chat templates. */
    Ledger *ledger, *chat_ledger;
    /* `ledger` points into the lease. Without an engine, the lease's other fields are unused. */
    Lease lease;
    Ledger own_chat_ledger; /* `chat_ledger` points here, unless there is an engine */
    uint64_t process_bytes; /* what the process held before the model opened */
    uint64_t opened_bytes;  /* what `ledger` held when the model finished opening */

    snug_engine *engine; /* the shared engine that it belongs to, or NULL */
    uint64_t kept_bytes; /* the engine never trims the lease below this */
    snug_model *next;    /* in the engine's list */
};

/* Like checkpoint_open, but the refusal of a cached file says how to repair it. */
snug_status model_open_checkpoint(Ledger *ledger, const Location *where, bool settings_only,
                                  Checkpoint **opened, snug_error *error);

/* Whether a model's weights are on this machine, and not read from a hub by range requests. */
static inline bool model_is_local(const snug_model *model) {
    return checkpoint_is_local(model->checkpoint);
}

/* An upper bound on the size of a plan's tables for this model. */
uint64_t model_plan_bytes(const snug_model *model);

/* Fails with SNUG_BAD_MODEL if samples of the files show zeros where no valid model has them. */
snug_status unfinished_download_check(const Checkpoint *checkpoint, const Graph *graph,
                                      snug_error *error);

#endif
