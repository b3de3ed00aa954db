#include "format/gguf/gguf.h"

#include <inttypes.h>
#include <stdlib.h>

#define MAX_PAIRS 65536
#define MAX_KEY_BYTES 65535
#define MAX_ITEMS (1 << 24)
/* The limit on strings and nested arrays in all long arrays together, since skipping each takes a
 * step. The largest vocabulary that can be loaded fits, with its merges. */
#define MAX_VARIABLE_ITEMS (1 << 22)
#define MAX_DEPTH 8
#define MAX_HELD_BYTES (16 * MIB)
/* An array with more items stays in the file, unless Parser.holds_any_length is set. */
#define MAX_HELD_ITEMS 1024
/* A metadata string longer than this, such as an embedded tokenizer.json, reads as null. */
#define MAX_HELD_STRING MIB

struct GgufStoredArray {
    File *file;
    uint64_t offset, bytes;
    GgufType type;
};

typedef struct Parser {
    Cursor *cursor;
    Arena *arena;
    uint64_t held, variable_items;
    bool holds_any_length; /* the current array stays in memory, however long it is */
} Parser;

/* The size of a value of each type, or 0 for strings and arrays. */
static const uint8_t type_bytes[GGUF_TYPE_COUNT] = {
    [GGUF_U8] = 1,  [GGUF_I8] = 1,   [GGUF_U16] = 2, [GGUF_I16] = 2, [GGUF_U32] = 4, [GGUF_I32] = 4,
    [GGUF_F32] = 4, [GGUF_BOOL] = 1, [GGUF_U64] = 8, [GGUF_I64] = 8, [GGUF_F64] = 8};

static void *allocate(Parser *parser, uint64_t bytes) {
    Cursor *cursor = parser->cursor;
    parser->held += bytes;
    if (parser->held > MAX_HELD_BYTES) {
        cursor_reject(cursor, "its settings take more than the limit of %s",
                      size_format(MAX_HELD_BYTES).text);
    }
    if (cursor->status != SNUG_OK) {
        return NULL;
    }
    void *memory = arena_alloc(parser->arena, bytes);
    if (!memory) {
        cursor->status = FAIL_MEMORY(parser->arena->ledger, "GGUF metadata", cursor->error);
    }
    return memory;
}

static GgufType read_type(Cursor *cursor) {
    const uint64_t type = cursor_integer(cursor, 4);
    if (type >= GGUF_TYPE_COUNT) {
        cursor_reject(cursor, "a setting has the unknown type %" PRIu64, type);
        return GGUF_U8;
    }
    return (GgufType)type;
}

static uint32_t read_count(Cursor *cursor, uint64_t limit, const char *what) {
    const uint64_t count = cursor_integer(cursor, 8);
    if (count > limit) {
        cursor_reject(cursor, "it claims %" PRIu64 " %s, and the limit is %" PRIu64, count, what,
                      limit);
        return 0;
    }
    return (uint32_t)count;
}

static uint32_t read_array_start(Cursor *cursor, unsigned depth, GgufType *type) {
    if (depth == MAX_DEPTH) {
        cursor_reject(cursor, "its arrays are nested more than %d deep", MAX_DEPTH);
    }
    *type = read_type(cursor);
    return read_count(cursor, MAX_ITEMS, "items in an array");
}

static void skip_items(Parser *parser, GgufType type, uint32_t count, unsigned depth) {
    Cursor *cursor = parser->cursor;
    parser->variable_items += type_bytes[type] == 0 ? count : 0;
    if (parser->variable_items > MAX_VARIABLE_ITEMS) {
        cursor_reject(cursor, "its arrays claim %" PRIu64 " strings or arrays, and the limit is %d",
                      parser->variable_items, MAX_VARIABLE_ITEMS);
    }
    cursor_skip(cursor, (uint64_t)count * type_bytes[type]);
    for (uint32_t i = 0; type_bytes[type] == 0 && i < count && cursor->status == SNUG_OK; i++) {
        if (type == GGUF_STRING) {
            cursor_skip(cursor, cursor_integer(cursor, 8));
        } else {
            GgufType inner;
            const uint32_t inner_count = read_array_start(cursor, depth, &inner);
            skip_items(parser, inner, inner_count, depth + 1);
        }
    }
}

