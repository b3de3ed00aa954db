/* JSON schemas, compiled into tables. A node is a choice of shapes, and a shape describes values of
 * one kind. Both know their height, the least nesting of such a value, so that decoding never
 * enters what it cannot finish. */
#ifndef SNUG_GRAMMAR_GRAMMAR_H
#define SNUG_GRAMMAR_GRAMMAR_H

#include "base/buffer.h"
#include "base/utf8.h"
#include "grammar/decimal.h"
#include "grammar/free_run.h"

#define GRAMMAR_MAX_DEPTH 32     /* of a value's nesting */
#define GRAMMAR_MAX_WIDTH 64     /* shapes that one value may still turn out to have */
#define GRAMMAR_MAX_UNORDERED 64 /* an object with more properties takes them in order */
#define GRAMMAR_NEVER 0          /* the node that no value matches */
#define GRAMMAR_ENDLESS UINT32_MAX
#define LAST_CODE_POINT 0x10ffff

typedef struct table_span {
    uint32_t first, count;
} table_span;

typedef struct code_range {
    uint32_t low, high;
} code_range;

typedef struct grammar_node {
    table_span shapes; /* in TABLE_LISTS */
    uint32_t height;
} grammar_node;

typedef enum shape_kind {
    SHAPE_OBJECT,
    SHAPE_ARRAY,
    SHAPE_TEXT,
    SHAPE_STRINGS, /* a choice of strings */
    SHAPE_NUMBER,
    SHAPE_WORDS /* a choice of numbers, true, false and null, as they are spelled */
} shape_kind;

/* What the first byte of a value tells. */
typedef enum value_class { CLASS_OBJECT, CLASS_ARRAY, CLASS_STRING, CLASS_BARE } value_class;

/* Reads code points. It has no states where any text will do. */
typedef struct text_automaton {
    table_span states; /* the first is the start; each is a table_span of edges */
    uint32_t lengths;  /* in TABLE_LISTS: its shortest endings, then its loops */
} text_automaton;

typedef struct grammar_shape {
    shape_kind kind;
    uint32_t height;
    uint32_t min, max; /* characters, items or members */
    table_span words;  /* sorted: the choices, or the names of the properties */
    union {
        struct {
            uint32_t properties, required; /* the first one, and a count */
            uint32_t other_names, other_values;
            bool is_ordered;
            uint8_t max_others; /* after the required ones; 0 for no such rule */
        } object;
        struct {
            table_span prefix; /* nodes, in TABLE_LISTS */
            uint32_t rest;
        } array;
        text_automaton text;
        uint32_t range;
    };
} grammar_shape;

typedef struct grammar_property {
    uint32_t node;
    uint16_t required_before; /* how many earlier ones are */
    bool is_required;
} grammar_property;

typedef struct grammar_word {
    table_span text;
    uint32_t meaning; /* such as the position of the property that it names */
} grammar_word;

typedef struct grammar_edge {
    code_range codes;
    uint32_t target;
} grammar_edge;

typedef enum grammar_table {
    TABLE_NODES,
    TABLE_SHAPES,
    TABLE_PROPERTIES,
    TABLE_WORDS,
    TABLE_TEXT,
    TABLE_RANGES,
    TABLE_STATES,
    TABLE_EDGES,
    TABLE_LISTS,
    TABLE_COUNT
} grammar_table;

typedef struct grammar {
    buffer tables[TABLE_COUNT];
    uint32_t width; /* the shapes to make room for at one place of a value */
} grammar;

#define GRAMMAR_ROW(rules, table, type, index) ((type *)(rules)->tables[table].data + (index))
#define GRAMMAR_ROWS(rules, table, type) ((uint32_t)((rules)->tables[table].size / sizeof(type)))

static inline grammar_node *grammar_node_at(const grammar *rules, uint32_t index) {
    return GRAMMAR_ROW(rules, TABLE_NODES, grammar_node, index);
}

static inline grammar_shape *grammar_shape_at(const grammar *rules, uint32_t index) {
    return GRAMMAR_ROW(rules, TABLE_SHAPES, grammar_shape, index);
}

static inline grammar_word *grammar_word_at(const grammar *rules, uint32_t index) {
    return GRAMMAR_ROW(rules, TABLE_WORDS, grammar_word, index);
}

static inline uint32_t grammar_listed(const grammar *rules, uint32_t index) {
    return *GRAMMAR_ROW(rules, TABLE_LISTS, uint32_t, index);
}

static inline const grammar_property *
grammar_property_of(const grammar *rules, const grammar_shape *object, uint32_t position) {
    return GRAMMAR_ROW(rules, TABLE_PROPERTIES, grammar_property,
                       object->object.properties + position);
}

static inline value_class shape_class(const grammar_shape *shape) {
    static const value_class classes[] = {CLASS_OBJECT, CLASS_ARRAY, CLASS_STRING,
                                          CLASS_STRING, CLASS_BARE,  CLASS_BARE};
    return classes[shape->kind];
}

void grammar_init(grammar *rules, ledger *book);
void grammar_release(grammar *rules);
/* Fills a new grammar, with no spare room. False past its ledger's limit. */
bool grammar_copy(const grammar *from, grammar *to);
/* Forgets what was added since `before` was copied from `*rules`. */
void grammar_truncate(grammar *rules, const grammar *before);

/* The node of an array's item, or GRAMMAR_NEVER past the last one. */
uint32_t grammar_item(const grammar *rules, const grammar_shape *array, uint32_t position);
/* Works out the heights of the nodes from `first_node` on, and of their shapes. */
void grammar_measure(grammar *rules, uint32_t first_node);

text_view grammar_word_text(const grammar *rules, uint32_t word);
void grammar_sort_words(grammar *rules, table_span words);
/* `words` agree in their first `offset` bytes. Keeps those that go on with something from `low` to
 * `high`, in the order of bytes. */
table_span grammar_narrow_words(const grammar *rules, table_span words, uint32_t offset,
                                text_view low, text_view high);
/* The one of such words that ends at `offset`, or NULL. */
const grammar_word *grammar_whole_word(const grammar *rules, table_span words, uint32_t offset);

#endif
