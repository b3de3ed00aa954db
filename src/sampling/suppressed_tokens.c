#include "sampling/suppressed_tokens.h"

#include <math.h>

const Value *suppressed_tokens_find(const Checkpoint *checkpoint) {
    const Value *list = checkpoint->format == FORMAT_GGUF
                            ? value_get(checkpoint->settings, SUPPRESSED_TOKENS_KEY)
                            : value_get(checkpoint->generation, "suppress_tokens");
    return list != NULL && list->kind == VALUE_ARRAY && list->count > 0 ? list : NULL;
}

int32_t suppressed_token_id(const Value *item, uint32_t vocabulary) {
    int64_t id;
    return value_as_integer(item, &id) && id >= 0 && id < vocabulary ? (int32_t)id : -1;
}

void suppressed_tokens_mask(const Value *list, float *logits, uint32_t vocabulary) {
    for (uint32_t i = 0; list != NULL && i < list->count; i++) {
        const int32_t id = suppressed_token_id(&list->items[i], vocabulary);
        if (id >= 0) {
            logits[id] = -INFINITY;
        }
    }
}
