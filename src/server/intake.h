/* Turns a body into a neutral request. The body is parsed once: the dialect reads the tree, and the
 * same tree then gives every choice its prompt. */
#ifndef SNUG_SERVER_INTAKE_H
#define SNUG_SERVER_INTAKE_H

#include "server/dialects/dialect.h"
#include "server/sizing.h"

typedef struct Intake {
    const Dialect *dialect;
    const ModelRegistry *registry;
    const ServerSizes *sizes;
    Ledger *ledger;       /* is charged for all that the request keeps */
    uint32_t queued;      /* the choices that are running or waiting now */
    uint64_t cache_scope; /* requests share cached prefixes only within one scope */
} Intake;

/* Returns a request that the queue has places for, or NULL after filling in `rejection`. */
Request *intake_read(const Intake *intake, TextView body, Rejection *rejection);

#endif
