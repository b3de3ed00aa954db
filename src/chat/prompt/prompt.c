#include "chat/prompt/prompt.h"

#include <string.h>

#include "chat/parser/syntax.h"
#include "chat/prompt/adapt.h"
#include "chat/prompt/conversation.h"
#include "tokenizer/internal.h"

static snug_status add_role(const ChatRequest *request, int32_t id, ChatPrompt *prompt,
                            snug_error *error) {
    const TextView spelling = token_table_text(&request->chat->tokenizer->model.table, id);
    return buffer_append(&prompt->ids, &id, sizeof id) &&
                   buffer_append(&prompt->text, spelling.data, spelling.length)
               ? SNUG_OK
               : FAIL_MEMORY(prompt->ids.ledger, "the prompt", error);
}

static snug_status add_message(const ChatRequest *request, const ChatMessage *message,
                               ChatPrompt *prompt, snug_error *error) {
    const snug_chat *chat = request->chat;
    if (message->role != ROLE_SYSTEM) {
        TRY(add_role(request, message->role == ROLE_USER ? chat->user_id : chat->assistant_id,
                     prompt, error));
    }
    const size_t start = prompt->text.size;
    if (!compose_flatten(&message->content, &prompt->text)) {
        return FAIL_MEMORY(prompt->ids.ledger, "the prompt", error);
    }
    if (prompt->text.size == start) {
        return SNUG_OK;
    }
    const TextView text = text_slice(buffer_text(&prompt->text), start, prompt->text.size);
    return marker_guard_encode(&request->variant->guard, text, NULL, &prompt->ids, error);
}

/* The format allows one system message, at the start, and has no token that ends an answer. */
static snug_status add_messages(const ChatRequest *request, Arena *arena, ChatPrompt *prompt,
                                snug_error *error) {
    Composer composer = {.arena = arena,
                         .repairs = REPAIR_BIT(REPAIR_JOIN_SYSTEMS) |
                                    REPAIR_BIT(REPAIR_LATE_SYSTEM_AS_USER)};
    ChatRequest untagged = *request;
    untagged.leaves_answer_open = false;
    const CallLinks *links;
    TRY(past_calls_read(arena, request->messages, &links, error));
    const ChatMessage *message = conversation_arrange(&composer, arena, &untagged, links);
    if (composer.out_of_memory) {
        return FAIL_MEMORY(arena->ledger, "the prompt", error);
    }
    for (; message != NULL; message = message->next) {
        TRY(add_message(request, message, prompt, error));
    }
    return SNUG_OK;
}

/* Baichuan's chat format: each message is a role token and a text. No template could express it,
 * since each version spells the role tokens differently and each text is tokenized alone. */
static snug_status prompt_from_role_ids(const ChatRequest *request, ChatPrompt *prompt,
                                        snug_error *error) {
    bool uses_tools = request->tools != NULL || request->has_calls;
    for (uint32_t i = 0; i < request->messages->count; i++) {
        uses_tools |= request_role(&request->messages->items[i]) == ROLE_TOOL;
    }
    if (uses_tools) {
        return FAIL(error, SNUG_BAD_USAGE, "this model's chat format has no tools");
    }
    Arena arena = {.ledger = prompt->ids.ledger};
    const snug_status status = add_messages(request, &arena, prompt, error);
    arena_release(&arena);
    return status == SNUG_OK && request->adds_generation_prompt
               ? add_role(request, request->chat->assistant_id, prompt, error)
               : status;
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

snug_status prompt_build(ChatRequest *request, ChatPrompt *prompt, snug_error *error) {
    if (request->variant->compiled == NULL) {
        return prompt_from_role_ids(request, prompt, error);
    }
    JinjaOutput rendered;
    TRY(adapt_and_render(request, prompt->ids.ledger, &rendered, error));
    if (request->leaves_answer_open) {
        TRY(cut_at_open_answer(&rendered, error));
    }
    return encode(request, &rendered, prompt, error);
}

/* Renders the likely next request, and counts the ids that it shares with this one. Many templates
 * move the system message or drop reasoning once a user speaks again. After a tool's result,
 * another call is as likely, so only the generation prompt is left off. */
static size_t count_shared(const ChatRequest *request, const int32_t *ids, size_t count,
                           Ledger *ledger) {
    const MessageRole last = request_role(request_last_message(request));
    ChatRequest next = *request;
    next.is_continued = last == ROLE_USER || last == ROLE_SYSTEM;
    next.adds_generation_prompt = next.is_continued;
    ChatPrompt prompt = {{.ledger = ledger}, {.ledger = ledger}};
    JinjaOutput rendered;
    size_t shared = count;
    if (adapt_render_again(&next, ledger, &rendered) == SNUG_OK &&
        encode(&next, &rendered, &prompt, NULL) == SNUG_OK) {
        const int32_t *next_ids = prompt.ids.data;
        const size_t limit = size_min(count, prompt.ids.size / sizeof *ids);
        for (shared = 0; shared < limit && ids[shared] == next_ids[shared]; shared++) {
        }
    }
    buffer_release(&prompt.text);
    buffer_release(&prompt.ids);
    return shared;
}

size_t prompt_stable_count(const ChatRequest *request, const int32_t *ids, size_t count,
                           Ledger *ledger) {
    if (request->variant->compiled == NULL) {
        return count;
    }
    const size_t shared = count_shared(request, ids, count, ledger);
    /* Drop a final ordinary token, since it may merge with the text that follows it next time. */
    const TokenTable *table = &request->chat->tokenizer->model.table;
    return shared - (shared > 0 && token_table_entry(table, ids[shared - 1])->match == 0);
}

/* The last special token is taken to open every message, so its previous occurrence opens the
 * user's. A wrong guess only makes prefix caching less effective. */
size_t prompt_opening_count(const ChatRequest *request, const int32_t *ids, size_t stable_count) {
    const Value *last = request_last_message(request);
    const TokenTable *table = &request->chat->tokenizer->model.table;
    size_t at = value_is_string(value_get(last, "role"), "user") ? stable_count : 0;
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
