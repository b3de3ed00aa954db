#include "base/json.h"

#include "base/impostor.h"
#include "base/json_respell.h"
#include "base/size.h"
#include "base/text_reader.h"

#include <errno.h>
#include <inttypes.h>
#include <locale.h>
#include <math.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <yajl/yajl_parse.h>

/* YAJL scans a string again for each piece that it spans, so a huge one would take hours. */
#define MAX_STRING_BYTES (4 * MIB)
#define MAX_NUMBER_BYTES 400
#define YAJL_BLOCKS 16

typedef struct OpenContainer {
    Value self;
    size_t key_length;
    size_t first_child; /* an index into `children` */
    int tag;
} OpenContainer;

typedef struct Parser {
    const char *name;
    Arena *tree;
    Arena visited; /* holds one child of a claimed container at a time */
    const JsonVisitor *visitor;
    Buffer children;
    OpenContainer stack[JSON_MAX_DEPTH];
    const char *keys[JSON_MAX_DEPTH];
    size_t depth;
    size_t claimed_depth; /* of the children being visited, or 0 */
    const char *key;
    size_t key_length;
    uint64_t events;
    snug_status status;
    snug_error *error;
    /* YAJL never checks an allocation, so a refused one jumps out, and we free what it held. */
    jmp_buf out_of_memory;
    void *yajl_blocks[YAJL_BLOCKS];
    uint8_t piece[JSON_PAIR_BYTES + TEXT_PIECE_BYTES];
} Parser;

static void **find_block(Parser *state, const void *block) {
    for (size_t i = 0; i < YAJL_BLOCKS; i++) {
        if (state->yajl_blocks[i] == block) {
            return &state->yajl_blocks[i];
        }
    }
    longjmp(state->out_of_memory, 1);
}

