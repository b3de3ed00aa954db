#include "chat/parser/arguments.h"

#include <string.h>

#include "base/size.h"

#define MAX_BLANKS 8
#define XML_OPENING "<parameter"
#define XML_VALUE_END "\n</parameter>"

enum {
    IN_JSON,
    IN_RAW,
    BETWEEN_PARAMETERS,
    IN_TAG,       /* after the < of an XML tag */
    BEFORE_VALUE, /* after an XML key; the value usually starts on a new line */
    UNDECIDED     /* in an XML value that may still be a string or JSON */
};

typedef enum RawKind { XML_KEY, XML_VALUE, GEMMA_KEY, GEMMA_STRING } RawKind;

/* A text that may follow an unescaped string's closing marker, and the JSON byte it stands for. */
typedef struct Follower {
    const char *text;
    char json;
    bool is_common_text; /* if the schema forbids `json`, `text` is string content, not masked */
} Follower;

static const Follower xml_followers[] = {
    {XML_OPENING "=", ',', false}, {"</function>", '}', false}, {"</tool_call>", '}', false}, {0}};
static const Follower gemma_followers[] = {{",", ',', false},           {"}", '}', false},
                                           {"]", ']', false},           {":", ':', true},
                                           {"<tool_call|>", '}', true}, {0}};

/* XML and Gemma have no escapes, so `closing` ends a value only before one of its `followers`. */
static const struct {
    const char *closing;
    const Follower *followers;
} raw_kinds[] = {
    [XML_KEY] = {">", NULL},
    [XML_VALUE] = {&XML_VALUE_END[1], xml_followers},
    [GEMMA_KEY] = {":", NULL},
    [GEMMA_STRING] = {GEMMA_QUOTE, gemma_followers},
};

/* Whether the bytes that the reader is holding back end an unescaped string value. */
typedef struct ValueEnd {
    enum { END_ABSENT, END_BEGUN, END_WHOLE, END_FORBIDDEN } state;
    size_t marker_bytes; /* held bytes up to the end of the closing marker; 0 if it is incomplete */
    const Follower *next;
} ValueEnd;

static bool emit(ArgumentReader *reader, uint8_t byte, ReplyOutput *out) {
    output_byte(out, SNUG_PART_ARGUMENTS, byte);
    return match_push(&reader->match, byte);
}

static bool emit_text(ArgumentReader *reader, const char *text, ReplyOutput *out) {
    while (*text != '\0' && emit(reader, *text, out)) {
        text++;
    }
    return *text == '\0';
}

static bool emit_escaped(ArgumentReader *reader, uint8_t byte, ReplyOutput *out) {
    static const char plain[] = "\"\\\n\r\t", letters[] = "\"\\nrt", hex[] = "0123456789abcdef";
    if (byte >= ' ' && byte != '"' && byte != '\\') {
        return emit(reader, byte, out);
    }
    const char *found = memchr(plain, byte, sizeof plain - 1);
    if (found != NULL) {
        return emit(reader, '\\', out) && emit(reader, letters[found - plain], out);
    }
    return emit_text(reader, "\\u00", out) && emit(reader, hex[byte >> 4], out) &&
           emit(reader, hex[byte & 15], out);
}

static bool would_accept(const ArgumentReader *reader, uint8_t byte) {
    JsonMatch trial = reader->match;
    return match_push(&trial, byte);
}

static bool start_raw(ArgumentReader *reader, RawKind kind, ReplyOutput *out) {
    reader->mode = IN_RAW;
    reader->raw_kind = kind;
    reader->held_count = reader->open_markers = reader->opening_size = 0;
    return emit(reader, '"', out);
}

/* Feeds the held bytes [from, count) to the reader again, after a change of mode. */
static bool replay(ArgumentReader *reader, size_t from, size_t count, ReplyOutput *out) {
    uint8_t held[ARGUMENTS_MAX_HELD];
    memcpy(held, reader->held, sizeof held);
    reader->held_count = 0;
    while (from < count && arguments_push(reader, held[from], out)) {
        from++;
    }
    return from == count;
}

static bool emit_raw(ArgumentReader *reader, uint8_t byte, ReplyOutput *out) {
    if (reader->raw_kind == XML_VALUE) {
        const char expected = XML_OPENING[reader->opening_size];
        const bool opens = expected == '\0' && (byte == '=' || byte == ' ' || byte == '>');
        reader->open_markers += opens && reader->open_markers < UINT8_MAX;
        reader->opening_size =
            expected != '\0' && byte == (uint8_t)expected ? reader->opening_size + 1 : byte == '<';
    }
    return emit_escaped(reader, byte, out);
}

