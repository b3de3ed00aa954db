/* An open device, with its weights, KV cache and scratch, which are all allocated at once. It stays
 * open until the module ends. */
#ifndef SNUG_BACKEND_DEVICE_GGML_DEVICE_H
#define SNUG_BACKEND_DEVICE_GGML_DEVICE_H

#include "backend/device/ggml/backends.h"

typedef struct OpenDevice {
    ggml_backend_dev_t handle;
    ggml_backend_t backend;
    struct ggml_tensor **tensors;
    WireTensor *shapes; /* the type, role and shape of each of `tensors` */
    uint32_t tensor_count;
    struct ggml_context *views; /* holds the views of a copy's source and destination */
    ggml_backend_buffer_t scratch;
    WireScratch layout;
    WirePass latest;
    /* A bit for each input that is already written for the pass `latest`. */
    uint32_t inputs_written;
    uint64_t free_bytes_at_open;
    WireUsage usage;
    bool wants_whole_matrices;
    uint8_t *gathered; /* with wants_whole_matrices, the chunks of a matrix that have arrived */
} OpenDevice;

/* Allocates everything, and checks that data survives a round trip to the device. */
snug_status device_open(OpenDevice *device, Ledger *ledger, const WireDevice *config,
                        const WireTensor *tensors, uint32_t count, snug_error *error);

/* Places a tensor at `offset` in the scratch. Returns false if the tensor would pass `end`. */
bool device_place(const OpenDevice *device, struct ggml_tensor *tensor, uint64_t offset,
                  uint64_t end);

/* These wait for the copy. They copy in chunks, to keep the driver's staging buffer small. */
void device_write(struct ggml_tensor *tensor, const void *data, uint64_t offset, uint64_t bytes);
void device_read(const struct ggml_tensor *tensor, void *out);

/* A tensor's chunks must come in order, with no other tensor's between them. */
snug_status device_upload(OpenDevice *device, Ledger *ledger, const WireUpload *chunk,
                          const void *data, snug_error *error);

snug_status device_copy(const OpenDevice *device, const WireCopy *copy, snug_error *error);

/* Returns when the device has finished. */
snug_status device_compute(const OpenDevice *device, struct ggml_cgraph *nodes, snug_error *error);

WireUsage device_usage(const OpenDevice *device);

#endif
