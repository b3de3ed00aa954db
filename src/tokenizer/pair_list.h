/* Collects GGUF metadata to be written. Running out of memory sticks until pair_list_finish. */
#ifndef SNUG_TOKENIZER_PAIR_LIST_H
#define SNUG_TOKENIZER_PAIR_LIST_H

#include "base/arena.h"
#include "base/buffer.h"
#include "base/value.h"

/* Start one zeroed, with `memory` and `pairs.book` set. */
typedef struct pair_list {
    arena *memory; /* gets copies of all keys and texts */
    buffer pairs;
    bool out_of_memory;
} pair_list;

static inline value value_of_integer(int64_t integer) {
    return (value){.kind = VALUE_INTEGER, .integer = integer};
}

value pair_list_string(pair_list *list, text_view text);

void pair_list_put(pair_list *list, const char *key, value item);
void pair_list_put_text(pair_list *list, const char *key, text_view text);
void pair_list_put_flag(pair_list *list, const char *key, bool flag);
/* Returns the items to fill in, or NULL. */
value *pair_list_put_array(pair_list *list, const char *key, uint32_t count);

/* Ends the list. Returns its pairs as an object, or NULL if memory ran out. */
const value *pair_list_finish(pair_list *list);

#endif