static bool push_key(ArgumentReader *reader, uint8_t byte, ReplyOutput *out) {
    if (byte != (uint8_t)*raw_kinds[reader->raw_kind].closing || !would_accept(reader, '"')) {
        return emit_escaped(reader, byte, out);
    }
    reader->mode = reader->raw_kind == XML_KEY ? BEFORE_VALUE : IN_JSON;
    reader->match.wants_listed_key = false;
    return emit_text(reader, "\":", out);
}

static bool agree_so_far(TextView held, const char *text) {
    return memcmp(held.data, text, size_min(held.length, strlen(text))) == 0;
}

static ValueEnd find_follower(const ArgumentReader *reader, TextView rest, size_t marker_bytes) {
    ValueEnd found = {END_ABSENT, marker_bytes, NULL};
    for (const Follower *next = raw_kinds[reader->raw_kind].followers; next->text != NULL; next++) {
        if (!agree_so_far(rest, next->text)) {
            continue;
        }
        JsonMatch trial = reader->match;
        trial.wants_listed_key = marker_bytes == 0;
        if (match_push(&trial, '"') && match_push(&trial, next->json)) {
            return (ValueEnd){rest.length < strlen(next->text) ? END_BEGUN : END_WHOLE,
                              marker_bytes, next};
        }
        /* The schema does not let the value end here. Reading the marker as text would leave the
         * model inside a value that it believes is over, so the marker is masked. */
        if (marker_bytes > 0 && reader->open_markers == 0 && !next->is_common_text) {
            found.state = END_FORBIDDEN;
        }
    }
    return found;
}

static ValueEnd find_end(const ArgumentReader *reader) {
    const char *closing = raw_kinds[reader->raw_kind].closing;
    const TextView held = {(const char *)reader->held, reader->held_count};
    const bool starts_line = reader->raw_kind == XML_VALUE && held.data[0] == '\n';
    const TextView line = text_slice(held, starts_line, held.length);
    if (!agree_so_far(line, closing)) { /* the model may have left out the closing marker */
        return starts_line ? find_follower(reader, line, 0) : (ValueEnd){0};
    }
    const size_t marker_bytes = starts_line + strlen(closing);
    if (held.length <= marker_bytes) {
        return (ValueEnd){END_BEGUN, held.length == marker_bytes ? marker_bytes : 0, NULL};
    }
    size_t at = marker_bytes;
    while (at < held.length && is_blank(held.data[at])) {
        at++;
    }
    const bool is_within_line =
        reader->has_own_line && !starts_line && held.data[marker_bytes] != '\n';
    if (is_within_line || at - marker_bytes > MAX_BLANKS) {
        return (ValueEnd){END_ABSENT, marker_bytes, NULL};
    }
    return find_follower(reader, text_slice(held, at, held.length), marker_bytes);
}

static bool take_as_text(ArgumentReader *reader, ValueEnd end, ReplyOutput *out) {
    const size_t count = size_max(end.marker_bytes, 1);
    if (end.marker_bytes > 0) { /* Gemma uses one marker both to open and to close */
        reader->open_markers =
            reader->open_markers > 0 ? reader->open_markers - 1 : reader->raw_kind == GEMMA_STRING;
    }
    for (size_t i = 0; i < count; i++) {
        if (!emit_raw(reader, reader->held[i], out)) {
            return false;
        }
    }
    return replay(reader, count, reader->held_count, out);
}

static bool is_meant_as_end(ArgumentReader *reader, ValueEnd end) {
    ArgumentReader as_text = *reader;
    if (!take_as_text(&as_text, end, NULL)) {
        return true;
    }
    if (reader->open_markers > 0 || end.marker_bytes == 0) {
        return ambiguity_record(&reader->ambiguity, AMBIGUITY_INNER_END);
    }
    const bool is_last = end.next->json == '}' && reader->match.depth == 1;
    const bool is_text = is_last && ambiguity_record(&reader->ambiguity, AMBIGUITY_LAST_END);
    /* take_as_text counts a Gemma quote as opening when none is open. This quote is a closing one,
     * so the count is set to 1, for take_as_text to bring back to 0. */
    reader->open_markers = is_text;
    return !is_text;
}

static bool take_as_end(ArgumentReader *reader, ValueEnd end, ReplyOutput *out) {
    const bool starts_key = reader->raw_kind == XML_VALUE && end.next->json == ',';
    reader->held_count = 0;
    reader->mode = IN_JSON;
    if (!emit(reader, '"', out) || !emit(reader, end.next->json, out) ||
        (starts_key && !start_raw(reader, XML_KEY, out))) {
        return false;
    }
    /* If the last value had no closing marker, the next key must be one that the schema lists. */
    reader->match.wants_listed_key = starts_key && end.marker_bytes == 0;
    return true;
}

