/* Turns a body into a neutral request. The dialect reads the body's tree, and the same tree then
 * gives every choice its prompt. */
#ifndef SNUG_SERVER_INTAKE_H
#define SNUG_SERVER_INTAKE_H

#include "server/dialects/dialect.h"
#include "server/request_memory.h"

typedef struct Intake {
    const Dialect *dialect;
    const ModelRegistry *registry;
    const ServerSizes *sizes;
    RequestMemory *memory;
    uint32_t queued;      /* the choices that are running or waiting now */
    uint64_t cache_scope; /* requests share cached prefixes only within one scope */
} Intake;

/* What a body needs is known only once it is read, so a reading may fail for memory and be tried
 * again after a loan. This is kept between the tries, and starts as zeros. */
typedef struct IntakeProgress {
    uint64_t room; /* the free memory that the next try wants */
    LoanTicket ticket;
} IntakeProgress;

/* Returns a request that the queue has places for, or else NULL. Then it has either filled in
 * `rejection`, or has to be called again once `progress->ticket` is settled. */
Request *intake_read(const Intake *intake, TextView body, IntakeProgress *progress,
                     Rejection *rejection);

#endif