static void *resize_block(void *user, void *block, size_t bytes) {
    Parser *state = user;
    void **entry = find_block(state, block);
    void *resized = ledger_resize(state->tree->ledger, block, bytes);
    if (resized == NULL) {
        longjmp(state->out_of_memory, 1);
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

static int stop_for_memory(Parser *state) {
    state->status = FAIL_MEMORY(state->tree->ledger, state->name, state->error);
    return 0;
}

static Arena *current_arena(Parser *state) {
    return state->claimed_depth != 0 ? &state->visited : state->tree;
}

static int add_value(Parser *state, Value item) {
    item.key = state->key;
    state->key = NULL;
    state->events++;
    if (state->claimed_depth == 0 || state->depth != state->claimed_depth) {
        return buffer_append(&state->children, &item, sizeof item) || stop_for_memory(state);
    }
    state->status = state->visitor->visit(state->visitor->user, state->stack[state->depth - 1].tag,
                                          &item, item.key ? state->key_length : 0, state->error);
    arena_recycle(&state->visited);
    return state->status == SNUG_OK;
}

static int on_null(void *user) {
    return add_value(user, (Value){.kind = VALUE_NULL});
}

static int on_boolean(void *user, int truth) {
    return add_value(user, (Value){.kind = VALUE_BOOL, .boolean = truth != 0});
}

static int on_number(void *user, const char *text, size_t length) {
    Parser *state = user;
    char digits[MAX_NUMBER_BYTES + 1];
    if (length > MAX_NUMBER_BYTES) {
        state->status = FAIL(state->error, SNUG_BAD_MODEL, "%s has a number of over %d digits",
                             state->name, MAX_NUMBER_BYTES);
        return 0;
    }
    if (memchr(text, 'E', length) != NULL) {
        return add_value(state, (Value){.kind = VALUE_REAL, .real = NAN});
    }
    memcpy(digits, text, length);
    digits[length] = '\0';
    char *end;
    errno = 0;
    const long long integer = strtoll(digits, &end, 10);
    if (*end == '\0' && errno == 0) {
        return add_value(state, (Value){.kind = VALUE_INTEGER, .integer = integer});
    }
    /* The host program's locale may use a decimal comma. */
    const locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    if (plain == (locale_t)0) {
        return stop_for_memory(state);
    }
    const double real = strtod_l(digits, NULL, plain);
    freelocale(plain);
    return add_value(state, (Value){.kind = VALUE_REAL, .real = real});
}

static int on_string(void *user, const unsigned char *text, size_t length) {
    const char *copy = arena_copy_text(current_arena(user), (const char *)text, length);
    if (copy == NULL) {
        return stop_for_memory(user);
    }
    return add_value(user,
                     (Value){.kind = VALUE_STRING, .count = (uint32_t)length, .string = copy});
}

static int on_key(void *user, const unsigned char *text, size_t length) {
    Parser *state = user;
    state->key = arena_copy_text(current_arena(state), (const char *)text, length);
    state->key_length = length;
    state->events++;
    return state->key != NULL || stop_for_memory(state);
}

static int open_value(Parser *state, ValueKind kind) {
    if (state->depth == JSON_MAX_DEPTH) {
        state->status = FAIL(state->error, SNUG_BAD_MODEL, "%s nests deeper than %d levels",
                             state->name, JSON_MAX_DEPTH);
        return 0;
    }
    OpenContainer *opened = &state->stack[state->depth];
    *opened = (OpenContainer){.self = {.key = state->key, .kind = kind},
                              .key_length = state->key_length,
                              .first_child = state->children.size / sizeof(Value)};
    if (state->depth > 0) {
        state->keys[state->depth - 1] = state->key;
    }
    if (state->visitor != NULL && state->claimed_depth == 0) {
        opened->tag = state->visitor->claim(state->visitor->user, state->keys, state->depth);
        state->claimed_depth = opened->tag != 0 ? state->depth + 1 : 0;
    }
    state->depth++;
    state->key = NULL;
    return 1;
}

static int on_object(void *user) {
    return open_value(user, VALUE_OBJECT);
}

static int on_array(void *user) {
    return open_value(user, VALUE_ARRAY);
}

static int on_close(void *user) {
    Parser *state = user;
    OpenContainer *closed = &state->stack[--state->depth];
    if (closed->tag != 0) {
        state->claimed_depth = 0;
    }
    const size_t kept_bytes = closed->first_child * sizeof(Value);
    const size_t bytes = state->children.size - kept_bytes;
    if (bytes > 0) {
        Value *items = arena_alloc(current_arena(state), bytes);
        if (items == NULL) {
            return stop_for_memory(state);
        }
        closed->self.items = memcpy(items, (uint8_t *)state->children.data + kept_bytes, bytes);
        closed->self.count = (uint32_t)(bytes / sizeof(Value));
    }
    state->children.size = kept_bytes;
    state->key = closed->self.key;
    state->key_length = closed->key_length;
    return add_value(state, closed->self);
}

static snug_status explain_syntax(Parser *state, yajl_handle handle, uint64_t offset) {
    if (state->status != SNUG_OK) {
        return state->status;
    }
    char *reason = (char *)yajl_get_error(handle, 0, NULL, 0);
    reason[strcspn(reason, ".\n")] = '\0';
    return FAIL(state->error, SNUG_BAD_MODEL,
                "%s is not valid JSON near byte %" PRIu64 " (%s). Mend it, or download it again",
                state->name, offset, reason);
}

static snug_status feed(Parser *state, TextReader *reader) {
    static const yajl_callbacks callbacks = {.yajl_null = on_null,
                                             .yajl_boolean = on_boolean,
                                             .yajl_number = on_number,
                                             .yajl_string = on_string,
                                             .yajl_start_map = on_object,
                                             .yajl_map_key = on_key,
                                             .yajl_end_map = on_close,
                                             .yajl_start_array = on_array,
                                             .yajl_end_array = on_close};
    yajl_alloc_funcs allocator = {allocate_block, resize_block, free_block, state};
    yajl_handle handle = yajl_alloc(&callbacks, &allocator, state);
    JsonRespelling respelling = {0};
    uint64_t offset = 0;
    uint64_t bytes_without_event = 0;
    for (size_t waiting = 0, added = 1; added > 0;) {
        const snug_status status =
            text_reader_next(reader, state->piece + waiting, &added, state->error);
        if (reader->bad_byte.text[0] != '\0') {
            return FAIL(state->error, status,
                        "%s is not valid JSON near byte %" PRIu64 ", where it is not UTF-8: %s",
                        state->name, offset + waiting, reader->bad_byte.text);
        }
        TRY(status);
        waiting += added;
        const size_t length = json_respell(&respelling, state->piece, waiting, added == 0);
        const uint64_t events = state->events;
        if (yajl_parse(handle, state->piece, length) != yajl_status_ok) {
            return explain_syntax(state, handle, offset + yajl_get_bytes_consumed(handle));
        }
        offset += length;
        waiting -= length;
        memmove(state->piece, state->piece + length, waiting);
        bytes_without_event = state->events == events ? bytes_without_event + length : 0;
        if (bytes_without_event > MAX_STRING_BYTES) {
            return FAIL(state->error, SNUG_BAD_MODEL, "%s has a string or a gap of over %s",
                        state->name, size_format(MAX_STRING_BYTES).text);
        }
    }
    return yajl_complete_parse(handle) == yajl_status_ok ? SNUG_OK
                                                         : explain_syntax(state, handle, offset);
}

static snug_status parse(Parser *state, TextReader *reader, const Value **root) {
    if (setjmp(state->out_of_memory) != 0) {
        return FAIL_MEMORY(state->tree->ledger, state->name, state->error);
    }
    TRY(feed(state, reader));
    Value *top = arena_alloc(state->tree, sizeof *top);
    if (top == NULL) {
        return FAIL_MEMORY(state->tree->ledger, state->name, state->error);
    }
    *root = memcpy(top, state->children.data, sizeof *top);
    return SNUG_OK;
}

snug_status json_read(Arena *arena, File *file, uint64_t offset, uint64_t bytes,
                      const JsonVisitor *visitor, const Value **root, snug_error *error) {
    *root = NULL;
    if (bytes > JSON_MAX_BYTES) {
        return FAIL(error, SNUG_BAD_MODEL, "%s holds %s of JSON; the limit is %s", file->path,
                    size_format(bytes).text, size_format(JSON_MAX_BYTES).text);
    }
    TextReader reader;
    TRY(text_reader_open(&reader, file, offset, bytes, error));
    Parser *state = ledger_alloc(arena->ledger, sizeof *state);
    if (state == NULL) {
        return FAIL_MEMORY(arena->ledger, file->path, error);
    }
    state->name = file->path;
    state->tree = arena;
    state->visited.ledger = state->children.ledger = arena->ledger;
    state->visitor = visitor;
    state->error = error;
    const snug_status status = parse(state, &reader, root);
    for (size_t i = 0; i < YAJL_BLOCKS; i++) {
        ledger_free(state->yajl_blocks[i]);
    }
    arena_release(&state->visited);
    buffer_release(&state->children);
    ledger_free(state);
    return status;
}

snug_status json_read_named(Arena *arena, Folder *folder, const char *name,
                            const JsonVisitor *visitor, const Value **root, snug_error *error) {
    *root = NULL;
    File *file;
    TRY(folder->open(folder, name, &file, error));
    if (file == NULL) {
        return SNUG_OK;
    }
    snug_status status = impostor_check(file, error);
    if (status == SNUG_OK) {
        status = json_read(arena, file, 0, file->size, visitor, root, error);
    }
    if (status == SNUG_OK && (*root)->kind != VALUE_OBJECT) {
        status = FAIL(error, SNUG_BAD_MODEL, "%s does not hold a JSON object. Download it again",
                      file->path);
    }
    file_close(file);
    return status;
}

typedef struct TextFile {
    File base;
    const char *text;
} TextFile;

static snug_status read_text(File *file, uint64_t offset, void *out, size_t bytes,
                             snug_error *error) {
    (void)error;
    memcpy(out, ((TextFile *)file)->text + offset, bytes);
    return SNUG_OK;
}

snug_status json_parse(Arena *arena, const char *name, const char *text, size_t length,
                       const Value **root, snug_error *error) {
    TextFile source = {{.path = name, .size = length, .descriptor = -1, .read = read_text}, text};
    return json_read(arena, &source.base, 0, length, NULL, root, error);
}
