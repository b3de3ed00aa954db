/* Reads mapped weights in, without taking more of the page cache than the plan has counted. */
#include "weights/store_parts.h"

#include "base/size.h"
#include "os/file.h"

/* A mapping is read in steps of this size, with one more step on its way from the disk. */
#define MAPPING_STEP_BYTES (8 * MIB)
/* Linux cuts one piece of advice short at the disk's read-ahead size, 128 KiB by default. A
 * piece of this size stays within that wherever it starts. */
#define ADVICE_BYTES (124 * KIB)

snug_status store_map_range(WeightStore *store, RowBuffer *buffer, FileRange range,
                            snug_error *error) {
    const File *file = store->checkpoint->files[range.file];
    uint64_t loaded = buffer->bytes;
    /* A page fault also reads the pages around it. Those would be streamed rows, and would take the
     * page cache from pinned ones, so a plan that streams asks for exactly its own pages first. */
    uint64_t requested = plan_streams_matrices(store->plan) ? loaded : range.bytes;
    TRY(row_buffer_map(buffer, store->ledger, file, range.offset, range.bytes, error));
    for (; loaded < range.bytes; loaded += MAPPING_STEP_BYTES) {
        const uint64_t horizon = size_min(loaded + 2 * MAPPING_STEP_BYTES, range.bytes);
        for (; requested < horizon; requested += ADVICE_BYTES) {
            os_file_advise(file->handle, range.offset + requested,
                           size_min(ADVICE_BYTES, range.bytes - requested), OS_ADVICE_NEEDED_SOON);
        }
        TRY(row_buffer_load(buffer, loaded, size_min(MAPPING_STEP_BYTES, range.bytes - loaded),
                            error));
        TRY(store_check_shed(store, error));
    }
    return SNUG_OK;
}
