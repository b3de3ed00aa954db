#include "engine/machine.h"

#include "backend/cpu/cpu.h"
#include "base/size.h"
#include "base/sized_struct.h"
#include "os/limits.h"
#include "os/pages.h"

/* The default budget leaves a margin for page tables and other kernel memory, which limits count
 * too. Without a limit it leaves more, since other programs change what is available. */
#define LIMIT_MARGIN_PERCENT 1
#define MACHINE_MARGIN_PERCENT 3
#define LEAST_MARGIN_BYTES (8 * MIB)
#define MOST_MARGIN_BYTES GIB

/* The least memory that a plan sets aside for the process itself: twice its size at start. */
#ifdef __SANITIZE_ADDRESS__
#define LEAST_PROCESS_BYTES (20 * MIB)
/* The sanitizer's own memory varies from run to run, and must not move a plan. */
#define MOST_COUNTED_BYTES (24 * MIB)
#else
#define LEAST_PROCESS_BYTES (8 * MIB)
#define MOST_COUNTED_BYTES SIZE_HUGE
#endif
#define PROCESS_GROWTH_BYTES (4 * MIB)
/* The system maps code around each page in use, so part of that growth has already happened. */
#define EARLY_CODE_BYTES MIB
/* Under a budget below TINY_BUDGET_BYTES, opening a model may still take this much, so that the
 * refusal can say how much memory the model needs. */
#define LEAST_OPENING_BYTES (4 * MIB)
#define TINY_BUDGET_BYTES (2 * LEAST_PROCESS_BYTES)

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

uint64_t machine_default_budget(uint64_t available_bytes, uint64_t machine_bytes) {
    return size_min(less_margin(available_bytes, LIMIT_MARGIN_PERCENT),
                    less_margin(machine_bytes, MACHINE_MARGIN_PERCENT));
}

snug_machine machine_read(uint64_t tmpfs_bytes) {
    const OsMemoryLimits limits = os_read_memory_limits_mapping("", tmpfs_bytes);
    return (snug_machine){.struct_size = sizeof(snug_machine),
                          .total_bytes = limits.total_bytes,
                          .available_bytes = limits.available_bytes,
                          .budget_bytes =
                              machine_default_budget(limits.available_bytes, limits.machine_bytes),
                          .bound_by = limits.bound_by,
                          .threads = (uint32_t)size_min(os_usable_threads(""), POOL_MAX_THREADS),
                          .kernels = cpu_kernels_name(cpu_kernels_find(NULL))};
}

uint64_t machine_process_bytes(void) {
    /* The usual sizes, 3 MiB or 12 MiB with MPI, are far from a rounding boundary. */
    const uint64_t resident =
        size_min(size_sub(os_resident_bytes(), EARLY_CODE_BYTES), MOST_COUNTED_BYTES);
    const uint64_t rounded = size_round_up(resident, resident <= 4 * MIB ? 4 * MIB : 8 * MIB);
    return size_max(rounded + PROCESS_GROWTH_BYTES, LEAST_PROCESS_BYTES);
}

uint64_t machine_opening_bytes(uint64_t budget_bytes) {
    const uint64_t available = machine_read(0).available_bytes;
    const uint64_t held = size_max(os_resident_bytes() + PROCESS_GROWTH_BYTES, LEAST_PROCESS_BYTES);
    const uint64_t least = budget_bytes < TINY_BUDGET_BYTES ? LEAST_OPENING_BYTES : 0;
    const uint64_t asked =
        budget_bytes != 0 ? size_max(size_sub(budget_bytes, held), least) : SIZE_HUGE;
    return size_min(asked, size_sub(available, LEAST_PROCESS_BYTES));
}

void snug_machine_read(snug_machine *machine) {
    const snug_machine found = machine_read(0);
    sized_struct_copy(machine, &found);
}

uint64_t snug_peak_resident_bytes(void) {
    return os_peak_resident_bytes();
}
