/* How each family of models frames its reasoning and its calls. An answer moves from phase to
 * phase along routes, which are the markers that lie between. */
#ifndef SNUG_CHAT_REPLY_STYLE_H
#define SNUG_CHAT_REPLY_STYLE_H

#include "base/utf8.h"
#include "chat/reply_place.h"

#define MAX_ROUTES 20

typedef enum ReplyPhase {
    PHASE_START,
    PHASE_REASONING,
    PHASE_ANSWER, /* the reasoning is over, and nothing has followed yet */
    PHASE_CONTENT,
    PHASE_DOCUMENT, /* the JSON of a response_format */
    PHASE_ARGUMENTS,
    PHASE_CALL_END,
    PHASE_CALL_LIST,   /* in a JSON array of calls */
    PHASE_CLOSING_TAG, /* all that the call lacks, and it may be left out */
    PHASE_AFTER_CALL,
    PHASE_BETWEEN_MESSAGES,
    PHASE_COMPLETE, /* only the end may follow */
    PHASE_ENDED,
    PHASE_REFUSED /* a route that leads here cannot be finished */
} ReplyPhase;

typedef enum RouteNeed {
    NEEDS_NOTHING,
    NEEDS_TEXT,
    NEEDS_ANSWER, /* text or a document */
    NEEDS_CALL,
    NEEDS_NO_REASONING_YET
} RouteNeed;

/* In a pattern, ~ is optional white space, @ a tool's name, # a letter or a digit, and what is in
 * parentheses may be left out. ^ ends a call's opening tag. Text that gets past a tag and a name
 * must go on to the end, and so must text that gets past ! with no prose before it. Until then, it
 * may still turn out to be text. */
typedef struct ReplyRoute {
    uint16_t from; /* a bit for each phase */
    uint8_t to, need;
    uint8_t sure, doubtful; /* places; in the others, the pattern is text */
    const char *pattern;
} ReplyRoute;

typedef enum ArgumentSyntax { ARGUMENTS_JSON, ARGUMENTS_XML, ARGUMENTS_GEMMA } ArgumentSyntax;

#define GEMMA_QUOTE "<|\"|>"

typedef struct ReplyStyle {
    ReplyRoute routes[MAX_ROUTES];
    uint32_t route_count;
    const char *reasoning_opened, *reasoning_closed; /* at the end of a prompt; or NULL */
    const char *strays; /* special tokens that mean nothing in content; or NULL */
    bool has_calls;
    bool has_headers; /* every message starts with one */
    ArgumentSyntax arguments;
    ReplyPhase after_arguments;
} ReplyStyle;

/* `template_text` may be NULL. */
ReplyStyle reply_style_detect(const char *template_text);
ReplyPhase reply_style_first_phase(const ReplyStyle *style, TextView prompt);
/* For an answer that the prompt has begun. */
ReplyPhase reply_style_phase_after(const ReplyStyle *style, TextView begun);
/* Whether a special token with this spelling is part of the style. */
bool reply_style_uses(const ReplyStyle *style, TextView spelling);
/* Whether a special token in content is dropped at this place. */
bool reply_style_is_stray(const ReplyStyle *style, TextView spelling, MarkerPlace place);

#endif
