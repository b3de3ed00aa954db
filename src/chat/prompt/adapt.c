/* Finds the repairs (changes to a conversation) that a chat template needs. Templates drop
 * unsupported content silently, so repairs are also tried on a skeleton: the conversation with a
 * numbered tag for each text that must be shown. A tag missing from the output is a lost text. */
#include "chat/prompt/request.h"

#include <string.h>

#include "chat/prompt/compose.h"
#include "chat/prompt/past_calls.h"

#define END_MESSAGES 16 /* shortening a conversation keeps this many messages at each end */
#define MAX_PAIRS 256

/* An exchange is one message and, if it has tool calls, all messages up to their last result. */
typedef struct Exchange {
    uint32_t start, end;
    uint64_t kind; /* a hash of every property of the exchange that a repair depends on */
} Exchange;

static uint64_t mix(uint64_t hash, uint64_t number) {
    hash = (hash ^ number) * UINT64_C(0x9e3779b97f4a7c15);
    return hash ^ hash >> 32;
}

static uint64_t mix_member(uint64_t hash, const Value *member) {
    if (member == NULL) {
        return mix(hash, UINT64_MAX);
    }
    const TextView text = value_text(member);
    hash = mix(hash, member->kind);
    hash = mix(hash, (text.length > 0) + (strspn(text.data, " \n\r\t") < text.length));
    return mix(hash, memmem(text.data, text.length, "<|", 2) != NULL);
}

static uint64_t mix_message(uint64_t hash, const Value *message) {
    static const char *const keys[] = {"content", "name", "tool_call_id"};
    const TextView role = value_text(value_get(message, "role"));
    for (size_t i = 0; i < role.length; i++) {
        hash = mix(hash, (uint8_t)role.data[i]);
    }
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        hash = mix_member(hash, value_get(message, keys[i]));
    }
    return mix_member(hash, request_reasoning(message));
}

static uint64_t mix_call(uint64_t hash, const PastCall *call) {
    const bool repeats_id = call->last_with_id == NULL;
    hash = mix(hash, call->source->count);
    hash = mix_member(hash, value_get(value_get(call->source, "function"), "arguments"));
    return mix(hash, 4U * call->needs_object + 2U * repeats_id + (call->new_id[0] != '\0'));
}

static Exchange read_exchange(const Value *messages, const CallLinks *links, uint32_t start) {
    Exchange exchange = {start, start + 1, 0};
    for (uint32_t at = start; at < exchange.end; at++) {
        const Value *message = &messages->items[at];
        exchange.kind = mix(mix_message(exchange.kind, message), links[at].answered != NULL);
        for (uint32_t i = 0; i < request_call_count(message); i++) {
            exchange.kind = mix_call(exchange.kind, &links[at].calls[i]);
            exchange.end = (uint32_t)size_max(exchange.end, links[at].calls[i].last_result + 1);
        }
    }
    return exchange;
}

/* Fills `kept` with the exchanges of the shortened conversation, and returns their number. A run of
 * exchanges is dropped if it has no new pair of neighbouring kinds, and ends on the kind that came
 * before it. So shortening creates no pair that the conversation lacks. */
static uint32_t keep_exchanges(const Value *messages, const CallLinks *links, Exchange *kept) {
    uint64_t pairs[MAX_PAIRS]; /* once this is full, a pair that it lacks always counts as new */
    uint32_t pair_count = 0, count = 0, last_needed = 0;
    for (uint32_t start = 0; start < messages->count;) {
        const Exchange next = read_exchange(messages, links, start);
        start = next.end;
        const uint64_t pair = count > 0 ? mix(mix(1, kept[count - 1].kind), next.kind) : 0;
        bool is_new = true;
        for (uint32_t i = 0; is_new && i < pair_count; i++) {
            is_new = pairs[i] != pair;
        }
        if (is_new && count > 0 && pair_count < MAX_PAIRS) {
            pairs[pair_count++] = pair;
        }
        if (is_new || next.start < END_MESSAGES || next.end + END_MESSAGES > messages->count) {
            last_needed = count;
        }
        uint32_t same = last_needed;
        while (same < count && kept[same].kind != next.kind) {
            same++;
        }
        if (same == count) {
            kept[count] = next;
        }
        count = same + 1;
    }
    return count;
}

/* Shortens a conversation to both its ends and one example of each pair of neighbouring kinds of
 * exchange. Some templates take quadratic time, so repairs are searched for on this digest. Returns
 * `messages` itself if nothing can be dropped, and NULL if memory runs out. */
