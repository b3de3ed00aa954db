/* The few calls that Snug needs of MPI. A loadable module exports them, so that nothing else links
 * to MPI. One thread at a time may call them, and only `start`, `finish` and `abort` block. */
#ifndef SNUG_CLUSTER_TRANSPORT_H
#define SNUG_CLUSTER_TRANSPORT_H

#include <stdbool.h>
#include <stdint.h>

#define TRANSPORT_MODULE "libsnug-mpi.so"
/* Raise the number in these two names with any change to the structs below. */
#define TRANSPORT_SYMBOL snug_transport_1
#define TRANSPORT_SYMBOL_NAME "snug_transport_1"

/* An MPI request: a send or a receive, which is `open` until it has completed. */
typedef struct Ticket {
    uint64_t request;
    bool open;
} Ticket;

typedef struct Transport {
    bool (*start)(uint32_t *rank, uint32_t *count);
    void (*finish)(void);
    void (*abort)(int status); /* ends every rank */
    bool (*send)(Ticket *message, const void *data, uint32_t bytes, uint32_t rank, int tag);
    bool (*receive)(Ticket *message, void *data, uint32_t capacity, uint32_t rank, int tag);
    bool (*advance)(Ticket *message); /* polls, and closes a ticket that has completed */
    void (*drop)(Ticket *message);
} Transport;

#endif