/* Reads a byte of an unescaped key or string, which ends only where the schema lets it end. */
static bool push_raw(ArgumentReader *reader, uint8_t byte, ReplyOutput *out) {
    if (!arguments_are_in_value(reader)) {
        return push_key(reader, byte, out);
    }
    if (reader->held_count == 0 && ((byte != '<' && byte != '\n') || !would_accept(reader, '"'))) {
        return emit_raw(reader, byte, out);
    }
    reader->held[reader->held_count++] = byte;
    const ValueEnd end = find_end(reader);
    if (end.state == END_BEGUN || end.state == END_FORBIDDEN) {
        return end.state == END_BEGUN;
    }
    return end.state == END_WHOLE && is_meant_as_end(reader, end) ? take_as_end(reader, end, out)
                                                                  : take_as_text(reader, end, out);
}

/* Emits a byte, turning Python's True, False and None, which models copy, into JSON literals. */
static bool emit_python(ArgumentReader *reader, uint8_t byte, ReplyOutput *out) {
    const MatchPhase phase = reader->match.phase;
    const bool awaits_value = phase == MATCH_VALUE || phase == MATCH_FIRST_ITEM;
    if (awaits_value && byte == 'N') {
        reader->expected = "one";
        return emit_text(reader, "null", out);
    }
    const bool is_truth = awaits_value && (byte == 'T' || byte == 'F');
    return emit(reader, is_truth ? byte | 0x20 : byte, out);
}

static bool push_gemma(ArgumentReader *reader, uint8_t byte, ReplyOutput *out) {
    const MatchPhase phase = reader->match.phase;
    if (byte == '<' && phase != MATCH_STRING) {
        reader->expected = &GEMMA_QUOTE[1];
        return start_raw(reader, GEMMA_STRING, out);
    }
    if ((phase == MATCH_FIRST_KEY || phase == MATCH_KEY) && !is_blank(byte) && byte != '}' &&
        byte != '"') {
        return start_raw(reader, GEMMA_KEY, out) && push_raw(reader, byte, out);
    }
    return emit_python(reader, byte, out);
}

static bool push_xml_json(ArgumentReader *reader, uint8_t byte, ReplyOutput *out) {
    if (reader->match.depth > 1) {
        return emit_python(reader, byte, out);
    }
    if (byte == '\n' || byte == '<') {
        reader->expected = strchr(XML_VALUE_END, byte) + 1;
        reader->mode = BETWEEN_PARAMETERS;
        return match_end_value(&reader->match);
    }
    return !is_blank(byte) && byte != ',' && byte != '}' && byte != '"' &&
           emit_python(reader, byte, out);
}

/* Holds back an XML value's bytes until it is clear whether they are JSON or else a string. */
static bool push_undecided(ArgumentReader *reader, uint8_t byte, ReplyOutput *out) {
    reader->held[reader->held_count++] = byte;
    const size_t count = reader->held_count;
    ArgumentReader trial = *reader;
    trial.mode = IN_JSON;
    if (!replay(&trial, 0, count, NULL)) {
        return start_raw(reader, XML_VALUE, out) && replay(reader, 0, count, out);
    }
    if (count < ARGUMENTS_MAX_HELD && (trial.mode == IN_JSON || *trial.expected != '\0')) {
        return true;
    }
    reader->mode = IN_JSON;
    return replay(reader, 0, count, out);
}

static bool start_value(ArgumentReader *reader, uint8_t byte, ReplyOutput *out) {
    bool may_be_json = false;
    for (const char *start = "{[-0123456789tfn"; *start != '\0' && !may_be_json; start++) {
        may_be_json = would_accept(reader, *start);
    }
    reader->mode = would_accept(reader, '"') ? UNDECIDED : IN_JSON;
    if (!may_be_json && !start_raw(reader, XML_VALUE, out)) {
        return false;
    }
    reader->has_own_line = byte == '\n';
    return byte == '\n' || arguments_push(reader, byte, out);
}

static bool push_in_tag(ArgumentReader *reader, uint8_t byte, ReplyOutput *out) {
    if (byte == '/') {
        reader->expected = "function>";
        return emit(reader, '}', out);
    }
    reader->expected = "arameter=";
    return byte == 'p' && (reader->match.phase == MATCH_FIRST_KEY || emit(reader, ',', out)) &&
           start_raw(reader, XML_KEY, out);
}

