/* Many small reads in flight from one thread. */
#ifndef SNUG_OS_READ_QUEUE_H
#define SNUG_OS_READ_QUEUE_H

#include <stdint.h>

#define OS_QUEUED_READS 512

typedef struct OsRead {
    int descriptor;
    uint32_t bytes;
    uint64_t offset;
    uint8_t *out;
    int64_t result; /* the bytes that arrived, or minus an errno value */
} OsRead;

/* 0 where the system has no such queue, or refuses one. */
typedef uint64_t OsReadQueue;

OsReadQueue os_read_queue_open(void);
void os_read_queue_close(OsReadQueue queue);

/* Returns when all have ended; at most OS_QUEUED_READS. One that could not start has a result of 0,
 * and any may come up short. Only direct reads overlap. */
void os_read_queue_run(OsReadQueue *queue, OsRead *reads, uint32_t count);

#endif
