#include "weights/memory.h"

#include "os/fault_guard.h"
#include "plan/sizes.h"

static snug_status explain_refusal(Region region, uint64_t bytes, snug_error *error) {
    static const char *const names[REGION_COUNT] = {
        [REGION_OWNED] = "the weights",          [REGION_VECTORS] = "the norms and biases",
        [REGION_STAGING] = "reading rows",       [REGION_CACHE] = "the cache",
        [REGION_ACTIVATIONS] = "activations",    [REGION_SHARED_SCRATCH] = "the kernels",
        [REGION_EXPERTS] = "the experts",        [REGION_TRANSIT] = "reading weights",
        [REGION_NEURONS] = "the neurons",        [REGION_NEURON_READS] = "reading neurons",
        [REGION_THREAD_SCRATCH] = "the threads", [REGION_COPY] = "the 4-bit copy",
        [REGION_REWIND] = "taking guesses back"};
    return FAIL(error, SNUG_NO_FIT,
                "the system refused %s for %s. Free some memory, or lower --mem",
                size_format(bytes).text, names[region]);
}

snug_status region_alloc(Ledger *ledger, const Plan *plan, Region region, uint8_t **memory,
                         snug_error *error) {
    const uint64_t bytes = plan->memory.regions[region];
    *memory = NULL;
    if (bytes == 0) {
        return SNUG_OK;
    }
    *memory = ledger_alloc(ledger, region_allocation_bytes(bytes));
    if (*memory == NULL) {
        return explain_refusal(region, bytes, error);
    }
    /* The KV cache has small pages, so that it becomes resident only as the context grows. */
    if (region != REGION_CACHE) {
        os_pages_prefer_huge(*memory, bytes);
    }
    return SNUG_OK;
}

/* The size of the pages that the buffer's first `bytes` touch. */
static uint64_t bytes_in_pages(const RowBuffer *buffer, uint64_t bytes) {
    return bytes == 0 ? 0 : mapped_bytes((uintptr_t)buffer->data, bytes);
}

/* The pages that a buffer no longer needs when it is cut to `bytes`. */
static OsMapping pages_after(const RowBuffer *buffer, uint64_t bytes) {
    const uint64_t kept = bytes_in_pages(buffer, bytes);
    return (OsMapping){buffer->data - (uintptr_t)buffer->data % os_page_bytes() + kept,
                       bytes_in_pages(buffer, buffer->bytes) - kept};
}

void row_buffer_shrink(RowBuffer *buffer, uint64_t bytes) {
    if (bytes >= buffer->bytes) {
        return;
    }
    const OsMapping tail = pages_after(buffer, bytes);
    if (tail.bytes > 0) {
        os_pages_free(tail.pages, tail.bytes);
        ledger_refund(buffer->ledger, tail.bytes);
    }
    *buffer = bytes > 0 ? (RowBuffer){buffer->data, bytes, buffer->mapped_file, buffer->ledger}
                        : (RowBuffer){0};
}

void row_buffer_evict(RowBuffer *buffer, uint64_t bytes) {
    if (buffer->mapped_file != NULL && bytes < buffer->bytes) {
        const OsMapping tail = pages_after(buffer, bytes);
        os_pages_mark_cold(tail.pages, tail.bytes);
    }
    row_buffer_shrink(buffer, bytes);
}

snug_status row_buffer_grow(RowBuffer *buffer, Ledger *ledger, uint64_t bytes, Region region,
                            snug_error *error) {
    if (bytes <= buffer->bytes) {
        return SNUG_OK;
    }
    const uint64_t before = bytes_in_pages(buffer, buffer->bytes);
    const uint64_t after = bytes_in_pages(buffer, bytes);
    if (!ledger_charge(ledger, after - before)) {
        return explain_refusal(region, after - before, error);
    }
    uint8_t *pages =
        before > 0 ? os_pages_resize(buffer->data, before, after) : os_pages_alloc(after);
    if (pages == NULL) {
        ledger_refund(ledger, after - before);
        return explain_refusal(region, after - before, error);
    }
    os_pages_prefer_huge(pages, after);
    *buffer = (RowBuffer){pages, bytes, NULL, ledger};
    return SNUG_OK;
}

snug_status row_buffer_map(RowBuffer *buffer, Ledger *ledger, const File *file, uint64_t offset,
                           uint64_t bytes, snug_error *error) {
    const uint64_t lead = offset % os_page_bytes();
    const uint64_t before = bytes_in_pages(buffer, buffer->bytes);
    const uint64_t after = mapped_bytes(offset, bytes);
    if (!ledger_charge(ledger, after - before)) {
        return FAIL_MEMORY(ledger, "the weights", error);
    }
    uint8_t *pages = before > 0 ? os_pages_resize(buffer->data - lead, before, after)
                                : os_pages_map(file->handle, offset - lead, after);
    if (pages == NULL) {
        ledger_refund(ledger, after - before);
        return FAIL(error, SNUG_FAILED,
                    "cannot map %s into memory. Copy it to a local disk, or raise ulimit -v",
                    file->path);
    }
    *buffer = (RowBuffer){pages + lead, bytes, file, ledger};
    return SNUG_OK;
}

int row_buffer_load(const RowBuffer *buffer, uint64_t from, uint64_t bytes) {
    uint8_t *start = buffer->data + from;
    const uint64_t lead = (uintptr_t)start % os_page_bytes();
    return os_pages_load(start - lead, lead + bytes);
}
