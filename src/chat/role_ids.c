/* Baichuan's chat format. Its role tokens are spelled differently in each version, and each text is
 * tokenized alone, so no template could stand for it. */
#include "chat/conversation.h"
#include "chat/prompt.h"
#include "tokenizer/tokenizer_parts.h"

static snug_status add_role(const chat_request *request, int32_t id, chat_prompt *prompt,
                            snug_error *error) {
    const text_view spelling = token_table_text(&request->chat->vocabulary->model.table, id);
    return buffer_append(&prompt->ids, &id, sizeof id) &&
                   buffer_append(&prompt->text, spelling.data, spelling.length)
               ? SNUG_OK
               : FAIL_MEMORY(prompt->ids.book, "the prompt", error);
}

static snug_status add_message(const chat_request *request, const chat_message *message,
                               chat_prompt *prompt, snug_error *error) {
    const snug_chat *chat = request->chat;
    if (message->role != ROLE_SYSTEM) {
        TRY(add_role(request, message->role == ROLE_USER ? chat->user_id : chat->assistant_id,
                     prompt, error));
    }
    const size_t start = prompt->text.size;
    if (!compose_flatten(&message->content, &prompt->text)) {
        return FAIL_MEMORY(prompt->ids.book, "the prompt", error);
    }
    if (prompt->text.size == start) {
        return SNUG_OK;
    }
    const text_view text = text_slice(buffer_text(&prompt->text), start, prompt->text.size);
    return marker_guard_encode(&request->variant->guard, text, NULL, &prompt->ids, error);
}

/* The format has one system message at the start, and leaves every answer open. */
static snug_status add_messages(const chat_request *request, arena *memory, chat_prompt *prompt,
                                snug_error *error) {
    composer work = {.memory = memory,
                     .repairs =
                         REPAIR_BIT(REPAIR_JOIN_SYSTEMS) | REPAIR_BIT(REPAIR_LATE_SYSTEM_AS_USER)};
    chat_request untagged = *request;
    untagged.leaves_answer_open = false;
    const call_links *links;
    TRY(past_calls_read(memory, request->messages, &links, error));
    const chat_message *message = conversation_arrange(&work, memory, &untagged, links);
    if (work.out_of_memory) {
        return FAIL_MEMORY(memory->book, "the prompt", error);
    }
    for (; message != NULL; message = message->next) {
        TRY(add_message(request, message, prompt, error));
    }
    return SNUG_OK;
}

snug_status prompt_from_role_ids(const chat_request *request, chat_prompt *prompt,
                                 snug_error *error) {
    bool uses_tools = request->tools != NULL || request->has_calls;
    for (uint32_t i = 0; i < request->messages->count; i++) {
        uses_tools |= request_role(&request->messages->items[i]) == ROLE_TOOL;
    }
    if (uses_tools) {
        return FAIL(error, SNUG_BAD_USAGE, "this model's chat format has no tools");
    }
    arena memory = {.book = prompt->ids.book};
    const snug_status status = add_messages(request, &memory, prompt, error);
    arena_release(&memory);
    return status == SNUG_OK && request->adds_generation_prompt
               ? add_role(request, request->chat->assistant_id, prompt, error)
               : status;
}
