#include "os/thread.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <time.h>

_Static_assert(sizeof(pthread_t) <= sizeof(OsThread), "a handle holds the system's type");
_Static_assert(sizeof(pthread_mutex_t) <= sizeof(OsMutex), "a handle holds the system's type");
_Static_assert(sizeof(pthread_cond_t) <= sizeof(OsCondition), "a handle holds the system's type");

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

    /* The thread inherits this mask. Faults stay unblocked, so that their handlers can run. */
    sigset_t blocked;
    sigset_t before;
    (void)sigfillset(&blocked);
    (void)sigdelset(&blocked, SIGBUS);
    (void)sigdelset(&blocked, SIGSEGV);
    (void)pthread_sigmask(SIG_SETMASK, &blocked, &before);
    code = pthread_create((pthread_t *)thread, &attributes, body, argument);
    (void)pthread_sigmask(SIG_SETMASK, &before, NULL);
    (void)pthread_attr_destroy(&attributes);
    return code;
}

void os_thread_join(OsThread thread) {
    (void)pthread_join((pthread_t)thread.native, NULL);
}

void os_thread_yield(void) {
    (void)sched_yield();
}

void os_mutex_init(OsMutex *mutex) {
    (void)pthread_mutex_init((pthread_mutex_t *)mutex, NULL);
}

void os_mutex_lock(OsMutex *mutex) {
    (void)pthread_mutex_lock((pthread_mutex_t *)mutex);
}

void os_mutex_unlock(OsMutex *mutex) {
    (void)pthread_mutex_unlock((pthread_mutex_t *)mutex);
}

void os_condition_init(OsCondition *condition) {
    (void)pthread_cond_init((pthread_cond_t *)condition, NULL);
}

void os_condition_wait(OsCondition *condition, OsMutex *mutex) {
    (void)pthread_cond_wait((pthread_cond_t *)condition, (pthread_mutex_t *)mutex);
}

void os_condition_wake(OsCondition *condition) {
    (void)pthread_cond_broadcast((pthread_cond_t *)condition);
}

double os_seconds(void) {
    struct timespec now;
    (void)clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}
