/* Copies a saved conversation into a transcript, and notes where its messages lie. YAJL would hold
 * each string whole, so it checks the structure and sees only the short strings. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <yajl/yajl_parse.h>

#include "base/json.h"
#include "base/json_respell.h"
#include "base/utf8.h"
#include "cli/conversation_file.h"
#include "cli/encoding.h"
#include "cli/terminal/interrupt.h"

#define NOT_JSON "it is not valid JSON"
#define NOT_TEXT "a message holds more than text"

enum { FILE_DEPTH = 1, LIST_DEPTH, MESSAGE_DEPTH };
enum { SHORT_STRING_BYTES = 128, LONGEST_NUMBER = 400, WORD_BYTES = 32, PIECE_BYTES = 4096 };

typedef struct loader {
    conversation *talk; /* NULL where the file is only checked */
    yajl_handle parser;
    snug_error *error;
    snug_status status;  /* of a failure that is not the file's */
    const char *problem; /* of the file */

    uint64_t offset, last_token_end; /* the former is that of the byte in hand */
    uint64_t line;                   /* from 0 */
    json_span string;                /* the open one, or else the last */
    bool in_string, is_escaped;
    int awaited_digits, number_bytes;
    char spelling[SHORT_STRING_BYTES]; /* of that string, if it is short */

    int depth;
    char member[WORD_BYTES], key[WORD_BYTES], role[WORD_BYTES]; /* `key` is within a message */
    uint64_t member_offset;                                     /* 0 between members */
    bool in_messages, has_messages, has_format, has_started, awaits_answer;
    chat_message message;
    exchange turn;
} loader;

static int reject(loader *load, const char *problem) {
    load->problem = load->problem ? load->problem : problem;
    return 0;
}

static int succeeds(loader *load, snug_status status) {
    load->status = status;
    return status == SNUG_OK;
}

static bool is(const char *word, const char *expected) {
    return strcmp(word, expected) == 0;
}

static void copy_word(char word[WORD_BYTES], const unsigned char *text, size_t length) {
    snprintf(word, WORD_BYTES, "%.*s", memchr(text, '\0', length) ? 0 : (int)length, text);
}

static int on_key(void *user, const unsigned char *text, size_t length) {
    loader *load = user;
    if (load->depth == FILE_DEPTH) {
        copy_word(load->member, text, length);
        load->member_offset = load->string.offset;
    } else if (load->depth == MESSAGE_DEPTH) {
        copy_word(load->key, text, length);
    }
    return 1;
}

static int on_other_value(void *user) {
    loader *load = user;
    return !load->in_messages || load->depth > LIST_DEPTH ||
           reject(load, "a message is not an object");
}

static int on_boolean(void *user, int truth) {
    (void)truth;
    return on_other_value(user);
}

static int on_string(void *user, const unsigned char *text, size_t length) {
    loader *load = user;
    if (load->depth == FILE_DEPTH && is(load->member, "format")) {
        load->has_format =
            text_equals((text_view){(const char *)text, length}, text_of(CONVERSATION_FORMAT));
    } else if (load->in_messages && load->depth == MESSAGE_DEPTH) {
        if (is(load->key, "role"))
            copy_word(load->role, text, length);
        else if (is(load->key, "content"))
            load->message.content = load->string;
        else if (is(load->key, "reasoning_content"))
            load->message.reasoning = load->string;
    }
    return on_other_value(load);
}

static int on_number(void *user, const char *text, size_t length) {
    loader *load = user;
    char digits[WORD_BYTES];
    copy_word(digits, (const unsigned char *)text, length);
    if (load->depth == FILE_DEPTH && is(load->member, "version") &&
        strtod(digits, NULL) != strtod(CONVERSATION_VERSION, NULL))
        return reject(load, "it is of a version that this Snug does not know; update Snug");
    return on_other_value(load);
}

/* Other members are only kept, but the model would miss these. */
static int open_container(loader *load) {
    int levels_in_message = ++load->depth - MESSAGE_DEPTH;
    if (load->in_messages && ((levels_in_message > 0 && is(load->key, "content")) ||
                              (levels_in_message > 1 && is(load->key, "tool_calls"))))
        return reject(load, NOT_TEXT);
    return load->depth <= JSON_MAX_DEPTH || reject(load, "it is nested too deeply");
}

