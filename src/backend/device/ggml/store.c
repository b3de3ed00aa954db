#include "backend/device/ggml/store.h"

#include "base/size.h"

#include <string.h>

#define CHECKED_VALUES 4096

bool store_place(const Store *store, struct ggml_tensor *item, uint64_t offset, uint64_t end) {
    return offset + ggml_backend_buffer_get_alloc_size(store->scratch, item) <= end &&
           ggml_backend_tensor_alloc(store->scratch, item,
                                     (char *)ggml_backend_buffer_get_base(store->scratch) +
                                         offset) == GGML_STATUS_SUCCESS;
}

void store_write(struct ggml_tensor *item, const void *data, uint64_t offset, uint64_t bytes) {
    for (uint64_t done = 0; done < bytes; done += MODULE_COPY_BYTES) {
        ggml_backend_tensor_set(item, (const char *)data + done, offset + done,
                                size_min(MODULE_COPY_BYTES, bytes - done));
    }
}

void store_read(const struct ggml_tensor *item, void *out) {
    const uint64_t bytes = ggml_nbytes(item);
    for (uint64_t done = 0; done < bytes; done += MODULE_COPY_BYTES) {
        ggml_backend_tensor_get(item, (char *)out + done, done,
                                size_min(MODULE_COPY_BYTES, bytes - done));
    }
}

snug_status store_upload(Store *store, Ledger *ledger, const WireUpload *piece, const void *data,
                         snug_error *error) {
    struct ggml_tensor *item = store->tensors[piece->tensor];
    if (!store->wants_whole_matrices || !ggml_is_quantized(item->type)) {
        store_write(item, data, piece->offset, piece->bytes);
        return SNUG_OK;
    }
    const uint64_t bytes = ggml_nbytes(item);
    if (store->gathered == NULL) {
        store->gathered = ledger_alloc(ledger, bytes);
    }
    if (store->gathered == NULL) {
        return FAIL_MEMORY(ledger, "a matrix on its way to the device", error);
    }
    memcpy(store->gathered + piece->offset, data, piece->bytes);
    if (piece->offset + piece->bytes == bytes) {
        ggml_backend_tensor_set(item, store->gathered, 0, bytes);
        ledger_free(store->gathered);
        store->gathered = NULL;
    }
    return SNUG_OK;
}

static bool copy_rows(const Store *store, struct ggml_tensor *item, uint64_t to, uint64_t from,
                      uint64_t count) {
    ggml_reset(store->views);
    struct ggml_tensor *ends[2];
    for (size_t i = 0; i < COUNT_OF(ends); i++) {
        ends[i] = ggml_view_2d(store->views, item, item->ne[0], (int64_t)count, item->nb[1],
                               (i == 0 ? from : to) * item->nb[1]);
        if (ggml_backend_view_init(ends[i]) != GGML_STATUS_SUCCESS) {
            return false;
        }
    }
    ggml_backend_tensor_copy(ends[0], ends[1]);
    return true;
}

/* In pieces, since a back end with no copy of its own takes each through host memory. */
snug_status store_copy(const Store *store, const WireCopy *copy, snug_error *error) {
    for (uint32_t i = 0; i < store->tensor_count; i++) {
        const uint64_t slot_rows = store->shapes[i].slot_rows;
        const uint64_t rows =
            store->shapes[i].role == copy->role ? size_min(slot_rows, copy->tokens) : 0;
        const uint64_t step = size_max(MODULE_COPY_BYTES / store->tensors[i]->nb[1], 1);
        for (uint64_t done = 0; done < rows; done += step) {
            if (!copy_rows(store, store->tensors[i], copy->to * slot_rows + done,
                           copy->from * slot_rows + done, size_min(step, rows - done))) {
                return FAIL(error, SNUG_FAILED, "it could not address a part of its cache");
            }
        }
    }
    return SNUG_OK;
}

