/* An open device with its weights, cache and scratch, all allocated at once. It stays open until
 * the module ends. */
#ifndef SNUG_BACKEND_DEVICE_GGML_STORE_H
#define SNUG_BACKEND_DEVICE_GGML_STORE_H

#include "backend/device/ggml/backends.h"

typedef struct Store {
    ggml_backend_dev_t device;
    ggml_backend_t backend;
    struct ggml_tensor **tensors;
    WireTensor *shapes; /* of those */
    uint32_t tensor_count;
    struct ggml_context *views; /* for the two ends of a copy */
    ggml_backend_buffer_t scratch;
    WireScratch layout;
    WirePass latest;
    uint32_t inputs_written; /* for that pass, a bit for each: a device's segments share them */
    uint64_t free_at_first;
    WireUsage usage;
    bool wants_whole_matrices;
    uint8_t *gathered; /* the pieces so far of such a matrix */
} Store;

/* Also checks that data survives the way to the device and back. */
snug_status store_open(Store *opened, Ledger *ledger, const WireDevice *wanted,
                       const WireTensor *tensors, uint32_t count, snug_error *error);

/* Gives a tensor its place in the scratch. False if it would pass `end`. */
bool store_place(const Store *store, struct ggml_tensor *item, uint64_t offset, uint64_t end);

/* Both wait for the copy, and keep the driver's own staging buffer small. */
void store_write(struct ggml_tensor *item, const void *data, uint64_t offset, uint64_t bytes);
void store_read(const struct ggml_tensor *item, void *out);

/* A tensor's pieces come in order, with no other tensor's between them. */
snug_status store_upload(Store *store, Ledger *ledger, const WireUpload *piece, const void *data,
                         snug_error *error);

snug_status store_copy(const Store *store, const WireCopy *copy, snug_error *error);

/* Returns when the device has finished. */
snug_status store_compute(const Store *store, struct ggml_cgraph *nodes, snug_error *error);

WireUsage store_usage(const Store *store);

#endif
