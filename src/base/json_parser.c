#include "base/json_parser.h"

#include <setjmp.h>
#include <string.h>
#include <yajl/yajl_parse.h>

#define MAX_YAJL_BLOCKS 16
#define ESCAPE_BYTES (JSON_PAIR_BYTES / 2)

struct JsonParser {
    Ledger *ledger;
    JsonTokenHandler *handle;
    void *user;
    yajl_handle yajl;
    /* YAJL never checks an allocation, so a refused one jumps to `out_of_memory`. That may leave
     * YAJL's state broken, so its blocks are tracked here and freed without its help. */
    jmp_buf out_of_memory;
    void *blocks[MAX_YAJL_BLOCKS];
    const char *reason; /* the message for a syntax error, which lies in one of `blocks` */
};

static void **find_block(JsonParser *parser, const void *block) {
    for (size_t i = 0; i < MAX_YAJL_BLOCKS; i++) {
        if (parser->blocks[i] == block) {
            return &parser->blocks[i];
        }
    }
    longjmp(parser->out_of_memory, 1);
}

static void *resize_block(void *user, void *block, size_t bytes) {
    JsonParser *parser = user;
    void **entry = find_block(parser, block);
    void *resized = ledger_resize(parser->ledger, block, bytes);
    if (resized == NULL) {
        longjmp(parser->out_of_memory, 1);
    }
    *entry = resized;
    return resized;
}

static void *allocate_block(void *user, size_t bytes) {
    return resize_block(user, NULL, bytes);
}

static void free_block(void *user, void *block) {
    *find_block(user, block) = NULL;
    ledger_free(block);
}

static int emit(const JsonParser *parser, JsonToken token, const void *text, size_t length) {
    return parser->handle(parser->user, token, (TextView){text, length});
}

#define BARE_TOKEN(name, token)                                                                    \
    static int name(void *parser) {                                                                \
        return emit(parser, token, "", 0);                                                         \
    }
#define TEXT_TOKEN(name, token, Character)                                                         \
    static int name(void *parser, const Character *text, size_t length) {                          \
        return emit(parser, token, text, length);                                                  \
    }

BARE_TOKEN(on_null, JSON_NULL)
BARE_TOKEN(on_object_start, JSON_OBJECT_START)
BARE_TOKEN(on_object_end, JSON_OBJECT_END)
BARE_TOKEN(on_array_start, JSON_ARRAY_START)
BARE_TOKEN(on_array_end, JSON_ARRAY_END)
TEXT_TOKEN(on_number, JSON_NUMBER, char)
TEXT_TOKEN(on_string, JSON_STRING, unsigned char)
TEXT_TOKEN(on_key, JSON_KEY, unsigned char)

static int on_boolean(void *parser, int truth) {
    return emit(parser, truth ? JSON_TRUE : JSON_FALSE, "", 0);
}

static const yajl_callbacks callbacks = {.yajl_null = on_null,
                                         .yajl_boolean = on_boolean,
                                         .yajl_number = on_number,
                                         .yajl_string = on_string,
                                         .yajl_start_map = on_object_start,
                                         .yajl_map_key = on_key,
                                         .yajl_end_map = on_object_end,
                                         .yajl_start_array = on_array_start,
                                         .yajl_end_array = on_array_end};

JsonParser *json_parser_create(Ledger *ledger, JsonTokenHandler *handle, void *user) {
    JsonParser *parser = ledger_alloc(ledger, sizeof *parser);
    if (parser != NULL) {
        *parser = (JsonParser){.ledger = ledger, .handle = handle, .user = user};
    }
    return parser;
}

void json_parser_free(JsonParser *parser) {
    for (size_t i = 0; parser != NULL && i < MAX_YAJL_BLOCKS; i++) {
        ledger_free(parser->blocks[i]);
    }
    ledger_free(parser);
}

