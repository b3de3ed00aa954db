#include "base/json.h"

#include "base/json_parser.h"
#include "base/size.h"
#include "base/whole_file.h"

#include <errno.h>
#include <inttypes.h>
#include <locale.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

/* The parser rescans a string for each chunk that it spans, so a huge string would take hours. */
#define MAX_STRING_BYTES (4 * MIB)
#define MAX_NUMBER_BYTES 400

typedef struct OpenContainer {
    Value self;
    size_t key_length;
    size_t first_child; /* an index into TreeBuilder.children */
} OpenContainer;

typedef struct TreeBuilder {
    const char *name;
    bool is_file;
    Arena *tree;
    Arena visited; /* holds one child at a time of a container that `visitor` claimed */
    const JsonVisitor *visitor;
    Buffer children; /* the finished Values of all open containers, outermost first */
    OpenContainer stack[JSON_MAX_DEPTH];
    const char *keys[JSON_MAX_DEPTH];
    size_t depth;
    size_t claimed_depth; /* the depth of the children that go to the visitor, or 0 */
    int claimed_tag;
    const char *key; /* the key of the next value, or NULL outside an object */
    size_t key_length;
    uint64_t events; /* how many keys and values have ended */
    snug_status status;
    snug_error *error;
    uint8_t chunk[JSON_PAIR_BYTES + TEXT_CHUNK_BYTES];
} TreeBuilder;

static snug_status out_of_memory(const TreeBuilder *builder) {
    return FAIL_MEMORY(builder->tree->ledger, builder->name, builder->error);
}

static Arena *current_arena(TreeBuilder *builder) {
    return builder->claimed_depth != 0 ? &builder->visited : builder->tree;
}

static snug_status add_value(TreeBuilder *builder, Value item) {
    item.key = builder->key;
    builder->key = NULL;
    builder->events++;
    if (builder->claimed_depth == 0 || builder->depth != builder->claimed_depth) {
        return buffer_append(&builder->children, &item, sizeof item) ? SNUG_OK
                                                                     : out_of_memory(builder);
    }
    const JsonVisitor *visitor = builder->visitor;
    const snug_status status = visitor->visit(visitor->user, builder->claimed_tag, &item,
                                              item.key ? builder->key_length : 0, builder->error);
    arena_recycle(&builder->visited);
    return status;
}

static snug_status add_number(TreeBuilder *builder, const char *text, size_t length) {
    char digits[MAX_NUMBER_BYTES + 1];
    if (length > MAX_NUMBER_BYTES) {
        return FAIL(builder->error, SNUG_BAD_MODEL, "%s has a number of over %d digits",
                    builder->name, MAX_NUMBER_BYTES);
    }
    /* After json_respell, only the number that stands for NaN has a capital E. */
    if (memchr(text, 'E', length) != NULL) {
        return add_value(builder, (Value){.kind = VALUE_REAL, .real = NAN});
    }
    memcpy(digits, text, length);
    digits[length] = '\0';
    char *end;
    errno = 0;
    const long long integer = strtoll(digits, &end, 10);
    if (*end == '\0' && errno == 0) {
        return add_value(builder, (Value){.kind = VALUE_INTEGER, .integer = integer});
    }
    /* The host program's locale may use a decimal comma. */
    const locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    if (plain == (locale_t)0) {
        return out_of_memory(builder);
    }
    const double real = strtod_l(digits, NULL, plain);
    freelocale(plain);
    return add_value(builder, (Value){.kind = VALUE_REAL, .real = real});
}

static snug_status add_text(TreeBuilder *builder, TextView text, bool is_key) {
    const char *copy = arena_copy_text(current_arena(builder), text.data, text.length);
    if (copy == NULL) {
        return out_of_memory(builder);
    }
    if (!is_key) {
        const Value item = {.kind = VALUE_STRING, .count = (uint32_t)text.length, .string = copy};
        return add_value(builder, item);
    }
    builder->key = copy;
    builder->key_length = text.length;
    builder->events++;
    return SNUG_OK;
}

