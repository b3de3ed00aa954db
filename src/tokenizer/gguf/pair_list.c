/* Collects the key-value pairs of GGUF metadata in an arena. */
#include "tokenizer/gguf/metadata.h"

#include <string.h>

static void *note_allocation(PairList *list, void *memory) {
    list->out_of_memory |= memory == NULL;
    return memory;
}

Value pair_list_string(PairList *list, TextView text) {
    const char *copy = note_allocation(list, arena_copy_text(list->arena, text.data, text.length));
    return (Value){.kind = VALUE_STRING, .count = (uint32_t)text.length, .string = copy};
}

void pair_list_put(PairList *list, const char *key, Value item) {
    item.key = pair_list_string(list, text_of(key)).string;
    list->out_of_memory |= !buffer_append(&list->pairs, &item, sizeof item);
}

void pair_list_put_text(PairList *list, const char *key, TextView text) {
    pair_list_put(list, key, pair_list_string(list, text));
}

void pair_list_put_flag(PairList *list, const char *key, bool flag) {
    pair_list_put(list, key, (Value){.kind = VALUE_BOOL, .boolean = flag});
}

Value *pair_list_put_array(PairList *list, const char *key, uint32_t count) {
    Value *items =
        note_allocation(list, arena_alloc(list->arena, (count + UINT64_C(1)) * sizeof *items));
    pair_list_put(list, key, (Value){.kind = VALUE_ARRAY, .count = count, .items = items});
    return items;
}

const Value *pair_list_finish(PairList *list) {
    const size_t bytes = list->pairs.size;
    Value *object = note_allocation(list, arena_alloc(list->arena, sizeof *object + bytes));
    if (object != NULL && bytes > 0) {
        *object = (Value){.kind = VALUE_OBJECT,
                          .count = (uint32_t)(bytes / sizeof *object),
                          .items = memcpy(object + 1, list->pairs.data, bytes)};
    }
    buffer_release(&list->pairs);
    return list->out_of_memory ? NULL : object;
}
