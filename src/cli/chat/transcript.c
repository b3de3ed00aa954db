#include "cli/chat/transcript.h"

#include "base/json.h"
#include "base/json_writer.h"
#include "base/size.h"
#include "base/utf8.h"
#include "cli/error.h"

#include <stdio.h>
#include <string.h>

/* A message is stored with the indentation that it has in a saved file, two levels deep. */
#define MESSAGE_END "\n        }"
#define MEMBER_BREAK "\n            "

enum {
    TURN_BYTES = 192, /* what a turn takes besides its text, as JSON or once that is parsed */
    QUOTED_JSON_BYTES = 256
};

Transcript transcript_create(Ledger *ledger) {
    return (Transcript){.json.ledger = ledger, .turns.ledger = ledger, .members.ledger = ledger};
}

void transcript_release(Transcript *transcript) {
    spill_buffer_release(&transcript->json);
    spill_buffer_release(&transcript->turns);
    spill_buffer_release(&transcript->members);
}

void transcript_clear(Transcript *transcript) {
    spill_buffer_truncate(&transcript->json,
                          transcript->system.object.offset + transcript->system.object.length);
    spill_buffer_release(&transcript->turns);
    spill_buffer_release(&transcript->members);
    transcript->file = transcript->refused_file = (OsFileInfo){0};
}

size_t transcript_count(const Transcript *transcript) {
    return transcript->turns.size / sizeof(Exchange);
}

snug_status transcript_get(const Transcript *transcript, size_t index, Exchange *exchange,
                           snug_error *error) {
    return spill_buffer_read(&transcript->turns, index * sizeof *exchange, exchange,
                             sizeof *exchange, error);
}

snug_status transcript_add(Transcript *transcript, const Exchange *exchange, snug_error *error) {
    const uint64_t size = transcript->turns.size;
    const snug_status status =
        spill_buffer_append(&transcript->turns, exchange, sizeof *exchange, error);
    if (status != SNUG_OK) {
        spill_buffer_truncate(&transcript->turns, size);
    }
    return status;
}

void transcript_undo(Transcript *transcript) {
    spill_buffer_truncate(&transcript->turns, transcript->turns.size - sizeof(Exchange));
}

typedef struct MessageWriter {
    SpillBuffer *json;
    snug_status status; /* after a failure, nothing more is written */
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
    const uint64_t start = out->json->size;
    json_write_text(&(JsonWriter){.write = put_bytes, .sink = out}, NULL, text);
    return (JsonSpan){start, out->json->size - start};
}

snug_status transcript_store(Transcript *transcript, const char *role, TextView content,
                             TextView reasoning, StoredMessage *stored, snug_error *error) {
    MessageWriter out = {&transcript->json, SNUG_OK, error};
    StoredMessage message = {.object.offset = transcript->json.size};
    put_member(&out, "{" MEMBER_BREAK "\"role\": ", text_of(role));
    message.content = put_member(&out, "," MEMBER_BREAK "\"content\": ", content);
    if (reasoning.length > 0) {
        message.reasoning = put_member(&out, "," MEMBER_BREAK "\"reasoning_content\": ", reasoning);
    }
    put_bytes(&out, MESSAGE_END, strlen(MESSAGE_END));
    message.object.length = transcript->json.size - message.object.offset;
    if (out.status == SNUG_OK) {
        *stored = message;
    }
    return out.status;
}

snug_status transcript_quote(const Transcript *transcript, const StoredMessage *message, char *text,
                             size_t capacity, snug_error *error) {
    char json[QUOTED_JSON_BYTES + 1];
    size_t length = size_min(message->content.length - 1, QUOTED_JSON_BYTES);
    TRY(spill_buffer_read(&transcript->json, message->content.offset, json, length, error));
    Ledger ledger;
    ledger_init(&ledger, MIB);
    Arena arena = {.ledger = &ledger};
    const Value *start = NULL;
    /* A cut may fall inside an escape or a character, so the loop shortens it until it parses. */
    for (; !start && length > 0; length--) {
        json[length] = '"';
        (void)json_parse(&arena, "a message", json, length + 1, &start, NULL);
    }
    TextView decoded = start ? value_text(start) : TEXT_LITERAL("");
    decoded.length = size_min(decoded.length, capacity - 1);
    snprintf(text, capacity, "%.*s", (int)utf8_valid_length(decoded), decoded.data);
    arena_release(&arena);
    return SNUG_OK;
}

size_t transcript_text_cost(TextView text) {
    size_t cost = text.length;
    for (size_t i = 0; i < text.length; i++) {
        const bool has_short_escape =
            text.data[i] != '\0' && strchr("\b\f\n\r\t\"\\", text.data[i]);
        cost += has_short_escape ? 1 : (unsigned char)text.data[i] < ' ' ? strlen("u0000") : 0;
    }
    return cost;
}

uint64_t transcript_turn_cost(const Exchange *exchange, bool with_reasoning) {
    return TURN_BYTES + exchange->question.content.length + exchange->answer.content.length +
           (with_reasoning ? exchange->answer.reasoning.length : 0);
}

typedef struct RequestWriter {
    const Transcript *transcript;
    Buffer *json;
    snug_error *error;
} RequestWriter;

/* Writes `before`, and then a span of the transcript's JSON. */
static snug_status put_span(RequestWriter *out, const char *before, JsonSpan span) {
    const TextView prefix = text_of(before);
    char *added = buffer_extend(out->json, prefix.length + span.length);
    if (!added) {
        return FAIL_MEMORY(out->json->ledger, "the request", out->error);
    }
    memcpy(added, prefix.data, prefix.length);
    return spill_buffer_read(&out->transcript->json, span.offset, added + prefix.length,
                             span.length, out->error);
}

static snug_status put_text(RequestWriter *out, const char *text) {
    return put_span(out, text, (JsonSpan){0});
}

#define OPEN_MESSAGE(role) "{\"role\":\"" role "\",\"content\":"

static snug_status put_turn(RequestWriter *out, size_t index, bool with_reasoning) {
    Exchange exchange;
    TRY(transcript_get(out->transcript, index, &exchange, out->error));
    TRY(put_span(out, OPEN_MESSAGE("user"), exchange.question.content));
    TRY(put_span(out, "}," OPEN_MESSAGE("assistant"), exchange.answer.content));
    if (with_reasoning && exchange.answer.reasoning.length > strlen("\"\"")) {
        TRY(put_span(out, ",\"reasoning_content\":", exchange.answer.reasoning));
    }
    return put_text(out, "},");
}

snug_status transcript_write_request(const Transcript *transcript, size_t earlier_turns,
                                     const Exchange *exchange, const char *effort, Buffer *request,
                                     snug_error *error) {
    RequestWriter out = {transcript, request, error};
    char setting[64] = "{";
    if (effort) {
        snprintf(setting, sizeof setting, "{\"reasoning_effort\":\"%s\",", effort);
    }
    TRY(put_text(&out, setting));
    TRY(put_text(&out, "\"messages\":["));
    if (transcript->system.content.length > 0) {
        TRY(put_span(&out, OPEN_MESSAGE("system"), transcript->system.content));
        TRY(put_text(&out, "},"));
    }
    for (size_t i = exchange->window.first_turn; i < earlier_turns; i++) {
        TRY(put_turn(&out, i, i >= exchange->window.first_reasoning));
    }
    TRY(put_span(&out, OPEN_MESSAGE("user"), exchange->question.content));
    return put_text(&out, "}]}");
}
