/* Asynchronous reads, which let one thread keep many small reads in flight. */
#ifndef SNUG_OS_READ_QUEUE_H
#define SNUG_OS_READ_QUEUE_H

#include "os/file.h"

#define OS_QUEUED_READS 512

typedef struct OsRead {
    OsFile file;
    uint32_t bytes;
    uint64_t offset;
    uint8_t *out;
    int64_t result; /* the number of bytes that arrived, or minus an errno value */
} OsRead;

/* A queue is 0 where the system has none, or refuses to make one. */
typedef uint64_t OsReadQueue;

OsReadQueue os_read_queue_open(void);
void os_read_queue_close(OsReadQueue queue);

/* Runs up to OS_QUEUED_READS reads, and returns when all have ended. A read that could not start
 * has a result of 0, and any read may come up short. Only O_DIRECT reads overlap in time. */
void os_read_queue_run(OsReadQueue *queue, OsRead *reads, uint32_t count);

#endif