static Value read_number(Cursor *cursor, GgufType type) {
    const union {
        uint64_t u64;
        int64_t i64;
        int32_t i32;
        int16_t i16;
        int8_t i8;
        float f32;
        double f64;
    } bits = {cursor_integer(cursor, type_bytes[type])};
    switch (type) {
    case GGUF_BOOL:
        return (Value){.kind = VALUE_BOOL, .boolean = bits.u64 != 0};
    case GGUF_F32:
        return (Value){.kind = VALUE_REAL, .real = bits.f32};
    case GGUF_F64:
        return (Value){.kind = VALUE_REAL, .real = bits.f64};
    case GGUF_I8:
        return (Value){.kind = VALUE_INTEGER, .integer = (int64_t)bits.i8};
    case GGUF_I16:
        return (Value){.kind = VALUE_INTEGER, .integer = bits.i16};
    case GGUF_I32:
        return (Value){.kind = VALUE_INTEGER, .integer = bits.i32};
    default:
        return type == GGUF_U64 && bits.i64 < 0
                   ? (Value){.kind = VALUE_REAL, .real = (double)bits.u64}
                   : (Value){.kind = VALUE_INTEGER, .integer = bits.i64};
    }
}

static Value read_text(Parser *parser, uint64_t length) {
    char *text = length <= MAX_HELD_STRING ? allocate(parser, length + 1) : NULL;
    if (!text) {
        cursor_skip(parser->cursor, length);
        return (Value){.kind = VALUE_NULL};
    }
    cursor_read(parser->cursor, text, length);
    return (Value){.kind = VALUE_STRING, .count = (uint32_t)length, .string = text};
}

static Value read_value(Parser *parser, GgufType type, unsigned depth) {
    Cursor *cursor = parser->cursor;
    if (type == GGUF_STRING) {
        return read_text(parser, cursor_integer(cursor, 8));
    }
    if (type != GGUF_ARRAY) {
        return read_number(cursor, type);
    }
    const uint32_t count = read_array_start(cursor, depth, &type);
    if (count > MAX_HELD_ITEMS && !parser->holds_any_length) {
        const uint64_t start = cursor->position;
        skip_items(parser, type, count, depth + 1);
        struct GgufStoredArray *stored = allocate(parser, sizeof *stored);
        if (stored) {
            *stored = (struct GgufStoredArray){cursor->file, start, cursor->position - start, type};
        }
        return (Value){.kind = VALUE_STORED_ARRAY, .count = count, .stored = stored};
    }
    Value *items = allocate(parser, count * sizeof *items);
    for (uint32_t i = 0; items && i < count && cursor->status == SNUG_OK; i++) {
        items[i] = read_value(parser, type, depth + 1);
    }
    return (Value){.kind = VALUE_ARRAY, .count = count, .items = items};
}

static snug_status read_version(Cursor *cursor) {
    const uint32_t version = (uint32_t)cursor_integer(cursor, 4);
    const uint32_t swapped = __builtin_bswap32(version);
    if (cursor->status != SNUG_OK || version == 2 || version == 3) {
        return cursor->status;
    }
    if (swapped >= 1 && swapped <= 3) {
        return FAIL(cursor->error, SNUG_BAD_MODEL,
                    "%s is a big-endian GGUF; download the little-endian file, or make it with "
                    "`gguf-convert-endian FILE little`",
                    cursor->file->path);
    }
    if (version == 0 || version > UINT16_MAX) {
        return cursor_reject(cursor, "it claims to be GGUF version %u", version);
    }
    return FAIL(cursor->error, SNUG_BAD_MODEL,
                "%s is GGUF version %u, and only versions 2 and 3 can be read; download another "
                "build of the model",
                cursor->file->path, version);
}

