/* Runs a segment, with a graph kept from an earlier pass wherever one has the same shape. */
#ifndef SNUG_BACKEND_DEVICE_GGML_PASS_H
#define SNUG_BACKEND_DEVICE_GGML_PASS_H

#include "backend/device/ggml/lower.h"

typedef struct Runner {
    Program program;
    Lowered graphs[MODULE_GRAPHS];
    uint64_t last_used[MODULE_GRAPHS];
} Runner;

/* `staging` has MODULE_COPY_BYTES. */
snug_status pass_run(Runner *segment, const WirePass *pass, uint8_t *shared, void *staging,
                     snug_error *error);

#endif
