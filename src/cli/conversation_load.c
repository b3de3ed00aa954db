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

typedef struct Loader {
    Conversation *conversation; /* NULL where the file is only checked */
    yajl_handle parser;
    snug_error *error;
    snug_status status;  /* of a failure that is not the file's */
    const char *problem; /* of the file */

    uint64_t offset, last_token_end; /* the former is that of the byte in hand */
    uint64_t line;                   /* from 0 */
    JsonSpan string;                 /* the open one, or else the last */
    bool in_string, is_escaped;
    int awaited_digits, number_bytes;
    char spelling[SHORT_STRING_BYTES]; /* of that string, if it is short */

    int depth;
    char member[WORD_BYTES], key[WORD_BYTES], role[WORD_BYTES]; /* `key` is within a message */
    uint64_t member_offset;                                     /* 0 between members */
    bool in_messages, has_messages, has_format, has_started, awaits_answer;
    ChatMessage message;
    Exchange exchange;
} Loader;

static int reject(Loader *loader, const char *problem) {
    loader->problem = loader->problem ? loader->problem : problem;
    return 0;
}

static int succeeds(Loader *loader, snug_status status) {
    loader->status = status;
    return status == SNUG_OK;
}

static bool is(const char *word, const char *expected) {
    return strcmp(word, expected) == 0;
}

static void copy_word(char word[WORD_BYTES], const unsigned char *text, size_t length) {
    snprintf(word, WORD_BYTES, "%.*s", memchr(text, '\0', length) ? 0 : (int)length, text);
}

static int on_key(void *user, const unsigned char *text, size_t length) {
    Loader *loader = user;
    if (loader->depth == FILE_DEPTH) {
        copy_word(loader->member, text, length);
        loader->member_offset = loader->string.offset;
    } else if (loader->depth == MESSAGE_DEPTH) {
        copy_word(loader->key, text, length);
    }
    return 1;
}

static int on_other_value(void *user) {
    Loader *loader = user;
    return !loader->in_messages || loader->depth > LIST_DEPTH ||
           reject(loader, "a message is not an object");
}

static int on_boolean(void *user, int truth) {
    (void)truth;
    return on_other_value(user);
}

static int on_string(void *user, const unsigned char *text, size_t length) {
    Loader *loader = user;
    if (loader->depth == FILE_DEPTH && is(loader->member, "format")) {
        loader->has_format =
            text_equals((TextView){(const char *)text, length}, text_of(CONVERSATION_FORMAT));
    } else if (loader->in_messages && loader->depth == MESSAGE_DEPTH) {
        if (is(loader->key, "role")) {
            copy_word(loader->role, text, length);
        } else if (is(loader->key, "content")) {
            loader->message.content = loader->string;
        } else if (is(loader->key, "reasoning_content")) {
            loader->message.reasoning = loader->string;
        }
    }
    return on_other_value(loader);
}

static int on_number(void *user, const char *text, size_t length) {
    Loader *loader = user;
    char digits[WORD_BYTES];
    copy_word(digits, (const unsigned char *)text, length);
    if (loader->depth == FILE_DEPTH && is(loader->member, "version") &&
        strtod(digits, NULL) != strtod(CONVERSATION_VERSION, NULL)) {
        return reject(loader, "it is of a version that this Snug does not know; update Snug");
    }
    return on_other_value(loader);
}

/* Other members are only kept, but the model would miss these. */
static int open_container(Loader *loader) {
    int levels_in_message = ++loader->depth - MESSAGE_DEPTH;
    if (loader->in_messages && ((levels_in_message > 0 && is(loader->key, "content")) ||
                                (levels_in_message > 1 && is(loader->key, "tool_calls")))) {
        return reject(loader, NOT_TEXT);
    }
    return loader->depth <= JSON_MAX_DEPTH || reject(loader, "it is nested too deeply");
}

static int on_object(void *user) {
    Loader *loader = user;
    if (loader->in_messages && loader->depth == LIST_DEPTH) {
        loader->message = (ChatMessage){.whole.offset = loader->offset};
        loader->role[0] = '\0';
    }
    return open_container(loader);
}

