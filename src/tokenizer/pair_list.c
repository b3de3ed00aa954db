#include "tokenizer/pair_list.h"

#include <string.h>

static void *unless_null(pair_list *list, void *memory) {
    list->out_of_memory |= memory == NULL;
    return memory;
}

value pair_list_string(pair_list *list, text_view text) {
    const char *copy = unless_null(list, arena_copy_text(list->memory, text.data, text.length));
    return (value){.kind = VALUE_STRING, .count = (uint32_t)text.length, .string = copy};
}

void pair_list_put(pair_list *list, const char *key, value item) {
    item.key = pair_list_string(list, text_of(key)).string;
    list->out_of_memory |= !buffer_append(&list->pairs, &item, sizeof item);
}

void pair_list_put_text(pair_list *list, const char *key, text_view text) {
    pair_list_put(list, key, pair_list_string(list, text));
}

void pair_list_put_flag(pair_list *list, const char *key, bool flag) {
    pair_list_put(list, key, (value){.kind = VALUE_BOOL, .boolean = flag});
}

value *pair_list_put_array(pair_list *list, const char *key, uint32_t count) {
    value *items =
        unless_null(list, arena_alloc(list->memory, (count + UINT64_C(1)) * sizeof *items));
    pair_list_put(list, key, (value){.kind = VALUE_ARRAY, .count = count, .items = items});
    return items;
}

const value *pair_list_finish(pair_list *list) {
    const size_t bytes = list->pairs.size;
    value *object = unless_null(list, arena_alloc(list->memory, sizeof *object + bytes));
    if (object != NULL && bytes > 0) {
        *object = (value){.kind = VALUE_OBJECT,
                          .count = (uint32_t)(bytes / sizeof *object),
                          .items = memcpy(object + 1, list->pairs.data, bytes)};
    }
    buffer_release(&list->pairs);
    return list->out_of_memory ? NULL : object;
}
