/* Finds and loads ggml's back ends. Only libggml-base is linked, so that a back end whose driver is
 * missing costs nothing but its own devices. */
#ifndef SNUG_BACKEND_DEVICE_GGML_BACKENDS_H
#define SNUG_BACKEND_DEVICE_GGML_BACKENDS_H

#include "backend/device/protocol.h"

#include <ggml-backend.h>

#ifdef GGML_KQ_MASK_PAD
#error "This ggml is too old: Snug needs 0.9.5 or later."
#endif

/* A back end's name, and estimates of its driver's memory, which ggml cannot report. */
typedef struct BackendTraits {
    const char *name;
    const char *entry; /* the function that registers it, in a build without GGML_BACKEND_DL */
    uint64_t headroom_bytes, host_headroom_bytes;
    uint64_t least_driver_bytes; /* host memory to count for the driver, even if it takes less */
} BackendTraits;

/* Lists the installed back ends. Fails if the loaded ggml is not the one compiled against. */
snug_status backends_greet(WireGreeting *greeting, snug_error *error);

/* Returns ggml's name for a device, but "ggml-cpu" for "CPU", to tell it from Snug's own. */
const char *backend_device_name(ggml_backend_dev_t device);

snug_status backend_load(const char *name, const BackendTraits **traits,
                         ggml_backend_reg_t *registry, snug_error *error);

/* Loads a back end, and fills in the facts of each of its devices. */
snug_status backend_probe(const char *backend, DeviceFacts facts[DEVICE_MAX_COUNT], uint32_t *count,
                          snug_error *error);

#endif
