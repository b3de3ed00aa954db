/* Collects a checkpoint's files and tensors for the readers, and checks what they all must. */
#ifndef SNUG_FORMAT_DIRECTORY_H
#define SNUG_FORMAT_DIRECTORY_H

#include "format/checkpoint.h"

#define MAX_FILES 4096
#define MAX_TENSORS 524288
#define MAX_TENSOR_NAME 1024

typedef struct Directory {
    Ledger *ledger;
    Checkpoint *target; /* owns the files and tensors from the moment they are added */
    Folder *weights;    /* where the weight files are */
    bool settings_only;
    bool bare_tensor; /* a PyTorch file holds one tensor rather than a state dict */
    Buffer files, tensors;
} Directory;

/* Opens a file of `weights` as the next file. `*opened` is NULL if it is absent. */
snug_status directory_add_file(Directory *directory, const char *name, File **opened,
                               snug_error *error);
/* Likewise for one more part of a set, which must exist and be in the checkpoint's format. */
snug_status directory_add_shard(Directory *directory, const char *name, File **opened,
                                snug_error *error);
/* Closes the last file, of which no tensor was added. */
void directory_drop_file(Directory *directory);

/* Copies `tensor` and its name as a tensor of the last file, without checking its range. */
snug_status directory_add_tensor(Directory *directory, const Tensor *tensor, size_t name_length,
                                 snug_error *error);

/* Checks that the tensors from index `first` on lie in the last file and do not overlap. */
snug_status directory_check_ranges(Directory *directory, uint32_t first, snug_error *error);

/* Sorts the tensors, so that checkpoint_find works, and refuses duplicates. */
snug_status directory_finish(Directory *directory, snug_error *error);

/* Sets row-major strides and `bytes`, which saturates. False if a row is no whole number of
 * blocks. */
bool tensor_make_dense(Tensor *tensor);

#endif
