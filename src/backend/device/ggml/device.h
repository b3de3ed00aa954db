/* An open device with its weights, cache and scratch, all allocated at once. It stays open until
 * the module ends. */
#ifndef SNUG_BACKEND_DEVICE_GGML_DEVICE_H
#define SNUG_BACKEND_DEVICE_GGML_DEVICE_H

#include "backend/device/ggml/backends.h"

typedef struct OpenDevice {
    ggml_backend_dev_t handle;
    ggml_backend_t backend;
    struct ggml_tensor **tensors;
    WireTensor *shapes; /* of those */
    uint32_t tensor_count;
    struct ggml_context *views; /* for the two ends of a copy */
    ggml_backend_buffer_t scratch;
    WireScratch layout;
    WirePass latest;
    uint32_t inputs_written; /* for that pass, a bit for each: a device's segments share them */
    uint64_t free_bytes_at_open;
    WireUsage usage;
    bool wants_whole_matrices;
    uint8_t *gathered; /* the pieces so far of such a matrix */
} OpenDevice;

/* Also checks that data survives the way to the device and back. */
snug_status device_open(OpenDevice *device, Ledger *ledger, const WireDevice *config,
                        const WireTensor *tensors, uint32_t count, snug_error *error);

/* Gives a tensor its place in the scratch. False if it would pass `end`. */
bool device_place(const OpenDevice *device, struct ggml_tensor *tensor, uint64_t offset,
                  uint64_t end);

/* Both wait for the copy, and keep the driver's own staging buffer small. */
void device_write(struct ggml_tensor *tensor, const void *data, uint64_t offset, uint64_t bytes);
void device_read(const struct ggml_tensor *tensor, void *out);

/* A tensor's pieces come in order, with no other tensor's between them. */
snug_status device_upload(OpenDevice *device, Ledger *ledger, const WireUpload *chunk,
                          const void *data, snug_error *error);

snug_status device_copy(const OpenDevice *device, const WireCopy *copy, snug_error *error);

/* Returns when the device has finished. */
snug_status device_compute(const OpenDevice *device, struct ggml_cgraph *nodes, snug_error *error);

WireUsage device_usage(const OpenDevice *device);

#endif
