#include "tokenizer/pipeline/pipeline.h"

#include "base/size.h"
#include "tokenizer/unicode.h"

/* No step may write more than MAX_GROWTH times the input's bytes, plus SPARE_BYTES. Real tokenizers
 * stay under 25 times, which is NFKD's longest ligature spelled in GPT-2's byte alphabet. */
#define MAX_GROWTH 64
#define SPARE_BYTES 4096

const char *const split_behavior_names[] = {"Isolated",           "Removed",        "Contiguous",
                                            "MergedWithPrevious", "MergedWithNext", NULL};
const char *const prefix_scheme_names[] = {"never", "first", "always", NULL};

static bool keep_text(Arena *arena, TextView *text) {
    text->data = text->length > 0 ? arena_copy_text(arena, text->data, text->length) : "";
    return text->data != NULL;
}

snug_status pipeline_add(Pipeline *pipeline, TextStep step, snug_error *error) {
    if (pipeline->count == PIPELINE_MAX_STEPS) {
        pattern_release(&step.pattern);
        return FAIL(error, SNUG_BAD_MODEL, "it has more than %d normalising and splitting steps",
                    PIPELINE_MAX_STEPS);
    }
    TextStep *added = &pipeline->steps[pipeline->count++];
    *added = step;
    if (!keep_text(&pipeline->arena, &added->text) ||
        !keep_text(&pipeline->arena, &added->pattern.literal) ||
        !keep_text(&pipeline->arena, &added->pattern.source)) {
        return FAIL_MEMORY(pipeline->arena.ledger, "the tokenizer", error);
    }
    return SNUG_OK;
}

snug_status pipeline_add_split(Pipeline *pipeline, const char *expression, snug_error *error) {
    TextStep step = {.kind = STEP_SPLIT};
    TRY(pattern_compile(pipeline->arena.ledger, text_of(expression), &step.pattern, error));
    return pipeline_add(pipeline, step, error);
}

snug_status pipeline_add_prefix(Pipeline *pipeline, TextView prefix, PrefixScheme scheme,
                                snug_error *error) {
    const TextStep step = {
        .kind = STEP_PREPEND, .text = prefix, .scheme = scheme, .unless_present = true};
    return pipeline_add(pipeline, step, error);
}

void pipeline_release(Pipeline *pipeline) {
    for (size_t i = 0; i < pipeline->count; i++) {
        pattern_release(&pipeline->steps[i].pattern);
    }
    arena_release(&pipeline->arena);
}

typedef struct Fragment {
    TextView text;
    bool is_first; /* the fragment is at the start of the whole text */
} Fragment;

typedef struct PipelineState {
    const TextStep *steps;
    size_t end;
    const PipelineOutput *output;
    snug_error *error;
    uint64_t max_bytes;                   /* the most that one step may write over all fragments */
    uint64_t written[PIPELINE_MAX_STEPS]; /* bytes that each step wrote for earlier fragments */
    Buffer rewritten[PIPELINE_MAX_STEPS];
    PatternSearch searches[PIPELINE_MAX_STEPS];
} PipelineState;

static snug_status run_step(PipelineState *state, size_t index, Fragment input);

static snug_status check_fit(const PipelineState *state, bool fits) {
    return fits ? SNUG_OK : FAIL_MEMORY(state->output->ids->ledger, "tokenizing", state->error);
}

static snug_status check_growth(const PipelineState *state, size_t index) {
    if (state->written[index] + state->rewritten[index].size > state->max_bytes) {
        return FAIL(state->error, SNUG_BAD_MODEL,
                    "the tokenizer's steps make a text over %d times as long; use the model's "
                    "original tokenizer",
                    MAX_GROWTH);
    }
    return SNUG_OK;
}

static snug_status pass_on(PipelineState *state, size_t index, Fragment input, size_t start,
                           size_t end) {
    return run_step(state, index + 1,
                    (Fragment){text_slice(input.text, start, end), input.is_first && start == 0});
}

static snug_status cut_added_tokens(PipelineState *state, size_t index, Fragment input) {
    const PipelineOutput *output = state->output;
    const AddedSet *tokens = index == 0 && output->first_tokens != NULL
                                 ? output->first_tokens
                                 : state->steps[index].tokens;
    const AddedFilter *filter = index == 0 ? &output->first_filter : &output->late_filter;
    for (size_t at = 0; at < input.text.length;) {
        const AddedMatch found = added_set_find(tokens, input.text, at, filter);
        TRY(pass_on(state, index, input, at, found.start));
        TRY(check_fit(state, found.id < 0 ||
                                 buffer_append(state->output->ids, &found.id, sizeof found.id)));
        at = found.end;
    }
    return SNUG_OK;
}

/* A split step's current word: the byte range of the fragment that is not yet passed on. */
typedef struct Gathered {
    size_t start, end;
    bool is_match; /* the range ends with a match of the step's pattern (a gap, if inverted) */
} Gathered;

static bool stays_joined(SplitBehavior behavior, bool left_is_match, bool right_is_match) {
    return (behavior == SPLIT_CONTIGUOUS && left_is_match == right_is_match) ||
           (behavior == SPLIT_MERGED_WITH_PREVIOUS && !left_is_match && right_is_match) ||
           (behavior == SPLIT_MERGED_WITH_NEXT && left_is_match && !right_is_match);
}

