/* The public view of this machine and this process. */
#include "engine/machine.h"

#include "backend/cpu/cpu.h"
#include "base/size.h"
#include "base/sized_struct.h"
#include "os/limits.h"

/* For page tables and other kernel memory, which limits count too, and for the neighbours. The
 * machine's own figure is only the kernel's estimate, and every other program moves it. */
#define LIMIT_MARGIN_PERCENT 1
#define MACHINE_MARGIN_PERCENT 3
#define LEAST_MARGIN_BYTES (8 * MIB)
#define MOST_MARGIN_BYTES GIB

const char *snug_version(void) {
    return SNUG_VERSION;
}

void snug_free(void *memory) {
    ledger_free(memory);
}

static uint64_t less_margin(uint64_t bytes, uint64_t percent) {
    const uint64_t margin = size_max(bytes / 100 * percent, LEAST_MARGIN_BYTES);
    return size_round_down(size_sub(bytes, size_min(margin, MOST_MARGIN_BYTES)), MIB);
}

snug_machine machine_read(uint64_t tmpfs_bytes) {
    const OsMemoryLimits limits = os_read_memory_limits_mapping("", tmpfs_bytes);
    return (snug_machine){.struct_size = sizeof(snug_machine),
                          .total_bytes = limits.total_bytes,
                          .available_bytes = limits.available_bytes,
                          .budget_bytes =
                              size_min(less_margin(limits.available_bytes, LIMIT_MARGIN_PERCENT),
                                       less_margin(limits.machine_bytes, MACHINE_MARGIN_PERCENT)),
                          .bound_by = limits.bound_by,
                          .threads = (uint32_t)size_min(os_usable_threads(""), POOL_MAX_THREADS),
                          .kernels = cpu_kernels_name(cpu_kernels_find(NULL))};
}

void snug_machine_read(snug_machine *machine) {
    const snug_machine found = machine_read(0);
    copy_shared_fields(machine, &found);
}

uint64_t snug_peak_resident_bytes(void) {
    return os_peak_resident_bytes();
}
