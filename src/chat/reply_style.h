/* How each family of models frames its reasoning and its calls. An answer moves from phase to
 * phase along routes, which are the markers that lie between. */
#ifndef SNUG_CHAT_REPLY_STYLE_H
#define SNUG_CHAT_REPLY_STYLE_H

#include "base/utf8.h"
#include "chat/reply_place.h"

#define MAX_ROUTES 20

typedef enum reply_phase {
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
} reply_phase;

typedef enum route_need {
    NEEDS_NOTHING,
    NEEDS_TEXT,
    NEEDS_ANSWER, /* text or a document */
    NEEDS_CALL,
    NEEDS_NO_REASONING_YET
} route_need;

/* In a pattern, ~ is optional white space, @ a tool's name, # a letter or a digit, and what is in
 * parentheses may be left out. ^ ends a call's opening tag. Text that gets past a tag and a name
 * must go on to the end, and so must text that gets past ! with no prose before it. Until then, it
 * may still turn out to be text. */
typedef struct reply_route {
    uint16_t from; /* a bit for each phase */
    uint8_t to, need;
    uint8_t sure, doubtful; /* places; in the others, the pattern is text */
    const char *pattern;
} reply_route;

typedef enum argument_syntax { ARGUMENTS_JSON, ARGUMENTS_XML, ARGUMENTS_GEMMA } argument_syntax;

#define GEMMA_QUOTE "<|\"|>"

typedef struct reply_style {
    reply_route routes[MAX_ROUTES];
    uint32_t route_count;
    const char *reasoning_opened, *reasoning_closed; /* at the end of a prompt; or NULL */
    const char *strays; /* special tokens that mean nothing in content; or NULL */
    bool has_calls;
    bool has_headers; /* every message starts with one */
    argument_syntax arguments;
    reply_phase after_arguments;
} reply_style;

/* `template_text` may be NULL. */
reply_style reply_style_detect(const char *template_text);
reply_phase reply_style_first_phase(const reply_style *style, text_view prompt);
/* For an answer that the prompt has begun. */
reply_phase reply_style_phase_after(const reply_style *style, text_view begun);
/* Whether a special token with this spelling is part of the style. */
bool reply_style_uses(const reply_style *style, text_view spelling);
/* Whether a special token in content is dropped at this place. */
bool reply_style_is_stray(const reply_style *style, text_view spelling, marker_place place);

#endif
