/* A template says what it refuses by failing, but not what it leaves out. So a skeleton of the
 * conversation is rendered too, with a numbered tag for each text that must be shown, and the tags
 * are counted. */
#include "chat/adapt.h"

#include "chat/digest.h"
#include "chat/variables.h"

#include <string.h>

#define MAX_SEARCH_STEPS (6 * (uint64_t)JINJA_MAX_STEPS)
#define REFUSED UINT32_MAX /* as a number of lost texts */

typedef struct search {
    chat_request request;
    const call_links *links;
    ledger *book;
    uint64_t steps;
    repair_set applicable; /* in the latest try */
    repair_set best, best_applicable;
    uint32_t best_loss;
    snug_status status; /* of the latest failure, and so is `error` */
    snug_error error;
    bool is_stopped; /* by a limit */
} search;

static void remove_hidden_bytes(jinja_output *output) {
    uint8_t *text = output->text.data, *marks = output->marks.data;
    size_t size = 0;
    for (size_t i = 0; i < output->text.size; i++) {
        if (marks[i] != WRITER_HIDDEN) {
            text[size] = text[i];
            marks[size++] = marks[i];
        }
    }
    output->text.size = output->marks.size = size;
}

static snug_status render(search *state, composer *work, jinja_output *output, snug_error *error) {
    arena memory = {.book = state->book};
    jinja_input variables;
    work->memory = &memory;
    *output = (jinja_output){.hit_limit = true};
    snug_status status = variables_compose(work, &state->request, state->links, &variables, error);
    if (status == SNUG_OK) {
        status =
            jinja_render(state->request.variant->compiled, state->book, &variables, output, error);
    }
    if (status == SNUG_OK && (work->repairs & REPAIR_BIT(REPAIR_HIDE_MARKERS))) {
        remove_hidden_bytes(output);
    }
    state->steps += output->steps;
    work->memory = NULL;
    arena_release(&memory);
    return status;
}

static uint32_t count_lost(search *state, text_view text, uint32_t tag_count) {
    bool *is_shown = ledger_alloc(state->book, (uint64_t)tag_count + 1);
    if (is_shown == NULL) {
        state->status = FAIL_MEMORY(state->book, "the request", &state->error);
        state->is_stopped = true;
        return REFUSED;
    }
    const char *at = text.data, *end = text.data + text.length;
    uint32_t lost = tag_count;
    while ((at = memmem(at, (size_t)(end - at), SKELETON_TAG, strlen(SKELETON_TAG))) != NULL) {
        const char *digits = at + strlen(SKELETON_TAG);
        uint64_t number = 0;
        for (at = digits; at < end && *at >= '0' && *at <= '9' && number < tag_count; at++) {
            number = 10 * number + (uint64_t)(*at - '0');
        }
        if (at > digits && number < tag_count && !is_shown[number]) {
            is_shown[number] = true;
            lost--;
        }
    }
    ledger_free(is_shown);
    return lost;
}

/* Too deep a recursion does not stop the search, since an odd schema causes it in some templates.
 */
static void note_failure(search *state, snug_status status, const jinja_output *output) {
    state->status = status;
    state->is_stopped = status == SNUG_NO_FIT || output->steps > JINJA_MAX_STEPS;
}

/* A template that takes the request but not its skeleton reads the texts, and is believed. But a
 * complaint that it has made of the request itself need not be heard again. */
static uint32_t try_skeleton(search *state, repair_set repairs) {
    composer work = {.repairs = repairs, .is_skeleton = true};
    jinja_output output;
    snug_error complaint;
    const snug_status status = render(state, &work, &output, &complaint);
    state->applicable = work.applicable;
    if (status == SNUG_OK) {
        const uint32_t lost = count_lost(state, buffer_text(&output.text), work.tag_count);
        jinja_output_release(&output);
        return lost;
    }
    note_failure(state, status, &output);
    if (state->is_stopped) {
        state->error = complaint;
    }
    return strcmp(complaint.message, state->error.message) == 0 ? REFUSED : 0;
}

static bool try_rendering(search *state, repair_set repairs, jinja_output *output) {
    const snug_status status =
        render(state, &(composer){.repairs = repairs}, output, &state->error);
    if (status != SNUG_OK) {
        note_failure(state, status, output);
    }
    return status == SNUG_OK;
}

/* Returns how many texts the prompt lacks. It is rendered unless it lacks more than the best. */
static uint32_t try_repairs(search *state, repair_set repairs) {
    if (state->steps > MAX_SEARCH_STEPS) {
        state->is_stopped = true;
        state->status = FAIL(&state->error, SNUG_BAD_USAGE,
                             "adapting the conversation to it passed the limit of %llu steps",
                             (unsigned long long)MAX_SEARCH_STEPS);
        return REFUSED;
    }
    const uint32_t lost = try_skeleton(state, repairs);
    if (lost == REFUSED || lost > state->best_loss) {
        return lost;
    }
    jinja_output output;
    const bool is_taken = try_rendering(state, repairs, &output);
    jinja_output_release(&output);
    return is_taken ? lost : REFUSED;
}

static bool is_over(const search *state) {
    return state->best_loss == 0 || state->is_stopped;
}

static void consider(search *state, repair_set repairs) {
    const uint32_t loss = try_repairs(state, repairs);
    const bool is_fewer = (repairs & ~state->best) == 0;
    if (loss < state->best_loss || (loss == state->best_loss && is_fewer)) {
        state->best_loss = loss;
        state->best = repairs;
        state->best_applicable = state->applicable;
    }
}