static snug_status gather(PipelineState *state, size_t index, Fragment input, Gathered *part,
                          size_t end, bool is_match) {
    const TextStep *step = &state->steps[index];
    is_match = is_match != step->invert;
    if (!stays_joined(step->behavior, part->is_match, is_match)) {
        TRY(pass_on(state, index, input, part->start, part->end));
        part->start = is_match && step->behavior == SPLIT_REMOVED ? end : part->end;
    }
    part->end = end;
    part->is_match = is_match;
    return SNUG_OK;
}

static snug_status split(PipelineState *state, size_t index, Fragment input) {
    PatternSearch *search = &state->searches[index];
    Gathered part = {0};
    TRY(pattern_search_begin(search, &state->steps[index].pattern, input.text, state->error));
    while (part.end < input.text.length) {
        TRY(pattern_search_next(search, state->error));
        const size_t gap_end = search->matched ? search->start : input.text.length;
        if (gap_end > part.end) {
            TRY(gather(state, index, input, &part, gap_end, false));
        }
        if (search->matched) {
            TRY(gather(state, index, input, &part, search->end, true));
        }
    }
    return pass_on(state, index, input, part.start, part.end);
}

static snug_status strip(PipelineState *state, size_t index, Fragment input) {
    const TextStep *step = &state->steps[index];
    const size_t start = step->strip_left ? unicode_leading(input.text, unicode_is_space) : 0;
    const TextView rest = text_slice(input.text, start, input.text.length);
    const size_t dropped = step->strip_right ? unicode_trailing(rest, unicode_is_space) : 0;
    return pass_on(state, index, input, start, input.text.length - dropped);
}

static snug_status replace(PipelineState *state, size_t index, Fragment *input, Buffer *out) {
    const TextStep *step = &state->steps[index];
    const TextView text = input->text;
    PatternSearch *search = &state->searches[index];
    TRY(pattern_search_begin(search, &step->pattern, text, state->error));
    for (size_t at = 0;; at = search->end) {
        TRY(pattern_search_next(search, state->error));
        if (!search->matched) {
            return check_fit(state, buffer_append(out, text.data + at, text.length - at));
        }
        if (search->start == 0 && search->end > 0 && step->text.length == 0) {
            input->is_first = false;
        }
        TRY(check_fit(state, buffer_append(out, text.data + at, search->start - at) &&
                                 buffer_append(out, step->text.data, step->text.length)));
        TRY(check_growth(state, index));
    }
}

static bool gets_prefix(const TextStep *step, Fragment input) {
    return (step->scheme == PREFIX_ALWAYS || (step->scheme == PREFIX_FIRST && input.is_first)) &&
           !(step->unless_present && text_starts_with(input.text, step->text));
}

static snug_status run_step(PipelineState *state, size_t index, Fragment input) {
    if (input.text.length == 0) {
        return SNUG_OK;
    }
    if (index == state->end) {
        return state->output->word(state->output->user, input.text, state->error);
    }
    const TextStep *step = &state->steps[index];
    Buffer *out = &state->rewritten[index];
    state->written[index] += out->size;
    out->size = 0;
    bool fits = true;
    switch (step->kind) {
    case STEP_ADDED_TOKENS:
        return cut_added_tokens(state, index, input);
    case STEP_SPLIT:
        return split(state, index, input);
    case STEP_STRIP:
        return strip(state, index, input);
    case STEP_PREPEND:
        if (!gets_prefix(step, input)) {
            return run_step(state, index + 1, input);
        }
        fits = buffer_append(out, step->text.data, step->text.length) &&
               buffer_append(out, input.text.data, input.text.length);
        break;
    case STEP_REPLACE:
        TRY(replace(state, index, &input, out));
        break;
    case STEP_NORMAL_FORM:
        fits = unicode_normalize(input.text, step->form, out);
        break;
    case STEP_LOWERCASE:
        fits = unicode_lowercase(input.text, out);
        break;
    case STEP_SENTENCEPIECE:
        fits = piece_normalize(step->rules, input.text, gets_prefix(step, input), out);
        break;
    case STEP_BYTE_ALPHABET:
        fits = byte_alphabet_spell(input.text, out);
        break;
    }
    TRY(check_fit(state, fits));
    TRY(check_growth(state, index));
    return run_step(state, index + 1, (Fragment){{out->data, out->size}, input.is_first});
}

snug_status pipeline_run(const Pipeline *pipeline, size_t first, size_t end, TextView text,
                         const PipelineOutput *output, snug_error *error) {
    PipelineState state = {.steps = pipeline->steps, .end = end, .output = output, .error = error};
    state.max_bytes = size_add(size_mul(text.length, MAX_GROWTH), SPARE_BYTES);
    for (size_t i = first; i < end; i++) {
        state.rewritten[i].ledger = state.searches[i].substituted.ledger = output->ids->ledger;
    }
    const snug_status status = run_step(&state, first, (Fragment){text, true});
    for (size_t i = first; i < end; i++) {
        buffer_release(&state.rewritten[i]);
        pattern_search_release(&state.searches[i]);
    }
    return status;
}
