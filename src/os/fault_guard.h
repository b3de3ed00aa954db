/* Turns the SIGBUS of a mapped file that shrank, or of a failing disk, into a flag. The mapping
 * then reads as zeros. A signal handler belongs to the whole process, so this file has the only
 * global state in the library; faults elsewhere go to the handler that was there before. */
#ifndef SNUG_OS_FAULT_GUARD_H
#define SNUG_OS_FAULT_GUARD_H

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

typedef struct os_mapping {
    uint8_t *pages; /* NULL for an unused entry */
    uint64_t bytes;
} os_mapping;

typedef struct os_fault_guard {
    const os_mapping *mappings;
    size_t count;
    _Atomic(const os_mapping *) faulted;
    struct os_fault_guard *next;
} os_fault_guard;

void os_fault_guard_add(os_fault_guard *guard);
void os_fault_guard_remove(os_fault_guard *guard);

#endif
