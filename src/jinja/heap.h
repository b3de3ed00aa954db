/* A rendering's values, and what it may spend. Any function that takes a rendering may jump out of
 * it with an error, so all that it allocates lives in collected cells. */
#ifndef SNUG_JINJA_HEAP_H
#define SNUG_JINJA_HEAP_H

#include "jinja/jinja.h"

#include <setjmp.h>

typedef enum DatumKind {
    DATUM_ABSENT, /* an argument that was not given */
    DATUM_UNDEFINED,
    DATUM_NONE,
    DATUM_BOOL,
    DATUM_INTEGER,
    DATUM_REAL,
    DATUM_STRING,
    DATUM_LIST, /* from here to the generator, all are stored as lists */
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

/* Holds a string's bytes, or data: a list's items, or the keys and values of a dict or a scope. */
typedef struct Cell Cell;
struct Cell {
    Cell *older, *next_to_scan;
    Buffer contents;
    Buffer marks;                  /* empty while all bytes have `mark` */
    Cell *scope;                   /* around a scope, a macro or a loop */
    const struct Node *definition; /* of a macro or a loop */
    uint32_t cursor;               /* of whatever is used up as it is read */
    uint8_t mark;
    bool is_text, is_reached;
};

/* Strings and lists are ranges of a cell, so a slice copies nothing, and the range that ends a cell
 * can grow in place. An undefined value has its name as a string. */
typedef struct Datum {
    uint8_t kind;
    uint8_t mark; /* of a string without an owner */
    union {
        bool is_safe;  /* a string is Markup */
        bool is_group; /* a tuple comes from groupby */
        bool is_boxed; /* a list is the one item of its owner: see list_box */
    };
    uint32_t length;
    Cell *owner;
    union {
        int64_t integer; /* a boolean's too */
        double real;
        const char *bytes; /* of a string without an owner */
        size_t start;
        const struct Builtin *function; /* its owner, if any, holds what it is a method of */
    };
} Datum;

typedef struct Renderer {
    Ledger *ledger;
    Cell *cells;
    Buffer pins;         /* the cells that are in use whatever refers to them */
    uint64_t collect_at; /* bytes on the ledger */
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
/* `what` completes "the template passed its limit of". */
_Noreturn void render_exceed(Renderer *renderer, const char *what);
void render_spend(Renderer *renderer, uint64_t steps);
/* For copying or searching so many bytes. */
void render_spend_bytes(Renderer *renderer, uint64_t bytes);
/* Around anything that recurses. */
void render_enter(Renderer *renderer);
void render_leave(Renderer *renderer);

/* The new cell is pinned. */
Cell *heap_new(Renderer *renderer);
/* As buffer_extend, for a buffer of a cell that is in use. */
void *heap_extend(Renderer *renderer, Buffer *array, size_t bytes);
Datum heap_pin(Renderer *renderer, Datum item);
/* Pins are dropped by returning to an earlier height, as each statement does when it ends. */
size_t heap_height(const Renderer *renderer);
void heap_unpin(Renderer *renderer, size_t height);
void heap_release(Renderer *renderer);

#endif
