/* Moves a sequence's pages between the KV cache and the prompt cache. Call these between passes. */
#ifndef SNUG_KV_PROMPT_PAGES_H
#define SNUG_KV_PROMPT_PAGES_H

#include "kv/prefix_cache.h"
#include "kv/prompt_cache.h"

#define PROMPT_ENDS 3

typedef struct PromptLoad {
    /* How many tokens have their pages of attention in memory or in files. That is more than were
     * loaded if the recurrent state to go with them is missing. */
    uint32_t attention_length;
    bool met_damage;
} PromptLoad;

/* Lengthens a sequence that prefix_cache_acquire has set up for `query` to the longest prefix that
 * memory and `files` hold together. */
PromptLoad prompt_pages_load(const PromptCache *files, PrefixCache *prefixes, Sequence *sequence,
                             const PrefixQuery *query);

/* Follows one sequence as it grows. The caller sets the first three fields, and zeroes the rest. */
typedef struct PromptSaver {
    PromptCache *files; /* NULL if nothing is saved, as after a write has failed */
    /* Where later prompts are expected to go on from, or 0. Attention alone can also go on from any
     * page boundary. */
    uint32_t ends[PROMPT_ENDS];
    /* Damage seldom hits one file alone, so the pages that the sequence gains replace their files.
     */
    bool distrusts_files;

    int64_t used_ns;
    uint32_t first_length; /* the sequence's, at the first update */
    uint32_t length;       /* the sequence's, at the last update */
    uint32_t state_length; /* where the recurrent state was last saved, or the prefill began */
    PageKey parent;        /* the key of the last full page */
} PromptSaver;

/* The next position after `length` at which a pass must end for a recurrent state to be saved, or
 * UINT32_MAX. */
uint32_t prompt_saver_next_stop(const PromptSaver *saver, const Sequence *sequence);
/* Saves what the sequence has gained. Call it before the first pass, and after each. */
void prompt_saver_update(PromptSaver *saver, const Sequence *sequence);

#endif
