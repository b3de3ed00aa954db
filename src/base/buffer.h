/* A growing array of bytes or records. Start one as (Buffer){.ledger = ledger}. */
#ifndef SNUG_BASE_BUFFER_H
#define SNUG_BASE_BUFFER_H

#include "base/ledger.h"
#include "base/text_view.h"

typedef struct Buffer {
    Ledger *ledger;
    void *data;            /* moves as the buffer grows */
    size_t size, capacity; /* in bytes */
} Buffer;

/* Appends `bytes` uninitialised bytes and returns them, or NULL past the ledger's limit. */
void *buffer_extend(Buffer *buffer, size_t bytes);
bool buffer_append(Buffer *buffer, const void *data, size_t bytes);
void buffer_release(Buffer *buffer);

static inline TextView buffer_text(const Buffer *buffer) {
    return (TextView){buffer->data, buffer->size};
}

#endif
