/* Threads with small stacks, sleeping on a word, and the clock. */
#ifndef SNUG_OS_THREAD_H
#define SNUG_OS_THREAD_H

#include <pthread.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

typedef pthread_t OsThread;

/* The thread takes no signal meant for the process. Returns an errno value. */
int os_thread_start(OsThread *thread, size_t stack_bytes, void *(*body)(void *), void *argument);
void os_thread_join(OsThread thread);
void os_thread_yield(void);

/* Sleeps while `*word` is `seen`. May return early. */
void os_sleep_on(_Atomic uint32_t *word, uint32_t seen);
void os_sleep_on_for(_Atomic uint32_t *word, uint32_t seen, double seconds);
void os_sleep(double seconds);
void os_wake(_Atomic uint32_t *word, uint32_t sleepers);

/* For spin loops. */
static inline void os_pause(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* Seconds from a fixed start; never goes back. */
double os_seconds(void);

#endif
