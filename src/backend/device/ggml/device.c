/* Opens a device, allocates its memory, and moves data to, from and within it. */
#include "backend/device/ggml/module.h"

#include "base/size.h"

#include <string.h>

#define CHECKED_VALUES 4096

bool device_place(const OpenDevice *device, Node *tensor, uint64_t offset, uint64_t end) {
    return offset + ggml_backend_buffer_get_alloc_size(device->scratch, tensor) <= end &&
           ggml_backend_tensor_alloc(device->scratch, tensor,
                                     (char *)ggml_backend_buffer_get_base(device->scratch) +
                                         offset) == GGML_STATUS_SUCCESS;
}

void device_write(Node *tensor, const void *data, uint64_t offset, uint64_t bytes) {
    for (uint64_t done = 0; done < bytes; done += MODULE_COPY_BYTES) {
        ggml_backend_tensor_set(tensor, (const char *)data + done, offset + done,
                                size_min(MODULE_COPY_BYTES, bytes - done));
    }
}

void device_read(const Node *tensor, void *out) {
    const uint64_t bytes = ggml_nbytes(tensor);
    for (uint64_t done = 0; done < bytes; done += MODULE_COPY_BYTES) {
        ggml_backend_tensor_get(tensor, (char *)out + done, done,
                                size_min(MODULE_COPY_BYTES, bytes - done));
    }
}

snug_status device_upload(OpenDevice *device, Ledger *ledger, const WireUpload *chunk,
                          const void *data, snug_error *error) {
    Node *tensor = device->tensors[chunk->tensor];
    if (!device->wants_whole_matrices || !ggml_is_quantized(tensor->type)) {
        device_write(tensor, data, chunk->offset, chunk->bytes);
        return SNUG_OK;
    }
    const uint64_t bytes = ggml_nbytes(tensor);
    if (device->gathered == NULL) {
        device->gathered = ledger_alloc(ledger, bytes);
    }
    if (device->gathered == NULL) {
        return FAIL_MEMORY(ledger, "a matrix on its way to the device", error);
    }
    memcpy(device->gathered + chunk->offset, data, chunk->bytes);
    if (chunk->offset + chunk->bytes == bytes) {
        ggml_backend_tensor_set(tensor, device->gathered, 0, bytes);
        ledger_free(device->gathered);
        device->gathered = NULL;
    }
    return SNUG_OK;
}

/* Returns a view of `count` rows of `tensor`, or NULL if the back end cannot address them. */
static Node *view_rows(const OpenDevice *device, Node *tensor, uint64_t first, uint64_t count) {
    Node *view = ggml_view_2d(device->views, tensor, tensor->ne[0], (int64_t)count, tensor->nb[1],
                              first * tensor->nb[1]);
    return ggml_backend_view_init(view) == GGML_STATUS_SUCCESS ? view : NULL;
}

/* The copy goes in chunks, since a back end that cannot copy by itself goes through host memory. */
snug_status device_copy(const OpenDevice *device, const WireCopy *copy, snug_error *error) {
    for (uint32_t i = 0; i < device->tensor_count; i++) {
        const uint64_t slot_rows = device->shapes[i].slot_rows;
        const uint64_t rows =
            device->shapes[i].role == copy->role ? size_min(slot_rows, copy->tokens) : 0;
        const uint64_t step = size_max(MODULE_COPY_BYTES / device->tensors[i]->nb[1], 1);
        for (uint64_t done = 0; done < rows; done += step) {
            const uint64_t count = size_min(step, rows - done);
            ggml_reset(device->views);
            Node *from =
                view_rows(device, device->tensors[i], copy->from * slot_rows + done, count);
            Node *to = view_rows(device, device->tensors[i], copy->to * slot_rows + done, count);
            if (from == NULL || to == NULL) {
                return FAIL(error, SNUG_FAILED, "it could not address a part of its cache");
            }
            ggml_backend_tensor_copy(from, to);
        }
    }
    return SNUG_OK;
}

