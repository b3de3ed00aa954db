/* Threads with small stacks, the ways in which they wait for each other, and the clock. */
#ifndef SNUG_OS_THREAD_H
#define SNUG_OS_THREAD_H

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

typedef struct OsThread {
    uintptr_t native;
} OsThread;

/* The new thread takes no signal that is sent to the process. Returns 0 or an errno value. */
int os_thread_start(OsThread *thread, size_t stack_bytes, void *(*body)(void *), void *argument);
void os_thread_join(OsThread thread);
void os_thread_yield(void);

/* A mutex or a condition variable must not move after its init call, and needs no release. */
typedef struct OsMutex {
    uint64_t native[8];
} OsMutex;

typedef struct OsCondition {
    uint64_t native[8];
} OsCondition;

void os_mutex_init(OsMutex *mutex);
void os_mutex_lock(OsMutex *mutex);
void os_mutex_unlock(OsMutex *mutex);
void os_condition_init(OsCondition *condition);
/* May return without a wake-up, so call it in a loop. */
void os_condition_wait(OsCondition *condition, OsMutex *mutex);
/* Wakes every thread that waits on the condition. */
void os_condition_wake(OsCondition *condition);

/* These two sleep while `*word` equals `seen`, and may return early. */
void os_futex_wait(_Atomic uint32_t *word, uint32_t seen);
void os_futex_wait_for(_Atomic uint32_t *word, uint32_t seen, double seconds);
/* Wakes up to `sleepers` of the threads that sleep on `word`. */
void os_futex_wake(_Atomic uint32_t *word, uint32_t sleepers);

/* A signal ends the sleep early. */
void os_sleep(double seconds);

/* Tells the CPU that this thread is in a spin loop. */
static inline void os_pause(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* Reads the monotonic clock, whose zero is arbitrary. */
double os_seconds(void);

#endif
