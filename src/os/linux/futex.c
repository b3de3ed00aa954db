/* The part of os/thread.h that needs Linux. */
#include "os/thread.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

void os_futex_wait(_Atomic uint32_t *word, uint32_t seen) {
    (void)syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, seen, NULL, NULL, 0);
}

void os_futex_wait_for(_Atomic uint32_t *word, uint32_t seen, double seconds) {
    const time_t whole = (time_t)seconds;
    const struct timespec limit = {whole, (long)((seconds - (double)whole) * 1e9)};
    (void)syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, seen, &limit, NULL, 0);
}

void os_sleep(double seconds) {
    _Atomic uint32_t unchanging = 0;
    os_futex_wait_for(&unchanging, 0, seconds);
}

void os_futex_wake(_Atomic uint32_t *word, uint32_t sleepers) {
    (void)syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, sleepers, NULL, NULL, 0);
}