snug_status store_compute(const Store *store, struct ggml_cgraph *nodes, snug_error *error) {
    const enum ggml_status status = ggml_backend_graph_compute(store->backend, nodes);
    if (status == GGML_STATUS_SUCCESS) {
        return SNUG_OK;
    }
    return FAIL(error, status == GGML_STATUS_ALLOC_FAILED ? SNUG_NO_FIT : SNUG_FAILED,
                "a computation failed (%s)", ggml_status_to_string(status));
}

static uint64_t free_bytes(const Store *store) {
    size_t unused = 0;
    size_t total = 0;
    ggml_backend_dev_memory(store->device, &unused, &total);
    return unused;
}

WireUsage store_usage(const Store *store) {
    WireUsage usage = store->usage;
    usage.taken_bytes = size_sub(store->free_at_first, free_bytes(store));
    return usage;
}

static snug_status start_backend(Store *opened, const WireDevice *wanted, snug_error *error) {
    const BackendTraits *traits;
    ggml_backend_reg_t registry;
    TRY(backend_load(wanted->backend, &traits, &registry, error));
    const size_t count = registry != NULL ? ggml_backend_reg_dev_count(registry) : 0;
    for (size_t i = 0; opened->device == NULL && i < count; i++) {
        ggml_backend_dev_t device = ggml_backend_reg_dev_get(registry, i);
        opened->device = strcmp(backend_device_name(device), wanted->name) == 0 ? device : NULL;
    }
    if (opened->device == NULL) {
        return FAIL(error, SNUG_FAILED, "it is no longer there");
    }
    /* CANN rearranges a quantised matrix as it arrives. Its older versions take any piece for the
     * whole, and read and write past the end of it. */
    opened->wants_whole_matrices = strcmp(traits->name, "cann") == 0;
    opened->free_at_first = free_bytes(opened);
    opened->backend = ggml_backend_dev_init(opened->device, NULL);
    if (opened->backend == NULL) {
        return FAIL(error, SNUG_FAILED, "its back end did not start");
    }
    ggml_backend_set_n_threads_t set_threads;
    void *symbol = ggml_backend_reg_get_proc_address(registry, "ggml_backend_set_n_threads");
    memcpy(&set_threads, &symbol, sizeof symbol);
    if (set_threads != NULL) {
        set_threads(opened->backend, (int)wanted->threads);
    }
    return SNUG_OK;
}

static snug_status allocate(Store *opened, uint64_t bytes, const char *what,
                            enum ggml_backend_buffer_usage usage, ggml_backend_buffer_t *made,
                            snug_error *error) {
    *made = ggml_backend_buft_alloc_buffer(ggml_backend_dev_buffer_type(opened->device), bytes);
    if (*made == NULL) {
        return FAIL(error, SNUG_NO_FIT, "it refused %s for %s, after giving %s",
                    size_format(bytes).text, what, size_format(opened->usage.allocated_bytes).text);
    }
    ggml_backend_buffer_set_usage(*made, usage);
    opened->usage.allocated_bytes += ggml_backend_buffer_get_size(*made);
    /* Masked cells are still read, and a NaN in one would spread. */
    if (usage != GGML_BACKEND_BUFFER_USAGE_WEIGHTS) {
        ggml_backend_buffer_clear(*made, 0);
    }
    return SNUG_OK;
}

static bool is_cache(const Store *store, uint32_t index) {
    return store->shapes[index].role != TENSOR_WEIGHT;
}