static void reject_duplicates(Parser *parser, const Value *pairs, uint32_t count) {
    const char **keys = allocate(parser, count * sizeof *keys);
    if (!keys) {
        return;
    }
    for (uint32_t i = 0; i < count; i++) {
        keys[i] = pairs[i].key;
    }
    qsort(keys, count, sizeof *keys, compare_names);
    for (uint32_t i = 1; i < count; i++) {
        if (strcmp(keys[i - 1], keys[i]) == 0) {
            cursor_reject(parser->cursor, "it has a duplicate of the setting %s", keys[i]);
        }
    }
}

snug_status gguf_metadata_read(Arena *arena, Cursor *cursor, GgufMetadata *metadata) {
    cursor_read(cursor, metadata->magic, sizeof metadata->magic - 1);
    TRY(read_version(cursor));
    Parser parser = {.cursor = cursor, .arena = arena};
    metadata->tensor_count = cursor_integer(cursor, 8);
    const uint32_t count = read_count(cursor, MAX_PAIRS, "settings");
    Value *root = allocate(&parser, (count + 1) * sizeof *root);
    uint64_t *starts = allocate(&parser, (count + 1) * sizeof *starts);
    if (!root || !starts) {
        return cursor->status;
    }
    Value *pairs = root + 1;
    for (uint32_t i = 0; i < count; i++) {
        starts[i] = cursor->position;
        const Value key = read_text(&parser, read_count(cursor, MAX_KEY_BYTES, "bytes in a key"));
        if (key.count == 0 || strlen(key.string) != key.count) {
            return cursor_reject(cursor, "the key of setting %u is empty or holds a NUL", i);
        }
        /* The sampler reads the suppressed tokens at every step, so they must stay in memory. */
        parser.holds_any_length = strcmp(key.string, SUPPRESSED_TOKENS_KEY) == 0;
        pairs[i] = read_value(&parser, read_type(cursor), 0);
        pairs[i].key = key.string;
    }
    starts[count] = cursor->position;
    reject_duplicates(&parser, pairs, count);
    *root = (Value){.kind = VALUE_OBJECT, .count = count, .items = pairs};
    metadata->pairs = root;
    metadata->starts = starts;
    return cursor->status;
}

/* Reads one item of a long array. A string's bytes go into `text`. A nested array reads as null. */
static snug_status read_stored_item(Cursor *cursor, GgufType type, Buffer *text, Value *item) {
    *item = (Value){.kind = VALUE_NULL};
    if (type == GGUF_ARRAY) {
        skip_items(&(Parser){.cursor = cursor}, type, 1, 1);
    } else if (type == GGUF_STRING) {
        const uint32_t length = read_count(cursor, MAX_HELD_STRING, "bytes in an array's string");
        text->size = 0;
        char *bytes = buffer_extend(text, length + 1);
        if (!bytes) {
            return FAIL_MEMORY(text->ledger, "a GGUF string", cursor->error);
        }
        cursor_read(cursor, bytes, length);
        bytes[length] = '\0';
        *item = (Value){.kind = VALUE_STRING, .count = length, .string = bytes};
    } else {
        *item = read_number(cursor, type);
    }
    return cursor->status;
}

snug_status gguf_visit_array(Ledger *ledger, const Value *array, GgufItemVisitor *visit, void *user,
                             snug_error *error) {
    if (array && array->kind == VALUE_ARRAY) {
        for (uint32_t i = 0; i < array->count; i++) {
            TRY(visit(user, i, &array->items[i], error));
        }
        return SNUG_OK;
    }
    if (!array || array->kind != VALUE_STORED_ARRAY) {
        return FAIL(error, SNUG_BAD_MODEL, "%s must be an array; download the file again",
                    array && array->key ? array->key : "a setting");
    }
    const struct GgufStoredArray *stored = array->stored;
    Buffer text = {.ledger = ledger};
    Cursor cursor = cursor_open(ledger, stored->file, stored->offset, stored->bytes, error);
    snug_status status = cursor.status;
    for (uint32_t i = 0; i < array->count && status == SNUG_OK; i++) {
        Value item;
        status = read_stored_item(&cursor, stored->type, &text, &item);
        if (status == SNUG_OK) {
            status = visit(user, i, &item, error);
        }
    }
    cursor_close(&cursor);
    buffer_release(&text);
    return status;
}
