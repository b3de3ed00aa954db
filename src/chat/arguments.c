#include "chat/arguments.h"

#include "base/json.h"
#include "base/size.h"

#include <string.h>

#define MOST_UNFINISHED_BYTES 5 /* of an escape or a word, such as \u00e */
#define MOST_CLOSING_BYTES (sizeof "\":null" + JSON_MAX_DEPTH)

/* Leaves `object` NULL if the text is none. False if memory runs out. */
static bool parse_object(Arena *arena, TextView text, const Value **object) {
    const Value *root;
    const snug_status status = json_parse(arena, "arguments", text.data, text.length, &root, NULL);
    *object = status == SNUG_OK && root->kind == VALUE_OBJECT ? root : NULL;
    return status != SNUG_NO_FIT;
}

/* Writes what ends the open string, then `missing`, then what ends each open container. Returns
 * where that ends, or NULL if no container is open. */
static char *write_closing(TextView text, const char *missing, char *out) {
    char closers[JSON_MAX_DEPTH];
    size_t depth = 0;
    bool in_string = false;
    for (size_t at = 0; at < text.length; at++) {
        const char next = text.data[at];
        if (next == '"') {
            in_string = !in_string;
        } else if (in_string) {
            at += next == '\\';
        } else if (next == '{' || next == '[') {
            if (depth == JSON_MAX_DEPTH) {
                return NULL;
            }
            closers[depth++] = next == '{' ? '}' : ']';
        } else if ((next == '}' || next == ']') && depth > 0) {
            depth--;
        }
    }
    if (depth == 0) {
        return NULL;
    }
    out = stpcpy(stpcpy(out, in_string ? "\"" : ""), missing);
    while (depth > 0) {
        *out++ = closers[--depth];
    }
    return out;
}

/* The parser judges each way of ending the text, from those that drop the least of it. */
static bool close_object(Arena *arena, TextView text, const Value **object) {
    static const char *const missing[] = {"", "null", ":null"};
    char *copy = ledger_alloc(arena->ledger, text.length + MOST_CLOSING_BYTES);
    bool fits = copy != NULL;
    const size_t ways = (size_min(text.length, MOST_UNFINISHED_BYTES) + 1) * COUNT_OF(missing);
    for (size_t way = 0; fits && *object == NULL && way < ways; way++) {
        const TextView kept = text_slice(text, 0, text.length - way / COUNT_OF(missing));
        const char *end = write_closing(kept, missing[way % COUNT_OF(missing)],
                                        mempcpy(copy, kept.data, kept.length));
        if (end == NULL) {
            break;
        }
        const TextView closed = {copy, (size_t)(end - copy)};
        Arena trial = {.ledger = arena->ledger};
        fits = parse_object(&trial, closed, object);
        arena_release(&trial);
        fits = fits && (*object == NULL || parse_object(arena, closed, object));
    }
    ledger_free(copy);
    return fits;
}

static const Value *wrap(Arena *arena, const Value *given) {
    Value *made = arena_alloc(arena, 2 * sizeof *made);
    if (made != NULL) {
        made[0] = (Value){.kind = VALUE_OBJECT, .count = 1, .items = &made[1]};
        made[1] = *given;
        made[1].key = "arguments";
    }
    return made;
}

const Value *arguments_read(Arena *arena, const Value *given, bool *is_mended) {
    static const Value empty = {.kind = VALUE_OBJECT};
    const TextView text = value_text(given);
    const Value *object = NULL;
    *is_mended = false;
    if (given == NULL || value_is_string(given, "")) {
        return &empty;
    }
    if (given->kind == VALUE_OBJECT) {
        return given;
    }
    if (!parse_object(arena, text, &object) || object != NULL) {
        return object;
    }
    *is_mended = true;
    if (given->kind == VALUE_STRING &&
        (strspn(text.data, " \n\r\t") == text.length || value_is_string(given, "null"))) {
        return &empty;
    }
    if (!close_object(arena, text, &object) || object != NULL) {
        return object;
    }
    return wrap(arena, given);
}
