/* Builds a turn from a request: its prompt as text and tokens, and the parser of its reply. */
#include "chat/reply.h"

#include "base/json.h"
#include "base/sized_struct.h"
#include "chat/parser/syntax.h"
#include "chat/prompt/conversation.h"
#include "chat/prompt/request.h"
#include "os/pages.h"
#include "tokenizer/internal.h"

#include <string.h>

/* The default ceiling on working memory, which stops a runaway template. */
#define DEFAULT_WORKING_BYTES (256 * MIB)
#define DEFAULT_BYTES_PER_REQUEST_BYTE 32

struct snug_turn {
    Ledger ledger; /* counts everything that the turn holds, and this struct */
    snug_turn_info info;
    size_t opening_count;
    Reply *reply;
};

typedef struct ChatPrompt {
    Buffer text, ids;
} ChatPrompt;

typedef struct TurnBuilder {
    Ledger ledger;
    snug_turn_options options;
    Buffer prefix; /* the text of a message that the model continues */
    ChatRequest request;
    ChatPrompt prompt;
} TurnBuilder;

static snug_status add_role(const snug_chat *chat, MessageRole role, ChatPrompt *prompt,
                            snug_error *error) {
    const int32_t id = role == ROLE_USER ? chat->user_id : chat->assistant_id;
    const TextView spelling = token_table_text(&chat->tokenizer->model.table, id);
    return buffer_append(&prompt->ids, &id, sizeof id) &&
                   buffer_append(&prompt->text, spelling.data, spelling.length)
               ? SNUG_OK
               : FAIL_MEMORY(prompt->ids.ledger, "the prompt", error);
}

/* Baichuan's chat format: each message is a role token and a text. No template could express it,
 * since each version spells the role tokens differently and each text is tokenized alone. The
 * format allows one system message, at the start, and has no token that ends an answer. */
static snug_status prompt_from_role_ids(ChatRequest request, Arena *arena, ChatPrompt *prompt,
                                        snug_error *error) {
    bool uses_tools = request.tools != NULL || request.has_calls;
    for (uint32_t i = 0; i < request.messages->count; i++) {
        uses_tools |= request_role(&request.messages->items[i]) == ROLE_TOOL;
    }
    if (uses_tools) {
        return FAIL(error, SNUG_BAD_USAGE, "this model's chat format has no tools");
    }
    request.leaves_answer_open = false; /* no OPEN_ANSWER_TAG is needed to find the answer's end */
    TRY(past_calls_read(arena, &request, error));
    Composer composer = {.arena = arena, .request = &request};
    composer.repairs = REPAIR_BIT(REPAIR_JOIN_SYSTEMS) | REPAIR_BIT(REPAIR_LATE_SYSTEM_AS_USER);
    const ChatMessage *message = conversation_arrange(&composer, arena);
    if (composer.out_of_memory) {
        return FAIL_MEMORY(arena->ledger, "the prompt", error);
    }
    for (; message != NULL; message = message->next) {
        if (message->role != ROLE_SYSTEM) {
            TRY(add_role(request.chat, message->role, prompt, error));
        }
        const size_t start = prompt->text.size;
        if (!compose_flatten(&message->content, &prompt->text)) {
            return FAIL_MEMORY(arena->ledger, "the prompt", error);
        }
        if (prompt->text.size > start) {
            const TextView text = text_slice(buffer_text(&prompt->text), start, prompt->text.size);
            TRY(marker_guard_encode(&request.variant->guard, text, NULL, &prompt->ids, error));
        }
    }
    return request.adds_generation_prompt ? add_role(request.chat, ROLE_ASSISTANT, prompt, error)
                                          : SNUG_OK;
}

/* Tokenizes the rendered text, and moves it into `prompt`. */
static snug_status encode(const ChatRequest *request, JinjaOutput *rendered, ChatPrompt *prompt,
                          snug_error *error) {
    prompt->text = rendered->text;
    const snug_status status =
        marker_guard_encode(&request->variant->guard, buffer_text(&prompt->text),
                            rendered->marks.data, &prompt->ids, error);
    buffer_release(&rendered->marks);
    return status;
}

/* Cuts the text at the last OPEN_ANSWER_TAG. If the template trimmed the tag's trailing space, the
 * answer's trailing space is trimmed too. */
static snug_status cut_at_open_answer(JinjaOutput *rendered, snug_error *error) {
    const size_t length = strlen(OPEN_ANSWER_TAG) - 1;
    const char *text = rendered->text.data;
    size_t end = rendered->text.size;
    while (end >= length && memcmp(text + end - length, OPEN_ANSWER_TAG, length) != 0) {
        end--;
    }
    if (end < length) {
        jinja_output_release(rendered);
        return FAIL(error, SNUG_BAD_USAGE,
                    "the chat template leaves out the end of the last message, so it cannot be "
                    "continued");
    }
    const bool trims = end == rendered->text.size || text[end] != ' ';
    for (end -= length; trims && end > 0 && is_blank(text[end - 1]);) {
        end--;
    }
    rendered->text.size = rendered->marks.size = end;
    return SNUG_OK;
}

