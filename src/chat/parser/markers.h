/* Recognises markers in a reply, such as </think> or the opening of a tool call, and tracks their
 * place in the prose, which tells whether the model uses a marker or only mentions it. */
#ifndef SNUG_CHAT_PARSER_MARKERS_H
#define SNUG_CHAT_PARSER_MARKERS_H

#include <stdbool.h>
#include <stdint.h>

#include "chat/parser/rules.h"

#define MAX_CANDIDATES MAX_TRANSITIONS
#define MAX_MARKER_BLANKS 12 /* the most white space in a row, inside or between markers */

/* The transitions whose patterns match the latest bytes. Start one with `place`, `sure` and
 * an item at position 0 for each transition to try. */
typedef struct MarkerCandidates {
    struct {
        uint8_t transition, position;
    } items[MAX_CANDIDATES];
    ToolName tool;
    uint32_t sure; /* a bit for each transition that is certainly syntax here, and not text */
    uint8_t count;
    uint8_t complete;  /* 1 + the first transition whose whole pattern has matched, or 0 */
    uint8_t place;     /* the MarkerPlace of the first byte */
    uint8_t last;      /* the latest byte */
    uint8_t blanks;    /* bytes of white space in a row */
    bool is_long;      /* more than one byte has matched */
    bool has_tag;      /* the match is past a call's opening tag that is certainly syntax */
    bool is_committed; /* the matched bytes can no longer be text */
} MarkerCandidates;

/* Returns the candidates that still match after `byte`. */
MarkerCandidates candidates_advance(const MarkerCandidates *candidates, const ReplyRules *rules,
                                    uint8_t byte);

static inline bool candidates_are_sure(const MarkerCandidates *candidates, uint8_t transition) {
    return candidates->is_committed || (candidates->sure >> transition & 1) != 0;
}

/* Follows prose and its Markdown code, to find the next marker's place. Start one zeroed. */
typedef struct PlaceTracker {
    uint8_t last;         /* the latest byte */
    uint8_t last_visible; /* the last byte that is no space or tab */
    uint8_t run;          /* backticks or tildes in a row; the next byte decides their meaning */
    uint8_t code;         /* how many backticks or tildes opened the current code, or 0 */
    uint8_t inner_blocks; /* code blocks that are open inside the current one */
    uint8_t codes_closed; /* how many code spans and blocks have ended; wraps around */
    bool is_block, has_text, run_starts_line, after_opening_quote;
} PlaceTracker;

void place_push(PlaceTracker *tracker, uint8_t byte);
/* The place of a marker that would start with the next byte. */
MarkerPlace place_of_next(const PlaceTracker *tracker);

#endif
