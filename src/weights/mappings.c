#include "weights/mappings.h"

#include "plan/sizes.h"

#include <errno.h>

bool mappings_init(Mappings *mappings, Ledger *ledger, uint32_t capacity) {
    mappings->ledger = ledger;
    mappings->ranges = ledger_alloc(ledger, capacity * sizeof *mappings->ranges);
    mappings->files = (const File **)ledger_alloc(ledger, capacity * sizeof(const File *));
    return mappings->ranges != NULL && mappings->files != NULL;
}

void mappings_release(Mappings *mappings) {
    os_fault_guard_remove(&mappings->guard);
    for (uint32_t i = 0; i < mappings->count; i++) {
        os_pages_free(mappings->ranges[i].pages, mappings->ranges[i].bytes);
        ledger_refund(mappings->ledger, mappings->ranges[i].bytes);
    }
    ledger_free(mappings->ranges);
    ledger_free((void *)mappings->files);
}

snug_status mappings_add(Mappings *mappings, const File *file, uint64_t offset, uint64_t bytes,
                         const uint8_t **memory, snug_error *error) {
    const uint64_t lead = offset % os_page_bytes();
    bytes = mapped_bytes(offset, bytes);
    if (!ledger_charge(mappings->ledger, bytes)) {
        return FAIL_MEMORY(mappings->ledger, "the weights", error);
    }
    uint8_t *pages = os_pages_map(file->descriptor, offset - lead, bytes);
    if (pages == NULL) {
        ledger_refund(mappings->ledger, bytes);
        return FAIL(error, SNUG_FAILED,
                    "cannot map %s into memory. Copy it to a local disk, or raise ulimit -v",
                    file->path);
    }
    mappings->files[mappings->count] = file;
    mappings->ranges[mappings->count++] = (OsMapping){pages, bytes};
    *memory = pages + lead;
    const int code = os_pages_load(pages, bytes);
    return code != 0 ? file_explain_read(file, code, error) : SNUG_OK;
}

void mappings_guard(Mappings *mappings) {
    if (mappings->count > 0) {
        mappings->guard.mappings = mappings->ranges;
        mappings->guard.count = mappings->count;
        os_fault_guard_add(&mappings->guard);
    }
}

snug_status mappings_check(const Mappings *mappings, snug_error *error) {
    const OsMapping *faulted = atomic_load(&mappings->guard.faulted);
    return faulted != NULL
               ? file_explain_read(mappings->files[faulted - mappings->ranges], EIO, error)
               : SNUG_OK;
}
