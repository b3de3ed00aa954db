/* Probes a back end's devices for their memory and for the ops and types that they support. */
#ifndef SNUG_BACKEND_DEVICE_GGML_PROBE_H
#define SNUG_BACKEND_DEVICE_GGML_PROBE_H

#include "backend/device/protocol.h"

snug_status backend_probe(const char *backend, DeviceFacts facts[DEVICE_MAX_COUNT], uint32_t *count,
                          snug_error *error);

#endif