static snug_status open_container(TreeBuilder *builder, ValueKind kind) {
    if (builder->depth == JSON_MAX_DEPTH) {
        return FAIL(builder->error, SNUG_BAD_MODEL, "%s nests deeper than %d levels", builder->name,
                    JSON_MAX_DEPTH);
    }
    OpenContainer *opened = &builder->stack[builder->depth];
    *opened = (OpenContainer){.self = {.key = builder->key, .kind = kind},
                              .key_length = builder->key_length,
                              .first_child = builder->children.size / sizeof(Value)};
    if (builder->depth > 0) {
        builder->keys[builder->depth - 1] = builder->key;
    }
    if (builder->visitor != NULL && builder->claimed_depth == 0) {
        builder->claimed_tag =
            builder->visitor->claim(builder->visitor->user, builder->keys, builder->depth);
        builder->claimed_depth = builder->claimed_tag != 0 ? builder->depth + 1 : 0;
    }
    builder->depth++;
    builder->key = NULL;
    return SNUG_OK;
}

static snug_status close_container(TreeBuilder *builder) {
    OpenContainer *closed = &builder->stack[--builder->depth];
    if (builder->claimed_depth == builder->depth + 1) {
        builder->claimed_depth = 0;
    }
    const size_t kept_bytes = closed->first_child * sizeof(Value);
    const size_t bytes = builder->children.size - kept_bytes;
    if (bytes > 0) {
        Value *items = arena_alloc(current_arena(builder), bytes);
        if (items == NULL) {
            return out_of_memory(builder);
        }
        closed->self.items = memcpy(items, (uint8_t *)builder->children.data + kept_bytes, bytes);
        closed->self.count = (uint32_t)(bytes / sizeof(Value));
    }
    builder->children.size = kept_bytes;
    builder->key = closed->self.key;
    builder->key_length = closed->key_length;
    return add_value(builder, closed->self);
}

static snug_status add_token(TreeBuilder *builder, JsonToken token, TextView text) {
    switch (token) {
    case JSON_NULL:
        return add_value(builder, (Value){.kind = VALUE_NULL});
    case JSON_FALSE:
    case JSON_TRUE:
        return add_value(builder, (Value){.kind = VALUE_BOOL, .boolean = token == JSON_TRUE});
    case JSON_NUMBER:
        return add_number(builder, text.data, text.length);
    case JSON_STRING:
    case JSON_KEY:
        return add_text(builder, text, token == JSON_KEY);
    case JSON_OBJECT_START:
    case JSON_ARRAY_START:
        return open_container(builder, token == JSON_OBJECT_START ? VALUE_OBJECT : VALUE_ARRAY);
    default:
        return close_container(builder);
    }
}

static bool on_token(void *user, JsonToken token, TextView text) {
    TreeBuilder *builder = user;
    builder->status = add_token(builder, token, text);
    return builder->status == SNUG_OK;
}

/* `offset` is where `bytes` start in the document. Empty `bytes` end the document. */
static snug_status feed(TreeBuilder *builder, JsonParser *parser, TextView bytes, uint64_t offset) {
    const JsonOutcome outcome = json_parser_feed(parser, bytes);
    if (outcome != JSON_INVALID) {
        return outcome == JSON_NO_MEMORY ? out_of_memory(builder) : builder->status;
    }
    size_t into_bytes;
    const char *reason = json_parser_explain(parser, &into_bytes);
    error_set(builder->error, SNUG_BAD_MODEL, "%s is not valid JSON near byte %" PRIu64 " (%s)%s",
              builder->name, offset + size_min(into_bytes, bytes.length), reason,
              builder->is_file ? ". Mend it, or download it again" : "");
    return builder->is_file ? error_mark_damaged(builder->error) : SNUG_BAD_MODEL;
}

