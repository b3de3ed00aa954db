/* Builds a checkpoint's directory of files and tensors, with the checks that all formats share. */
#ifndef SNUG_FORMAT_DIRECTORY_H
#define SNUG_FORMAT_DIRECTORY_H

#include "format/checkpoint.h"
#include "format/file_name.h"

#define MAX_FILES 4096
#define MAX_TENSORS 524288

typedef struct Directory {
    Ledger *ledger;
    Checkpoint *checkpoint; /* owns each file and tensor from the moment it is added */
    Folder *weights;        /* the folder that holds the weight files */
    bool settings_only;
    bool bare_tensor; /* expect a PyTorch file to hold one tensor, not a state dict */
    Buffer files, tensors;
} Directory;

/* Opens the file `name` in `directory->weights`, and appends it to the checkpoint. The first file
 * sets the checkpoint's format, which the others must have too. If absent, `*opened` is NULL. */
snug_status directory_add_file(Directory *directory, const char *name, File **opened,
                               snug_error *error);
/* Like directory_add_file, but the file must exist. */
snug_status directory_add_shard(Directory *directory, const char *name, File **opened,
                                snug_error *error);
/* Closes and removes the last file, which must have no tensors yet. */
void directory_drop_file(Directory *directory);

/* Adds a copy of `tensor` and its name to the last file, without checking its byte range. */
snug_status directory_add_tensor(Directory *directory, const Tensor *tensor, size_t name_length,
                                 snug_error *error);

/* Checks that the tensors from index `first` on lie in the last file and do not overlap. */
snug_status directory_check_ranges(Directory *directory, uint32_t first, snug_error *error);

/* Sorts the tensors, so that checkpoint_find works, and refuses duplicates. */
snug_status directory_finish(Directory *directory, snug_error *error);

/* ---- Finding a checkpoint's files ---- */

/* Sets `name` to the weight file or shard index in the folder `directory->weights`, which moves to
 * its parent if the file is there. With `directory->settings_only`, only a GGUF is looked for.
 * `base_name` is the preferred file name without its extension, or NULL. */
snug_status discover_weights(Directory *directory, const char *base_name,
                             char name[FILE_NAME_BYTES], snug_error *error);
/* For weights such as llama-30b-4bit.pt, makes the llama-30b folder beside them the checkpoint's
 * folder, if it holds a config.json. */
snug_status discover_config_folder(Directory *directory, const char *weights_name,
                                   snug_error *error);

/* ---- The readers that fill a directory ---- */

/* These three add the tensors of `file`, which is the directory's last file. gguf_read also sets
 * the checkpoint's settings, and adds the other parts of a split GGUF. */
snug_status gguf_read(Directory *directory, File *file, const char *name, snug_error *error);

snug_status safetensors_read(Directory *directory, File *file, snug_error *error);
snug_status pytorch_read(Directory *directory, File *file, snug_error *error);

/* Reads all files of a checkpoint and finishes the directory. `name` is the checkpoint's only file,
 * any one of its shards, or their index. */
snug_status shards_read(Directory *directory, const char *name, snug_error *error);

#endif
