/* Runs a subgraph for one pass, reusing a ggml graph from an earlier pass of the same shape. */
#ifndef SNUG_BACKEND_DEVICE_GGML_PASS_H
#define SNUG_BACKEND_DEVICE_GGML_PASS_H

#include "backend/device/ggml/nodes.h"

typedef struct GraphCache {
    LoadedSubgraph subgraph;
    LoweredGraph graphs[MODULE_GRAPHS];
    uint64_t last_used[MODULE_GRAPHS];
} GraphCache;

/* `staging` must hold MODULE_COPY_BYTES. */
snug_status pass_run(GraphCache *cache, const WirePass *pass, uint8_t *shared, void *staging,
                     snug_error *error);

#endif
