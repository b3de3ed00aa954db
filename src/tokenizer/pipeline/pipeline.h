/* The normalisers and pre-tokenizers that turn text into words for BPE. Each step rewrites or
 * splits a fragment of the text and passes the results straight to the next step, so no list of
 * fragments is built. Every tokenizer format is loaded into these steps. */
#ifndef SNUG_TOKENIZER_PIPELINE_PIPELINE_H
#define SNUG_TOKENIZER_PIPELINE_PIPELINE_H

#include "base/arena.h"
#include "base/buffer.h"
#include "base/utf8.h"
#include "tokenizer/added_tokens.h"

/* ---- pattern.c: a regular expression, a literal text or a kind of character to look for ---- */

#define PATTERN_MAX_BYTES 16384

/* Exactly one of `literal`, `is_member` and `regex` is set. */
typedef struct Pattern {
    TextView literal;
    bool (*is_member)(int32_t code);
    struct pcre2_real_code_8 *regex;
    TextView source; /* the regular expression's text; borrowed */
    Ledger *ledger;  /* pays for the JIT-compiled machine code */
    uint64_t machine_code_bytes;
} Pattern;

/* `source` is in Oniguruma's syntax, which is that of tokenizer.json. */
snug_status pattern_compile(Ledger *ledger, TextView source, Pattern *compiled, snug_error *error);
void pattern_release(Pattern *compiled);

/* A reusable iterator over matches. Start one zeroed, with `substituted.ledger` set. */
typedef struct PatternSearch {
    const Pattern *pattern;
    TextView text;
    size_t start, end; /* byte offsets of the latest match */
    bool matched;
    Buffer substituted; /* the text, with stand-ins for characters that PCRE2 misclassifies */
    struct pcre2_real_match_data_8 *match;
    struct pcre2_real_match_context_8 *limits;
    uint64_t allowance; /* backtracking steps left; grows with the text searched */
} PatternSearch;

/* Starts a search for `pattern` in `text`, which must be valid UTF-8. */
snug_status pattern_search_begin(PatternSearch *search, const Pattern *pattern, TextView text,
                                 snug_error *error);
/* Moves to the next match, which may be empty, or clears `matched`. */
snug_status pattern_search_next(PatternSearch *search, snug_error *error);
void pattern_search_release(PatternSearch *search);

/* ---- piece_normalizer.c ---- */

typedef enum PrefixScheme { PREFIX_NEVER, PREFIX_FIRST, PREFIX_ALWAYS } PrefixScheme;

typedef struct PieceNormalizer {
    TextView trie, replacements; /* the replacement table; empty if there is none */
    const AddedSet *exempt;      /* tokens that are never replaced */
    bool squeeze_spaces;
} PieceNormalizer;

/* `map` is the model's precompiled_charsmap, which must outlive the normaliser. */
snug_status piece_normalizer_set_map(PieceNormalizer *rules, TextView map, snug_error *error);

/* Writes the normalised text to `out`, which must be empty. False if memory runs out. */
bool piece_normalize(const PieceNormalizer *rules, TextView text, bool add_prefix, Buffer *out);

/* ---- pipeline.c ---- */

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

/* What a split step does with the text that its pattern matches, as in tokenizer.json. */
typedef enum SplitBehavior {
    SPLIT_ISOLATED,
    SPLIT_REMOVED,
    SPLIT_CONTIGUOUS,
    SPLIT_MERGED_WITH_PREVIOUS,
    SPLIT_MERGED_WITH_NEXT
} SplitBehavior;

/* tokenizer.json's names for each SplitBehavior and each PrefixScheme. Both lists end in NULL. */
extern const char *const split_behavior_names[], *const prefix_scheme_names[];

typedef struct TextStep {
    StepKind kind;
    Pattern pattern;     /* what to replace or split at */
    TextView text;       /* the prefix or the replacement */
    PrefixScheme scheme; /* which fragments get a prefix */
    bool unless_present; /* skip the prefix if the fragment already starts with it */
    SplitBehavior behavior;
    bool invert; /* a split treats the gaps as matches, and the matches as gaps */
    bool strip_left, strip_right;
    unsigned form; /* NORMAL_FORM_ flags */
    const AddedSet *tokens;
    const PieceNormalizer *rules;
} TextStep;

/* A tokenizer's steps, in the order they run. Start one zeroed, with `arena.ledger` set. */
typedef struct Pipeline {
    Arena arena;
    TextStep steps[PIPELINE_MAX_STEPS];
    size_t count;
} Pipeline;

/* Appends `step`, copying its strings. The pipeline owns `step.pattern` even if this fails. */
snug_status pipeline_add(Pipeline *pipeline, TextStep step, snug_error *error);
/* Adds a split that isolates the matches of a regular expression. */
snug_status pipeline_add_split(Pipeline *pipeline, const char *expression, snug_error *error);
/* Adds a step that puts `prefix` before fragments that do not already start with it. */
snug_status pipeline_add_prefix(Pipeline *pipeline, TextView prefix, PrefixScheme scheme,
                                snug_error *error);
void pipeline_release(Pipeline *pipeline);

/* Where a pipeline sends its results. `word` gets each non-empty word, valid only in that call. */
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

/* ---- split_presets.c: the pre-tokenizers that GGUF names in tokenizer.ggml.pre ---- */

#define GPT2_PATTERN                                                                               \
    "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"

typedef struct SplitPreset {
    const char *name;
    const char *aliases; /* separated by spaces */
    const char *patterns[6];
    bool ignore_merges;
    bool adds_bos; /* the default if the file has no add_bos_token */
} SplitPreset;

/* Whether `name` is one of `names`, which are separated by spaces. */
bool names_include(const char *names, TextView name);

extern const SplitPreset split_presets[]; /* ends in a row of zeros */
/* Returns NULL if there is no such preset. */
const SplitPreset *split_preset_find(const char *name);

/* Adds the preset's split steps, then a step that spells bytes in GPT-2's printable alphabet. */
snug_status split_preset_apply(const SplitPreset *preset, Pipeline *pipeline, snug_error *error);

#endif
