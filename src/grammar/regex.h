/* A schema's patterns as a program for a nondeterministic machine. PCRE2 cannot tell whether a text
 * can still be finished within a length, which decoding must know. */
#ifndef SNUG_GRAMMAR_REGEX_H
#define SNUG_GRAMMAR_REGEX_H

#include "grammar/grammar.h"

#define REGEX_MAX_OPS 16384
#define REGEX_MAX_CONDITIONS 32

typedef enum RegexCode {
    REGEX_IN,     /* reads a character of the ranges */
    REGEX_NOT_IN, /* reads any other */
    REGEX_FORK,   /* goes on and jumps */
    REGEX_JUMP,
    REGEX_BEGIN,
    REGEX_END,
    REGEX_MATCH /* stays, whatever follows */
} RegexCode;

typedef struct RegexOp {
    uint8_t code, condition;
    int32_t jump; /* relative */
    TableSpan ranges;
} RegexOp;

/* A text must meet several conditions: each pattern, and each lookahead at a pattern's start.
 * Start one zeroed, with the buffers' ledgers set. */
typedef struct RegexProgram {
    Buffer ops, ranges;
    uint32_t entries[REGEX_MAX_CONDITIONS];
    uint32_t condition_count;
    uint32_t wanted; /* a bit for each condition that must match; the others must not */
} RegexProgram;

/* Where ECMAScript and Unicode-aware validators disagree, as on \d, it takes what both accept.
 * SNUG_BAD_USAGE sets `*reason`; SNUG_NO_FIT is for memory. */
snug_status regex_add(RegexProgram *program, TextView source, const char **reason);

#endif
