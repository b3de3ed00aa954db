/* Copies a saved chat into a transcript, and records where its messages lie. The JSON parser holds
 * each string whole, so the loader checks strings itself and passes on only the short ones. */
#include "base/json.h"
#include "base/json_parser.h"
#include "base/size.h"
#include "base/utf8.h"
#include "cli/chat/transcript.h"
#include "cli/cli.h"
#include "cli/input/text.h"
#include "os/interrupt.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define NOT_JSON "it is not valid JSON"

/* The JSON nesting depth inside the top-level object, inside "messages", and inside a message. */
enum { FILE_DEPTH = 1, LIST_DEPTH, MESSAGE_DEPTH };
enum { SHORT_STRING_BYTES = 128, LONGEST_NUMBER = 400, WORD_BYTES = 32, CHUNK_BYTES = 4096 };

typedef struct Loader {
    Transcript *transcript; /* NULL if the file is only checked */
    JsonParser *parser;
    snug_error *error;
    snug_status status;  /* set by a failure of the system, such as a full disk */
    const char *problem; /* the first thing that is wrong with the file's contents */

    uint64_t offset;         /* the position of the byte that is being read */
    uint64_t last_token_end; /* the offset after the last byte that was not white space */
    uint64_t line;           /* the current line of the file, counted from 0 */
    JsonSpan string;         /* the string that is being read, or else the last one */
    bool in_string, is_escaped;
    int awaited_digits;                /* the hex digits still to come in a \u escape */
    int number_bytes;                  /* the length so far of a number or other bare word */
    char spelling[SHORT_STRING_BYTES]; /* the first bytes of `string`, with its quotes */

    int depth;
    char member[WORD_BYTES];                /* the current key of the top-level object */
    uint64_t member_offset;                 /* where that key starts; 0 between members */
    char key[WORD_BYTES], role[WORD_BYTES]; /* the current message's current key, and its role */
    bool in_messages, has_messages, has_format, has_started, awaits_answer;
    StoredMessage message;
    Exchange exchange;
} Loader;

/* Records the file's first problem. Returns false, which makes the callers stop loading. */
static bool reject(Loader *loader, const char *problem) {
    loader->problem = loader->problem ? loader->problem : problem;
    return false;
}

static bool succeeds(Loader *loader, snug_status status) {
    loader->status = status;
    return status == SNUG_OK;
}

static bool is(const char *word, const char *expected) {
    return strcmp(word, expected) == 0;
}

/* A text with a NUL in it becomes empty, so that it matches no known word. */
static void copy_word(char word[WORD_BYTES], TextView text) {
    snprintf(word, WORD_BYTES, "%.*s", memchr(text.data, '\0', text.length) ? 0 : (int)text.length,
             text.data);
}

static void on_string(Loader *loader, TextView text) {
    if (loader->depth == FILE_DEPTH && is(loader->member, "format")) {
        loader->has_format = text_equals(text, text_of(TRANSCRIPT_FORMAT));
    } else if (loader->in_messages && loader->depth == MESSAGE_DEPTH) {
        if (is(loader->key, "role")) {
            copy_word(loader->role, text);
        } else if (is(loader->key, "content")) {
            loader->message.content = loader->string;
        } else if (is(loader->key, "reasoning_content")) {
            loader->message.reasoning = loader->string;
        }
    }
}

/* Structured content and tool calls are refused, since the chat would hide them from the model. Any
 * other member of a message is kept for saving. */
static bool open_container(Loader *loader) {
    const int levels_in_message = ++loader->depth - MESSAGE_DEPTH;
    if (loader->in_messages && ((levels_in_message > 0 && is(loader->key, "content")) ||
                                (levels_in_message > 1 && is(loader->key, "tool_calls")))) {
        return reject(loader, "a message holds more than text");
    }
    return loader->depth <= JSON_MAX_DEPTH || reject(loader, "it is nested too deeply");
}

