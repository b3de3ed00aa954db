/* Matches JSON text against a grammar, one byte at a time. A byte is accepted only if the text can
 * still be completed after it. Each open value has a level, which lists the shapes that the value
 * may still have. Levels are never modified, only added above `top`. So a copy of a JsonMatch is a
 * snapshot, valid until the original advances. */
#ifndef SNUG_GRAMMAR_MATCH_H
#define SNUG_GRAMMAR_MATCH_H

#include "grammar/json_string.h"

/* How many bytes may be pushed between two calls of match_compact. More may be refused. */
#define MATCH_MAX_RUN 56

/* One shape that an open value may still have, and how far the value has got in it. */
typedef struct MatchFrame {
    uint64_t parents; /* a bit for each frame of the enclosing level that allows this shape */
    union {
        uint64_t seen;   /* a bit per property written; in an ordered object, the next position */
        TableSpan words; /* the listed strings, literals or keys that still match */
        uint32_t state;  /* the state of a string's automaton */
    };
    uint32_t shape;
    uint32_t count; /* the items or members so far */
    uint32_t child; /* the node of the value that comes next */
} MatchFrame;

/* A level is a head followed by its frames. `above` is the slot of the enclosing level. */
typedef union MatchSlot {
    struct {
        uint32_t count, above;
    } head;
    MatchFrame frame;
} MatchSlot;

typedef struct MatchSpace {
    Grammar grammar;
    MatchSlot *slots; /* an array of match_slot_count slots */
    uint32_t slot_count;
} MatchSpace;

typedef enum MatchPhase {
    MATCH_VALUE,
    MATCH_FIRST_ITEM,
    MATCH_FIRST_KEY,
    MATCH_KEY,
    MATCH_COLON,
    MATCH_AFTER_VALUE,
    MATCH_STRING,
    MATCH_BARE, /* in a number, true, false or null */
    MATCH_DONE
} MatchPhase;

typedef struct JsonMatch {
    const MatchSpace *space;
    uint32_t level, top;
    uint32_t characters, bytes; /* the length so far of the current string or bare value */
    uint8_t phase, depth;
    uint8_t gap, gap_limit; /* bytes of white space so far, and the most allowed */
    bool in_key;
    bool wants_listed_key; /* the current key must be one that the schema names */
    union {
        StringReader reader;
        NumberPrefix number;
    };
} JsonMatch;

uint32_t match_slot_count(const Grammar *grammar);
/* Starts matching a value against `node`. Set `match->space`; the rest must be zero or left from an
 * earlier match, whose slots stay in use for copies. Returns false if no slots are left. */
bool match_start(JsonMatch *match, uint32_t node);
/* Returns false if the byte is not allowed, which leaves `match` invalid. */
bool match_push(JsonMatch *match, uint8_t byte);
/* Ends a number or a literal, which has no closing byte. False if the value is incomplete. */
bool match_end_value(JsonMatch *match);
bool match_may_end(const JsonMatch *match);
/* Frees the slots that `match` no longer uses, which invalidates all copies of `match`. */
void match_compact(JsonMatch *match);
FreeRun match_free_run(const JsonMatch *match);
/* The next byte other than white space if an object goes on as models write it, or -1: with the
 * required properties in the schema's order, and none that it does not name. */
int match_expected_byte(const JsonMatch *match);

#endif
