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

typedef struct open_container {
    value self;
    size_t key_length;
    size_t first_child; /* an index into `children` */
    int tag;
} open_container;

typedef struct parser {
    const char *name;
    arena *tree;
    arena visited; /* holds one child of a claimed container at a time */
    const json_visitor *visitor;
    buffer children;
    open_container stack[JSON_MAX_DEPTH];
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
} parser;

static void **find_block(parser *state, const void *block) {
    for (size_t i = 0; i < YAJL_BLOCKS; i++) {
        if (state->yajl_blocks[i] == block) {
            return &state->yajl_blocks[i];
        }
    }
    longjmp(state->out_of_memory, 1);
}

static void *resize_block(void *user, void *block, size_t bytes) {
    parser *state = user;
    void **entry = find_block(state, block);
    void *resized = ledger_resize(state->tree->book, block, bytes);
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

static int stop_for_memory(parser *state) {
    state->status = FAIL_MEMORY(state->tree->book, state->name, state->error);
    return 0;
}

static arena *current_arena(parser *state) {
    return state->claimed_depth != 0 ? &state->visited : state->tree;
}

static int add_value(parser *state, value item) {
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
    return add_value(user, (value){.kind = VALUE_NULL});
}

static int on_boolean(void *user, int truth) {
    return add_value(user, (value){.kind = VALUE_BOOL, .boolean = truth != 0});
}

static int on_number(void *user, const char *text, size_t length) {
    parser *state = user;
    char digits[MAX_NUMBER_BYTES + 1];
    if (length > MAX_NUMBER_BYTES) {
        state->status = FAIL(state->error, SNUG_BAD_MODEL, "%s has a number of over %d digits",
                             state->name, MAX_NUMBER_BYTES);
        return 0;
    }
    if (memchr(text, 'E', length) != NULL) {
        return add_value(state, (value){.kind = VALUE_REAL, .real = NAN});
    }
    memcpy(digits, text, length);
    digits[length] = '\0';
    char *end;
    errno = 0;
    const long long integer = strtoll(digits, &end, 10);
    if (*end == '\0' && errno == 0) {
        return add_value(state, (value){.kind = VALUE_INTEGER, .integer = integer});
    }
    /* The host program's locale may use a decimal comma. */
    const locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    if (plain == (locale_t)0) {
        return stop_for_memory(state);
    }
    const double real = strtod_l(digits, NULL, plain);
    freelocale(plain);
    return add_value(state, (value){.kind = VALUE_REAL, .real = real});
}

static int on_string(void *user, const unsigned char *text, size_t length) {
    const char *copy = arena_copy_text(current_arena(user), (const char *)text, length);
    if (copy == NULL) {
        return stop_for_memory(user);
    }
    return add_value(user,
                     (value){.kind = VALUE_STRING, .count = (uint32_t)length, .string = copy});
}

static int on_key(void *user, const unsigned char *text, size_t length) {
    parser *state = user;
    state->key = arena_copy_text(current_arena(state), (const char *)text, length);
    state->key_length = length;
    state->events++;
    return state->key != NULL || stop_for_memory(state);
}

static int open_value(parser *state, value_kind kind) {
    if (state->depth == JSON_MAX_DEPTH) {
        state->status = FAIL(state->error, SNUG_BAD_MODEL, "%s nests deeper than %d levels",
                             state->name, JSON_MAX_DEPTH);
        return 0;
    }
    open_container *opened = &state->stack[state->depth];
    *opened = (open_container){.self = {.key = state->key, .kind = kind},
                               .key_length = state->key_length,
                               .first_child = state->children.size / sizeof(value)};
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
    parser *state = user;
    open_container *closed = &state->stack[--state->depth];
    if (closed->tag != 0) {
        state->claimed_depth = 0;
    }
    const size_t kept_bytes = closed->first_child * sizeof(value);
    const size_t bytes = state->children.size - kept_bytes;
    if (bytes > 0) {
        value *items = arena_alloc(current_arena(state), bytes);
        if (items == NULL) {
            return stop_for_memory(state);
        }
        closed->self.items = memcpy(items, (uint8_t *)state->children.data + kept_bytes, bytes);
        closed->self.count = (uint32_t)(bytes / sizeof(value));
    }
    state->children.size = kept_bytes;
    state->key = closed->self.key;
    state->key_length = closed->key_length;
    return add_value(state, closed->self);
}

static snug_status explain_syntax(parser *state, yajl_handle handle, uint64_t offset) {
    if (state->status != SNUG_OK) {
        return state->status;
    }
    char *reason = (char *)yajl_get_error(handle, 0, NULL, 0);
    reason[strcspn(reason, ".\n")] = '\0';
    return FAIL(state->error, SNUG_BAD_MODEL,
                "%s is not valid JSON near byte %" PRIu64 " (%s). Mend it, or download it again",
                state->name, offset, reason);
}

static snug_status feed(parser *state, text_reader *reader) {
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
    json_respelling respelling = {0};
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

static snug_status parse(parser *state, text_reader *reader, const value **root) {
    if (setjmp(state->out_of_memory) != 0) {
        return FAIL_MEMORY(state->tree->book, state->name, state->error);
    }
    TRY(feed(state, reader));
    value *top = arena_alloc(state->tree, sizeof *top);
    if (top == NULL) {
        return FAIL_MEMORY(state->tree->book, state->name, state->error);
    }
    *root = memcpy(top, state->children.data, sizeof *top);
    return SNUG_OK;
}

snug_status json_read(arena *memory, file *source, uint64_t offset, uint64_t bytes,
                      const json_visitor *visitor, const value **root, snug_error *error) {
    *root = NULL;
    if (bytes > JSON_MAX_BYTES) {
        return FAIL(error, SNUG_BAD_MODEL, "%s holds %s of JSON; the limit is %s", source->path,
                    size_format(bytes).text, size_format(JSON_MAX_BYTES).text);
    }
    text_reader reader;
    TRY(text_reader_open(&reader, source, offset, bytes, error));
    parser *state = ledger_alloc(memory->book, sizeof *state);
    if (state == NULL) {
        return FAIL_MEMORY(memory->book, source->path, error);
    }
    state->name = source->path;
    state->tree = memory;
    state->visited.book = state->children.book = memory->book;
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

snug_status json_read_named(arena *memory, folder *home, const char *name,
                            const json_visitor *visitor, const value **root, snug_error *error) {
    *root = NULL;
    file *source;
    TRY(home->open(home, name, &source, error));
    if (source == NULL) {
        return SNUG_OK;
    }
    snug_status status = impostor_check(source, error);
    if (status == SNUG_OK) {
        status = json_read(memory, source, 0, source->size, visitor, root, error);
    }
    if (status == SNUG_OK && (*root)->kind != VALUE_OBJECT) {
        status = FAIL(error, SNUG_BAD_MODEL, "%s does not hold a JSON object. Download it again",
                      source->path);
    }
    file_close(source);
    return status;
}

typedef struct text_file {
    file base;
    const char *text;
} text_file;

static snug_status read_text(file *self, uint64_t offset, void *out, size_t bytes,
                             snug_error *error) {
    (void)error;
    memcpy(out, ((text_file *)self)->text + offset, bytes);
    return SNUG_OK;
}

snug_status json_parse(arena *memory, const char *name, const char *text, size_t length,
                       const value **root, snug_error *error) {
    text_file source = {{.path = name, .size = length, .descriptor = -1, .read = read_text}, text};
    return json_read(memory, &source.base, 0, length, NULL, root, error);
}
