/* Collects the key-value pairs of GGUF metadata to be written. Running out of memory is reported
 * once, by pair_list_finish. */
#ifndef SNUG_TOKENIZER_GGUF_PAIR_LIST_H
#define SNUG_TOKENIZER_GGUF_PAIR_LIST_H

#include "base/arena.h"
#include "base/buffer.h"
#include "base/value.h"

/* Start one zeroed, with `arena` and `pairs.ledger` set. */
typedef struct PairList {
    Arena *arena; /* holds copies of all keys and texts */
    Buffer pairs;
    bool out_of_memory;
} PairList;

static inline Value value_of_integer(int64_t integer) {
    return (Value){.kind = VALUE_INTEGER, .integer = integer};
}

Value pair_list_string(PairList *list, TextView text);

void pair_list_put(PairList *list, const char *key, Value item);
void pair_list_put_text(PairList *list, const char *key, TextView text);
void pair_list_put_flag(PairList *list, const char *key, bool flag);
/* Returns the items for the caller to fill in, or NULL if memory ran out. */
Value *pair_list_put_array(PairList *list, const char *key, uint32_t count);

/* Ends the list. Returns its pairs as an object, or NULL if memory ran out. */
const Value *pair_list_finish(PairList *list);

#endif
