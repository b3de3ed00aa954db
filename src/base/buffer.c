#include "base/buffer.h"

#include "base/size.h"

#include <string.h>

void *buffer_extend(Buffer *buffer, size_t bytes) {
    const uint64_t size = size_add(buffer->size, bytes);
    if (size > buffer->capacity || buffer->data == NULL) {
        /* Large buffers grow without a copy, so small steps cost little and waste little. */
        const uint64_t step = buffer->capacity < MIB ? buffer->capacity + 64 : buffer->capacity / 8;
        const uint64_t capacity = size_max(size, buffer->capacity + step);
        void *data = ledger_resize(buffer->ledger, buffer->data, capacity);
        if (data == NULL) {
            return NULL;
        }
        buffer->data = data;
        buffer->capacity = capacity;
    }
    void *added = (uint8_t *)buffer->data + buffer->size;
    buffer->size = size;
    return added;
}

bool buffer_append(Buffer *buffer, const void *data, size_t bytes) {
    void *added = buffer_extend(buffer, bytes);
    if (added != NULL && bytes > 0) {
        memcpy(added, data, bytes);
    }
    return added != NULL;
}

void buffer_release(Buffer *buffer) {
    ledger_free(buffer->data);
    *buffer = (Buffer){.ledger = buffer->ledger};
}
