/* What the POSIX and Linux sources share. */
#ifndef SNUG_OS_POSIX_HANDLE_H
#define SNUG_OS_POSIX_HANDLE_H

#include "os/file.h"

#include <errno.h>

/* Turns the result of a system call into 0 or an errno value. */
static inline int errno_of(long result) {
    return result < 0 ? errno : 0;
}

static inline int file_adopt(OsFile *file, int descriptor) {
    file->native = descriptor;
    return errno_of(descriptor);
}

#endif
