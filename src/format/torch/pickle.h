/* Reads a Python pickle as data. Nothing is executed: a call is recorded as a value, and a global
 * that the caller does not know is refused by name. */
#ifndef SNUG_FORMAT_TORCH_PICKLE_H
#define SNUG_FORMAT_TORCH_PICKLE_H

#include "base/arena.h"
#include "base/size.h"
#include "format/parsing.h"

#define PICKLE_MAX_BYTES (32 * MIB)

typedef enum PickleKind {
    PICKLE_NONE,
    PICKLE_INTEGER, /* also a bool */
    PICKLE_TEXT,    /* also bytes, and an integer too long for 64 bits */
    PICKLE_OTHER,   /* a float, whose value no checkpoint needs */
    PICKLE_TUPLE,
    PICKLE_LIST,
    PICKLE_DICT,      /* also a collections.OrderedDict */
    PICKLE_GLOBAL,    /* `text` is "module.name" */
    PICKLE_CALL,      /* items[0] is a global and items[1] a tuple of arguments */
    PICKLE_PERSISTENT /* `items` are those of the id's tuple */
} PickleKind;

typedef struct PickleValue PickleValue;
struct PickleValue {
    PickleKind kind;
    uint32_t count; /* the number of `items`, or of bytes in `text` */
    union {
        int64_t integer;
        const char *text; /* NUL-terminated */
        const PickleValue *items;
        struct PickleChain *chain; /* the items of a list or a dict, which may contain itself */
    };
};

typedef struct PickleLink {
    PickleValue key, value; /* a list's items have no key */
    struct PickleLink *next;
} PickleLink;

typedef struct PickleChain {
    PickleLink *first, *last;
    uint32_t count;
} PickleChain;

typedef struct Pickle {
    PickleValue root;
    PickleChain persistent_ids; /* every persistent id, wherever in `root` it occurs */
} Pickle;

/* Reads one pickle of protocol 2 to 5, and leaves `cursor` just past its end. */
snug_status pickle_read(Arena *arena, Cursor *cursor, bool (*is_known_global)(const char *name),
                        Pickle *pickle);

/* Whether `item` has this kind, PICKLE_TEXT or PICKLE_GLOBAL, and this text. */
bool pickle_is(const PickleValue *item, PickleKind kind, const char *text);

#endif