static int on_array(void *user) {
    Loader *loader = user;
    if (!on_other_value(loader)) {
        return 0;
    }
    if (loader->depth == FILE_DEPTH && is(loader->member, "messages")) {
        loader->in_messages = loader->has_messages = true;
    }
    return open_container(loader);
}

static int on_array_end(void *user) {
    Loader *loader = user;
    loader->in_messages &= --loader->depth > FILE_DEPTH;
    return 1;
}

static int add_message(Loader *loader) {
    if (!loader->role[0] || loader->message.content.length == 0) {
        return reject(loader, "a message lacks its role or its content");
    }
    loader->message.whole.length = loader->offset + 1 - loader->message.whole.offset;
    bool is_system = !loader->has_started && is(loader->role, "system");
    loader->has_started = true;
    if (is_system) {
        if (loader->conversation) {
            loader->conversation->system = loader->message;
        }
        return 1;
    }
    if (!is(loader->role, loader->awaits_answer ? "assistant" : "user")) {
        return reject(loader, "after a system message, the user and the assistant must take turns");
    }
    *(loader->awaits_answer ? &loader->exchange.answer : &loader->exchange.question) =
        loader->message;
    loader->awaits_answer = !loader->awaits_answer;
    return loader->awaits_answer || !loader->conversation ||
           succeeds(loader,
                    conversation_add(loader->conversation, &loader->exchange, loader->error));
}

static int on_object_end(void *user) {
    Loader *loader = user;
    return --loader->depth != LIST_DEPTH || !loader->in_messages || add_message(loader);
}

static snug_status copy_member(Conversation *conversation, uint64_t offset, uint64_t end,
                               snug_error *error) {
    static const char separator[] = ",\n    ";
    TRY(spill_buffer_append(&conversation->members, separator, strlen(separator), error));
    char piece[PIECE_BYTES];
    for (size_t step; offset < end; offset += step) {
        step = end - offset < sizeof piece ? end - offset : sizeof piece;
        TRY(spill_buffer_read(&conversation->json, offset, piece, step, error));
        TRY(spill_buffer_append(&conversation->members, piece, step, error));
    }
    return SNUG_OK;
}

static bool end_member(Loader *loader) {
    uint64_t offset = loader->member_offset;
    loader->member_offset = 0;
    return offset == 0 || !loader->conversation || is(loader->member, "format") ||
           is(loader->member, "version") || is(loader->member, "messages") ||
           succeeds(loader, copy_member(loader->conversation, offset, loader->last_token_end,
                                        loader->error));
}

static bool feed(Loader *loader, const char *bytes, size_t length) {
    return yajl_parse(loader->parser, (const unsigned char *)bytes, length) == yajl_status_ok ||
           reject(loader, NOT_JSON);
}

static bool take_string_byte(Loader *loader, char byte) {
    if (loader->string.length < sizeof loader->spelling) {
        loader->spelling[loader->string.length] = byte;
    }
    loader->string.length++;
    const char *allowed = loader->awaited_digits > 0 ? "0123456789abcdefABCDEF"
                          : loader->is_escaped       ? "\"\\/bfnrtu"
                                                     : NULL;
    if ((unsigned char)byte < ' ' || (allowed && !strchr(allowed, byte))) {
        return reject(loader, NOT_JSON);
    }
    loader->awaited_digits -= loader->awaited_digits > 0;
    if (loader->is_escaped && byte == 'u') {
        loader->awaited_digits = 4;
    }
    loader->is_escaped = !allowed && byte == '\\';
    if (allowed || byte != '"') {
        return true;
    }
    loader->in_string = false;
    loader->last_token_end = loader->offset + 1;
    return loader->string.length <= sizeof loader->spelling
               ? feed(loader, loader->spelling, loader->string.length)
               : feed(loader, "\"long\"", strlen("\"long\""));
}

static bool take_byte(Loader *loader, char byte) {
    if (loader->in_string) {
        return take_string_byte(loader, byte);
    }
    if (byte == '"') {
        loader->in_string = true;
        loader->string = (JsonSpan){loader->offset, 1};
        loader->spelling[0] = byte;
        return true;
    }
    bool is_blank = (unsigned char)byte <= ' ';
    loader->number_bytes = is_blank || strchr(",:[]{}", byte) ? 0 : loader->number_bytes + 1;
    if (loader->number_bytes > LONGEST_NUMBER) {
        return reject(loader, "it has a number that is too long");
    }
    bool ends_member = loader->depth == FILE_DEPTH && (byte == ',' || byte == '}');
    if (!feed(loader, &byte, 1) || (ends_member && !end_member(loader))) {
        return false;
    }
    loader->last_token_end = is_blank ? loader->last_token_end : loader->offset + 1;
    return true;
}

