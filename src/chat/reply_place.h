/* Where in prose a marker stands, which tells whether the model uses it or only talks about it. */
#ifndef SNUG_CHAT_REPLY_PLACE_H
#define SNUG_CHAT_REPLY_PLACE_H

#include <stdbool.h>
#include <stdint.h>

/* Each is a bit, so that a route can name several. */
typedef enum MarkerPlace {
    PLACE_OPENING = 1,     /* only white space has come since the last marker */
    PLACE_APART = 2,       /* at the start of a line, or after punctuation */
    PLACE_AFTER_WORD = 4,  /* with no space between */
    PLACE_IN_SENTENCE = 8, /* where a word would stand, or indented */
    PLACE_IN_CODE = 16,    /* in a Markdown code span or code block */
    PLACE_IN_QUOTES = 32   /* straight after an opening quotation mark */
} MarkerPlace;

/* Start one zeroed. */
typedef struct PlaceTracker {
    uint8_t last;         /* byte */
    uint8_t last_visible; /* the last byte that is no space or tab */
    uint8_t run;          /* backticks or tildes in a row, whose meaning the next byte decides */
    uint8_t code;         /* the length of the run that opened the code at hand, or 0 */
    uint8_t inner_blocks; /* that are open inside a code block */
    uint8_t codes_closed; /* a count that wraps around */
    bool is_block, has_text, run_starts_line, after_opening_quote;
} PlaceTracker;

void place_push(PlaceTracker *tracker, uint8_t byte);
/* Of a marker that would start with the next byte. */
MarkerPlace place_of_next(const PlaceTracker *tracker);

static inline bool is_blank(uint8_t byte) {
    return byte == ' ' || byte == '\n' || byte == '\t' || byte == '\r';
}

static inline bool is_alphanumeric(uint8_t byte) {
    return (byte >= '0' && byte <= '9') || ((byte | 0x20) >= 'a' && (byte | 0x20) <= 'z');
}

#endif