static snug_status parse(TreeBuilder *builder, JsonParser *parser, TextReader *reader,
                         const Value **root) {
    JsonRespelling respelling = {0};
    uint64_t offset = 0;
    uint64_t bytes_without_event = 0;
    for (size_t waiting = 0, added = 1; added > 0;) {
        const snug_status status =
            text_reader_next(reader, builder->chunk + waiting, &added, builder->error);
        if (reader->bad_byte.text[0] != '\0') {
            return FAIL(builder->error, SNUG_BAD_MODEL,
                        "%s is not valid JSON near byte %" PRIu64 ", where it is not UTF-8: %s",
                        builder->name, offset + waiting, reader->bad_byte.text);
        }
        TRY(status);
        waiting += added;
        const size_t length = json_respell(&respelling, builder->chunk, waiting, added == 0);
        const uint64_t events = builder->events;
        if (length > 0) {
            TRY(feed(builder, parser, (TextView){(char *)builder->chunk, length}, offset));
        }
        offset += length;
        waiting -= length;
        memmove(builder->chunk, builder->chunk + length, waiting);
        bytes_without_event = builder->events == events ? bytes_without_event + length : 0;
        if (bytes_without_event > MAX_STRING_BYTES) {
            return FAIL(builder->error, SNUG_BAD_MODEL, "%s has a string or a gap of over %s",
                        builder->name, size_format(MAX_STRING_BYTES).text);
        }
    }
    TRY(feed(builder, parser, TEXT_LITERAL(""), offset));
    Value *top = arena_alloc(builder->tree, sizeof *top);
    if (top == NULL) {
        return out_of_memory(builder);
    }
    *root = memcpy(top, builder->children.data, sizeof *top);
    return SNUG_OK;
}

static snug_status read_document(Arena *arena, File *file, uint64_t offset, uint64_t bytes,
                                 const JsonVisitor *visitor, bool is_file, const Value **root,
                                 snug_error *error) {
    *root = NULL;
    if (bytes > JSON_MAX_BYTES) {
        return FAIL(error, SNUG_BAD_MODEL, "%s holds %s of JSON; the limit is %s", file->path,
                    size_format(bytes).text, size_format(JSON_MAX_BYTES).text);
    }
    TextReader reader;
    TRY(text_reader_open(&reader, file, offset, bytes, error));
    TreeBuilder *builder = ledger_alloc(arena->ledger, sizeof *builder);
    JsonParser *parser = builder ? json_parser_create(arena->ledger, on_token, builder) : NULL;
    if (parser == NULL) {
        ledger_free(builder);
        return FAIL_MEMORY(arena->ledger, file->path, error);
    }
    builder->name = file->path;
    builder->is_file = is_file;
    builder->tree = arena;
    builder->visited.ledger = builder->children.ledger = arena->ledger;
    builder->visitor = visitor;
    builder->error = error;
    const snug_status status = parse(builder, parser, &reader, root);
    json_parser_free(parser);
    arena_release(&builder->visited);
    buffer_release(&builder->children);
    ledger_free(builder);
    return status;
}

snug_status json_read(Arena *arena, File *file, uint64_t offset, uint64_t bytes,
                      const JsonVisitor *visitor, const Value **root, snug_error *error) {
    return read_document(arena, file, offset, bytes, visitor, true, root, error);
}

snug_status json_read_named(Arena *arena, Folder *folder, const char *name,
                            const JsonVisitor *visitor, const Value **root, snug_error *error) {
    *root = NULL;
    File *file;
    TRY(folder->open(folder, name, &file, error));
    if (file == NULL) {
        return SNUG_OK;
    }
    snug_status status = file_check_not_placeholder(file, error);
    if (status == SNUG_OK) {
        status = json_read(arena, file, 0, file->size, visitor, root, error);
    }
    if (status == SNUG_OK && (*root)->kind != VALUE_OBJECT) {
        status =
            FAIL_CORRUPT(error, "%s does not hold a JSON object. Download it again", file->path);
    }
    file_close(file);
    return status;
}

snug_status json_parse(Arena *arena, const char *name, const char *text, size_t length,
                       const Value **root, snug_error *error) {
    MemoryFile file = memory_file(name, (TextView){text, length});
    return read_document(arena, &file.base, 0, length, NULL, false, root, error);
}
