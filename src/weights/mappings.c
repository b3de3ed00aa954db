#include "weights/mappings.h"

#include "plan/sizes.h"

#include <errno.h>

bool mappings_init(mappings *set, ledger *book, uint32_t capacity) {
    set->book = book;
    set->ranges = ledger_alloc(book, capacity * sizeof *set->ranges);
    set->files = (const file **)ledger_alloc(book, capacity * sizeof(const file *));
    return set->ranges != NULL && set->files != NULL;
}

void mappings_release(mappings *set) {
    os_fault_guard_remove(&set->guard);
    for (uint32_t i = 0; i < set->count; i++) {
        os_pages_free(set->ranges[i].pages, set->ranges[i].bytes);
        ledger_refund(set->book, set->ranges[i].bytes);
    }
    ledger_free(set->ranges);
    ledger_free((void *)set->files);
}

snug_status mappings_add(mappings *set, const file *source, uint64_t offset, uint64_t bytes,
                         const uint8_t **memory, snug_error *error) {
    const uint64_t lead = offset % os_page_bytes();
    bytes = mapped_bytes(offset, bytes);
    if (!ledger_charge(set->book, bytes)) {
        return FAIL_MEMORY(set->book, "the weights", error);
    }
    uint8_t *pages = os_pages_map(source->descriptor, offset - lead, bytes);
    if (pages == NULL) {
        ledger_refund(set->book, bytes);
        return FAIL(error, SNUG_FAILED,
                    "cannot map %s into memory. Copy it to a local disk, or raise ulimit -v",
                    source->path);
    }
    set->files[set->count] = source;
    set->ranges[set->count++] = (os_mapping){pages, bytes};
    *memory = pages + lead;
    const int code = os_pages_load(pages, bytes);
    return code != 0 ? file_explain_read(source, code, error) : SNUG_OK;
}

void mappings_guard(mappings *set) {
    if (set->count > 0) {
        set->guard.mappings = set->ranges;
        set->guard.count = set->count;
        os_fault_guard_add(&set->guard);
    }
}

snug_status mappings_check(const mappings *set, snug_error *error) {
    const os_mapping *faulted = atomic_load(&set->guard.faulted);
    return faulted != NULL ? file_explain_read(set->files[faulted - set->ranges], EIO, error)
                           : SNUG_OK;
}