static bool push_json(ArgumentReader *reader, uint8_t byte, ReplyOutput *out) {
    if (reader->syntax == ARGUMENTS_JSON) {
        const bool is_before_value = reader->match.depth == 0 && is_blank(byte);
        return is_before_value ? ++reader->blanks <= MAX_BLANKS : emit(reader, byte, out);
    }
    return reader->syntax == ARGUMENTS_XML ? push_xml_json(reader, byte, out)
                                           : push_gemma(reader, byte, out);
}

bool arguments_start(ArgumentReader *reader, ArgumentSyntax syntax, uint32_t node,
                     ReplyOutput *out) {
    *reader = (ArgumentReader){.match = reader->match,
                               .ambiguity = reader->ambiguity,
                               .expected = "",
                               .syntax = syntax,
                               .mode = syntax == ARGUMENTS_XML ? BETWEEN_PARAMETERS : IN_JSON};
    return match_start(&reader->match, node) &&
           (syntax == ARGUMENTS_JSON || emit(reader, '{', out));
}

bool arguments_push(ArgumentReader *reader, uint8_t byte, ReplyOutput *out) {
    if (*reader->expected != '\0') {
        return byte == (uint8_t)*reader->expected++;
    }
    switch (reader->mode) {
    case IN_RAW:
        return push_raw(reader, byte, out);
    case BETWEEN_PARAMETERS:
        reader->blanks = is_blank(byte) ? reader->blanks + 1 : 0;
        reader->mode = is_blank(byte) ? BETWEEN_PARAMETERS : IN_TAG;
        return is_blank(byte) ? reader->blanks <= MAX_BLANKS : byte == '<';
    case IN_TAG:
        return push_in_tag(reader, byte, out);
    case BEFORE_VALUE:
        return start_value(reader, byte, out);
    case UNDECIDED:
        return push_undecided(reader, byte, out);
    default:
        return push_json(reader, byte, out);
    }
}

bool arguments_are_in_value(const ArgumentReader *reader) {
    return reader->mode == IN_RAW && raw_kinds[reader->raw_kind].followers != NULL;
}

bool arguments_are_complete(const ArgumentReader *reader) {
    return reader->match.phase == MATCH_DONE && *reader->expected == '\0';
}

FreeRun arguments_free_run(const ArgumentReader *reader) {
    const bool is_idle = *reader->expected == '\0' && reader->held_count == 0;
    FreeRun run = is_idle ? match_free_run(&reader->match) : (FreeRun){0};
    if (reader->mode == IN_RAW && !arguments_are_in_value(reader)) {
        /* The mask must not skip over punctuation, since a > or : ends an unquoted key. */
        run.classes &= ~PUNCTUATION_CLASS;
    }
    return run;
}

/* The next byte of an XML value's end, once the held bytes are unlikely to be the value's own. */
static int expected_in_xml_end(const ArgumentReader *reader) {
    static const char *const ends[] = {XML_VALUE_END "\n<", XML_VALUE_END "\n" XML_OPENING "=",
                                       XML_VALUE_END "\n</function>"};
    JsonMatch closed = reader->match;
    const TextView held = {(const char *)reader->held, reader->held_count};
    if ((held.length < strlen("\n</") && would_accept(reader, '<')) || !match_push(&closed, '"')) {
        return -1;
    }
    const int json = match_expected_byte(&closed);
    const char *end = ends[json == ',' ? 1 : json == '}' ? 2 : 0];
    return held.length < strlen(end) && agree_so_far(held, end) ? end[held.length] : -1;
}

int arguments_expected_byte(const ArgumentReader *reader) {
    if (*reader->expected != '\0') {
        return (uint8_t)*reader->expected;
    }
    if (arguments_are_in_value(reader)) {
        return reader->raw_kind == XML_VALUE && reader->held_count > 0 ? expected_in_xml_end(reader)
                                                                       : -1;
    }
    JsonMatch match = reader->match;
    const bool starts_key = match.phase == MATCH_KEY || match_expected_byte(&match) == '"';
    /* Gemma's keys have no quotes. */
    if (reader->syntax == ARGUMENTS_GEMMA && match.phase != MATCH_STRING && starts_key &&
        !match_push(&match, '"')) {
        return -1;
    }
    const int byte = match_expected_byte(&match);
    switch (reader->mode) {
    case IN_RAW:
        return byte == '"' ? *raw_kinds[reader->raw_kind].closing : byte;
    case IN_TAG:
        return byte < 0 ? -1 : byte == '}' ? '/' : 'p';
    default:
        return reader->mode == IN_JSON ? byte : -1;
    }
}
