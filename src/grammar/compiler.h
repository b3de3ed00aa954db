/* The inside of the schema compiler. A node stands for a list of demands that a value must all
 * meet. Spelling out $ref, allOf and the choices among them gives alternatives, each a list of
 * plain demands, which merge into shapes. Equal lists share a node, so recursion ends. */
#ifndef SNUG_GRAMMAR_COMPILER_H
#define SNUG_GRAMMAR_COMPILER_H

#include "grammar/keywords.h"
#include "grammar/schema.h"

#define MAX_DEMANDS 32
#define KNOWN_BUCKETS 512

typedef enum demand_kind {
    DEMAND_SCHEMA,
    DEMAND_OWN_KEYWORDS, /* a schema without those that lead to other schemas for the same value */
    DEMAND_CONSTANT,
    DEMAND_KEY_PATTERN, /* a string that matches the source's key */
    DEMAND_PROPERTY     /* an object has the property that the source names */
} demand_kind;

typedef struct demand {
    const value *source;
    demand_kind kind;
} demand;

typedef struct demand_list {
    demand items[MAX_DEMANDS];
    uint32_t count;
} demand_list;

typedef struct compiler {
    grammar *rules;
    const value *root;
    schema_options options;
    bool seeks_overlap; /* may take too much, but must not miss a valid value */
    uint64_t *steps_left;
    snug_status status; /* the first failure; later steps do nothing */
    snug_error *error;

    buffer known, known_demands; /* the lists that have a node or a shape */
    uint32_t buckets[KNOWN_BUCKETS];
    buffer automata; /* those that were built, to use again */
    buffer checked;  /* the schemas whose oneOf is known to be safe */
    uint32_t extra_width;
    bool has_reference, has_inner_id;

    /* The alternative at hand, and what those before it have given the node at hand. */
    demand_list plain;
    keywords said[MAX_DEMANDS];
    buffer shapes, strings, words;
} compiler;

/* What a list of demands is known as, besides a shape_kind. */
#define KNOWN_AS_NODE 100

void compiler_fail(compiler *work, const char *format, ...) PRINTF_LIKE(2);
/* Fails only a strict schema. In another, what is not enforced may forbid unlisted properties. */
#define COMPILER_REFUSE(work, ...)                                                                 \
    ((work)->options.is_strict ? compiler_fail((work), __VA_ARGS__)                                \
                               : (void)((work)->options.max_unlisted = 0))
/* These four return whether all is still well. */
bool compiler_is_well(const compiler *work);
bool compiler_has_memory(compiler *work, bool allocated);
bool compiler_spend(compiler *work, uint64_t steps);
bool compiler_append(compiler *work, buffer *array, const void *data, size_t bytes);

/* `source` may be NULL, which adds nothing. */
void compiler_demand(compiler *work, demand_list *list, const value *source, demand_kind kind);
/* The index that `list` is known by. If it is new, that is `fresh`. */
uint32_t compiler_intern(compiler *work, const demand_list *list, uint32_t as, uint32_t fresh);
/* A node for `list`, whose shapes are made later. */
uint32_t compiler_node(compiler *work, const demand_list *list);
/* Finds the lists of nodes in turn. `*cursor` starts at 0. */
bool compiler_next_node(const compiler *work, uint32_t *cursor, demand_list *list, uint32_t *node);
/* Appends a grammar_word to `words`. */
void compiler_add_word(compiler *work, buffer *words, text_view text, uint32_t meaning);
/* Reads a schema's keywords, and refuses those that cannot be enforced. */
void compiler_read(compiler *work, const value *schema, keywords *found);
/* What a $ref points to, or NULL. */
const value *compiler_resolve(compiler *work, const value *reference);

/* Gives the node at hand the shapes and words of the alternative at hand. */
void shapes_add_alternative(compiler *work);
/* These merge the alternative at hand. The last returns false if no string is left. */
void shapes_merge_lengths(compiler *work, keyword least, keyword most, grammar_shape *shape);
void shapes_merge_object(compiler *work, grammar_shape *shape);
bool shapes_merge_text(compiler *work, bool with_formats, grammar_shape *shape);

#endif
