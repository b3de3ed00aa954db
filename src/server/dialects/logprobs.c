#include "server/dialects/logprobs.h"

#include "base/size.h"
#include "base/utf8.h"

typedef struct Spelling {
    char bytes[1024]; /* no real vocabulary has a longer token */
    size_t length;
} Spelling;

static void spell(const snug_model *model, int32_t token, Spelling *found) {
    const size_t length = snug_token_spelling(model, token, found->bytes, sizeof found->bytes);
    found->length = size_min(length, sizeof found->bytes);
}

static void open_entry(Window *out, const snug_model *model, Score entry) {
    Spelling token;
    spell(model, entry.token, &token);
    put(out, "{\"token\":\"");
    put_escaped(out, token.bytes, token.length);
    put_format(out, "\",\"logprob\":%.9g,\"bytes\":[", entry.log_probability);
    for (size_t i = 0; i < token.length; i++) {
        put_format(out, "%s%u", i > 0 ? "," : "", (uint8_t)token.bytes[i]);
    }
    put(out, "]");
}

void logprobs_put(Window *out, const snug_model *model, const Piece *scored) {
    open_entry(out, model, scored->scores[0]);
    put(out, ",\"top_logprobs\":[");
    for (uint32_t i = 1; i < scored->score_count; i++) {
        put(out, i > 1 ? "," : "");
        open_entry(out, model, scored->scores[i]);
        put(out, "}");
    }
    put(out, "]}");
}

void logprobs_open_column(Window *out, LogprobsColumn column) {
    static const char *const names[COLUMN_COUNT] = {"tokens", "token_logprobs", "top_logprobs",
                                                    "text_offset"};
    put_format(out, "%s\"%s\":[", column == 0 ? "{" : "],", names[column]);
}

static void put_legacy_token(Window *out, const snug_model *model, int32_t id) {
    Spelling token;
    spell(model, id, &token);
    put(out, utf8_is_valid((TextView){token.bytes, token.length}) ? "\"" : "\"bytes:");
    put_escaped(out, token.bytes, token.length);
    put(out, "\"");
}

static void put_legacy_entry(Window *out, const snug_model *model, Score entry, bool first) {
    put(out, first ? "" : ",");
    put_legacy_token(out, model, entry.token);
    put_format(out, ":%.9g", entry.log_probability);
}

/* The chosen token is always among them. */
static void put_legacy_alternatives(Window *out, const snug_model *model, const Piece *scored) {
    bool has_chosen = false;
    put(out, "{");
    for (uint32_t i = 1; i < scored->score_count; i++) {
        put_legacy_entry(out, model, scored->scores[i], i == 1);
        has_chosen |= scored->scores[i].token == scored->scores[0].token;
    }
    if (!has_chosen) {
        put_legacy_entry(out, model, scored->scores[0], scored->score_count == 1);
    }
    put(out, "}");
}

void logprobs_put_legacy(Window *out, const snug_model *model, LogprobsColumn column,
                         const Piece *scored, size_t text_offset) {
    if (column == COLUMN_TOKENS) {
        put_legacy_token(out, model, scored->scores[0].token);
    } else if (column == COLUMN_SCORES) {
        put_format(out, "%.9g", scored->scores[0].log_probability);
    } else if (column == COLUMN_ALTERNATIVES) {
        put_legacy_alternatives(out, model, scored);
    } else {
        put_format(out, "%zu", text_offset);
    }
}

size_t logprobs_characters(const snug_model *model, const Piece *scored) {
    Spelling token;
    spell(model, scored->scores[0].token, &token);
    return utf8_count((TextView){token.bytes, token.length});
}
