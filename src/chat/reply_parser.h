/* Reads an answer a byte at a time, so it does not matter where tokens cut it. The same steps split
 * the answer and, tried on a copy without an output, judge a token for the mask. */
#ifndef SNUG_CHAT_REPLY_PARSER_H
#define SNUG_CHAT_REPLY_PARSER_H

#include "chat/reply_arguments.h"
#include "chat/reply_header.h"
#include "chat/reply_leads.h"

/* A copy is a snapshot, as of a json_match. */
typedef struct ReplyParser {
    const ReplyRules *rules;
    const MatchSpace *space;
    RouteLeads leads;
    HeaderReader header;
    PlaceTracker places;
    uint8_t phase;
    uint8_t blanks;     /* in a row */
    uint8_t call_count; /* wraps around, but never to 0 */
    bool drops_space;   /* the tokenizer puts one before the first word */
    bool has_reasoned;
    bool is_draft;          /* takes only calls from here on */
    bool needs_closing_tag; /* to tell this call from other JSON */
    bool may_be_document;   /* the bytes of `leads` also start the document */
    ArgumentReader reader;  /* of the arguments; its match and its doubt serve the parser too */
} ReplyParser;

void parser_start(ReplyParser *parser, const ReplyRules *rules, const MatchSpace *space,
                  ReplyPhase phase, bool drops_space);
/* After false, `parser` is of no more use. */
bool parser_push(ReplyParser *parser, uint8_t byte, ReplyOutput *out);
/* For a byte that breaks the rules and came all the same: the answer is text from here on. */
void parser_give_up(ReplyParser *parser, ReplyOutput *out);
/* Due after each byte that is kept. Voids snapshots. */
void parser_compact(ReplyParser *parser);
/* Releases what is held, unless it is the start of a call. */
void parser_finish(ReplyParser *parser, bool is_cut, ReplyOutput *out);
bool parser_may_end(const ReplyParser *parser);
FreeRun parser_free_run(const ReplyParser *parser);

#endif
