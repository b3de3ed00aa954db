/* A growing array of bytes or records. Start one as (buffer){.ledger = ledger}. */
#ifndef SNUG_BASE_BUFFER_H
#define SNUG_BASE_BUFFER_H

#include "base/ledger.h"
#include "base/text_view.h"

typedef struct Buffer {
    Ledger *ledger;
    void *data;            /* a ledger allocation; it moves as the buffer grows */
    size_t size, capacity; /* in bytes */
} Buffer;

/* Adds `bytes` undefined bytes and returns them, or NULL past the ledger's limit. */
void *buffer_extend(Buffer *array, size_t bytes);
bool buffer_append(Buffer *array, const void *data, size_t bytes);
void buffer_release(Buffer *array);

static inline TextView buffer_text(const Buffer *bytes) {
    return (TextView){bytes->data, bytes->size};
}

#endif
