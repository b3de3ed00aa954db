/* Finds and loads ggml's back ends. Only libggml-base is linked, so that a back end whose driver is
 * missing costs nothing but its own devices. */
#ifndef SNUG_BACKEND_DEVICE_GGML_BACKENDS_H
#define SNUG_BACKEND_DEVICE_GGML_BACKENDS_H

#include "backend/device/protocol.h"

#include <ggml-backend.h>

#ifdef GGML_KQ_MASK_PAD
#error "This ggml is too old: Snug needs 0.9.5 or later."
#endif

/* What a back end's driver takes that nobody can ask it about. */
typedef struct BackendTraits {
    const char *name;
    const char *entry; /* its function, in a build without GGML_BACKEND_DL */
    uint64_t headroom_bytes, host_headroom_bytes;
    uint64_t least_driver_bytes; /* of host memory, counted even if it is seen to take less */
} BackendTraits;

/* Fails if the ggml that was loaded is not the one that the module was compiled against. */
snug_status backends_greet(WireGreeting *greeting, snug_error *error);

/* ggml's name for it, but for the CPU, which to Snug's users is Snug's own back end. */
const char *backend_device_name(ggml_backend_dev_t device);

snug_status backend_load(const char *name, const BackendTraits **traits,
                         ggml_backend_reg_t *registry, snug_error *error);

#endif
