#ifndef SNUG_ENGINE_MACHINE_H
#define SNUG_ENGINE_MACHINE_H

#include "snug.h"

/* snug_machine_read, for a process that will map `tmpfs_bytes` of files that are in memory already.
 */
snug_machine machine_read(uint64_t tmpfs_bytes);

#endif
