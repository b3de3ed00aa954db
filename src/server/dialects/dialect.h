/* A dialect is one API's way to spell requests, answers and errors. It parses a body into a neutral
 * Request, and writes the answers back. A new dialect is a Dialect and a row in routes.c. */
#ifndef SNUG_SERVER_DIALECTS_DIALECT_H
#define SNUG_SERVER_DIALECTS_DIALECT_H

#include "base/arena.h"
#include "base/json_writer.h"
#include "base/value.h"
#include "server/request.h"

/* What a dialect's `parse` reads and fills in. */
typedef struct RequestParser {
    const ModelRegistry *registry;
    const Value *body;     /* the parsed body, which is always an object */
    Arena *arena;          /* holds `body` and what the dialect builds, until tokenizing ends */
    bool has_most_scratch; /* the limit of `arena` is the highest that any request gets */
    Rejection *rejection;
    Request *request; /* outlives `arena`, so it must not point into `body` */

    /* The dialect sets either `conversation` or `prompts`. */
    const Value *conversation; /* messages and tools, as snug_turn_create_from_value takes them */
    const Value *prompts;      /* each is a string or an array of token ids */
    uint32_t prompt_count;     /* stays 1 for a conversation */
    TextView prediction;       /* valid UTF-8 that the answers should resemble, or empty */
} RequestParser;

/* Returns whether a library call that was preparing a prompt has succeeded, and otherwise rejects
 * the request with the call's `error`. */
bool parser_check_status(const RequestParser *parser, snug_status status, const snug_error *error);

/* What a step of a script sees while it writes. */
typedef struct StepContext {
    JsonWriter *out;
    const Request *request;
    const Choice *choice;
    const ChoiceCursor *cursor;
    int variant; /* a copy of the running step's `variant` */
} StepContext;

/* A script is an array of steps that ends in a row of zeros; running it writes one choice. A step
 * has either `once` or `each`. When a call's text does not fit the socket's buffer, the call is
 * repeated for the rest, so the function must write the same text each time. */
typedef struct Step {
    void (*once)(const StepContext *context);
    /* `each` sees every record of the answer's log, from the first, as they are generated. */
    void (*each)(const StepContext *context, const AnswerDelta *delta);
    int variant; /* an argument, so that one function can serve several steps */
} Step;

typedef struct Dialect {
    /* `parse` fills in the parser's request and prompts, or returns false with a rejection. */
    bool (*parse)(RequestParser *parser);
    /* Writes a response that is not streamed, choice by choice, once all choices have succeeded. */
    const Step *whole_script;
    /* Writes a stream's events for each choice as it is generated, including its failure. */
    const Step *stream_script;
    const char *stream_type;       /* the Content-Type of a stream */
    const char *stream_keep_alive; /* text between a stream's events that clients ignore */
    void (*write_error)(JsonWriter *out, const Rejection *rejection);
} Dialect;

/* A sink for a JsonWriter that keeps only one range of the text. Writing the same text again into a
 * later window yields the next bytes, so a long response is never held in memory whole. */
typedef struct Window {
    char *data;
    size_t capacity;
    size_t start;  /* the position in the text of `data[0]` */
    size_t length; /* the length of all text written so far, kept or not */
} Window;

/* Returns a writer into `window` that escapes strings as the server's clients need. */
JsonWriter window_writer(Window *window);
/* Writes text that is not JSON, such as the framing of an event. No comma will follow the text. */
void write_raw(JsonWriter *out, const char *text);

/* A response in progress. Its text is produced by the dialect's scripts only as fast as the client
 * reads it. A unit is the text of one call of a step's function. */
typedef struct Response {
    const Dialect *dialect;
    Request *request;
    bool needs_comma;       /* the state of the JSON writer before the next unit */
    size_t partial_bytes;   /* how much of a unit is written, if it did not fit the last buffer */
    Choice *partial_choice; /* the choice that the partly written unit belongs to */
} Response;

/* Whether a choice has failed, all choices have finished, or a stream has output to send. */
bool response_is_ready(const Response *response);
/* Returns whether a stream that has begun has more to write now. */
bool response_has_news(const Response *response);
bool response_has_ended(const Response *response);

/* Writes the next bytes and returns their number, which is 0 if there are none for now. */
size_t response_write(Response *response, char *data, size_t capacity);
/* Returns the length in bytes of a finished response that is not streamed. */
uint64_t response_length(const Response *response);

#endif
