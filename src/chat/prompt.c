#include "chat/prompt.h"

#include "chat/adapt.h"
#include "chat/reply_style.h"
#include "tokenizer/tokenizer_parts.h"

#include <string.h>

/* Takes over the rendered text. */
static snug_status encode(const ChatRequest *request, JinjaOutput *rendered, ChatPrompt *prompt,
                          snug_error *error) {
    prompt->text = rendered->text;
    const snug_status status =
        marker_guard_encode(&request->variant->guard, buffer_text(&prompt->text),
                            rendered->marks.data, &prompt->ids, error);
    buffer_release(&rendered->marks);
    return status;
}

/* Cuts at the last tag. A template that trimmed the tag's space would have trimmed the answer's. */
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

/* Templates move a system message or drop reasoning once a user speaks again, so the surest way to
 * know is to render the next request. After a tool's result, another call is as likely, and that
 * changes only the end. */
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
        const size_t most = size_min(count, prompt.ids.size / sizeof *ids);
        for (shared = 0; shared < most && ids[shared] == next_ids[shared]; shared++) {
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
    /* An ordinary token may merge with the text that comes to follow it. */
    const TokenTable *table = &request->chat->tokenizer->model.table;
    return shared - (shared > 0 && token_table_entry(table, ids[shared - 1])->match == 0);
}

/* A message starts with the marker that starts the answer too. A wrong guess costs only time. */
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
