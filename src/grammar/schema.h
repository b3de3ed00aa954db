/* Compiles a JSON schema into a grammar, which accepts only values that the schema allows. */
#ifndef SNUG_GRAMMAR_SCHEMA_H
#define SNUG_GRAMMAR_SCHEMA_H

#include "grammar/grammar.h"

/* The budget for all the schemas of one request, which takes a few tenths of a second. */
#ifndef SCHEMA_MAX_STEPS
#define SCHEMA_MAX_STEPS 60000000
#endif

typedef struct SchemaOptions {
    bool is_strict;  /* refuse keywords that cannot be enforced, instead of ignoring them */
    bool is_ordered; /* properties come in the schema's order */
    bool is_object;  /* the value must also be an object */
    /* How many unlisted properties may follow the required ones, if a schema lists some and says
     * nothing of others. Without a limit, small models invent properties endlessly. */
    uint8_t max_unlisted;
} SchemaOptions;

/* Adds to `grammar`, with scratch on its ledger, and spends from `*steps_left`. A NULL schema
 * accepts anything. A bad schema is SNUG_BAD_USAGE. On failure, `grammar` is unchanged. */
snug_status schema_compile(Grammar *grammar, const Value *schema, SchemaOptions options,
                           uint64_t *steps_left, uint32_t *node, snug_error *error);

#endif
