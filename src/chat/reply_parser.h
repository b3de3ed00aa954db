/* Reads an answer a byte at a time, so it does not matter where tokens cut it. The same steps split
 * the answer and, tried on a copy without an output, judge a token for the mask. */
#ifndef SNUG_CHAT_REPLY_PARSER_H
#define SNUG_CHAT_REPLY_PARSER_H

#include "chat/reply_arguments.h"
#include "chat/reply_header.h"
#include "chat/reply_leads.h"

/* A copy is a snapshot, as of a json_match. */
typedef struct reply_parser {
    const reply_rules *rules;
    const match_space *space;
    route_leads leads;
    header_reader header;
    place_tracker places;
    uint8_t phase;
    uint8_t blanks;     /* in a row */
    uint8_t call_count; /* wraps around, but never to 0 */
    bool drops_space;   /* the tokenizer puts one before the first word */
    bool has_reasoned;
    bool is_draft;          /* takes only calls from here on */
    bool needs_closing_tag; /* to tell this call from other JSON */
    bool may_be_document;   /* the bytes of `leads` also start the document */
    argument_reader reader; /* of the arguments; its match and its doubt serve the parser too */
} reply_parser;

void parser_start(reply_parser *parser, const reply_rules *rules, const match_space *space,
                  reply_phase phase, bool drops_space);
/* After false, `parser` is of no more use. */
bool parser_push(reply_parser *parser, uint8_t byte, reply_output *out);
/* For a byte that breaks the rules and came all the same: the answer is text from here on. */
void parser_give_up(reply_parser *parser, reply_output *out);
/* Due after each byte that is kept. Voids snapshots. */
void parser_compact(reply_parser *parser);
/* Releases what is held, unless it is the start of a call. */
void parser_finish(reply_parser *parser, bool is_cut, reply_output *out);
bool parser_may_end(const reply_parser *parser);
free_run parser_free_run(const reply_parser *parser);

#endif
