/* Deterministic automata for strings that must match patterns and keep to a length. */
#ifndef SNUG_GRAMMAR_AUTOMATON_H
#define SNUG_GRAMMAR_AUTOMATON_H

#include "grammar/grammar.h"

#define AUTOMATON_MAX_STATES 4096

/* Gives a SHAPE_TEXT, whose lengths are set, the automaton for all of `patterns`. It spends from
 * `*steps_left`. SNUG_BAD_USAGE sets `*reason`; SNUG_NO_FIT is for memory. */
snug_status automaton_build(Grammar *grammar, const TextView *patterns, size_t count,
                            GrammarShape *shape, uint64_t *steps_left, const char **reason);

/* A string is in `state` after `length` characters. The first state is 0. */
bool automaton_may_finish(const Grammar *grammar, const GrammarShape *shape, uint32_t state,
                          uint32_t length);
bool automaton_accepts(const Grammar *grammar, const GrammarShape *shape, uint32_t state,
                       uint32_t length);
FreeRun automaton_free_run(const Grammar *grammar, const GrammarShape *shape, uint32_t state,
                           uint32_t length);
/* Moves on by one of `codes`, if the string can be finished from there. */
bool automaton_step(const Grammar *grammar, const GrammarShape *shape, uint32_t *state,
                    uint32_t length, CodeRange codes);

#endif
