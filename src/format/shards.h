/* Fills a directory from a weight file and the files that belong with it. */
#ifndef SNUG_FORMAT_SHARDS_H
#define SNUG_FORMAT_SHARDS_H

#include "format/directory.h"

/* `name` is a whole checkpoint, any one of its shards, or their index. Finishes the directory. */
snug_status shards_read(Directory *directory, const char *name, snug_error *error);

#endif
