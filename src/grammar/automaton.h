/* Deterministic automata for strings that must match patterns and stay within a length. */
#ifndef SNUG_GRAMMAR_AUTOMATON_H
#define SNUG_GRAMMAR_AUTOMATON_H

#include "grammar/grammar.h"

#define AUTOMATON_MAX_STATES 4096

/* Builds the automaton for all `patterns` in `shape`, a SHAPE_TEXT with its length bounds set.
 * Spends from `*steps_left`. SNUG_BAD_USAGE sets `*reason`; SNUG_NO_FIT is a lack of memory. */
snug_status automaton_build(Grammar *grammar, const TextView *patterns, size_t count,
                            GrammarShape *shape, uint64_t *steps_left, const char **reason);

/* These query a string that is in `state` after `length` characters. The start state is 0. */
bool automaton_may_finish(const Grammar *grammar, const GrammarShape *shape, uint32_t state,
                          uint32_t length);
bool automaton_accepts(const Grammar *grammar, const GrammarShape *shape, uint32_t state,
                       uint32_t length);
FreeRun automaton_free_run(const Grammar *grammar, const GrammarShape *shape, uint32_t state,
                           uint32_t length);
/* Advances `*state` by a character in `codes`. False if none lets the string be finished. */
bool automaton_step(const Grammar *grammar, const GrammarShape *shape, uint32_t *state,
                    uint32_t length, CodeRange codes);

#endif
