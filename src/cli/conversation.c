#include "cli/conversation.h"

#include <stdio.h>
#include <string.h>
#include <yajl/yajl_gen.h>

#include "base/json.h"
#include "base/size.h"
#include "base/utf8.h"

/* A saved file is indented, and its messages are two levels down. */
#define MESSAGE_END "\n        }"
#define MEMBER_BREAK "\n            "

enum {
    TURN_BYTES = 192, /* for a turn's keys and roles, or its records and their bookkeeping */
    QUOTED_JSON_BYTES = 256
};

void conversation_release(Conversation *conversation) {
    spill_buffer_release(&conversation->json);
    spill_buffer_release(&conversation->turns);
    spill_buffer_release(&conversation->members);
    *conversation = (Conversation){0};
}

void conversation_clear(Conversation *conversation) {
    spill_buffer_truncate(&conversation->json,
                          conversation->system.whole.offset + conversation->system.whole.length);
    spill_buffer_release(&conversation->turns);
    spill_buffer_release(&conversation->members);
    conversation->file = conversation->spared = (struct stat){0};
}

size_t conversation_count(const Conversation *conversation) {
    return conversation->turns.size / sizeof(Exchange);
}

snug_status conversation_get(const Conversation *conversation, size_t index, Exchange *exchange,
                             snug_error *error) {
    return spill_buffer_read(&conversation->turns, index * sizeof *exchange, exchange,
                             sizeof *exchange, error);
}

snug_status conversation_add(Conversation *conversation, const Exchange *exchange,
                             snug_error *error) {
    uint64_t size = conversation->turns.size;
    snug_status status =
        spill_buffer_append(&conversation->turns, exchange, sizeof *exchange, error);
    if (status != SNUG_OK) {
        spill_buffer_truncate(&conversation->turns, size);
    }
    return status;
}

void conversation_undo(Conversation *conversation) {
    spill_buffer_truncate(&conversation->turns, conversation->turns.size - sizeof(Exchange));
}

typedef struct MessageWriter {
    SpillBuffer *json;
    yajl_gen strings;
    snug_status status;
    snug_error *error;
} MessageWriter;

static void put_bytes(void *user, const char *bytes, size_t length) {
    MessageWriter *out = user;
    if (out->status == SNUG_OK) {
        out->status = spill_buffer_append(out->json, bytes, length, out->error);
    }
}

static JsonSpan put_member(MessageWriter *out, const char *opening, TextView text) {
    put_bytes(out, opening, strlen(opening));
    uint64_t start = out->json->size;
    yajl_gen_string(out->strings, (const unsigned char *)(text.data ? text.data : ""), text.length);
    yajl_gen_reset(out->strings, NULL);
    return (JsonSpan){start, out->json->size - start};
}

snug_status conversation_store(Conversation *conversation, const char *role, TextView content,
                               TextView reasoning, ChatMessage *stored, snug_error *error) {
    MessageWriter out = {&conversation->json, yajl_gen_alloc(NULL), SNUG_OK, error};
    if (!out.strings) {
        return CLI_FAIL_MEMORY(error);
    }
    yajl_gen_config(out.strings, yajl_gen_print_callback, put_bytes, &out);
    ChatMessage made = {.whole.offset = conversation->json.size};
    put_member(&out, "{" MEMBER_BREAK "\"role\": ", text_of(role));
    made.content = put_member(&out, "," MEMBER_BREAK "\"content\": ", content);
    if (reasoning.length > 0) {
        made.reasoning = put_member(&out, "," MEMBER_BREAK "\"reasoning_content\": ", reasoning);
    }
    put_bytes(&out, MESSAGE_END, strlen(MESSAGE_END));
    yajl_gen_free(out.strings);
    made.whole.length = conversation->json.size - made.whole.offset;
    if (out.status == SNUG_OK) {
        *stored = made;
    }
    return out.status;
}

