/* The steps from text to words. Each rewrites or cuts a piece, and hands the results straight to
 * the next, so no list of pieces is ever built. Every tokenizer format is read into these. */
#ifndef SNUG_TOKENIZER_PIPELINE_H
#define SNUG_TOKENIZER_PIPELINE_H

#include "base/arena.h"
#include "tokenizer/pattern.h"
#include "tokenizer/piece_normalizer.h"

#define PIPELINE_MAX_STEPS 32

typedef enum step_kind {
    STEP_ADDED_TOKENS,
    STEP_NORMAL_FORM,
    STEP_LOWERCASE,
    STEP_STRIP,
    STEP_PREPEND,
    STEP_REPLACE,
    STEP_SENTENCEPIECE,
    STEP_BYTE_ALPHABET,
    STEP_SPLIT
} step_kind;

/* What a split does with its matches. */
typedef enum split_behavior {
    SPLIT_ISOLATED,
    SPLIT_REMOVED,
    SPLIT_CONTIGUOUS,
    SPLIT_MERGED_WITH_PREVIOUS,
    SPLIT_MERGED_WITH_NEXT
} split_behavior;

/* As tokenizer.json spells them. */
extern const char *const split_behavior_names[SPLIT_MERGED_WITH_NEXT + 1];
extern const char *const prefix_scheme_names[PREFIX_ALWAYS + 1];

typedef struct text_step {
    step_kind kind;
    pattern wanted;       /* to replace or split at */
    text_view text;       /* to prepend or replace with */
    prefix_scheme scheme; /* which pieces get a prefix */
    bool unless_present;  /* no second prefix */
    split_behavior behavior;
    bool invert;
    bool strip_left, strip_right;
    unsigned form;
    const added_set *tokens;
    const piece_normalizer *rules;
} text_step;

/* Start one zeroed, with `memory.book` set. */
typedef struct pipeline {
    arena memory;
    text_step steps[PIPELINE_MAX_STEPS];
    size_t count;
} pipeline;

/* Copies the step's texts, and takes over its pattern, also on failure. */
snug_status pipeline_add(pipeline *steps, text_step step, snug_error *error);
/* Adds a split that isolates the matches of a regular expression. */
snug_status pipeline_add_split(pipeline *steps, const char *expression, snug_error *error);
/* Adds a step that makes pieces start with `prefix`. */
snug_status pipeline_add_prefix(pipeline *steps, text_view prefix, prefix_scheme scheme,
                                snug_error *error);
void pipeline_release(pipeline *steps);

/* Where the results go, in order. Words are not empty, and live only during the call. */
typedef struct pipeline_output {
    snug_status (*word)(void *user, text_view word, snug_error *error);
    void *user;
    buffer *ids; /* gets the int32_t ids of added tokens; its ledger pays for scratch */
    added_filter first_filter, late_filter; /* of the first step, and of those after normalising */
    const added_set *first_tokens;          /* stands in for the first step's, unless NULL */
} pipeline_output;

/* Runs the steps from `first` up to `end` over valid UTF-8. */
snug_status pipeline_run(const pipeline *steps, size_t first, size_t end, text_view text,
                         const pipeline_output *output, snug_error *error);

#endif
