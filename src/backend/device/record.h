/* Devices' answers as JSON, to plan with on another machine. */
#ifndef SNUG_BACKEND_DEVICE_RECORD_H
#define SNUG_BACKEND_DEVICE_RECORD_H

#include "backend/device/facts.h"
#include "base/buffer.h"

/* Appends the text and a NUL. False past the ledger's limit. */
bool record_write(const DeviceList *devices, Buffer *text);

/* A file that is missing or wrong is SNUG_BAD_USAGE. */
snug_status record_read(Ledger *ledger, const char *path, DeviceList *devices, snug_error *error);

#endif
