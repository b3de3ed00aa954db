/* Baichuan's chat format. Its role tokens are spelled differently in each version, and each text is
 * tokenized alone, so no template could stand for it. */
#include "chat/conversation.h"
#include "chat/prompt.h"
#include "tokenizer/tokenizer_parts.h"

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

/* The format has one system message at the start, and leaves every answer open. */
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

snug_status prompt_from_role_ids(const ChatRequest *request, ChatPrompt *prompt,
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