static snug_status prompt_build(ChatRequest *request, ChatPrompt *prompt, snug_error *error) {
    if (request->variant->compiled == NULL) {
        Arena arena = {.ledger = prompt->ids.ledger};
        const snug_status status = prompt_from_role_ids(*request, &arena, prompt, error);
        arena_release(&arena);
        return status;
    }
    JinjaOutput rendered;
    TRY(adapt_and_render(request, prompt->ids.ledger, &rendered, error));
    if (request->leaves_answer_open) {
        TRY(cut_at_open_answer(&rendered, error));
    }
    return encode(request, &rendered, prompt, error);
}

/* For prefix caching: how many of the prompt's ids the next turn's prompt should start with. Many
 * templates move the system message or drop reasoning once a user speaks again, so this renders the
 * likely next request. After a tool's result, another call is as likely, so only the generation
 * prompt is left off. */
static size_t count_stable(const ChatRequest *request, const int32_t *ids, size_t count,
                           Ledger *ledger) {
    if (request->variant->compiled == NULL) {
        return count;
    }
    const MessageRole last = request_role(request_last_message(request));
    ChatRequest next = *request;
    next.is_continued = last == ROLE_USER || last == ROLE_SYSTEM;
    next.adds_generation_prompt = next.is_continued;
    ChatPrompt prompt = {{.ledger = ledger}, {.ledger = ledger}};
    JinjaOutput rendered;
    size_t shared = count;
    if (adapt_render_again(&next, ledger, &rendered) &&
        encode(&next, &rendered, &prompt, NULL) == SNUG_OK) {
        const int32_t *next_ids = prompt.ids.data;
        const size_t limit = size_min(count, prompt.ids.size / sizeof *ids);
        for (shared = 0; shared < limit && ids[shared] == next_ids[shared]; shared++) {
        }
    }
    buffer_release(&prompt.text);
    buffer_release(&prompt.ids);
    /* A final token that is not an added token may merge with later text, so it is not counted. */
    const TokenTable *table = &request->chat->tokenizer->model.table;
    return shared - (shared > 0 && token_table_entry(table, ids[shared - 1])->match == 0);
}

/* How many ids come before the last message if it is a user's, or else 0. The last special token in
 * the first `stable_count` ids is taken to open every message, so its previous occurrence opens the
 * user's. A wrong guess only makes prefix caching less effective. */
static size_t count_opening(const ChatRequest *request, const int32_t *ids, size_t stable_count) {
    const TokenTable *table = &request->chat->tokenizer->model.table;
    size_t at = request_role(request_last_message(request)) == ROLE_USER ? stable_count : 0;
    for (int32_t marker = -1; at-- > 0;) {
        if (ids[at] == marker) {
            return at;
        }
        if (marker < 0 && token_is_special(token_table_entry(table, ids[at]))) {
            marker = ids[at];
        }
    }
    return 0;
}

/* Copies data onto the turn's ledger. The copy counts towards the working ceiling too. */
static void *keep_copy(snug_turn *turn, TurnBuilder *build, const void *data, size_t bytes,
                       snug_error *error) {
    if (!ledger_charge(&build->ledger, ledger_cost(bytes + 1))) {
        ledger_explain(&build->ledger, "the prompt", error);
        return NULL;
    }
    void *copy = ledger_alloc(&turn->ledger, bytes + 1);
    if (copy == NULL) {
        error_set(error, SNUG_NO_FIT,
                  "the prompt has %zu tokens, and a request may keep only %s. Shorten it",
                  turn->info.token_count, size_format(turn->ledger.limit).text);
    } else if (bytes > 0) {
        memcpy(copy, data, bytes);
    }
    return copy;
}

static snug_status keep_prompt(snug_turn *turn, TurnBuilder *build, snug_error *error) {
    snug_turn_info *info = &turn->info;
    const ChatPrompt *prompt = &build->prompt;
    info->token_count = prompt->ids.size / sizeof *info->tokens;
    info->tokens = keep_copy(turn, build, prompt->ids.data, prompt->ids.size, error);
    buffer_release(&build->prompt.ids);
    if (info->tokens != NULL && build->options.keep_text) {
        info->text = keep_copy(turn, build, prompt->text.data, prompt->text.size, error);
        info->text_length = prompt->text.size;
        return info->text != NULL ? SNUG_OK : SNUG_NO_FIT;
    }
    return info->tokens != NULL ? SNUG_OK : SNUG_NO_FIT;
}

/* Creates the reply parser, whose tables may take up to half of the remaining working memory. The
 * other half is scratch for compiling them. */