static int on_object(void *user) {
    loader *load = user;
    if (load->in_messages && load->depth == LIST_DEPTH) {
        load->message = (chat_message){.whole.offset = load->offset};
        load->role[0] = '\0';
    }
    return open_container(load);
}

static int on_array(void *user) {
    loader *load = user;
    if (!on_other_value(load))
        return 0;
    if (load->depth == FILE_DEPTH && is(load->member, "messages"))
        load->in_messages = load->has_messages = true;
    return open_container(load);
}

static int on_array_end(void *user) {
    loader *load = user;
    load->in_messages &= --load->depth > FILE_DEPTH;
    return 1;
}

static int add_message(loader *load) {
    if (!load->role[0] || load->message.content.length == 0)
        return reject(load, "a message lacks its role or its content");
    load->message.whole.length = load->offset + 1 - load->message.whole.offset;
    bool is_system = !load->has_started && is(load->role, "system");
    load->has_started = true;
    if (is_system) {
        if (load->talk)
            load->talk->system = load->message;
        return 1;
    }
    if (!is(load->role, load->awaits_answer ? "assistant" : "user"))
        return reject(load, "after a system message, the user and the assistant must take turns");
    *(load->awaits_answer ? &load->turn.answer : &load->turn.question) = load->message;
    load->awaits_answer = !load->awaits_answer;
    return load->awaits_answer || !load->talk ||
           succeeds(load, conversation_add(load->talk, &load->turn, load->error));
}

static int on_object_end(void *user) {
    loader *load = user;
    return --load->depth != LIST_DEPTH || !load->in_messages || add_message(load);
}

static snug_status copy_member(conversation *talk, uint64_t offset, uint64_t end,
                               snug_error *error) {
    static const char separator[] = ",\n    ";
    TRY(spill_buffer_append(&talk->members, separator, strlen(separator), error));
    char piece[PIECE_BYTES];
    for (size_t step; offset < end; offset += step) {
        step = end - offset < sizeof piece ? end - offset : sizeof piece;
        TRY(spill_buffer_read(&talk->json, offset, piece, step, error));
        TRY(spill_buffer_append(&talk->members, piece, step, error));
    }
    return SNUG_OK;
}

static bool end_member(loader *load) {
    uint64_t offset = load->member_offset;
    load->member_offset = 0;
    return offset == 0 || !load->talk || is(load->member, "format") ||
           is(load->member, "version") || is(load->member, "messages") ||
           succeeds(load, copy_member(load->talk, offset, load->last_token_end, load->error));
}

static bool feed(loader *load, const char *bytes, size_t length) {
    return yajl_parse(load->parser, (const unsigned char *)bytes, length) == yajl_status_ok ||
           reject(load, NOT_JSON);
}

static bool take_string_byte(loader *load, char byte) {
    if (load->string.length < sizeof load->spelling)
        load->spelling[load->string.length] = byte;
    load->string.length++;
    const char *allowed = load->awaited_digits > 0 ? "0123456789abcdefABCDEF"
                          : load->is_escaped       ? "\"\\/bfnrtu"
                                                   : NULL;
    if ((unsigned char)byte < ' ' || (allowed && !strchr(allowed, byte)))
        return reject(load, NOT_JSON);
    load->awaited_digits -= load->awaited_digits > 0;
    if (load->is_escaped && byte == 'u')
        load->awaited_digits = 4;
    load->is_escaped = !allowed && byte == '\\';
    if (allowed || byte != '"')
        return true;
    load->in_string = false;
    load->last_token_end = load->offset + 1;
    return load->string.length <= sizeof load->spelling
               ? feed(load, load->spelling, load->string.length)
               : feed(load, "\"long\"", strlen("\"long\""));
}

static bool take_byte(loader *load, char byte) {
    if (load->in_string)
        return take_string_byte(load, byte);
    if (byte == '"') {
        load->in_string = true;
        load->string = (json_span){load->offset, 1};
        load->spelling[0] = byte;
        return true;
    }
    bool is_blank = (unsigned char)byte <= ' ';
    load->number_bytes = is_blank || strchr(",:[]{}", byte) ? 0 : load->number_bytes + 1;
    if (load->number_bytes > LONGEST_NUMBER)
        return reject(load, "it has a number that is too long");
    bool ends_member = load->depth == FILE_DEPTH && (byte == ',' || byte == '}');
    if (!feed(load, &byte, 1) || (ends_member && !end_member(load)))
        return false;
    load->last_token_end = is_blank ? load->last_token_end : load->offset + 1;
    return true;
}

