#include "os/fault_guard.h"

#include "os/thread.h"

#include <errno.h>
#include <signal.h>
#include <stdbool.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

/* This spin lock guards the list. The signal handler can take it without deadlock, because no code
 * touches a mapped file while it holds the lock. */
static atomic_flag busy = ATOMIC_FLAG_INIT;
static OsFaultGuard *guards;
static struct sigaction previous_action;

static void lock(void) {
    while (atomic_flag_test_and_set(&busy)) {
        os_thread_yield();
    }
}

static bool replace_with_zeros(uintptr_t address) {
    for (OsFaultGuard *guard = guards; guard != NULL; guard = guard->next) {
        for (const OsMapping *at = guard->mappings; at < guard->mappings + guard->count; at++) {
            if (address - (uintptr_t)at->pages < at->bytes) {
                atomic_store(&guard->faulted, at);
                /* Only the raw system call is safe in a handler: sanitizers may wrap mmap. */
                const long flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
                return syscall(SYS_mmap, at->pages, at->bytes, (long)PROT_READ, flags, -1L, 0L) !=
                       -1;
            }
        }
    }
    return false;
}

static void on_bus_error(int number, siginfo_t *details, void *context) {
    const int saved = errno;
    lock();
    const bool ours = details->si_code > 0 && replace_with_zeros((uintptr_t)details->si_addr);
    const struct sigaction next = previous_action;
    atomic_flag_clear(&busy);
    errno = saved;
    if (ours) {
        return;
    }
    if (next.sa_flags & SA_SIGINFO) {
        next.sa_sigaction(number, details, context);
    } else if (next.sa_handler != SIG_DFL && next.sa_handler != SIG_IGN) {
        next.sa_handler(number);
    } else {
        (void)sigaction(number, &next, NULL);
        (void)raise(number);
    }
}

void os_fault_guard_add(OsFaultGuard *guard) {
    lock();
    if (guards == NULL) {
        const struct sigaction action = {.sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO};
        (void)sigaction(SIGBUS, &action, &previous_action);
    }
    guard->next = guards;
    guards = guard;
    atomic_flag_clear(&busy);
}

void os_fault_guard_remove(OsFaultGuard *guard) {
    lock();
    OsFaultGuard **link = &guards;
    while (*link != NULL && *link != guard) {
        link = &(*link)->next;
    }
    if (*link != NULL) {
        *link = guard->next;
        if (guards == NULL) {
            (void)sigaction(SIGBUS, &previous_action, NULL);
        }
    }
    atomic_flag_clear(&busy);
}
