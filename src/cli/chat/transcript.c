#include "cli/chat/transcript.h"

#include "base/json.h"
#include "base/size.h"
#include "base/utf8.h"

#include <stdio.h>
#include <string.h>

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
    return spill_buffer_append(&transcript->turns, exchange, sizeof *exchange, error);
}

void transcript_undo(Transcript *transcript) {
    spill_buffer_truncate(&transcript->turns, transcript->turns.size - sizeof(Exchange));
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
    /* The JSON may be cut inside an escape or a character, so it is shortened until it parses. */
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