/* Respelling may change a number's value, so only that of strings is kept. */
static bool take_piece(Loader *loader, const char *saved, const char *respelled, size_t length) {
    for (size_t i = 0; i < length; i++, loader->offset++) {
        const char *kept = loader->in_string ? &respelled[i] : &saved[i];
        if (loader->conversation &&
            !succeeds(loader,
                      spill_buffer_append(&loader->conversation->json, kept, 1, loader->error))) {
            return false;
        }
        if (!take_byte(loader, respelled[i])) {
            return false;
        }
        loader->line += saved[i] == '\n';
    }
    return true;
}

static bool take_stream(Loader *loader, TextStream *source) {
    JsonRespelling respelling = {0};
    char saved[PIECE_BYTES + 4] = "", respelled[sizeof saved];
    size_t length = 0;
    for (int32_t code = 0; code >= 0;) {
        while (length < PIECE_BYTES && (code = text_stream_read(source)) >= 0) {
            length += utf8_write(code, saved + length);
        }
        memcpy(respelled, saved, length);
        size_t done = json_respell(&respelling, (uint8_t *)respelled, length, code < 0);
        if (!take_piece(loader, saved, respelled, done)) {
            return false;
        }
        length -= done;
        memmove(saved, saved + done, length);
    }
    if (source->fault.status != SNUG_OK) {
        *loader->error = source->fault;
        return succeeds(loader, source->fault.status);
    }
    if (interrupt_signal()) {
        return succeeds(loader, CLI_FAIL(loader->error, SNUG_FAILED, "interrupted"));
    }
    if (loader->in_string || yajl_complete_parse(loader->parser) != yajl_status_ok) {
        return reject(loader, NOT_JSON);
    }
    if (!loader->has_messages) {
        return reject(loader, "it has no \"messages\"");
    }
    return !loader->awaits_answer || reject(loader, "its last question has no answer");
}

static snug_status read_descriptor(Loader *loader, int descriptor, const char *path) {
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
    if (fstat(descriptor, &facts) != 0 || !S_ISREG(facts.st_mode)) {
        return CLI_FAIL(loader->error, SNUG_BAD_USAGE, "%.800s is not a file", path);
    }
    if (loader->conversation) {
        loader->conversation->file = facts;
    }
    loader->parser = yajl_alloc(&callbacks, NULL, loader);
    if (!loader->parser) {
        return CLI_FAIL_MEMORY(loader->error);
    }
    TextStream source;
    text_stream_start(&source, descriptor, path);
    bool is_loaded = take_stream(loader, &source);
    yajl_free(loader->parser);
    if (is_loaded || loader->status != SNUG_OK) {
        return loader->status;
    }
    return CLI_FAIL(loader->error, SNUG_BAD_USAGE, "cannot load %.800s: %s (line %llu)", path,
                    loader->problem, (unsigned long long)loader->line + 1);
}

static snug_status read_file(Loader *loader, const char *path) {
    int descriptor = open(path, O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
    if (descriptor < 0) {
        return CLI_FAIL(loader->error, SNUG_BAD_USAGE, "cannot open %.800s: %s", path,
                        strerror(errno));
    }
    snug_status status = read_descriptor(loader, descriptor, path);
    close(descriptor);
    return status;
}

snug_status conversation_load(Conversation *conversation, const char *path, snug_error *error) {
    Conversation loaded = {0};
    snug_status status = read_file(&(Loader){.conversation = &loaded, .error = error}, path);
    conversation_release(status == SNUG_OK ? conversation : &loaded);
    if (status == SNUG_OK) {
        *conversation = loaded;
    }
    return status;
}

bool conversation_is_saved_at(const char *path) {
    snug_error unused;
    Loader loader = {.error = &unused};
    return read_file(&loader, path) == SNUG_OK && loader.has_format;
}
