#include "os/interrupt.h"

#include "os/posix/handle.h"
#include "os/thread.h"

#include <poll.h>
#include <setjmp.h>
#include <signal.h>
#include <unistd.h>

#define GRACE_SECONDS 2

static atomic_int received, received_at_second;
static volatile sig_atomic_t is_enforced;
/* A signal that arrives between the test of `received` and a read would not end that read, so the
 * handler jumps out of os_interrupt_read to here. */
static _Thread_local sigjmp_buf *volatile read_exit;

static void on_signal(int number) {
    const int second = (int)os_seconds();
    if (number == SIGINT && received && second - received_at_second > GRACE_SECONDS) {
        (void)signal(number, SIG_DFL);
        (void)raise(number);
    }
    if (!received) {
        received_at_second = second;
    }
    /* Ctrl-C must not overwrite an earlier SIGTERM or SIGHUP: a chat carries on after Ctrl-C. */
    if (!received || number != SIGINT) {
        received = number;
    }
    if (is_enforced) {
        (void)alarm(GRACE_SECONDS);
    }
    if (read_exit != NULL) {
        siglongjmp(*read_exit, 1);
    }
}

/* SA_RESETHAND has restored the received signal's default action, so raising it again is fatal. */
static void on_alarm(int number) {
    (void)number;
    (void)raise(received);
}

void os_interrupt_enforce(void) {
    (void)signal(SIGALRM, on_alarm);
    is_enforced = 1;
    if (received) {
        (void)alarm(GRACE_SECONDS);
    }
}

/* A signal that the process inherited as ignored stays ignored, so that nohup works. */
static void catch_signal(int number, unsigned flags) {
    struct sigaction action = {.sa_handler = on_signal, .sa_flags = (int)flags}, inherited;
    (void)sigfillset(&action.sa_mask);
    if (sigaction(number, NULL, &inherited) == 0 && inherited.sa_handler != SIG_IGN) {
        (void)sigaction(number, &action, NULL);
    }
}

static void catch_signals(unsigned flags) {
    static const int numbers[] = {SIGINT, SIGTERM, SIGHUP};
    for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++) {
        if (numbers[i] != received) {
            catch_signal(numbers[i], flags);
        }
    }
}

void os_interrupt_install(void) {
    catch_signals(SA_RESETHAND);
    (void)signal(SIGPIPE, SIG_IGN);
    (void)signal(SIGXFSZ, SIG_IGN);
}

void os_interrupt_resume_calls(void) {
    catch_signals(SA_RESETHAND | SA_RESTART);
}

void os_interrupt_survive_ctrl_c(void) {
    os_interrupt_resume_calls();
    catch_signal(SIGINT, SA_RESTART);
}

int os_interrupt_signal(void) {
    return received;
}

bool os_interrupt_is_ctrl_c(void) {
    return received == SIGINT;
}

void os_interrupt_forget(void) {
    received = 0;
}

void os_interrupt_forget_ctrl_c(void) {
    atomic_compare_exchange_strong(&received, &(int){SIGINT}, 0);
}

bool os_interrupt_wait(OsFile file, double seconds) {
    struct pollfd watch = {.fd = file.native, .events = POLLIN};
    return received || poll(&watch, 1, (int)(seconds * 1000)) != 0;
}

int os_interrupt_read(OsFile file, void *out, size_t capacity, size_t *got) {
    *got = 0;
    sigjmp_buf exit_point;
    if (sigsetjmp(exit_point, 1) == 0) {
        read_exit = &exit_point;
        if (!received) {
            /* Waiting in read could consume, and then lose, a key that is typed after Ctrl-C. */
            (void)poll(&(struct pollfd){.fd = file.native, .events = POLLIN}, 1, -1);
            const ssize_t count = read(file.native, out, capacity);
            read_exit = NULL;
            *got = count > 0 ? (size_t)count : 0;
            return errno_of(count);
        }
    }
    read_exit = NULL;
    return EINTR;
}
