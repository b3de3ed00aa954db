/* JSON schemas, compiled into tables for constrained decoding. A node is a choice of shapes, and a
 * shape describes values of one JSON type. Each has a height, the least nesting that its values
 * need, so that decoding never enters a value that it cannot finish. */
#ifndef SNUG_GRAMMAR_GRAMMAR_H
#define SNUG_GRAMMAR_GRAMMAR_H

#include <stdint.h>

#include "base/buffer.h"
#include "base/utf8.h"
#include "grammar/decimal.h"

#define ALL_CLASSES 0xff
#define PUNCTUATION_CLASS 64

/* A free run is text that a parser is certain to accept next: up to `length` characters whose
 * plain_class is in `classes`. The token mask allows such tokens without parsing them. */
typedef struct FreeRun {
    uint32_t length;
    uint8_t classes;
} FreeRun;

/* The class of a plain character, as one bit. It is 0 for a character that may end a string or a
 * line or start a marker, and for invalid UTF-8. */
static inline uint8_t plain_class(int32_t code) {
    if (code < ' ' || code == '"' || code == '\\' || code == '<' || code == '[' || code == 0x2028 ||
        code == 0x2029) {
        return 0;
    }
    if ((code | 0x20) >= 'a' && (code | 0x20) <= 'z') {
        return code >= 'a' ? 1 : 2;
    }
    if (code >= '0' && code <= '9') {
        return 4;
    }
    return code == ' '   ? 8
           : code == '_' ? 16
           : code == '-' ? 32
           : code < 0x80 ? PUNCTUATION_CLASS
                         : 128;
}

#define GRAMMAR_MAX_DEPTH 32     /* the deepest nesting of a value */
#define GRAMMAR_MAX_WIDTH 64     /* the most shapes that one value may match at once */
#define GRAMMAR_MAX_UNORDERED 64 /* an object with more properties must have them in order */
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
    SHAPE_WORDS /* a choice of literals: numbers, true, false and null */
} ShapeKind;

/* The kinds of JSON value that differ in their first byte. CLASS_BARE is numbers and literals. */
typedef enum ValueClass { CLASS_OBJECT, CLASS_ARRAY, CLASS_STRING, CLASS_BARE } ValueClass;

/* An automaton over code points. It has no states if any text is allowed. */
typedef struct TextAutomaton {
    TableSpan states; /* in TABLE_STATES, the start first; each is a TableSpan of edges */
    uint32_t lengths; /* index in TABLE_LISTS of the tables from add_lengths and add_loops */
} TextAutomaton;

typedef struct GrammarShape {
    ShapeKind kind;
    uint32_t height;
    uint32_t min, max; /* bounds on the number of characters, items or members */
    TableSpan words;   /* sorted: the allowed strings or literals, or an object's property names */
    union {
        struct {
            /* `properties` is the first row in TABLE_PROPERTIES, and `required` is a count. */
            uint32_t properties, required;
            uint32_t other_names, other_values;
            bool is_ordered;
            /* How many unlisted properties may follow the required ones; 0 is no limit. */
            uint8_t max_others;
        } object;
        struct {
            TableSpan prefix; /* the nodes of a tuple's items, in TABLE_LISTS */
            uint32_t rest;
        } array;
        TextAutomaton text;
        uint32_t range;
    };
} GrammarShape;

typedef struct GrammarProperty {
    uint32_t node;
    uint16_t required_before; /* how many earlier properties are required */
    bool is_required;
} GrammarProperty;

typedef struct GrammarWord {
    TableSpan text;
    uint32_t value; /* a property's position in its object, or the node of a tool's schema */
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
    uint32_t width; /* the most shapes that a matcher must track for one value */
} Grammar;

#define GRAMMAR_ROW(grammar, table, type, index) ((type *)(grammar)->tables[table].data + (index))
#define GRAMMAR_ROWS(grammar, table, type)                                                         \
    ((uint32_t)((grammar)->tables[table].size / sizeof(type)))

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

static inline GrammarProperty *grammar_property_of(const Grammar *grammar,
                                                   const GrammarShape *object, uint32_t position) {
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
/* Copies into the newly initialised `to`, with no spare capacity. False if memory runs out. */
bool grammar_copy(const Grammar *from, Grammar *to);
/* Drops everything that was added since `before` was copied from `grammar`. */
void grammar_truncate(Grammar *grammar, const Grammar *before);

/* The node of an array's item, or GRAMMAR_NEVER past the last one. */
uint32_t grammar_item(const Grammar *grammar, const GrammarShape *array, uint32_t position);
/* Computes the heights of the nodes from `first_node` on, and of their shapes. */
void grammar_measure(Grammar *grammar, uint32_t first_node);

TextView grammar_word_text(const Grammar *grammar, uint32_t word);
void grammar_sort_words(Grammar *grammar, TableSpan words);
/* `words` must share their first `offset` bytes. Returns those whose next bytes are between `low`
 * and `high`, inclusive. */
TableSpan grammar_narrow_words(const Grammar *grammar, TableSpan words, uint32_t offset,
                               TextView low, TextView high);
/* Of `words` that share their first `offset` bytes, returns the one that ends there, or NULL. */
const GrammarWord *grammar_whole_word(const Grammar *grammar, TableSpan words, uint32_t offset);

#endif
