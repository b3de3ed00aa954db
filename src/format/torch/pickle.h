/* Reads a Python pickle as data. Nothing is executed: a call stays a description of the call, and a
 * global that the caller does not know is refused by name. */
#ifndef SNUG_FORMAT_TORCH_PICKLE_H
#define SNUG_FORMAT_TORCH_PICKLE_H

#include "base/arena.h"
#include "base/size.h"
#include "format/cursor.h"

#define PICKLE_MAX_BYTES (32 * MIB)

typedef enum pickle_kind {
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
} pickle_kind;

typedef struct pickle_value pickle_value;
struct pickle_value {
    pickle_kind kind;
    uint32_t count; /* of `items`, or of the bytes of `text` */
    union {
        int64_t integer;
        const char *text; /* NUL-terminated */
        const pickle_value *items;
        struct pickle_chain *chain; /* of a list or a dict, which may contain itself */
    };
};

typedef struct pickle_link {
    pickle_value key, value; /* a list's items have no key */
    struct pickle_link *next;
} pickle_link;

typedef struct pickle_chain {
    pickle_link *first, *last;
} pickle_chain;

typedef struct pickle {
    pickle_value root;
    pickle_chain persistent_ids; /* all of them, wherever they are in the object */
} pickle;

/* Reads one pickle of protocol 2 to 5, and leaves `input` behind it. */
snug_status pickle_read(arena *memory, cursor *input, bool (*is_known_global)(const char *name),
                        pickle *found);

/* Whether `item` is text, or a global, that is spelled so. */
bool pickle_is(const pickle_value *item, pickle_kind kind, const char *text);

#endif