static const Value *digest_messages(Arena *arena, const Value *messages, const CallLinks *links) {
    Exchange *kept = ledger_alloc(arena->ledger, messages->count * sizeof *kept);
    if (kept == NULL) {
        return NULL;
    }
    const uint32_t count = keep_exchanges(messages, links, kept);
    uint32_t length = 0;
    for (uint32_t i = 0; i < count; i++) {
        length += kept[i].end - kept[i].start;
    }
    Value *digest =
        length < messages->count ? arena_alloc(arena, ((size_t)length + 1) * sizeof *digest) : NULL;
    if (digest != NULL) {
        *digest = (Value){.kind = VALUE_ARRAY, .count = length, .items = digest + 1};
        void *end = digest + 1;
        for (uint32_t i = 0; i < count; i++) {
            end = mempcpy(end, &messages->items[kept[i].start],
                          (kept[i].end - kept[i].start) * sizeof *digest);
        }
    }
    ledger_free(kept);
    return length < messages->count ? digest : messages;
}

#define MAX_SEARCH_STEPS (6 * (uint64_t)JINJA_MAX_STEPS)
#define REFUSED UINT32_MAX /* replaces the count of dropped texts if the template fails */

typedef struct Search {
    ChatRequest request;
    Ledger *ledger;
    uint64_t steps;
    RepairSet applicable; /* the repairs that could change the latest rendering */
    RepairSet best, best_applicable;
    uint32_t best_loss;
    snug_status status; /* of the latest failure, which `error` describes */
    snug_error error;
    bool is_stopped; /* a limit on steps or memory has ended the search */
} Search;

static void remove_hidden_bytes(JinjaOutput *output) {
    uint8_t *text = output->text.data, *writers = output->marks.data;
    size_t size = 0;
    for (size_t i = 0; i < output->text.size; i++) {
        if (writers[i] != WRITER_HIDDEN) {
            text[size] = text[i];
            writers[size++] = writers[i];
        }
    }
    output->text.size = output->marks.size = size;
}

static snug_status render(Search *search, Composer *composer, JinjaOutput *output,
                          snug_error *error) {
    Arena arena = {.ledger = search->ledger};
    composer->arena = &arena;
    composer->request = &search->request;
    const JinjaTemplate *compiled = search->request.variant->compiled;
    const JinjaInput variables = variables_compose(composer);
    *output = (JinjaOutput){.hit_limit = true};
    const snug_status status =
        composer->out_of_memory ? FAIL_MEMORY(arena.ledger, "the request", error)
                                : jinja_render(compiled, arena.ledger, &variables, output, error);
    if (status != SNUG_OK) {
        /* Only the limits on memory and steps stop the search. The limit on recursion does not,
         * since some templates reach it on an unusual schema that a repair can simplify. */
        search->status = status;
        search->is_stopped = status == SNUG_NO_FIT || output->steps > JINJA_MAX_STEPS;
    } else if (composer->repairs & REPAIR_BIT(REPAIR_HIDE_MARKERS)) {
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

/* Renders the conversation with numbered tags in place of its texts, and returns how many tags are
 * missing. A failure with the same message as `search->error` gives REFUSED. Any other failure
 * gives 0, since the template may inspect the texts that the tags replaced. */
static uint32_t try_skeleton(Search *search, RepairSet repairs) {
    Composer composer = {.repairs = repairs, .is_skeleton = true};
    JinjaOutput output;
    snug_error failure;
    const snug_status status = render(search, &composer, &output, &failure);
    search->applicable = composer.applicable;
    if (status == SNUG_OK) {
        const uint32_t lost = count_lost(search, buffer_text(&output.text), composer.tag_count);
        jinja_output_release(&output);
        return lost;
    }
    if (search->is_stopped) {
        search->error = failure;
    }
    return strcmp(failure.message, search->error.message) == 0 ? REFUSED : 0;
}

static bool try_rendering(Search *search, RepairSet repairs, JinjaOutput *output) {
    return render(search, &(Composer){.repairs = repairs}, output, &search->error) == SNUG_OK;
}

/* Returns how many texts the template drops under `repairs`, or REFUSED if it fails. The real
 * request is rendered only if try_skeleton's count is no worse than the best so far. */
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
    const bool is_accepted = try_rendering(search, repairs, &output);
    jinja_output_release(&output);
    return is_accepted ? lost : REFUSED;
}

static bool is_over(const Search *search) {
    return search->best_loss == 0 || search->is_stopped;
}

static void keep_if_better(Search *search, RepairSet repairs) {
    const uint32_t loss = try_repairs(search, repairs);
    const bool is_subset = (repairs & ~search->best) == 0;
    if (loss < search->best_loss || (loss == search->best_loss && is_subset)) {
        search->best_loss = loss;
        search->best = repairs;
        search->best_applicable = search->applicable;
    }
}

/* A template stops at its first error, so one repair shows no gain while another is still missing.
 * Repairs are therefore added cumulatively, until the template accepts and shows every text. */
static void add_repairs(Search *search, RepairSet style) {
    for (int next = 0; next < FIRST_STYLE_REPAIR && !is_over(search); next++) {
        if (search->applicable & REPAIR_BIT(next)) {
            keep_if_better(search, style | (REPAIR_BIT(next + 1) - 1));
        }
    }
}

/* Tries the repairs under each style of writing tool calls, starting with transformers' style. The
 * caller has already tried that style with no repair. */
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
        keep_if_better(search, other_styles[i]);
        add_repairs(search, other_styles[i]);
    }
}