static bool add_message(Loader *loader) {
    if (!loader->role[0] || loader->message.content.length == 0) {
        return reject(loader, "a message lacks its role or its content");
    }
    loader->message.object.length = loader->offset + 1 - loader->message.object.offset;
    const bool is_system = !loader->has_started && is(loader->role, "system");
    loader->has_started = true;
    if (is_system) {
        if (loader->transcript) {
            loader->transcript->system = loader->message;
        }
        return true;
    }
    if (!is(loader->role, loader->awaits_answer ? "assistant" : "user")) {
        return reject(loader, "after a system message, the user and the assistant must take turns");
    }
    *(loader->awaits_answer ? &loader->exchange.answer : &loader->exchange.question) =
        loader->message;
    loader->awaits_answer = !loader->awaits_answer;
    return loader->awaits_answer || !loader->transcript ||
           succeeds(loader, transcript_add(loader->transcript, &loader->exchange, loader->error));
}

static bool on_token(void *user, JsonToken token, TextView text) {
    Loader *loader = user;
    if (loader->in_messages && loader->depth == LIST_DEPTH && token != JSON_ARRAY_END) {
        if (token != JSON_OBJECT_START) {
            return reject(loader, "a message is not an object");
        }
        loader->message = (StoredMessage){.object.offset = loader->offset};
        loader->role[0] = '\0';
    }
    char digits[WORD_BYTES];
    switch (token) {
    case JSON_KEY:
        if (loader->depth == FILE_DEPTH) {
            copy_word(loader->member, text);
            loader->member_offset = loader->string.offset;
        } else if (loader->depth == MESSAGE_DEPTH) {
            copy_word(loader->key, text);
        }
        return true;
    case JSON_STRING:
        on_string(loader, text);
        return true;
    case JSON_NUMBER:
        copy_word(digits, text);
        return loader->depth != FILE_DEPTH || !is(loader->member, "version") ||
               strtod(digits, NULL) == strtod(TRANSCRIPT_VERSION, NULL) ||
               reject(loader, "it is of a version that this Snug does not know; update Snug");
    case JSON_OBJECT_START:
        return open_container(loader);
    case JSON_OBJECT_END:
        return --loader->depth != LIST_DEPTH || !loader->in_messages || add_message(loader);
    case JSON_ARRAY_START:
        if (loader->depth == FILE_DEPTH && is(loader->member, "messages")) {
            loader->in_messages = loader->has_messages = true;
        }
        return open_container(loader);
    case JSON_ARRAY_END:
        loader->in_messages &= --loader->depth > FILE_DEPTH;
        return true;
    default:
        return true;
    }
}

static snug_status copy_member(Transcript *transcript, uint64_t offset, uint64_t end,
                               snug_error *error) {
    static const char separator[] = ",\n    ";
    TRY(spill_buffer_append(&transcript->members, separator, strlen(separator), error));
    char chunk[CHUNK_BYTES];
    for (size_t step; offset < end; offset += step) {
        step = size_min(end - offset, sizeof chunk);
        TRY(spill_buffer_read(&transcript->json, offset, chunk, step, error));
        TRY(spill_buffer_append(&transcript->members, chunk, step, error));
    }
    return SNUG_OK;
}

/* Keeps the top-level member just read for a later save, unless a save writes that member anew. */
static bool end_member(Loader *loader) {
    const uint64_t offset = loader->member_offset;
    loader->member_offset = 0;
    return offset == 0 || !loader->transcript || is(loader->member, "format") ||
           is(loader->member, "version") || is(loader->member, "messages") ||
           succeeds(loader,
                    copy_member(loader->transcript, offset, loader->last_token_end, loader->error));
}

static bool feed(Loader *loader, const char *bytes, size_t length) {
    const JsonOutcome outcome = json_parser_feed(loader->parser, (TextView){bytes, length});
    if (outcome == JSON_NO_MEMORY) {
        return succeeds(loader, FAIL_OUT_OF_MEMORY(loader->error));
    }
    return outcome == JSON_PARSED || reject(loader, NOT_JSON);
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
    const bool is_blank = (unsigned char)byte <= ' ';
    loader->number_bytes = is_blank || strchr(",:[]{}", byte) ? 0 : loader->number_bytes + 1;
    if (loader->number_bytes > LONGEST_NUMBER) {
        return reject(loader, "it has a number that is too long");
    }
    const bool ends_member = loader->depth == FILE_DEPTH && (byte == ',' || byte == '}');
    if (!feed(loader, &byte, 1) || (ends_member && !end_member(loader))) {
        return false;
    }
    loader->last_token_end = is_blank ? loader->last_token_end : loader->offset + 1;
    return true;
}

