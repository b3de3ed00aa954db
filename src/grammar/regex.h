/* Compiles a schema's patterns to a nondeterministic automaton. PCRE2 cannot tell whether a text
 * can still match within a length, which constrained decoding must know. */
#ifndef SNUG_GRAMMAR_REGEX_H
#define SNUG_GRAMMAR_REGEX_H

#include "grammar/grammar.h"

#define REGEX_MAX_OPS 16384
#define REGEX_MAX_CONDITIONS 32

typedef enum RegexCode {
    REGEX_IN,     /* consumes a character that is in the ranges */
    REGEX_NOT_IN, /* consumes a character that is not in the ranges */
    REGEX_FORK,   /* continues both at the next op and at the jump's target */
    REGEX_JUMP,
    REGEX_BEGIN,
    REGEX_END,
    REGEX_MATCH /* the condition has matched, whatever follows */
} RegexCode;

typedef struct RegexOp {
    uint8_t code, condition;
    int32_t jump; /* the target, relative to this op */
    TableSpan ranges;
} RegexOp;

/* A text must meet several conditions: each pattern, and each lookahead at a pattern's start.
 * Start one zeroed, with the buffers' ledgers set. */
typedef struct RegexProgram {
    Buffer ops, ranges;
    uint32_t entries[REGEX_MAX_CONDITIONS];
    uint32_t condition_count;
    uint32_t positive; /* a bit for each condition that must match; the others must not */
} RegexProgram;

/* Where ECMAScript and Unicode-aware validators disagree, as on \d, only what both accept is
 * matched. SNUG_BAD_USAGE sets `*reason`; SNUG_NO_FIT means that memory ran out. */
snug_status regex_add(RegexProgram *program, TextView source, const char **reason);

#endif
