/* Devices' answers as JSON, to plan with on another machine. */
#ifndef SNUG_BACKEND_DEVICE_RECORD_H
#define SNUG_BACKEND_DEVICE_RECORD_H

#include "base/buffer.h"
#include "backend/device/facts.h"

/* Appends the text and a NUL. False past the ledger's limit. */
bool record_write(const device_list *devices, buffer *text);

/* A file that is missing or wrong is SNUG_BAD_USAGE. */
snug_status record_read(ledger *book, const char *path, device_list *devices, snug_error *error);

#endif
