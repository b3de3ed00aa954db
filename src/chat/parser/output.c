#include "chat/parser/output.h"

#include <string.h>

#include "base/size.h"
#include "chat/parser/syntax.h"

#define SHORTEST_MARKER 4
#define LONGEST_ESCAPE 6 /* the most output for one input byte, as in the JSON escape \u0000 */

/* Room for the deltas of one token, plus `backlog` for earlier deltas that are held back. */
static OutputSize room_for(size_t token_bytes, OutputSize backlog) {
    const size_t text = LONGEST_ESCAPE * token_bytes + 2 * (size_t)OUTPUT_MAX_HELD + backlog.text;
    return (OutputSize){token_bytes / SHORTEST_MARKER + 4 + backlog.parts,
                        size_round_up(text, sizeof(uint64_t))};
}

size_t output_bytes(size_t token_bytes, OutputSize backlog) {
    const OutputSize room = room_for(token_bytes, backlog);
    return room.parts * sizeof(snug_part) + room.text;
}

void output_start(ReplyOutput *out, void *memory, size_t token_bytes, OutputSize backlog,
                  bool trims_content) {
    *out = (ReplyOutput){.parts = memory, .backlog = backlog, .trims_content = trims_content};
    out->room = room_for(token_bytes, backlog);
    out->text = (char *)(out->parts + out->room.parts);
}

void output_copy(ReplyOutput *to, const ReplyOutput *from) {
    snug_part *parts = to->parts;
    char *text = to->text;
    *to = *from;
    to->parts = parts;
    to->text = memcpy(text, from->text, from->text_length);
    for (size_t i = 0; i < from->part_count; i++) {
        parts[i] = from->parts[i];
        if (parts[i].kind != SNUG_PART_CALL) {
            parts[i].text = text + (parts[i].text - from->text);
        }
    }
}

bool output_is_full(const ReplyOutput *out) {
    return out->part_count > out->backlog.parts || out->text_length > out->backlog.text;
}

ReplyParts output_take(ReplyOutput *out) {
    const ReplyParts parts = {out->parts, out->part_count, false};
    out->part_count = out->text_length = 0;
    return parts;
}

static void append(ReplyOutput *out, const char *text, size_t length) {
    const bool extends_last =
        out->part_count > 0 && out->parts[out->part_count - 1].kind == out->kind;
    if (length == 0 || out->text_length + length > out->room.text ||
        (!extends_last && out->part_count == out->room.parts)) {
        return;
    }
    if (!extends_last) {
        out->parts[out->part_count++] = (snug_part){out->kind, out->text + out->text_length, 0};
    }
    memcpy(out->text + out->text_length, text, length);
    out->text_length += length;
    out->parts[out->part_count - 1].text_length += length;
}

static void append_blanks(ReplyOutput *out) {
    append(out, out->blanks, out->blank_count);
    out->blank_count = 0;
}

static void add_character(ReplyOutput *out, const char *text, size_t length) {
    const bool is_prose = out->kind != SNUG_PART_ARGUMENTS;
    const bool trims = out->kind == SNUG_PART_REASONING || (is_prose && out->trims_content);
    if (is_blank(text[0]) && (trims || (is_prose && out->after_marker))) {
        if (out->blank_count == OUTPUT_MAX_BLANKS) {
            append_blanks(out);
        }
        out->blanks[out->blank_count] = text[0];
        out->blank_count += !out->after_marker;
        return;
    }
    if (is_prose && out->after_marker && (out->kinds_begun >> out->kind & 1) != 0) {
        append(out, "\n", 1);
    }
    out->after_marker = false;
    out->kinds_begun |= 1U << out->kind;
    append_blanks(out);
    append(out, text, length);
}

static void end_character(ReplyOutput *out) {
    if (out->unfinished_count > 0) {
        out->unfinished_count = 0;
        add_character(out, UTF8_REPLACEMENT, strlen(UTF8_REPLACEMENT));
    }
}

void output_byte(ReplyOutput *out, snug_part_kind kind, uint8_t byte) {
    if (out == NULL) {
        return;
    }
    if (kind != out->kind) {
        end_character(out);
        out->blank_count = 0;
        out->kind = kind;
    }
    out->unfinished[out->unfinished_count++] = (char)byte;
    const Utf8Char next = utf8_read(out->unfinished, out->unfinished_count);
    if (next.code >= 0) {
        out->unfinished_count = 0;
        add_character(out, out->unfinished, next.length);
    } else if (next.code == UTF8_BROKEN) {
        const bool byte_is_left = next.length < out->unfinished_count;
        end_character(out);
        if (byte_is_left) {
            output_byte(out, kind, byte);
        }
    }
}

void output_call(ReplyOutput *out, TextView name) {
    if (out != NULL && out->part_count < out->room.parts) {
        out->parts[out->part_count++] = (snug_part){SNUG_PART_CALL, name.data, name.length};
    }
}

void output_hold(ReplyOutput *out, uint8_t byte) {
    if (out != NULL && out->held_count < OUTPUT_MAX_HELD) {
        out->held[out->held_count++] = (char)byte;
    }
}

void output_unhold(ReplyOutput *out, size_t count) {
    if (out != NULL) {
        out->held_count = size_sub(out->held_count, count);
    }
}

void output_release(ReplyOutput *out, snug_part_kind kind) {
    if (out != NULL) {
        for (uint32_t i = 0; i < out->held_count; i++) {
            output_byte(out, kind, out->held[i]);
        }
        out->held_count = 0;
    }
}

void output_marker(ReplyOutput *out) {
    if (out != NULL) {
        end_character(out);
        out->held_count = out->blank_count = 0;
        out->after_marker = true;
    }
}

void output_finish(ReplyOutput *out) {
    end_character(out);
    if (out->kind == SNUG_PART_CONTENT) {
        append_blanks(out);
    }
}