/* Parses a chunk and appends it to the transcript. `respelled` is `original` made acceptable to the
 * JSON parser. Outside strings the original bytes are stored, so that a NaN is saved as it was. */
static bool take_chunk(Loader *loader, const char *original, const char *respelled, size_t length) {
    for (size_t i = 0; i < length; i++, loader->offset++) {
        const char *kept = loader->in_string ? &respelled[i] : &original[i];
        if (loader->transcript && !succeeds(loader, spill_buffer_append(&loader->transcript->json,
                                                                        kept, 1, loader->error))) {
            return false;
        }
        if (!take_byte(loader, respelled[i])) {
            return false;
        }
        loader->line += original[i] == '\n';
    }
    return true;
}

static bool take_stream(Loader *loader, TextStream *source) {
    JsonRespelling respelling = {0};
    char original[CHUNK_BYTES + 4] = "", respelled[sizeof original];
    size_t length = 0;
    for (int32_t code = 0; code >= 0;) {
        while (length < CHUNK_BYTES && (code = text_stream_read(source)) >= 0) {
            length += utf8_write(code, original + length);
        }
        memcpy(respelled, original, length);
        const size_t done = json_respell(&respelling, (uint8_t *)respelled, length, code < 0);
        if (!take_chunk(loader, original, respelled, done)) {
            return false;
        }
        length -= done;
        memmove(original, original + done, length);
    }
    if (source->error.status != SNUG_OK) {
        *loader->error = source->error;
        return succeeds(loader, source->error.status);
    }
    if (os_interrupt_signal()) {
        return succeeds(loader, FAIL(loader->error, SNUG_FAILED, "interrupted"));
    }
    if (loader->in_string || !feed(loader, "", 0)) {
        return reject(loader, NOT_JSON);
    }
    if (!loader->has_messages) {
        return reject(loader, "it has no \"messages\"");
    }
    return !loader->awaits_answer || reject(loader, "its last question has no answer");
}

static snug_status read_open_file(Loader *loader, OsFile file, const char *path) {
    OsFileInfo facts;
    if (os_file_describe(file, &facts) != 0 || !facts.is_regular) {
        return FAIL_VERBATIM(loader->error, SNUG_BAD_USAGE, "%.800s is not a file", path);
    }
    if (loader->transcript) {
        loader->transcript->file = facts;
    }
    TextStream source;
    text_stream_start(&source, file, path);
    if (take_stream(loader, &source) || loader->status != SNUG_OK) {
        return loader->status;
    }
    return FAIL_VERBATIM(loader->error, SNUG_BAD_USAGE, "cannot load %.800s: %s (line %llu)", path,
                         loader->problem, (unsigned long long)loader->line + 1);
}

static snug_status read_file(Loader *loader, Ledger *ledger, const char *path) {
    OsFile file;
    const int code = os_file_open(path, &file);
    if (code != 0) {
        return FAIL_VERBATIM(loader->error, SNUG_BAD_USAGE, "cannot open %.800s: %s", path,
                             strerror(code));
    }
    loader->parser = json_parser_create(ledger, on_token, loader);
    const snug_status status =
        loader->parser ? read_open_file(loader, file, path) : FAIL_OUT_OF_MEMORY(loader->error);
    json_parser_free(loader->parser);
    (void)os_file_close(file);
    return status;
}

snug_status transcript_load(Transcript *transcript, const char *path, snug_error *error) {
    Ledger *ledger = transcript->json.ledger;
    Transcript loaded = transcript_create(ledger);
    const snug_status status =
        read_file(&(Loader){.transcript = &loaded, .error = error}, ledger, path);
    transcript_release(status == SNUG_OK ? transcript : &loaded);
    if (status == SNUG_OK) {
        *transcript = loaded;
    }
    return status;
}

bool transcript_is_saved_at(Ledger *ledger, const char *path) {
    snug_error unused;
    Loader loader = {.error = &unused};
    return read_file(&loader, ledger, path) == SNUG_OK && loader.has_format;
}
