/* The garbage-collected heap of a rendering, and its limits. Any function that takes a Renderer may
 * longjmp out with an error, so it must allocate only on this heap, whose objects are Cells. */
#ifndef SNUG_JINJA_VALUE_HEAP_H
#define SNUG_JINJA_VALUE_HEAP_H

#include <setjmp.h>

#include "jinja/jinja.h"

typedef enum DatumKind {
    DATUM_ABSENT, /* no value: an argument that was not passed, or a failed lookup */
    DATUM_UNDEFINED,
    DATUM_NONE,
    DATUM_BOOL,
    DATUM_INTEGER,
    DATUM_REAL,
    DATUM_STRING,
    DATUM_LIST, /* the kinds from here to DATUM_GENERATOR are stored as lists */
    DATUM_TUPLE,
    DATUM_RANGE,
    DATUM_KEYS,
    DATUM_VALUES,
    DATUM_ITEMS,
    DATUM_GENERATOR,
    DATUM_DICT,
    DATUM_NAMESPACE,
    DATUM_CYCLER,
    DATUM_LOOP,
    DATUM_MACRO,
    DATUM_BUILTIN
} DatumKind;

/* Holds a string's bytes, a list's items, or the keys and values of a dict or a scope. */
typedef struct Cell Cell;
struct Cell {
    Cell *older, *next_to_scan;
    Buffer contents;
    Buffer marks;                  /* who wrote each byte; empty if all have the same `mark` */
    Cell *scope;                   /* the scope that encloses a scope, a macro or a loop */
    const struct Node *definition; /* the syntax node of a macro or a loop */
    uint32_t cursor;               /* the position in a generator, a cycler or a loop */
    uint8_t mark;
    bool is_text, is_reached;
};

/* A template's value. Strings and lists are slices of `owner`, so slicing copies nothing, and a
 * slice at its end can grow in place. An undefined value stores its name as a string. */
typedef struct Datum {
    uint8_t kind;
    uint8_t mark; /* who wrote the bytes of a string whose `owner` is NULL */
    union {
        bool is_safe;  /* the string is marked HTML-safe, as by Jinja's safe filter */
        bool is_group; /* the tuple comes from groupby */
        bool is_boxed; /* the list is mutable: `owner` holds one Datum with its items */
    };
    uint32_t length;
    Cell *owner;
    union {
        int64_t integer; /* booleans use this too */
        double real;
        const char *bytes; /* the text of a string without an owner */
        size_t start;
        const struct Builtin *function; /* for a method, the owner holds its object */
    };
} Datum;

typedef struct Renderer {
    Ledger *ledger;
    Cell *cells;
    Buffer pins;         /* the collector's roots, as an array of Cell pointers */
    uint64_t collect_at; /* collect once the ledger has this many bytes */
    uint64_t steps;
    uint32_t depth, line;
    Cell *scope;
    Datum *output;
    jmp_buf failure;
    snug_status status;
    bool hit_limit;
    snug_error *error;
} Renderer;

_Noreturn void render_fail(Renderer *renderer, const char *format, ...) PRINTF_LIKE(2);
/* The formatted text completes "the template passed its limit of". */
_Noreturn void render_exceed(Renderer *renderer, const char *format, ...) PRINTF_LIKE(2);
void render_spend(Renderer *renderer, uint64_t steps);
/* Counts the work of copying or searching `bytes` bytes towards the limit JINJA_MAX_STEPS. */
void render_spend_bytes(Renderer *renderer, uint64_t bytes);
/* Call render_enter and render_leave around any recursion, to enforce JINJA_MAX_DEPTH. */
void render_enter(Renderer *renderer);
void render_leave(Renderer *renderer);

/* Returns an empty cell that is pinned, which keeps the collector from freeing it. */
Cell *heap_new(Renderer *renderer);
/* Like buffer_extend, for a buffer of a reachable cell. It may collect garbage. */
void *heap_extend(Renderer *renderer, Buffer *array, size_t bytes);
Datum heap_pin(Renderer *renderer, Datum item);
/* Returns how many pins (GC roots) are stacked. heap_unpin pops the stack back to such a height. */
size_t heap_height(const Renderer *renderer);
void heap_unpin(Renderer *renderer, size_t height);
void heap_release(Renderer *renderer);

#endif
