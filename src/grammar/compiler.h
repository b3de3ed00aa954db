/* The inside of the schema compiler. A node stands for a list of constraints that a value must all
 * meet. Expanding $ref, allOf, anyOf and oneOf turns the list into alternatives, each a list of
 * plain constraints, which are merged into shapes. Equal lists share a node, so a recursive schema
 * compiles to a finite grammar. */
#ifndef SNUG_GRAMMAR_COMPILER_H
#define SNUG_GRAMMAR_COMPILER_H

#include "grammar/keywords.h"
#include "grammar/schema.h"

#define MAX_CONSTRAINTS 32
#define KNOWN_BUCKETS 512

typedef enum ConstraintKind {
    CONSTRAINT_SCHEMA,
    CONSTRAINT_KEYWORDS, /* a schema without KEY_REF and later keywords ($ref, allOf, etc.) */
    CONSTRAINT_CONST,
    CONSTRAINT_KEY_PATTERN, /* a string must match the regex in `source->key` */
    CONSTRAINT_PROPERTY     /* an object must have the property that `source` names */
} ConstraintKind;

typedef struct Constraint {
    const Value *source;
    ConstraintKind kind;
} Constraint;

typedef struct ConstraintList {
    Constraint items[MAX_CONSTRAINTS];
    uint32_t count;
} ConstraintList;

typedef struct SchemaCompiler {
    Grammar *grammar;
    const Value *root;
    SchemaOptions options;
    bool seeks_overlap; /* testing a oneOf for overlap: may accept too much, never too little */
    uint64_t *steps_left;
    snug_status status; /* the first failure, after which the compiler does nothing */
    snug_error *error;

    Buffer known, known_items; /* the ConstraintLists seen so far, so equal ones are reused */
    uint32_t buckets[KNOWN_BUCKETS];
    Buffer automata; /* the automata built so far for string patterns, for reuse */
    uint32_t extra_width;
    bool has_reference, has_inner_id;

    /* `plain` is the alternative being compiled, and `keywords` has an entry for each of its
     * constraints. The three buffers collect what all alternatives add to the current node. */
    ConstraintList plain;
    Keywords keywords[MAX_CONSTRAINTS];
    Buffer shapes, strings, words;
} SchemaCompiler;

/* Values for compiler_intern's `as`, besides any ShapeKind: a node, or a checked oneOf. */
enum { KNOWN_AS_NODE = 100, KNOWN_AS_ONE_OF };

void compiler_fail(SchemaCompiler *compiler, const char *format, ...) PRINTF_LIKE(2);
/* Handles a keyword that cannot be enforced. A strict schema fails. Otherwise objects that list
 * properties allow no others by default from here on, as the ignored keyword may forbid them. */
#define COMPILER_REFUSE(compiler, ...)                                                             \
    ((compiler)->options.is_strict ? compiler_fail((compiler), __VA_ARGS__)                        \
                                   : (void)((compiler)->options.max_unlisted = 0))
/* These five return false once the compiler has failed. */
bool compiler_ok(const SchemaCompiler *compiler);
bool compiler_has_memory(SchemaCompiler *compiler, bool allocated);
bool compiler_spend(SchemaCompiler *compiler, uint64_t steps);
bool compiler_append(SchemaCompiler *compiler, Buffer *array, const void *data, size_t bytes);
bool compiler_add_rows(SchemaCompiler *compiler, GrammarTable table, const void *rows,
                       size_t bytes);

/* Adds a constraint to `list`, unless `source` is NULL or the list already has it. */
void compiler_require(SchemaCompiler *compiler, ConstraintList *list, const Value *source,
                      ConstraintKind kind);
/* Returns the value stored for the key (`list`, `as`). A new key stores and returns `fresh`. */
uint32_t compiler_intern(SchemaCompiler *compiler, const ConstraintList *list, uint32_t as,
                         uint32_t fresh);
/* Returns the node for `list`. Its shapes are filled in later. */
uint32_t compiler_node(SchemaCompiler *compiler, const ConstraintList *list);
/* Iterates over the nodes and their lists, even those added meanwhile. `*cursor` starts at 0. */
bool compiler_next_node(const SchemaCompiler *compiler, uint32_t *cursor, ConstraintList *list,
                        uint32_t *node);
void compiler_add_word(SchemaCompiler *compiler, Buffer *words, TextView text, uint32_t value);
/* Reads a schema's keywords, and refuses those that cannot be enforced. */
void compiler_read(SchemaCompiler *compiler, const Value *schema, Keywords *keywords);
/* What a $ref points to, or NULL. */
const Value *compiler_resolve(SchemaCompiler *compiler, const Value *reference);

/* Adds the shapes and words of the current alternative to the current node. Defined in shapes.c. */
void shapes_add_alternative(SchemaCompiler *compiler);

#endif
