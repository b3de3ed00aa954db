/* Runs a segment, with a graph kept from an earlier pass wherever one has the same shape. */
#ifndef SNUG_BACKEND_DEVICE_GGML_PASS_H
#define SNUG_BACKEND_DEVICE_GGML_PASS_H

#include "backend/device/ggml/nodes.h"

typedef struct GraphCache {
    LoadedSubgraph subgraph;
    LoweredGraph graphs[MODULE_GRAPHS];
    uint64_t last_used[MODULE_GRAPHS];
} GraphCache;

/* `staging` has MODULE_COPY_BYTES. */
snug_status pass_run(GraphCache *cache, const WirePass *pass, uint8_t *shared, void *staging,
                     snug_error *error);

#endif
