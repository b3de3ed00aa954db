/* Follows a JSON text through a grammar, a byte at a time. A byte is taken only if the text can
 * still be finished after it.
 *
 * Each open value has a level: the shapes that it may still have. Levels are never changed, only
 * added above `top`, so a copy of a json_match is a snapshot, good until the original moves on. */
#ifndef SNUG_GRAMMAR_MATCH_H
#define SNUG_GRAMMAR_MATCH_H

#include "grammar/json_string.h"

/* The bytes that may be pushed between two calls of match_compact. More may be refused. */
#define MATCH_MAX_RUN 56

typedef struct MatchFrame {
    uint64_t parents; /* a bit for each frame of the level above that it would suit */
    union {
        uint64_t seen;   /* an object's properties as bits, or the next one if they are ordered */
        TableSpan words; /* those that still fit */
        uint32_t state;  /* of an automaton */
    };
    uint32_t shape;
    uint32_t count; /* the items or members so far */
    uint32_t child; /* the node of the value that comes next */
} MatchFrame;

/* A level is a head and then its frames. */
typedef union MatchSlot {
    struct {
        uint32_t count, above;
    } head;
    MatchFrame frame;
} MatchSlot;

typedef struct MatchSpace {
    Grammar grammar;
    MatchSlot *slots; /* match_slot_count of them */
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
    uint32_t characters, bytes; /* of the string or bare value so far */
    uint8_t phase, depth;
    uint8_t gap, gap_limit; /* white space */
    bool in_key;
    bool wants_listed_key; /* the key at hand may not be one that the schema leaves open */
    union {
        StringReader reader;
        NumberPrefix number;
    };
} JsonMatch;

uint32_t match_slot_count(const Grammar *grammar);
/* `match` is zeroed or was in use. Its levels are spared for the snapshots that have them, so this
 * may find no room. */
bool match_start(JsonMatch *match, const MatchSpace *space, uint32_t node);
/* After false, `match` is of no more use. */
bool match_push(JsonMatch *match, uint8_t byte);
/* Ends a bare value, which nothing in itself does. False if the value at hand is unfinished. */
bool match_end_value(JsonMatch *match);
bool match_may_end(const JsonMatch *match);
/* Gives back the room of old levels. Snapshots are then void. */
void match_compact(JsonMatch *match);
FreeRun match_free_run(const JsonMatch *match);

#endif
