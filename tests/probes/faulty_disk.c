/* faulty_disk FAULT NUMBER COMMAND...: runs a command on a disk that has one of these faults.
 *
 *   reads-from OFFSET       reads that start there or later fail
 *   page-ins 0              mapped pages cannot be read in
 *   direct-opens 0          files do not open for direct reads
 *   direct-reads DESCRIPTOR they open, but that descriptor's reads are refused
 */
#include "call_filter.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define ADVICE_POPULATE_READ 22

static bool add_fault(const char *fault, uint32_t number) {
    if (strcmp(fault, "reads-from") == 0) {
        return call_filter_add(SYS_pread64, 3, BPF_JGE, number, SECCOMP_RET_ERRNO | EIO);
    }
    if (strcmp(fault, "page-ins") == 0) {
        return call_filter_add(SYS_madvise, 2, BPF_JEQ, ADVICE_POPULATE_READ,
                               SECCOMP_RET_ERRNO | EFAULT);
    }
    if (strcmp(fault, "direct-opens") == 0) {
        return call_filter_add(SYS_openat, 2, BPF_JSET, O_DIRECT, SECCOMP_RET_ERRNO | EINVAL);
    }
    if (strcmp(fault, "direct-reads") == 0) {
        return call_filter_add(SYS_pread64, 0, BPF_JEQ, number, SECCOMP_RET_ERRNO | EINVAL);
    }
    abort();
}

int main(int count, char **arguments) {
    if (count < 4) {
        return 126;
    }
    if (!add_fault(arguments[1], (uint32_t)strtoul(arguments[2], NULL, 10))) {
        return FILTERS_UNAVAILABLE;
    }
    execvp(arguments[3], arguments + 3);
    perror(arguments[3]);
    return 127;
}
