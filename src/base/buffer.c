#include "base/buffer.h"

#include "base/size.h"

#include <string.h>

void *buffer_extend(Buffer *array, size_t bytes) {
    const uint64_t size = size_add(array->size, bytes);
    if (size > array->capacity || array->data == NULL) {
        /* Large buffers grow without a copy, so small steps cost little and waste little. */
        const uint64_t step = array->capacity < MIB ? array->capacity + 64 : array->capacity / 8;
        const uint64_t capacity = size_max(size, array->capacity + step);
        void *data = ledger_resize(array->ledger, array->data, capacity);
        if (data == NULL) {
            return NULL;
        }
        array->data = data;
        array->capacity = capacity;
    }
    void *added = (uint8_t *)array->data + array->size;
    array->size = size;
    return added;
}

bool buffer_append(Buffer *array, const void *data, size_t bytes) {
    void *added = buffer_extend(array, bytes);
    if (added != NULL && bytes > 0) {
        memcpy(added, data, bytes);
    }
    return added != NULL;
}

void buffer_release(Buffer *array) {
    ledger_free(array->data);
    *array = (Buffer){.ledger = array->ledger};
}