static JsonOutcome feed(JsonParser *parser, TextView bytes) {
    if (parser->yajl == NULL) {
        yajl_alloc_funcs allocator = {allocate_block, resize_block, free_block, parser};
        parser->yajl = yajl_alloc(&callbacks, &allocator, parser);
    }
    const yajl_status status =
        bytes.length > 0 ? yajl_parse(parser->yajl, (const unsigned char *)bytes.data, bytes.length)
                         : yajl_complete_parse(parser->yajl);
    if (status != yajl_status_error) {
        return status == yajl_status_ok ? JSON_PARSED : JSON_STOPPED;
    }
    char *reason = (char *)yajl_get_error(parser->yajl, 0, NULL, 0);
    reason[strcspn(reason, ".\n")] = '\0';
    parser->reason = reason;
    return JSON_INVALID;
}

JsonOutcome json_parser_feed(JsonParser *parser, TextView bytes) {
    if (setjmp(parser->out_of_memory) != 0) {
        return JSON_NO_MEMORY;
    }
    return feed(parser, bytes);
}

const char *json_parser_explain(const JsonParser *parser, size_t *offset) {
    *offset = yajl_get_bytes_consumed(parser->yajl);
    return parser->reason;
}

typedef enum Surrogate { NO_SURROGATE, HIGH_SURROGATE, LOW_SURROGATE } Surrogate;

static bool is_one_of(uint8_t byte, const char *choices) {
    return byte != '\0' && strchr(choices, byte) != NULL;
}

static Surrogate surrogate_at(const uint8_t *text, size_t left) {
    static const char digits[] = "0123456789abcdefABCDEF";
    if (left < ESCAPE_BYTES || memcmp(text, "\\u", 2) != 0 || !is_one_of(text[2], "dD") ||
        !is_one_of(text[4], digits) || !is_one_of(text[5], digits)) {
        return NO_SURROGATE;
    }
    return is_one_of(text[3], "89abAB")     ? HIGH_SURROGATE
           : is_one_of(text[3], "cdefCDEF") ? LOW_SURROGATE
                                            : NO_SURROGATE;
}

/* `text` starts at a backslash. Returns the number of bytes consumed. */
static size_t respell_escape(JsonRespelling *state, uint8_t *text, size_t left) {
    static const uint8_t replacement[ESCAPE_BYTES] = {'\\', 'u', 'F', 'F', 'F', 'D'};
    const Surrogate first = surrogate_at(text, left);
    if (first == NO_SURROGATE) {
        state->escaped = true;
        return 1;
    }
    if (first == HIGH_SURROGATE &&
        surrogate_at(text + ESCAPE_BYTES, left - ESCAPE_BYTES) == LOW_SURROGATE) {
        return JSON_PAIR_BYTES;
    }
    memcpy(text, replacement, sizeof replacement);
    return ESCAPE_BYTES;
}

static void respell_outside_strings(JsonRespelling *state, uint8_t *byte) {
    if (state->expected != NULL && *state->expected != '\0') {
        *byte = (char)*byte == *state->expected++ ? *state->replacement : '?';
        state->replacement++;
    } else if (*byte == 'N' || *byte == 'I') {
        state->expected = *byte == 'N' ? "aN" : "nfinity";
        state->replacement = *byte == 'N' ? "E0" : "e999999";
        *byte = '1';
    } else {
        state->in_string = *byte == '"';
        *byte = *byte == 'E' ? 'e' : *byte;
    }
}

size_t json_respell(JsonRespelling *state, uint8_t *chunk, size_t length, bool is_last) {
    size_t done = 0;
    while (done < length) {
        if (!state->in_string) {
            respell_outside_strings(state, &chunk[done++]);
        } else if (state->escaped || chunk[done] != '\\') {
            state->in_string = state->escaped || chunk[done] != '"';
            state->escaped = false;
            done++;
        } else if (is_last || length - done >= JSON_PAIR_BYTES) {
            done += respell_escape(state, chunk + done, length - done);
        } else {
            break;
        }
    }
    return done;
}