snug_status device_compute(const OpenDevice *device, struct ggml_cgraph *nodes, snug_error *error) {
    const enum ggml_status status = ggml_backend_graph_compute(device->backend, nodes);
    if (status == GGML_STATUS_SUCCESS) {
        return SNUG_OK;
    }
    return FAIL(error, status == GGML_STATUS_ALLOC_FAILED ? SNUG_NO_FIT : SNUG_FAILED,
                "a computation failed (%s)", ggml_status_to_string(status));
}

static uint64_t free_bytes(const OpenDevice *device) {
    size_t unused = 0;
    size_t total = 0;
    ggml_backend_dev_memory(device->handle, &unused, &total);
    return unused;
}

WireUsage device_usage(const OpenDevice *device) {
    WireUsage usage = device->usage;
    usage.taken_bytes = size_sub(device->free_bytes_at_open, free_bytes(device));
    return usage;
}

static snug_status start_backend(OpenDevice *device, const WireDevice *config, snug_error *error) {
    LoadedBackend loaded;
    TRY(backend_load(config->backend, &loaded, error));
    for (size_t i = 0; device->handle == NULL && i < loaded.device_count; i++) {
        ggml_backend_dev_t handle = ggml_backend_reg_dev_get(loaded.registry, i);
        device->handle = strcmp(backend_device_name(handle), config->name) == 0 ? handle : NULL;
    }
    if (device->handle == NULL) {
        return FAIL(error, SNUG_FAILED, "it is no longer there");
    }
    /* CANN rearranges a quantised matrix as it arrives. Its older versions mistake a chunk for the
     * whole matrix, and read and write past the chunk's end. */
    device->wants_whole_matrices = strcmp(loaded.traits->name, "cann") == 0;
    device->free_bytes_at_open = free_bytes(device);
    device->backend = ggml_backend_dev_init(device->handle, NULL);
    if (device->backend == NULL) {
        return FAIL(error, SNUG_FAILED, "its back end did not start");
    }
    ggml_backend_set_n_threads_t set_threads;
    void *symbol = ggml_backend_reg_get_proc_address(loaded.registry, "ggml_backend_set_n_threads");
    memcpy(&set_threads, &symbol, sizeof symbol);
    if (set_threads != NULL) {
        set_threads(device->backend, (int)config->threads);
    }
    return SNUG_OK;
}

static snug_status allocate(OpenDevice *device, uint64_t bytes, const char *what,
                            enum ggml_backend_buffer_usage usage, ggml_backend_buffer_t *buffer,
                            snug_error *error) {
    *buffer = ggml_backend_buft_alloc_buffer(ggml_backend_dev_buffer_type(device->handle), bytes);
    if (*buffer == NULL) {
        return FAIL(error, SNUG_NO_FIT, "it refused %s for %s, after giving %s",
                    size_format(bytes).text, what, size_format(device->usage.allocated_bytes).text);
    }
    ggml_backend_buffer_set_usage(*buffer, usage);
    device->usage.allocated_bytes += ggml_backend_buffer_get_size(*buffer);
    /* Attention reads even the KV cells that are masked, and a NaN in one would spread. */
    if (usage != GGML_BACKEND_BUFFER_USAGE_WEIGHTS) {
        ggml_backend_buffer_clear(*buffer, 0);
    }
    return SNUG_OK;
}

static bool is_cache(const OpenDevice *device, uint32_t index) {
    return device->shapes[index].role != TENSOR_WEIGHT;
}

