/* The public view of this machine and this process. */
#include "base/size.h"
#include "cpu/cpu.h"
#include "engine/options.h"
#include "os/limits.h"

/* For page tables and other kernel memory, which limits count too, and for the neighbours. */
#define MARGIN_PERCENT 3
#define LEAST_MARGIN_BYTES (8 * MIB)
#define MOST_MARGIN_BYTES GIB

const char *snug_version(void) {
    return SNUG_VERSION;
}

void snug_free(void *memory) {
    ledger_free(memory);
}

void snug_machine_read(snug_machine *machine) {
    const os_memory_limits limits = os_read_memory_limits("");
    const uint64_t share = limits.available_bytes / 100 * MARGIN_PERCENT;
    const uint64_t margin = size_min(size_max(share, LEAST_MARGIN_BYTES), MOST_MARGIN_BYTES);
    const snug_machine found = {
        .struct_size = sizeof found,
        .total_bytes = limits.total_bytes,
        .available_bytes = limits.available_bytes,
        .budget_bytes = size_round_down(size_sub(limits.available_bytes, margin), MIB),
        .bound_by = limits.bound_by,
        .threads = (uint32_t)size_min(os_usable_threads(""), POOL_MAX_THREADS),
        .kernels = cpu_kernels_name(cpu_kernels_find(NULL))};
    copy_shared_fields(machine, &found);
}

uint64_t snug_peak_resident_bytes(void) {
    return os_peak_resident_bytes();
}
