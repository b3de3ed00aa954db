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

typedef struct TableSpan {
    uint32_t first, count;
} TableSpan;

typedef struct CodeRange {
    uint32_t low, high;
} CodeRange;

typedef struct GrammarNode {
    TableSpan shapes; /* in TABLE_LISTS */
    uint32_t height;
} GrammarNode;

typedef enum ShapeKind {
    SHAPE_OBJECT,
    SHAPE_ARRAY,
    SHAPE_TEXT,
    SHAPE_STRINGS, /* a choice of strings */
    SHAPE_NUMBER,
    SHAPE_WORDS /* a choice of numbers, true, false and null, as they are spelled */
} ShapeKind;

/* What the first byte of a value tells. */
typedef enum ValueClass { CLASS_OBJECT, CLASS_ARRAY, CLASS_STRING, CLASS_BARE } ValueClass;

/* Reads code points. It has no states where any text will do. */
typedef struct TextAutomaton {
    TableSpan states; /* the first is the start; each is a table_span of edges */
    uint32_t lengths; /* in TABLE_LISTS: its shortest endings, then its loops */
} TextAutomaton;

typedef struct GrammarShape {
    ShapeKind kind;
    uint32_t height;
    uint32_t min, max; /* characters, items or members */
    TableSpan words;   /* sorted: the choices, or the names of the properties */
    union {
        struct {
            uint32_t properties, required; /* the first one, and a count */
            uint32_t other_names, other_values;
            bool is_ordered;
            uint8_t max_others; /* after the required ones; 0 for no such rule */
        } object;
        struct {
            TableSpan prefix; /* nodes, in TABLE_LISTS */
            uint32_t rest;
        } array;
        TextAutomaton text;
        uint32_t range;
    };
} GrammarShape;

typedef struct GrammarProperty {
    uint32_t node;
    uint16_t required_before; /* how many earlier ones are */
    bool is_required;
} GrammarProperty;

typedef struct GrammarWord {
    TableSpan text;
    uint32_t meaning; /* such as the position of the property that it names */
} GrammarWord;

typedef struct GrammarEdge {
    CodeRange codes;
    uint32_t target;
} GrammarEdge;

typedef enum GrammarTable {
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
} GrammarTable;

typedef struct Grammar {
    Buffer tables[TABLE_COUNT];
    uint32_t width; /* the shapes to make room for at one place of a value */
} Grammar;

#define GRAMMAR_ROW(rules, table, type, index) ((type *)(rules)->tables[table].data + (index))
#define GRAMMAR_ROWS(rules, table, type) ((uint32_t)((rules)->tables[table].size / sizeof(type)))

static inline GrammarNode *grammar_node_at(const Grammar *grammar, uint32_t index) {
    return GRAMMAR_ROW(grammar, TABLE_NODES, GrammarNode, index);
}

static inline GrammarShape *grammar_shape_at(const Grammar *grammar, uint32_t index) {
    return GRAMMAR_ROW(grammar, TABLE_SHAPES, GrammarShape, index);
}

static inline GrammarWord *grammar_word_at(const Grammar *grammar, uint32_t index) {
    return GRAMMAR_ROW(grammar, TABLE_WORDS, GrammarWord, index);
}

static inline uint32_t grammar_listed(const Grammar *grammar, uint32_t index) {
    return *GRAMMAR_ROW(grammar, TABLE_LISTS, uint32_t, index);
}

static inline const GrammarProperty *
grammar_property_of(const Grammar *grammar, const GrammarShape *object, uint32_t position) {
    return GRAMMAR_ROW(grammar, TABLE_PROPERTIES, GrammarProperty,
                       object->object.properties + position);
}

static inline ValueClass shape_class(const GrammarShape *shape) {
    static const ValueClass classes[] = {CLASS_OBJECT, CLASS_ARRAY, CLASS_STRING,
                                         CLASS_STRING, CLASS_BARE,  CLASS_BARE};
    return classes[shape->kind];
}

void grammar_init(Grammar *grammar, Ledger *ledger);
void grammar_release(Grammar *grammar);
/* Fills a new grammar, with no spare room. False past its ledger's limit. */
bool grammar_copy(const Grammar *from, Grammar *to);
/* Forgets what was added since `before` was copied from `*rules`. */
void grammar_truncate(Grammar *grammar, const Grammar *before);

/* The node of an array's item, or GRAMMAR_NEVER past the last one. */
uint32_t grammar_item(const Grammar *grammar, const GrammarShape *array, uint32_t position);
/* Works out the heights of the nodes from `first_node` on, and of their shapes. */
void grammar_measure(Grammar *grammar, uint32_t first_node);

TextView grammar_word_text(const Grammar *grammar, uint32_t word);
void grammar_sort_words(Grammar *grammar, TableSpan words);
/* `words` agree in their first `offset` bytes. Keeps those that go on with something from `low` to
 * `high`, in the order of bytes. */
TableSpan grammar_narrow_words(const Grammar *grammar, TableSpan words, uint32_t offset,
                               TextView low, TextView high);
/* The one of such words that ends at `offset`, or NULL. */
const GrammarWord *grammar_whole_word(const Grammar *grammar, TableSpan words, uint32_t offset);

#endif
