/* A streaming JSON parser, which reports each token to a callback and builds nothing. It is the
 * only code that uses the JSON library. To read a document into a tree, use base/json.h. */
#ifndef SNUG_BASE_JSON_PARSER_H
#define SNUG_BASE_JSON_PARSER_H

#include "base/ledger.h"
#include "base/text_view.h"

typedef enum JsonToken {
    JSON_NULL,
    JSON_FALSE,
    JSON_TRUE,
    JSON_NUMBER,
    JSON_STRING,
    JSON_KEY,
    JSON_OBJECT_START,
    JSON_OBJECT_END,
    JSON_ARRAY_START,
    JSON_ARRAY_END
} JsonToken;

/* `text` is a number as it was spelled, or a string or key with its escapes decoded. It lives only
 * during the call. Returning false stops the parser. */
typedef bool JsonTokenHandler(void *user, JsonToken token, TextView text);

typedef struct JsonParser JsonParser;

typedef enum JsonOutcome { JSON_PARSED, JSON_STOPPED, JSON_INVALID, JSON_NO_MEMORY } JsonOutcome;

/* The parser's memory grows with the longest token. Returns NULL past the ledger's limit. */
JsonParser *json_parser_create(Ledger *ledger, JsonTokenHandler *handle, void *user);
/* Accepts NULL. */
void json_parser_free(JsonParser *parser);

/* Parses the next bytes of UTF-8, which may end anywhere. Empty `bytes` end the document. After any
 * outcome but JSON_PARSED, the parser must not be fed again. */
JsonOutcome json_parser_feed(JsonParser *parser, TextView bytes);
/* Returns the cause of JSON_INVALID, and sets `*offset` to its place in the bytes last fed. */
const char *json_parser_explain(const JsonParser *parser, size_t *offset);

/* The length of a surrogate pair written as two \uXXXX escapes. */
#define JSON_PAIR_BYTES 12

/* The state of json_respell between chunks. It starts as zeros. */
typedef struct JsonRespelling {
    bool in_string, escaped;
    const char *expected, *replacement; /* the rest of "NaN" or "Infinity", and of its number */
} JsonRespelling;

/* Rewrites, in place and at the same length, what other programs write and the parser misreads:
 *
 * - Python's NaN and Infinity become numbers. Afterwards only NaN's number has a capital E.
 * - The escape of half a surrogate pair becomes that of U+FFFD, since the parser would join the
 *   half with whatever escape follows.
 *
 * Returns how many bytes are done. The rest must start the next chunk; they are fewer than
 * JSON_PAIR_BYTES, and none if the chunk `is_last`. */
size_t json_respell(JsonRespelling *state, uint8_t *chunk, size_t length, bool is_last);

#endif