/* Packs the cache's tensors, or else the weights', into as few buffers as the device allows. */
static snug_status allocate_tensors(Store *opened, bool cache, snug_error *error) {
    ggml_backend_buffer_type_t memory = ggml_backend_dev_buffer_type(opened->device);
    for (uint32_t first = 0, end; first < opened->tensor_count; first = end) {
        uint64_t bytes = 0;
        for (end = first; end < opened->tensor_count; end++) {
            const uint64_t own =
                size_round_up(ggml_backend_buft_get_alloc_size(memory, opened->tensors[end]),
                              ggml_backend_buft_get_alignment(memory));
            if (is_cache(opened, end) != cache) {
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
        TRY(allocate(opened, bytes, cache ? "the cache" : "weights",
                     cache ? GGML_BACKEND_BUFFER_USAGE_ANY : GGML_BACKEND_BUFFER_USAGE_WEIGHTS,
                     &packed, error));
        struct ggml_tallocr next = ggml_tallocr_new(packed);
        for (uint32_t i = first; i < end; i++) {
            if (is_cache(opened, i) == cache &&
                ggml_tallocr_alloc(&next, opened->tensors[i]) != GGML_STATUS_SUCCESS) {
                return FAIL(error, SNUG_NO_FIT, "it could not set up a tensor");
            }
        }
    }
    return SNUG_OK;
}

/* A value leaves a device by store_read and enters the next by store_write, never by a peer copy.
 * Doubling a pattern on the device tests both, and that they wait for the work between them. */
static snug_status check_copies(const Store *store, struct ggml_context *context,
                                snug_error *error) {
    const uint64_t half =
        size_round_down(store->layout.bytes / 2, ggml_backend_buffer_get_alignment(store->scratch));
    const size_t count = size_min(CHECKED_VALUES, half / sizeof(float));
    float values[CHECKED_VALUES];
    for (size_t i = 0; i < count; i++) {
        values[i] = (float)(i + 1);
    }
    struct ggml_tensor *sent = ggml_new_tensor_1d(context, GGML_TYPE_F32, (int64_t)count);
    struct ggml_tensor *doubled = ggml_add(context, sent, sent);
    if (!store_place(store, sent, 0, half) || !store_place(store, doubled, half, 2 * half)) {
        return FAIL(error, SNUG_FAILED, "its scratch has no room for a test");
    }
    struct ggml_cgraph *nodes = ggml_new_graph_custom(context, 4, false);
    ggml_build_forward_expand(nodes, doubled);
    store_write(sent, values, 0, ggml_nbytes(sent));
    TRY(store_compute(store, nodes, error));
    store_read(doubled, values);
    for (size_t i = 0; i < count; i++) {
        if (values[i] != (float)(2 * i + 2)) {
            return FAIL(error, SNUG_FAILED,
                        "copies to and from it corrupt data: a test gave back %g in place of %zu",
                        (double)values[i], 2 * i + 2);
        }
    }
    ggml_backend_buffer_clear(store->scratch, 0);
    return SNUG_OK;
}

snug_status store_open(Store *opened, Ledger *ledger, const WireDevice *wanted,
                       const WireTensor *tensors, uint32_t count, snug_error *error) {
    *opened = (Store){.tensors = ledger_alloc(ledger, count * sizeof(struct ggml_tensor *)),
                      .shapes = ledger_alloc(ledger, count * sizeof *tensors),
                      .tensor_count = count,
                      .views = ggml_init((struct ggml_init_params){
                          .mem_size = 2 * ggml_tensor_overhead(), .no_alloc = true}),
                      .layout = wanted->scratch};
    if (opened->tensors == NULL || opened->shapes == NULL) {
        return FAIL_MEMORY(ledger, "the device's tensors", error);
    }
    memcpy(opened->shapes, tensors, count * sizeof *tensors);
    TRY(start_backend(opened, wanted, error));
    struct ggml_context *context = ggml_init((struct ggml_init_params){
        .mem_size = (count + 2) * ggml_tensor_overhead() + ggml_graph_overhead_custom(4, false),
        .no_alloc = true});
    for (uint32_t i = 0; i < count; i++) {
        opened->tensors[i] =
            ggml_new_tensor_2d(context, (enum ggml_type)tensors[i].type,
                               (int64_t)tensors[i].columns, (int64_t)tensors[i].rows);
    }
    TRY(allocate_tensors(opened, false, error));
    TRY(allocate_tensors(opened, true, error));
    TRY(allocate(opened, opened->layout.bytes, "scratch", GGML_BACKEND_BUFFER_USAGE_COMPUTE,
                 &opened->scratch, error));
    return check_copies(opened, context, error);
}
