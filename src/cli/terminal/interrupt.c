#include "cli/terminal/interrupt.h"

#include <errno.h>
#include <poll.h>
#include <setjmp.h>
#include <signal.h>
#include <stdatomic.h>
#include <stddef.h>
#include <unistd.h>

#include "base/size.h"
#include "os/thread.h"

enum { GRACE_SECONDS = 2 };

static atomic_int received, received_at_second;
static volatile sig_atomic_t is_enforced;
/* A signal between a look at `received` and a read would not end that read, so the handler jumps
 * out of both. */
static _Thread_local sigjmp_buf *volatile way_out_of_read;

static void remember(int number) {
    int second = (int)os_seconds();
    if (number == SIGINT && received && second - received_at_second > GRACE_SECONDS) {
        signal(number, SIG_DFL);
        raise(number);
    }
    if (!received) {
        received_at_second = second;
    }
    if (!received || number != SIGINT) { /* a chat would survive the Ctrl-C */
        received = number;
    }
    if (is_enforced) {
        alarm(GRACE_SECONDS);
    }
    if (way_out_of_read) {
        siglongjmp(*way_out_of_read, 1);
    }
}

/* The signal has its default action again by now. */
static void repeat(int number) {
    (void)number;
    raise(received);
}

void interrupt_enforce(void) {
    signal(SIGALRM, repeat);
    is_enforced = 1;
    if (received) {
        alarm(GRACE_SECONDS);
    }
}

static void catch_signal(int number, unsigned flags) {
    struct sigaction action = {.sa_handler = remember, .sa_flags = (int)flags}, inherited;
    sigfillset(&action.sa_mask);
    if (sigaction(number, NULL, &inherited) == 0 && inherited.sa_handler != SIG_IGN) {
        sigaction(number, &action, NULL); /* nohup keeps its effect */
    }
}

static void catch_signals(unsigned flags) {
    static const int numbers[] = {SIGINT, SIGTERM, SIGHUP};
    for (size_t i = 0; i < COUNT_OF(numbers); i++) {
        if (numbers[i] != received) {
            catch_signal(numbers[i], flags);
        }
    }
}

void interrupt_install(void) {
    catch_signals(SA_RESETHAND);
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
}

void interrupt_resume_calls(void) {
    catch_signals(SA_RESETHAND | SA_RESTART);
}

void interrupt_survive_ctrl_c(void) {
    interrupt_resume_calls();
    catch_signal(SIGINT, SA_RESTART);
}

int interrupt_signal(void) {
    return received;
}

void interrupt_forget(void) {
    received = 0;
}

void interrupt_forget_ctrl_c(void) {
    atomic_compare_exchange_strong(&received, &(int){SIGINT}, 0);
}

ssize_t interrupt_read(int descriptor, void *bytes, size_t count) {
    sigjmp_buf way_out;
    if (sigsetjmp(way_out, 1) == 0) {
        way_out_of_read = &way_out;
        if (!received) {
            /* A read that Ctrl-C wakes could take, and so lose, a key that was typed after it. */
            poll(&(struct pollfd){.fd = descriptor, .events = POLLIN}, 1, -1);
            ssize_t got = read(descriptor, bytes, count);
            way_out_of_read = NULL;
            return got;
        }
    }
    way_out_of_read = NULL;
    errno = EINTR;
    return -1;
}
