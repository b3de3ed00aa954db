/* This uses Linux's native AIO, because containers allow that by default and forbid io_uring. */
#include "os/read_queue.h"

#include <errno.h>
#include <linux/aio_abi.h>
#include <stddef.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Reads are submitted in small batches, so that the disk starts on one while the next is built. */
#define BATCH 8
#define EVENTS_AT_ONCE 128

OsReadQueue os_read_queue_open(void) {
    aio_context_t context = 0;
    return syscall(SYS_io_setup, OS_QUEUED_READS, &context) == 0 ? context : 0;
}

void os_read_queue_close(OsReadQueue queue) {
    if (queue != 0) {
        (void)syscall(SYS_io_destroy, (aio_context_t)queue);
    }
}

static long submit(OsReadQueue queue, const OsRead *reads, uint32_t first, uint32_t end) {
    struct iocb blocks[BATCH];
    struct iocb *list[BATCH];
    long count = 0;
    for (uint32_t i = first; i < end && count < BATCH; i++, count++) {
        blocks[count] = (struct iocb){.aio_data = i,
                                      .aio_lio_opcode = IOCB_CMD_PREAD,
                                      .aio_fildes = (uint32_t)reads[i].file.native,
                                      .aio_buf = (uintptr_t)reads[i].out,
                                      .aio_nbytes = reads[i].bytes,
                                      .aio_offset = (int64_t)reads[i].offset};
        list[count] = &blocks[count];
    }
    return syscall(SYS_io_submit, (aio_context_t)queue, count, list);
}

void os_read_queue_run(OsReadQueue *queue, OsRead *reads, uint32_t count) {
    for (uint32_t i = 0; i < count; i++) {
        reads[i].result = 0;
    }
    uint32_t pending = 0;
    while (*queue != 0 && pending < count) {
        const long started = submit(*queue, reads, pending, count);
        if (started <= 0) {
            break;
        }
        pending += (uint32_t)started;
    }
    while (pending > 0) {
        struct io_event events[EVENTS_AT_ONCE];
        const long most = pending < EVENTS_AT_ONCE ? pending : EVENTS_AT_ONCE;
        const long ended =
            syscall(SYS_io_getevents, (aio_context_t)*queue, most, most, events, NULL);
        if (ended < 0 && errno != EINTR) {
            /* Closing waits for the queue's reads, so none writes to the caller's memory later. */
            os_read_queue_close(*queue);
            *queue = 0;
            return;
        }
        for (long i = 0; i < ended; i++, pending--) {
            reads[events[i].data].result = events[i].res;
        }
    }
}