snug_status conversation_quote(const Conversation *conversation, const ChatMessage *message,
                               char *text, size_t capacity, snug_error *error) {
    char json[QUOTED_JSON_BYTES + 1];
    size_t length = size_min(message->content.length - 1, QUOTED_JSON_BYTES);
    TRY(spill_buffer_read(&conversation->json, message->content.offset, json, length, error));
    Ledger ledger;
    ledger_init(&ledger, MIB);
    Arena arena = {.ledger = &ledger};
    const Value *start = NULL;
    for (; !start && length > 0; length--) { /* the cut may fall inside an escape or a character */
        json[length] = '"';
        (void)json_parse(&arena, "a message", json, length + 1, &start, NULL);
    }
    TextView decoded = start ? value_text(start) : TEXT_LITERAL("");
    decoded.length = size_min(decoded.length, capacity - 1);
    snprintf(text, capacity, "%.*s", (int)utf8_valid_length(decoded), decoded.data);
    arena_release(&arena);
    return SNUG_OK;
}

size_t text_cost(TextView text) {
    size_t cost = text.length;
    for (size_t i = 0; i < text.length; i++) {
        bool has_letter = text.data[i] != '\0' && strchr("\b\f\n\r\t\"\\", text.data[i]);
        cost += has_letter ? 1 : (unsigned char)text.data[i] < ' ' ? strlen("u0000") : 0;
    }
    return cost;
}

uint64_t exchange_cost(const Exchange *exchange, bool with_reasoning) {
    return TURN_BYTES + exchange->question.content.length + exchange->answer.content.length +
           (with_reasoning ? exchange->answer.reasoning.length : 0);
}

typedef struct RequestWriter {
    const Conversation *conversation;
    Buffer *json;
    snug_error *error;
} RequestWriter;

/* Writes `before`, and then what `span` holds. */
static snug_status put_span(RequestWriter *out, const char *before, JsonSpan span) {
    size_t length = strlen(before);
    char *added = buffer_extend(out->json, length + span.length);
    if (!added) {
        return FAIL_MEMORY(out->json->ledger, "the request", out->error);
    }
    return spill_buffer_read(&out->conversation->json, span.offset, mempcpy(added, before, length),
                             span.length, out->error);
}

static snug_status put_text(RequestWriter *out, const char *text) {
    return put_span(out, text, (JsonSpan){0});
}

#define OPEN_MESSAGE(role) "{\"role\":\"" role "\",\"content\":"

static snug_status put_turn(RequestWriter *out, size_t index, bool with_reasoning) {
    Exchange exchange;
    TRY(conversation_get(out->conversation, index, &exchange, out->error));
    TRY(put_span(out, OPEN_MESSAGE("user"), exchange.question.content));
    TRY(put_span(out, "}," OPEN_MESSAGE("assistant"), exchange.answer.content));
    if (with_reasoning && exchange.answer.reasoning.length > strlen("\"\"")) {
        TRY(put_span(out, ",\"reasoning_content\":", exchange.answer.reasoning));
    }
    return put_text(out, "},");
}

snug_status conversation_request(const Conversation *conversation, size_t earlier_turns,
                                 const Exchange *exchange, const char *effort, Buffer *json,
                                 snug_error *error) {
    RequestWriter out = {conversation, json, error};
    char setting[64] = "{";
    if (effort) {
        snprintf(setting, sizeof setting, "{\"reasoning_effort\":\"%s\",", effort);
    }
    TRY(put_text(&out, setting));
    TRY(put_text(&out, "\"messages\":["));
    if (conversation->system.content.length > 0) {
        TRY(put_span(&out, OPEN_MESSAGE("system"), conversation->system.content));
        TRY(put_text(&out, "},"));
    }
    for (size_t i = exchange->window.first_turn; i < earlier_turns; i++) {
        TRY(put_turn(&out, i, i >= exchange->window.first_reasoning));
    }
    TRY(put_span(&out, OPEN_MESSAGE("user"), exchange->question.content));
    return put_text(&out, "}]}");
}