/* Packs the KV cache's tensors, or else the weights, into as few buffers as the device allows. */
static snug_status allocate_tensors(OpenDevice *device, bool cache, snug_error *error) {
    ggml_backend_buffer_type_t memory = ggml_backend_dev_buffer_type(device->handle);
    for (uint32_t first = 0, end; first < device->tensor_count; first = end) {
        uint64_t bytes = 0;
        for (end = first; end < device->tensor_count; end++) {
            const uint64_t own =
                size_round_up(ggml_backend_buft_get_alloc_size(memory, device->tensors[end]),
                              ggml_backend_buft_get_alignment(memory));
            if (is_cache(device, end) != cache) {
                continue;
            }
            if (bytes > 0 && bytes + own > ggml_backend_buft_get_max_size(memory)) {
                break;
            }
            bytes += own;
        }
        if (bytes == 0) {
            break;
        }
        ggml_backend_buffer_t packed;
        TRY(allocate(device, bytes, cache ? "the cache" : "weights",
                     cache ? GGML_BACKEND_BUFFER_USAGE_ANY : GGML_BACKEND_BUFFER_USAGE_WEIGHTS,
                     &packed, error));
        struct ggml_tallocr next = ggml_tallocr_new(packed);
        for (uint32_t i = first; i < end; i++) {
            if (is_cache(device, i) == cache &&
                ggml_tallocr_alloc(&next, device->tensors[i]) != GGML_STATUS_SUCCESS) {
                return FAIL(error, SNUG_NO_FIT, "it could not set up a tensor");
            }
        }
    }
    return SNUG_OK;
}

/* Has the device double a test pattern, to check that device_write and device_read copy correctly
 * and wait for the computation. Values move between devices only through those two calls. */
static snug_status check_copies(const OpenDevice *device, struct ggml_context *context,
                                snug_error *error) {
    const uint64_t half = size_round_down(device->layout.bytes / 2,
                                          ggml_backend_buffer_get_alignment(device->scratch));
    const size_t count = size_min(CHECKED_VALUES, half / sizeof(float));
    float values[CHECKED_VALUES];
    for (size_t i = 0; i < count; i++) {
        values[i] = (float)(i + 1);
    }
    Node *sent = ggml_new_tensor_1d(context, GGML_TYPE_F32, (int64_t)count);
    Node *doubled = ggml_add(context, sent, sent);
    if (!device_place(device, sent, 0, half) || !device_place(device, doubled, half, 2 * half)) {
        return FAIL(error, SNUG_FAILED, "its scratch has no room for a test");
    }
    struct ggml_cgraph *nodes = ggml_new_graph_custom(context, 4, false);
    ggml_build_forward_expand(nodes, doubled);
    device_write(sent, values, 0, ggml_nbytes(sent));
    TRY(device_compute(device, nodes, error));
    device_read(doubled, values);
    for (size_t i = 0; i < count; i++) {
        if (values[i] != (float)(2 * i + 2)) {
            return FAIL(error, SNUG_FAILED,
                        "copies to and from it corrupt data: a test gave back %g in place of %zu",
                        (double)values[i], 2 * i + 2);
        }
    }
    ggml_backend_buffer_clear(device->scratch, 0);
    return SNUG_OK;
}

snug_status device_open(OpenDevice *device, Ledger *ledger, const WireDevice *config,
                        const WireTensor *tensors, uint32_t count, snug_error *error) {
    *device = (OpenDevice){.tensors = ledger_alloc(ledger, count * sizeof(Node *)),
                           .shapes = ledger_alloc(ledger, count * sizeof *tensors),
                           .tensor_count = count,
                           .views = ggml_init((struct ggml_init_params){
                               .mem_size = 2 * ggml_tensor_overhead(), .no_alloc = true}),
                           .layout = config->scratch};
    if (device->tensors == NULL || device->shapes == NULL) {
        return FAIL_MEMORY(ledger, "the device's tensors", error);
    }
    memcpy(device->shapes, tensors, count * sizeof *tensors);
    TRY(start_backend(device, config, error));
    struct ggml_context *context = ggml_init((struct ggml_init_params){
        .mem_size = (count + 2) * ggml_tensor_overhead() + ggml_graph_overhead_custom(4, false),
        .no_alloc = true});
    for (uint32_t i = 0; i < count; i++) {
        device->tensors[i] =
            ggml_new_tensor_2d(context, (enum ggml_type)tensors[i].type,
                               (int64_t)tensors[i].columns, (int64_t)tensors[i].rows);
    }
    TRY(allocate_tensors(device, false, error));
    TRY(allocate_tensors(device, true, error));
    TRY(allocate(device, device->layout.bytes, "scratch", GGML_BACKEND_BUFFER_USAGE_COMPUTE,
                 &device->scratch, error));
    return check_copies(device, context, error);
}