/* Removes repairs from the best set, last first. A necessary repair is often enough alone, so the
 * set is then tried without all earlier ones. The loop repeats because a removed repair may have
 * been the reason for a later one. */
static void drop_needless_repairs(Search *search) {
    for (RepairSet before = 0; before != search->best;) {
        before = search->best;
        for (int repair = REPAIR_COUNT; repair-- > 0 && !search->is_stopped;) {
            const RepairSet bit = REPAIR_BIT(repair), earlier = bit - 1;
            if (search->best & search->best_applicable & bit) {
                keep_if_better(search, search->best & ~bit);
                if ((search->best & bit) && (search->best & search->best_applicable & earlier)) {
                    keep_if_better(search, search->best & ~earlier);
                }
            }
        }
    }
    search->best &= search->best_applicable;
}

/* Reports the latest error, preceded by `first` (the error before any repair) if they differ. */
static snug_status report_failure(const Search *search, const snug_error *first,
                                  snug_error *error) {
    const bool differs = first != NULL && strcmp(first->message, search->error.message) != 0;
    return FAIL(error, search->status, "the chat template cannot render this request: %s%s%s",
                differs ? first->message : "", differs ? "; and once it is adapted: " : "",
                search->error.message);
}

/* A text that no repair makes visible is no error: the template is taken to drop it by design. */
static snug_status search_repairs(Search *search, snug_error *error) {
    keep_if_better(search, 0);
    const snug_error first = search->error;
    const bool is_refused = search->best_loss == REFUSED;
    find_repairs(search);
    if (search->best_loss == REFUSED || search->is_stopped) {
        return report_failure(search, is_refused ? &first : NULL, error);
    }
    drop_needless_repairs(search);
    return SNUG_OK;
}

/* Searches for repairs on a digest (a shortened conversation), and renders the whole conversation.
 * The whole one is searched only if the template refuses it under the digest's repairs. */
static snug_status search_and_render(Search *whole, Arena *arena, JinjaOutput *output,
                                     snug_error *error) {
    TRY(past_calls_read(arena, &whole->request, error));
    Search digest = *whole;
    digest.request.messages = digest_messages(arena, whole->request.messages, whole->request.links);
    if (digest.request.messages == NULL) {
        return FAIL_MEMORY(arena->ledger, "the request", error);
    }
    if (digest.request.messages != whole->request.messages) {
        TRY(past_calls_read(arena, &digest.request, error));
    }
    if (try_skeleton(&digest, 0) == 0 && try_rendering(whole, 0, output)) {
        return SNUG_OK;
    }
    if (!whole->is_stopped && !digest.is_stopped) {
        TRY(search_repairs(&digest, error));
        if (try_rendering(whole, digest.best, output)) {
            whole->best = digest.best;
            return SNUG_OK;
        }
    }
    if (whole->is_stopped || digest.is_stopped) {
        return report_failure(whole->is_stopped ? whole : &digest, NULL, error);
    }
    whole->steps += digest.steps;
    TRY(search_repairs(whole, error));
    return try_rendering(whole, whole->best, output) ? SNUG_OK : report_failure(whole, NULL, error);
}

snug_status adapt_and_render(ChatRequest *request, Ledger *ledger, JinjaOutput *output,
                             snug_error *error) {
    Arena arena = {.ledger = ledger};
    Search search = {.request = *request, .ledger = ledger, .best_loss = REFUSED};
    const snug_status status = search_and_render(&search, &arena, output, error);
    request->repairs = search.best;
    arena_release(&arena);
    return status;
}

bool adapt_render_again(const ChatRequest *request, Ledger *ledger, JinjaOutput *output) {
    Arena arena = {.ledger = ledger};
    Search search = {.request = *request, .ledger = ledger};
    *output = (JinjaOutput){.hit_limit = true};
    const bool is_rendered = past_calls_read(&arena, &search.request, NULL) == SNUG_OK &&
                             try_rendering(&search, request->repairs, output);
    arena_release(&arena);
    return is_rendered;
}