/* A template fails at its first complaint, so one repair shows no gain while another is missing.
 * They are piled up until the template is content. */
static void add_repairs(search *state, repair_set style) {
    for (int next = 0; next < FIRST_STYLE_REPAIR && !is_over(state); next++) {
        if (state->applicable & REPAIR_BIT(next)) {
            consider(state, style | (REPAIR_BIT(next + 1) - 1));
        }
    }
}

/* The first style is transformers', and has been tried without repairs. */
static void find_repairs(search *state) {
    static const repair_set other_styles[] = {
        REPAIR_BIT(REPAIR_TEXT_ARGUMENTS),
        REPAIR_BIT(REPAIR_NULL_CONTENT),
        REPAIR_BIT(REPAIR_NULL_CONTENT) | REPAIR_BIT(REPAIR_TEXT_ARGUMENTS),
        REPAIR_BIT(REPAIR_EMPTY_CONTENT),
        REPAIR_BIT(REPAIR_EMPTY_CONTENT) | REPAIR_BIT(REPAIR_TEXT_ARGUMENTS),
        REPAIR_BIT(REPAIR_CALLS_AS_TEXT)};
    add_repairs(state, 0);
    for (size_t i = 0; state->request.has_calls && i < COUNT_OF(other_styles) && !is_over(state);
         i++) {
        consider(state, other_styles[i]);
        add_repairs(state, other_styles[i]);
    }
}

/* The latest repairs go first. Once one proves needed, it often is the last that is. And one that
 * goes may have been why a later one was needed. */
static void drop_needless_repairs(search *state) {
    for (repair_set before = 0; before != state->best;) {
        before = state->best;
        for (int which = REPAIR_COUNT; which-- > 0 && !state->is_stopped;) {
            const repair_set bit = REPAIR_BIT(which), earlier = bit - 1;
            if (state->best & state->best_applicable & bit) {
                consider(state, state->best & ~bit);
                if ((state->best & bit) && (state->best & state->best_applicable & earlier)) {
                    consider(state, state->best & ~earlier);
                }
            }
        }
    }
    state->best &= state->best_applicable;
}

/* The first complaint may be about something that could be repaired, so the last is given too. */
static snug_status report(const search *state, const snug_error *first, snug_error *error) {
    const bool differs = first != NULL && strcmp(first->message, state->error.message) != 0;
    return FAIL(error, state->status, "the chat template cannot render this request: %s%s%s",
                differs ? first->message : "", differs ? "; and once it is adapted: " : "",
                state->error.message);
}

/* What a template leaves out of every form of a conversation, it leaves out by design. */
static snug_status search_repairs(search *state, snug_error *error) {
    consider(state, 0);
    const snug_error first = state->error;
    const bool is_refused = state->best_loss == REFUSED;
    find_repairs(state);
    if (state->best_loss == REFUSED || state->is_stopped) {
        return report(state, is_refused ? &first : NULL, error);
    }
    drop_needless_repairs(state);
    return SNUG_OK;
}

/* The whole is searched only if the template refuses something that the digest lacks. */
static snug_status search_and_render(search *whole, search *digest, jinja_output *output,
                                     snug_error *error) {
    if (try_skeleton(digest, 0) == 0 && try_rendering(whole, 0, output)) {
        return SNUG_OK;
    }
    if (!whole->is_stopped && !digest->is_stopped) {
        TRY(search_repairs(digest, error));
        if (try_rendering(whole, digest->best, output)) {
            whole->best = digest->best;
            return SNUG_OK;
        }
    }
    if (whole->is_stopped || digest->is_stopped) {
        return report(whole->is_stopped ? whole : digest, NULL, error);
    }
    whole->steps += digest->steps;
    TRY(search_repairs(whole, error));
    return try_rendering(whole, whole->best, output) ? SNUG_OK : report(whole, NULL, error);
}

static snug_status search_start(search *state, const chat_request *request, const value *messages,
                                arena *memory, snug_error *error) {
    *state = (search){.request = *request, .book = memory->book, .best_loss = REFUSED};
    state->request.messages = messages;
    return past_calls_read(memory, messages, &state->links, error);
}

static snug_status adapt(chat_request *request, arena *memory, jinja_output *output,
                         snug_error *error) {
    search whole, digest;
    TRY(search_start(&whole, request, request->messages, memory, error));
    const value *kept = digest_messages(memory, request->messages, whole.links);
    if (kept == NULL) {
        return FAIL_MEMORY(memory->book, "the request", error);
    }
    digest = whole;
    if (kept != request->messages) {
        TRY(search_start(&digest, request, kept, memory, error));
    }
    TRY(search_and_render(&whole, &digest, output, error));
    request->repairs = whole.best;
    return SNUG_OK;
}

snug_status adapt_and_render(chat_request *request, ledger *book, jinja_output *output,
                             snug_error *error) {
    arena memory = {.book = book};
    const snug_status status = adapt(request, &memory, output, error);
    arena_release(&memory);
    return status;
}

snug_status adapt_render_again(const chat_request *request, ledger *book, jinja_output *output) {
    arena memory = {.book = book};
    search state;
    *output = (jinja_output){.hit_limit = true};
    snug_status status = search_start(&state, request, request->messages, &memory, NULL);
    if (status == SNUG_OK) {
        status = render(&state, &(composer){.repairs = request->repairs}, output, NULL);
    }
    arena_release(&memory);
    return status;
}
