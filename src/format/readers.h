/* The reader of each format. `source` is the directory's last file. */
#ifndef SNUG_FORMAT_READERS_H
#define SNUG_FORMAT_READERS_H

#include "format/directory.h"

/* Sets the checkpoint's settings too, and adds the other parts if `name` is one of a split set. */
snug_status gguf_read(Directory *directory, File *file, const char *name, snug_error *error);

snug_status safetensors_read(Directory *directory, File *file, snug_error *error);
snug_status pytorch_read(Directory *directory, File *file, snug_error *error);

#endif
