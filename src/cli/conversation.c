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

void conversation_release(conversation *talk) {
    spill_buffer_release(&talk->json);
    spill_buffer_release(&talk->turns);
    spill_buffer_release(&talk->members);
    *talk = (conversation){0};
}

void conversation_clear(conversation *talk) {
    spill_buffer_truncate(&talk->json, talk->system.whole.offset + talk->system.whole.length);
    spill_buffer_release(&talk->turns);
    spill_buffer_release(&talk->members);
    talk->file = talk->spared = (struct stat){0};
}

size_t conversation_count(const conversation *talk) {
    return talk->turns.size / sizeof(exchange);
}

snug_status conversation_get(const conversation *talk, size_t index, exchange *turn,
                             snug_error *error) {
    return spill_buffer_read(&talk->turns, index * sizeof *turn, turn, sizeof *turn, error);
}

snug_status conversation_add(conversation *talk, const exchange *turn, snug_error *error) {
    uint64_t size = talk->turns.size;
    snug_status status = spill_buffer_append(&talk->turns, turn, sizeof *turn, error);
    if (status != SNUG_OK)
        spill_buffer_truncate(&talk->turns, size);
    return status;
}

void conversation_undo(conversation *talk) {
    spill_buffer_truncate(&talk->turns, talk->turns.size - sizeof(exchange));
}

typedef struct message_writer {
    spill_buffer *json;
    yajl_gen strings;
    snug_status status;
    snug_error *error;
} message_writer;

static void put_bytes(void *user, const char *bytes, size_t length) {
    message_writer *out = user;
    if (out->status == SNUG_OK)
        out->status = spill_buffer_append(out->json, bytes, length, out->error);
}

static json_span put_member(message_writer *out, const char *opening, text_view text) {
    put_bytes(out, opening, strlen(opening));
    uint64_t start = out->json->size;
    yajl_gen_string(out->strings, (const unsigned char *)(text.data ? text.data : ""), text.length);
    yajl_gen_reset(out->strings, NULL);
    return (json_span){start, out->json->size - start};
}

snug_status conversation_store(conversation *talk, const char *role, text_view content,
                               text_view reasoning, chat_message *stored, snug_error *error) {
    message_writer out = {&talk->json, yajl_gen_alloc(NULL), SNUG_OK, error};
    if (!out.strings)
        return CLI_FAIL_MEMORY(error);
    yajl_gen_config(out.strings, yajl_gen_print_callback, put_bytes, &out);
    chat_message made = {.whole.offset = talk->json.size};
    put_member(&out, "{" MEMBER_BREAK "\"role\": ", text_of(role));
    made.content = put_member(&out, "," MEMBER_BREAK "\"content\": ", content);
    if (reasoning.length > 0)
        made.reasoning = put_member(&out, "," MEMBER_BREAK "\"reasoning_content\": ", reasoning);
    put_bytes(&out, MESSAGE_END, strlen(MESSAGE_END));
    yajl_gen_free(out.strings);
    made.whole.length = talk->json.size - made.whole.offset;
    if (out.status == SNUG_OK)
        *stored = made;
    return out.status;
}

snug_status conversation_quote(const conversation *talk, const chat_message *message, char *text,
                               size_t capacity, snug_error *error) {
    char json[QUOTED_JSON_BYTES + 1];
    size_t length = size_min(message->content.length - 1, QUOTED_JSON_BYTES);
    TRY(spill_buffer_read(&talk->json, message->content.offset, json, length, error));
    ledger book;
    ledger_init(&book, MIB);
    arena memory = {.book = &book};
    const value *start = NULL;
    for (; !start && length > 0; length--) { /* the cut may fall inside an escape or a character */
        json[length] = '"';
        (void)json_parse(&memory, "a message", json, length + 1, &start, NULL);
    }
    text_view decoded = start ? value_text(start) : TEXT_LITERAL("");
    decoded.length = size_min(decoded.length, capacity - 1);
    snprintf(text, capacity, "%.*s", (int)utf8_valid_length(decoded), decoded.data);
    arena_release(&memory);
    return SNUG_OK;
}

size_t text_cost(text_view text) {
    size_t cost = text.length;
    for (size_t i = 0; i < text.length; i++) {
        bool has_letter = text.data[i] != '\0' && strchr("\b\f\n\r\t\"\\", text.data[i]);
        cost += has_letter ? 1 : (unsigned char)text.data[i] < ' ' ? strlen("u0000") : 0;
    }
    return cost;
}

uint64_t exchange_cost(const exchange *turn, bool with_reasoning) {
    return TURN_BYTES + turn->question.content.length + turn->answer.content.length +
           (with_reasoning ? turn->answer.reasoning.length : 0);
}

typedef struct request_writer {
    const conversation *talk;
    buffer *json;
    snug_error *error;
} request_writer;

/* Writes `before`, and then what `span` holds. */
static snug_status put_span(request_writer *out, const char *before, json_span span) {
    size_t length = strlen(before);
    char *added = buffer_extend(out->json, length + span.length);
    if (!added)
        return FAIL_MEMORY(out->json->book, "the request", out->error);
    return spill_buffer_read(&out->talk->json, span.offset, mempcpy(added, before, length),
                             span.length, out->error);
}

static snug_status put_text(request_writer *out, const char *text) {
    return put_span(out, text, (json_span){0});
}

#define OPEN_MESSAGE(role) "{\"role\":\"" role "\",\"content\":"

static snug_status put_turn(request_writer *out, size_t index, bool with_reasoning) {
    exchange turn;
    TRY(conversation_get(out->talk, index, &turn, out->error));
    TRY(put_span(out, OPEN_MESSAGE("user"), turn.question.content));
    TRY(put_span(out, "}," OPEN_MESSAGE("assistant"), turn.answer.content));
    if (with_reasoning && turn.answer.reasoning.length > strlen("\"\""))
        TRY(put_span(out, ",\"reasoning_content\":", turn.answer.reasoning));
    return put_text(out, "},");
}

snug_status conversation_request(const conversation *talk, size_t earlier_turns,
                                 const exchange *asked, const char *effort, buffer *json,
                                 snug_error *error) {
    request_writer out = {talk, json, error};
    char setting[64] = "{";
    if (effort)
        snprintf(setting, sizeof setting, "{\"reasoning_effort\":\"%s\",", effort);
    TRY(put_text(&out, setting));
    TRY(put_text(&out, "\"messages\":["));
    if (talk->system.content.length > 0) {
        TRY(put_span(&out, OPEN_MESSAGE("system"), talk->system.content));
        TRY(put_text(&out, "},"));
    }
    for (size_t i = asked->window.first_turn; i < earlier_turns; i++)
        TRY(put_turn(&out, i, i >= asked->window.first_reasoning));
    TRY(put_span(&out, OPEN_MESSAGE("user"), asked->question.content));
    return put_text(&out, "}]}");
}
