/* A template says what it refuses by failing, but not what it leaves out. So a skeleton of the
 * conversation is rendered too, with a numbered tag for each text that must be shown, and the tags
 * are counted. */
#include "chat/adapt.h"

#include "chat/digest.h"
#include "chat/variables.h"

#include <string.h>

#define MAX_SEARCH_STEPS (6 * (uint64_t)JINJA_MAX_STEPS)
#define REFUSED UINT32_MAX /* as a number of lost texts */

typedef struct Search {
    ChatRequest request;
    const CallLinks *links;
    Ledger *ledger;
    uint64_t steps;
    RepairSet applicable; /* in the latest try */
    RepairSet best, best_applicable;
    uint32_t best_loss;
    snug_status status; /* of the latest failure, and so is `error` */
    snug_error error;
    bool is_stopped; /* by a limit */
} Search;

static void remove_hidden_bytes(JinjaOutput *output) {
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

static snug_status render(Search *search, Composer *composer, JinjaOutput *output,
                          snug_error *error) {
    Arena arena = {.ledger = search->ledger};
    JinjaInput variables;
    composer->arena = &arena;
    *output = (JinjaOutput){.hit_limit = true};
    snug_status status =
        variables_compose(composer, &search->request, search->links, &variables, error);
    if (status == SNUG_OK) {
        status = jinja_render(search->request.variant->compiled, search->ledger, &variables, output,
                              error);
    }
    if (status == SNUG_OK && (composer->repairs & REPAIR_BIT(REPAIR_HIDE_MARKERS))) {
        remove_hidden_bytes(output);
    }
    search->steps += output->steps;
    composer->arena = NULL;
    arena_release(&arena);
    return status;
}

static uint32_t count_lost(Search *search, TextView text, uint32_t tag_count) {
    bool *is_shown = ledger_alloc(search->ledger, (uint64_t)tag_count + 1);
    if (is_shown == NULL) {
        search->status = FAIL_MEMORY(search->ledger, "the request", &search->error);
        search->is_stopped = true;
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
static void note_failure(Search *search, snug_status status, const JinjaOutput *output) {
    search->status = status;
    search->is_stopped = status == SNUG_NO_FIT || output->steps > JINJA_MAX_STEPS;
}

/* A template that takes the request but not its skeleton reads the texts, and is believed. But a
 * complaint that it has made of the request itself need not be heard again. */
static uint32_t try_skeleton(Search *search, RepairSet repairs) {
    Composer composer = {.repairs = repairs, .is_skeleton = true};
    JinjaOutput output;
    snug_error complaint;
    const snug_status status = render(search, &composer, &output, &complaint);
    search->applicable = composer.applicable;
    if (status == SNUG_OK) {
        const uint32_t lost = count_lost(search, buffer_text(&output.text), composer.tag_count);
        jinja_output_release(&output);
        return lost;
    }
    note_failure(search, status, &output);
    if (search->is_stopped) {
        search->error = complaint;
    }
    return strcmp(complaint.message, search->error.message) == 0 ? REFUSED : 0;
}

static bool try_rendering(Search *search, RepairSet repairs, JinjaOutput *output) {
    const snug_status status =
        render(search, &(Composer){.repairs = repairs}, output, &search->error);
    if (status != SNUG_OK) {
        note_failure(search, status, output);
    }
    return status == SNUG_OK;
}

/* Returns how many texts the prompt lacks. It is rendered unless it lacks more than the best. */
static uint32_t try_repairs(Search *search, RepairSet repairs) {
    if (search->steps > MAX_SEARCH_STEPS) {
        search->is_stopped = true;
        search->status = FAIL(&search->error, SNUG_BAD_USAGE,
                              "adapting the conversation to it passed the limit of %llu steps",
                              (unsigned long long)MAX_SEARCH_STEPS);
        return REFUSED;
    }
    const uint32_t lost = try_skeleton(search, repairs);
    if (lost == REFUSED || lost > search->best_loss) {
        return lost;
    }
    JinjaOutput output;
    const bool is_taken = try_rendering(search, repairs, &output);
    jinja_output_release(&output);
    return is_taken ? lost : REFUSED;
}

static bool is_over(const Search *search) {
    return search->best_loss == 0 || search->is_stopped;
}

static void consider(Search *search, RepairSet repairs) {
    const uint32_t loss = try_repairs(search, repairs);
    const bool is_fewer = (repairs & ~search->best) == 0;
    if (loss < search->best_loss || (loss == search->best_loss && is_fewer)) {
        search->best_loss = loss;
        search->best = repairs;
        search->best_applicable = search->applicable;
    }
}

/* A template fails at its first complaint, so one repair shows no gain while another is missing.
 * They are piled up until the template is content. */
static void add_repairs(Search *search, RepairSet style) {
    for (int next = 0; next < FIRST_STYLE_REPAIR && !is_over(search); next++) {
        if (search->applicable & REPAIR_BIT(next)) {
            consider(search, style | (REPAIR_BIT(next + 1) - 1));
        }
    }
}

/* The first style is transformers', and has been tried without repairs. */
static void find_repairs(Search *search) {
    static const RepairSet other_styles[] = {
        REPAIR_BIT(REPAIR_TEXT_ARGUMENTS),
        REPAIR_BIT(REPAIR_NULL_CONTENT),
        REPAIR_BIT(REPAIR_NULL_CONTENT) | REPAIR_BIT(REPAIR_TEXT_ARGUMENTS),
        REPAIR_BIT(REPAIR_EMPTY_CONTENT),
        REPAIR_BIT(REPAIR_EMPTY_CONTENT) | REPAIR_BIT(REPAIR_TEXT_ARGUMENTS),
        REPAIR_BIT(REPAIR_CALLS_AS_TEXT)};
    add_repairs(search, 0);
    for (size_t i = 0; search->request.has_calls && i < COUNT_OF(other_styles) && !is_over(search);
         i++) {
        consider(search, other_styles[i]);
        add_repairs(search, other_styles[i]);
    }
}

/* The latest repairs go first. Once one proves needed, it often is the last that is. And one that
 * goes may have been why a later one was needed. */
static void drop_needless_repairs(Search *search) {
    for (RepairSet before = 0; before != search->best;) {
        before = search->best;
        for (int which = REPAIR_COUNT; which-- > 0 && !search->is_stopped;) {
            const RepairSet bit = REPAIR_BIT(which), earlier = bit - 1;
            if (search->best & search->best_applicable & bit) {
                consider(search, search->best & ~bit);
                if ((search->best & bit) && (search->best & search->best_applicable & earlier)) {
                    consider(search, search->best & ~earlier);
                }
            }
        }
    }
    search->best &= search->best_applicable;
}

/* The first complaint may be about something that could be repaired, so the last is given too. */
static snug_status report(const Search *search, const snug_error *first, snug_error *error) {
    const bool differs = first != NULL && strcmp(first->message, search->error.message) != 0;
    return FAIL(error, search->status, "the chat template cannot render this request: %s%s%s",
                differs ? first->message : "", differs ? "; and once it is adapted: " : "",
                search->error.message);
}

/* What a template leaves out of every form of a conversation, it leaves out by design. */
static snug_status search_repairs(Search *search, snug_error *error) {
    consider(search, 0);
    const snug_error first = search->error;
    const bool is_refused = search->best_loss == REFUSED;
    find_repairs(search);
    if (search->best_loss == REFUSED || search->is_stopped) {
        return report(search, is_refused ? &first : NULL, error);
    }
    drop_needless_repairs(search);
    return SNUG_OK;
}

/* The whole is searched only if the template refuses something that the digest lacks. */
static snug_status search_and_render(Search *whole, Search *digest, JinjaOutput *output,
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

static snug_status search_start(Search *search, const ChatRequest *request, const Value *messages,
                                Arena *arena, snug_error *error) {
    *search = (Search){.request = *request, .ledger = arena->ledger, .best_loss = REFUSED};
    search->request.messages = messages;
    return past_calls_read(arena, messages, &search->links, error);
}

static snug_status adapt(ChatRequest *request, Arena *arena, JinjaOutput *output,
                         snug_error *error) {
    Search whole, digest;
    TRY(search_start(&whole, request, request->messages, arena, error));
    const Value *kept = digest_messages(arena, request->messages, whole.links);
    if (kept == NULL) {
        return FAIL_MEMORY(arena->ledger, "the request", error);
    }
    digest = whole;
    if (kept != request->messages) {
        TRY(search_start(&digest, request, kept, arena, error));
    }
    TRY(search_and_render(&whole, &digest, output, error));
    request->repairs = whole.best;
    return SNUG_OK;
}

snug_status adapt_and_render(ChatRequest *request, Ledger *ledger, JinjaOutput *output,
                             snug_error *error) {
    Arena arena = {.ledger = ledger};
    const snug_status status = adapt(request, &arena, output, error);
    arena_release(&arena);
    return status;
}

snug_status adapt_render_again(const ChatRequest *request, Ledger *ledger, JinjaOutput *output) {
    Arena arena = {.ledger = ledger};
    Search search;
    *output = (JinjaOutput){.hit_limit = true};
    snug_status status = search_start(&search, request, request->messages, &arena, NULL);
    if (status == SNUG_OK) {
        status = render(&search, &(Composer){.repairs = request->repairs}, output, NULL);
    }
    arena_release(&arena);
    return status;
}
