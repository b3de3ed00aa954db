/* Compiles a JSON schema into a grammar. Every value that the grammar takes is valid. */
#ifndef SNUG_GRAMMAR_SCHEMA_H
#define SNUG_GRAMMAR_SCHEMA_H

#include "grammar/grammar.h"

/* For all the schemas of one request: a few tenths of a second. */
#ifndef SCHEMA_MAX_STEPS
#define SCHEMA_MAX_STEPS 60000000
#endif

typedef struct SchemaOptions {
    bool is_strict;  /* refuses what it cannot enforce; otherwise that is left out */
    bool is_ordered; /* properties come in the schema's order */
    bool is_object;  /* the value must be an object too */
    /* How many other properties an object takes, if its schema lists some and is silent on the
     * rest. They follow the required ones. With more freedom, small models invent them for ever. */
    uint8_t max_unlisted;
} SchemaOptions;

/* Adds to `grammar`, with scratch on their ledger, and spends from `*steps_left`. A NULL schema
 * takes anything. On failure `grammar` are as they were. A bad schema is SNUG_BAD_USAGE. */
snug_status schema_compile(Grammar *grammar, const Value *schema, SchemaOptions options,
                           uint64_t *steps_left, uint32_t *node, snug_error *error);

#endif