/* Respelling may change a number's value, so only that of strings is kept. */
static bool take_piece(loader *load, const char *saved, const char *respelled, size_t length) {
    for (size_t i = 0; i < length; i++, load->offset++) {
        const char *kept = load->in_string ? &respelled[i] : &saved[i];
        if (load->talk &&
            !succeeds(load, spill_buffer_append(&load->talk->json, kept, 1, load->error)))
            return false;
        if (!take_byte(load, respelled[i]))
            return false;
        load->line += saved[i] == '\n';
    }
    return true;
}

static bool take_stream(loader *load, text_stream *source) {
    json_respelling respelling = {0};
    char saved[PIECE_BYTES + 4] = "", respelled[sizeof saved];
    size_t length = 0;
    for (int32_t code = 0; code >= 0;) {
        while (length < PIECE_BYTES && (code = text_stream_read(source)) >= 0)
            length += utf8_write(code, saved + length);
        memcpy(respelled, saved, length);
        size_t done = json_respell(&respelling, (uint8_t *)respelled, length, code < 0);
        if (!take_piece(load, saved, respelled, done))
            return false;
        length -= done;
        memmove(saved, saved + done, length);
    }
    if (source->fault.status != SNUG_OK) {
        *load->error = source->fault;
        return succeeds(load, source->fault.status);
    }
    if (interrupt_signal())
        return succeeds(load, CLI_FAIL(load->error, SNUG_FAILED, "interrupted"));
    if (load->in_string || yajl_complete_parse(load->parser) != yajl_status_ok)
        return reject(load, NOT_JSON);
    if (!load->has_messages)
        return reject(load, "it has no \"messages\"");
    return !load->awaits_answer || reject(load, "its last question has no answer");
}

static snug_status read_descriptor(loader *load, int descriptor, const char *path) {
    static const yajl_callbacks callbacks = {.yajl_null = on_other_value,
                                             .yajl_boolean = on_boolean,
                                             .yajl_number = on_number,
                                             .yajl_string = on_string,
                                             .yajl_start_map = on_object,
                                             .yajl_map_key = on_key,
                                             .yajl_end_map = on_object_end,
                                             .yajl_start_array = on_array,
                                             .yajl_end_array = on_array_end};
    struct stat facts;
    if (fstat(descriptor, &facts) != 0 || !S_ISREG(facts.st_mode))
        return CLI_FAIL(load->error, SNUG_BAD_USAGE, "%.800s is not a file", path);
    if (load->talk)
        load->talk->file = facts;
    load->parser = yajl_alloc(&callbacks, NULL, load);
    if (!load->parser)
        return CLI_FAIL_MEMORY(load->error);
    text_stream source;
    text_stream_start(&source, descriptor, path);
    bool is_loaded = take_stream(load, &source);
    yajl_free(load->parser);
    if (is_loaded || load->status != SNUG_OK)
        return load->status;
    return CLI_FAIL(load->error, SNUG_BAD_USAGE, "cannot load %.800s: %s (line %llu)", path,
                    load->problem, (unsigned long long)load->line + 1);
}

static snug_status read_file(loader *load, const char *path) {
    int descriptor = open(path, O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
    if (descriptor < 0)
        return CLI_FAIL(load->error, SNUG_BAD_USAGE, "cannot open %.800s: %s", path,
                        strerror(errno));
    snug_status status = read_descriptor(load, descriptor, path);
    close(descriptor);
    return status;
}

snug_status conversation_load(conversation *talk, const char *path, snug_error *error) {
    conversation loaded = {0};
    snug_status status = read_file(&(loader){.talk = &loaded, .error = error}, path);
    conversation_release(status == SNUG_OK ? talk : &loaded);
    if (status == SNUG_OK)
        *talk = loaded;
    return status;
}

bool conversation_is_saved_at(const char *path) {
    snug_error unused;
    loader load = {.error = &unused};
    return read_file(&load, path) == SNUG_OK && load.has_format;
}
