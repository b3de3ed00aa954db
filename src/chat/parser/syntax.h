/* How each family of models writes reasoning and tool calls, as a state machine. A reply moves
 * between phases by transitions, each of which matches one marker, such as </think>. */
#ifndef SNUG_CHAT_PARSER_SYNTAX_H
#define SNUG_CHAT_PARSER_SYNTAX_H

#include <stdbool.h>
#include <stdint.h>

#include "base/utf8.h"

#define MAX_TRANSITIONS 20

/* Where in prose a marker stands. Each place is a bit, so that a transition can name several. A
 * marker has one place: OPENING, IN_QUOTES and IN_CODE take priority, in that order. */
typedef enum MarkerPlace {
    PLACE_OPENING = 1,     /* only white space has come since the last marker */
    PLACE_APART = 2,       /* anywhere else: at a line's start, after ". ", straight after ":" */
    PLACE_AFTER_WORD = 4,  /* straight after an ASCII letter or digit */
    PLACE_IN_SENTENCE = 8, /* after "(", or after spaces or tabs that do not follow . ! or ? */
    PLACE_IN_CODE = 16,    /* in a Markdown code span or code block */
    PLACE_IN_QUOTES = 32   /* straight after an opening quotation mark */
} MarkerPlace;

typedef enum ReplyPhase {
    PHASE_START,
    PHASE_REASONING,
    PHASE_ANSWER, /* the reasoning is over, and nothing has followed yet */
    PHASE_CONTENT,
    PHASE_DOCUMENT, /* the JSON of a response_format */
    PHASE_ARGUMENTS,
    PHASE_CALL_END,
    PHASE_CALL_LIST,   /* after a call in a list: a JSON array, or DeepSeek's block of calls */
    PHASE_CLOSING_TAG, /* the call lacks only its closing tag, which is optional */
    PHASE_AFTER_CALL,
    PHASE_BETWEEN_MESSAGES,
    PHASE_COMPLETE, /* only the end of the reply may follow */
    PHASE_ENDED,
    PHASE_REFUSED /* a token that completes a transition to this phase is masked */
} ReplyPhase;

typedef enum TransitionNeed {
    NEEDS_NOTHING,
    NEEDS_TEXT,
    NEEDS_ANSWER, /* the request allows text or a JSON document */
    NEEDS_CALL,
    NEEDS_NO_REASONING_YET
} TransitionNeed;

/* In a pattern, ~ is optional white space, @ is a tool's name, # is a letter or a digit, and
 * parentheses enclose an optional part. ^ marks the end of a call's opening tag. The model is
 * committed to the pattern once it is past both that tag and a name, or past a ! with no prose
 * before the pattern. Until then, the bytes may still turn out to be text. */
typedef struct Transition {
    uint16_t from; /* a bit for each ReplyPhase in which the transition applies */
    uint8_t to, need;
    /* These are sets of MarkerPlace. The pattern is syntax at a `sure` place, may be syntax or text
     * at an `ambiguous` place, and is text anywhere else. */
    uint8_t sure, ambiguous;
    const char *pattern;
} Transition;

typedef enum ArgumentSyntax { ARGUMENTS_JSON, ARGUMENTS_XML, ARGUMENTS_GEMMA } ArgumentSyntax;

#define GEMMA_QUOTE "<|\"|>"

typedef struct ReplySyntax {
    Transition transitions[MAX_TRANSITIONS];
    uint32_t transition_count;
    const char *reasoning_opened, *reasoning_closed; /* markers that may end a prompt; or NULL */
    const char *strays; /* special tokens to drop from content, concatenated; or NULL */
    bool has_calls;
    bool has_headers;   /* every message starts with a Harmony header */
    bool has_tag_lines; /* templates give each tag of a call a line of its own */
    ArgumentSyntax arguments;
    ReplyPhase after_arguments;
} ReplySyntax;

/* Finds the syntax from the markers that a chat template contains. NULL gives plain text. */
ReplySyntax reply_syntax_detect(const char *template_text);
/* The phase that a reply starts in. `prefix` is reply text already in the prompt, or empty. */
ReplyPhase reply_syntax_first_phase(const ReplySyntax *syntax, TextView prompt, TextView prefix);
/* Whether a special token with this spelling is part of the syntax. */
bool reply_syntax_uses(const ReplySyntax *syntax, TextView spelling);
/* Whether a special token in content is dropped at this place. */
bool reply_syntax_is_stray(const ReplySyntax *syntax, TextView spelling, MarkerPlace place);

static inline bool is_blank(uint8_t byte) {
    return byte == ' ' || byte == '\n' || byte == '\t' || byte == '\r';
}

/* A marker that may be meant as syntax or as text. The parser takes the reading that leaves the
 * model unconstrained, or else the usual one. It records the ambiguity, so that an alternative
 * parser can follow the other reading. */
typedef enum AmbiguityKind {
    AMBIGUITY_NONE,
    /* By default, the next four are read as text. */
    AMBIGUITY_CALL,           /* a call inside reasoning, or one without its opening tag */
    AMBIGUITY_MENTIONED_CALL, /* a call in code, or in the middle of a sentence */
    AMBIGUITY_MENTIONED_END,  /* the end of reasoning or of a message, in code or mid-sentence */
    AMBIGUITY_INNER_END, /* the end of a value, which may be part of an example inside the value */
    /* By default, this one is read as a marker. */
    AMBIGUITY_LAST_END /* the end of the last value and of the arguments */
} AmbiguityKind;

typedef struct Ambiguity {
    uint8_t kind;       /* the latest ambiguity that the parser met */
    uint8_t overridden; /* the kind that this parser must read the other way, if any */
} Ambiguity;

/* Records an ambiguity, and returns whether to read it the other way. An override applies once,
 * except for AMBIGUITY_INNER_END: a model that garbles one value's markers garbles more. */
static inline bool ambiguity_record(Ambiguity *ambiguity, AmbiguityKind kind) {
    const bool is_overridden = ambiguity->overridden == kind;
    ambiguity->kind = kind;
    if (is_overridden && kind != AMBIGUITY_INNER_END) {
        ambiguity->overridden = AMBIGUITY_NONE;
    }
    return is_overridden;
}

#endif
