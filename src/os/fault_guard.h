/* Turns the SIGBUS of a mapped file that shrank, or of a failing disk, into a flag. The mapping
 * then reads as zeros. A signal handler belongs to the whole process, so the list of guards is
 * global. A fault at any other address goes to the previous handler. */
#ifndef SNUG_OS_FAULT_GUARD_H
#define SNUG_OS_FAULT_GUARD_H

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

typedef struct OsMapping {
    uint8_t *pages; /* NULL for an unused entry */
    uint64_t bytes;
} OsMapping;

typedef struct OsFaultGuard {
    const OsMapping *mappings;
    size_t count;
    _Atomic(const OsMapping *) faulted; /* the last mapping that faulted, or NULL */
    struct OsFaultGuard *next;
} OsFaultGuard;

void os_fault_guard_add(OsFaultGuard *guard);
void os_fault_guard_remove(OsFaultGuard *guard);

#endif
