/* A file on tmpfs is memory. Writing one past a cgroup's limit does not fail: it kills. */
#ifndef SNUG_BASE_TMPFS_H
#define SNUG_BASE_TMPFS_H

#include "base/error.h"

/* SNUG_NO_FIT if `folder` is on tmpfs and `bytes` more would leave too little memory to work in. */
snug_status tmpfs_check_room(const char *folder, uint64_t bytes, snug_error *error);

#endif
