/* The inside of the schema compiler. A node stands for a list of demands that a value must all
 * meet. Spelling out $ref, allOf and the choices among them gives alternatives, each a list of
 * plain demands, which merge into shapes. Equal lists share a node, so recursion ends. */
#ifndef SNUG_GRAMMAR_COMPILER_H
#define SNUG_GRAMMAR_COMPILER_H

#include "grammar/keywords.h"
#include "grammar/schema.h"

#define MAX_DEMANDS 32
#define KNOWN_BUCKETS 512

typedef enum DemandKind {
    DEMAND_SCHEMA,
    DEMAND_OWN_KEYWORDS, /* a schema without those that lead to other schemas for the same value */
    DEMAND_CONSTANT,
    DEMAND_KEY_PATTERN, /* a string that matches the source's key */
    DEMAND_PROPERTY     /* an object has the property that the source names */
} DemandKind;

typedef struct Demand {
    const Value *source;
    DemandKind kind;
} Demand;

typedef struct DemandList {
    Demand items[MAX_DEMANDS];
    uint32_t count;
} DemandList;

typedef struct SchemaCompiler {
    Grammar *grammar;
    const Value *root;
    SchemaOptions options;
    bool seeks_overlap; /* may take too much, but must not miss a valid value */
    uint64_t *steps_left;
    snug_status status; /* the first failure; later steps do nothing */
    snug_error *error;

    Buffer known, known_demands; /* the lists that have a node or a shape */
    uint32_t buckets[KNOWN_BUCKETS];
    Buffer automata; /* those that were built, to use again */
    Buffer checked;  /* the schemas whose oneOf is known to be safe */
    uint32_t extra_width;
    bool has_reference, has_inner_id;

    /* The alternative at hand, and what those before it have given the node at hand. */
    DemandList plain;
    Keywords said[MAX_DEMANDS];
    Buffer shapes, strings, words;
} SchemaCompiler;

/* What a list of demands is known as, besides a shape_kind. */
#define KNOWN_AS_NODE 100

void compiler_fail(SchemaCompiler *compiler, const char *format, ...) PRINTF_LIKE(2);
/* Fails only a strict schema. In another, what is not enforced may forbid unlisted properties. */
#define COMPILER_REFUSE(work, ...)                                                                 \
    ((work)->options.is_strict ? compiler_fail((work), __VA_ARGS__)                                \
                               : (void)((work)->options.max_unlisted = 0))
/* These four return whether all is still well. */
bool compiler_is_well(const SchemaCompiler *compiler);
bool compiler_has_memory(SchemaCompiler *compiler, bool allocated);
bool compiler_spend(SchemaCompiler *compiler, uint64_t steps);
bool compiler_append(SchemaCompiler *compiler, Buffer *array, const void *data, size_t bytes);

/* `source` may be NULL, which adds nothing. */
void compiler_demand(SchemaCompiler *compiler, DemandList *list, const Value *source,
                     DemandKind kind);
/* The index that `list` is known by. If it is new, that is `fresh`. */
uint32_t compiler_intern(SchemaCompiler *compiler, const DemandList *list, uint32_t as,
                         uint32_t fresh);
/* A node for `list`, whose shapes are made later. */
uint32_t compiler_node(SchemaCompiler *compiler, const DemandList *list);
/* Finds the lists of nodes in turn. `*cursor` starts at 0. */
bool compiler_next_node(const SchemaCompiler *compiler, uint32_t *cursor, DemandList *list,
                        uint32_t *node);
/* Appends a grammar_word to `words`. */
void compiler_add_word(SchemaCompiler *compiler, Buffer *words, TextView text, uint32_t meaning);
/* Reads a schema's keywords, and refuses those that cannot be enforced. */
void compiler_read(SchemaCompiler *compiler, const Value *schema, Keywords *keywords);
/* What a $ref points to, or NULL. */
const Value *compiler_resolve(SchemaCompiler *compiler, const Value *reference);

/* Gives the node at hand the shapes and words of the alternative at hand. */
void shapes_add_alternative(SchemaCompiler *compiler);
/* These merge the alternative at hand. The last returns false if no string is left. */
void shapes_merge_lengths(SchemaCompiler *compiler, Keyword least, Keyword most,
                          GrammarShape *shape);
void shapes_merge_object(SchemaCompiler *compiler, GrammarShape *shape);
bool shapes_merge_text(SchemaCompiler *compiler, bool with_formats, GrammarShape *shape);

#endif
