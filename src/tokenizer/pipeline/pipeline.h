/* The normalisers and pre-tokenizers that turn text into words for BPE. Each step rewrites or
 * splits a fragment of the text and passes the results straight to the next step, so no list of
 * fragments is built. Every tokenizer format is loaded into these steps. */
#ifndef SNUG_TOKENIZER_PIPELINE_PIPELINE_H
#define SNUG_TOKENIZER_PIPELINE_PIPELINE_H

#include "base/arena.h"
#include "tokenizer/pipeline/pattern.h"
#include "tokenizer/pipeline/piece_normalizer.h"

#define PIPELINE_MAX_STEPS 32

typedef enum StepKind {
    STEP_ADDED_TOKENS,
    STEP_NORMAL_FORM,
    STEP_LOWERCASE,
    STEP_STRIP,
    STEP_PREPEND,
    STEP_REPLACE,
    STEP_SENTENCEPIECE,
    STEP_BYTE_ALPHABET,
    STEP_SPLIT
} StepKind;

/* What a split does with its matches. */
typedef enum SplitBehavior {
    SPLIT_ISOLATED,
    SPLIT_REMOVED,
    SPLIT_CONTIGUOUS,
    SPLIT_MERGED_WITH_PREVIOUS,
    SPLIT_MERGED_WITH_NEXT
} SplitBehavior;

/* The names that tokenizer.json uses. */
extern const char *const split_behavior_names[SPLIT_MERGED_WITH_NEXT + 1];
extern const char *const prefix_scheme_names[PREFIX_ALWAYS + 1];

typedef struct TextStep {
    StepKind kind;
    Pattern pattern;     /* what to replace or split at */
    TextView text;       /* the prefix or the replacement */
    PrefixScheme scheme; /* which fragments get a prefix */
    bool unless_present; /* skip the prefix if the fragment already starts with it */
    SplitBehavior behavior;
    bool invert;
    bool strip_left, strip_right;
    unsigned form;
    const AddedSet *tokens;
    const PieceNormalizer *rules;
} TextStep;

/* Start one zeroed, with `arena.ledger` set. */
typedef struct Pipeline {
    Arena arena;
    TextStep steps[PIPELINE_MAX_STEPS];
    size_t count;
} Pipeline;

/* Copies the step's texts, and takes over its pattern, also on failure. */
snug_status pipeline_add(Pipeline *pipeline, TextStep step, snug_error *error);
/* Adds a split that isolates the matches of a regular expression. */
snug_status pipeline_add_split(Pipeline *pipeline, const char *expression, snug_error *error);
/* Adds a step that puts `prefix` before fragments that do not already start with it. */
snug_status pipeline_add_prefix(Pipeline *pipeline, TextView prefix, PrefixScheme scheme,
                                snug_error *error);
void pipeline_release(Pipeline *pipeline);

/* Where the results go, in order. Words are not empty, and live only during the call. */
typedef struct PipelineOutput {
    snug_status (*word)(void *user, TextView word, snug_error *error);
    void *user;
    Buffer *ids; /* receives the int32_t ids of added tokens; its ledger pays for scratch */
    AddedFilter first_filter, late_filter; /* for added tokens before and after normalising */
    const AddedSet *first_tokens;          /* replaces the first step's added tokens, unless NULL */
} PipelineOutput;

/* Runs the steps from `first` up to `end` over valid UTF-8. */
snug_status pipeline_run(const Pipeline *pipeline, size_t first, size_t end, TextView text,
                         const PipelineOutput *output, snug_error *error);

#endif
