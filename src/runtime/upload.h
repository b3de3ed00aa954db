/* Sends weights and ops to the devices. Weights pass through a small staging buffer, one half of
 * which is filled from the disk while the module empties the other. */
#ifndef SNUG_RUNTIME_UPLOAD_H
#define SNUG_RUNTIME_UPLOAD_H

#include "runtime/devices.h"

/* Sets `*blameless` for a failure that is the checkpoint's or the caller's, not a device's. */
snug_status upload_all(Runtime *runtime, const snug_progress *progress, bool *blameless,
                       snug_error *error);

#endif
