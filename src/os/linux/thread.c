#include "os/thread.h"

#include <linux/futex.h>
#include <sched.h>
#include <signal.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int os_thread_start(OsThread *thread, size_t stack_bytes, void *(*body)(void *), void *argument) {
    pthread_attr_t attributes;
    int code = pthread_attr_init(&attributes);
    if (code != 0) {
        return code;
    }
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
    stack_bytes *= 16; /* instrumented frames are far larger */
#endif
    (void)pthread_attr_setstacksize(&attributes, stack_bytes);

    sigset_t blocked;
    sigset_t before;
    (void)sigfillset(&blocked);
    (void)sigdelset(&blocked, SIGBUS);
    (void)sigdelset(&blocked, SIGSEGV);
    (void)pthread_sigmask(SIG_SETMASK, &blocked, &before);
    code = pthread_create(thread, &attributes, body, argument);
    (void)pthread_sigmask(SIG_SETMASK, &before, NULL);
    (void)pthread_attr_destroy(&attributes);
    return code;
}

void os_thread_join(OsThread thread) {
    (void)pthread_join(thread, NULL);
}

void os_thread_yield(void) {
    (void)sched_yield();
}

void os_sleep_on(_Atomic uint32_t *word, uint32_t seen) {
    (void)syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, seen, NULL, NULL, 0);
}

void os_sleep_on_for(_Atomic uint32_t *word, uint32_t seen, double seconds) {
    const time_t whole = (time_t)seconds;
    const struct timespec limit = {whole, (long)((seconds - (double)whole) * 1e9)};
    (void)syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, seen, &limit, NULL, 0);
}

void os_sleep(double seconds) {
    _Atomic uint32_t unchanging = 0;
    os_sleep_on_for(&unchanging, 0, seconds);
}

void os_wake(_Atomic uint32_t *word, uint32_t sleepers) {
    (void)syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, sleepers, NULL, NULL, 0);
}

double os_seconds(void) {
    struct timespec now;
    (void)clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}