static snug_status prepare_reply(snug_turn *turn, TurnBuilder *build, snug_error *error) {
    const uint64_t held = atomic_load(&turn->ledger.used);
    const uint64_t room = size_min((build->ledger.limit - atomic_load(&build->ledger.used)) / 2,
                                   size_sub(turn->ledger.limit, held));
    turn->ledger.limit = held + room;
    build->ledger.limit -= room;
    const Buffer *text = &build->prompt.text;
    if (build->request.leaves_answer_open &&
        !request_append_text(request_last_message(&build->request), &build->prefix)) {
        return FAIL_MEMORY(&build->ledger, "the request", error);
    }
    const ReplyRequest request = {build->request.body, text->data, text->size,
                                  buffer_text(&build->prefix)};
    TRY(reply_create(&turn->ledger, &build->ledger, build->request.variant->replies, &request,
                     &turn->reply, error));
    build->ledger.limit += room - (atomic_load(&turn->ledger.used) - held);
    return SNUG_OK;
}

static snug_status fill_turn(const snug_chat *chat, const Value *body, snug_turn *turn,
                             TurnBuilder *build, snug_error *error) {
    TRY(request_check(chat, body, &build->request, error));
    TRY(prompt_build(&build->request, &build->prompt, error));
    TRY(keep_prompt(turn, build, error));
    if (!build->options.prompt_only) {
        TRY(prepare_reply(turn, build, error));
    }
    buffer_release(&build->prompt.text);
    snug_turn_info *info = &turn->info;
    info->stable_count =
        count_stable(&build->request, info->tokens, info->token_count, &build->ledger);
    turn->opening_count = count_opening(&build->request, info->tokens, info->stable_count);
    info->held_bytes = atomic_load(&turn->ledger.used);
    return SNUG_OK;
}

snug_status snug_turn_create_from_value(const snug_chat *chat, const snug_value *request,
                                        const snug_turn_options *options, snug_turn **turn,
                                        snug_error *error) {
    *turn = NULL;
    TurnBuilder build = {.options = SNUG_TURN_OPTIONS_INIT};
    sized_struct_copy(&build.options, options);
    ledger_init(&build.ledger, build.options.working_bytes != 0 ? build.options.working_bytes
                                                                : DEFAULT_WORKING_BYTES);
    build.prefix.ledger = build.prompt.text.ledger = build.prompt.ids.ledger = &build.ledger;
    /* The turn contains its own ledger, so its page is allocated and charged separately. */
    snug_turn *created =
        ledger_charge(&build.ledger, os_page_bytes()) ? os_pages_alloc(sizeof *created) : NULL;
    if (created == NULL) {
        return FAIL_MEMORY(&build.ledger, "the request", error);
    }
    ledger_init(&created->ledger,
                build.options.kept_bytes != 0 ? build.options.kept_bytes : SIZE_HUGE - 1);
    const snug_status status = ledger_charge(&created->ledger, os_page_bytes())
                                   ? fill_turn(chat, request, created, &build, error)
                                   : FAIL_MEMORY(&created->ledger, "the request", error);
    buffer_release(&build.prompt.text);
    buffer_release(&build.prompt.ids);
    buffer_release(&build.prefix);
    if (status == SNUG_OK) {
        *turn = created;
    } else {
        snug_turn_free(created);
    }
    return status;
}

snug_status snug_turn_create(const snug_chat *chat, const char *request, size_t length,
                             const snug_turn_options *options, snug_turn **turn,
                             snug_error *error) {
    *turn = NULL;
    snug_turn_options rest = SNUG_TURN_OPTIONS_INIT;
    sized_struct_copy(&rest, options);
    Ledger ledger;
    ledger_init(&ledger, rest.working_bytes != 0
                             ? rest.working_bytes
                             : size_add(DEFAULT_WORKING_BYTES,
                                        size_mul(length, DEFAULT_BYTES_PER_REQUEST_BYTE)));
    Arena tree = {.ledger = &ledger};
    const Value *body;
    snug_error cause;
    snug_status status = json_parse(&tree, "the request", request, length, &body, &cause);
    if (status != SNUG_OK) {
        status = status == SNUG_BAD_MODEL ? SNUG_BAD_USAGE : status;
        error_set(error, status, "%s", cause.message);
    } else {
        /* The turn gets what the parsed JSON leaves, but never 0, which means the default. */
        rest.working_bytes = size_max(ledger.limit - atomic_load(&ledger.used), 1);
        status = snug_turn_create_from_value(chat, body, &rest, turn, error);
    }
    arena_release(&tree);
    return status;
}

void snug_turn_free(snug_turn *turn) {
    if (turn != NULL) {
        reply_free(turn->reply);
        ledger_free((void *)turn->info.tokens);
        ledger_free((void *)turn->info.text);
        os_pages_free(turn, sizeof *turn);
    }
}

const snug_turn_info *snug_turn_describe(const snug_turn *turn) {
    return &turn->info;
}

size_t turn_opening_count(const snug_turn *turn) {
    return turn->opening_count;
}

Reply *turn_reply(snug_turn *turn) {
    return turn->reply;
}
