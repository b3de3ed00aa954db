/* What the pickle of a PyTorch checkpoint means: storages, and tensors that are views of them. */
#ifndef SNUG_FORMAT_TORCH_STATE_DICT_H
#define SNUG_FORMAT_TORCH_STATE_DICT_H

#include "format/directory.h"
#include "format/torch/pickle.h"

typedef struct Storage {
    const char *key;
    WeightType type; /* TYPE_U8 if it is untyped */
    uint64_t count, bytes;
    uint64_t offset; /* in the file; 0 until the container's reader has found it */
} Storage;

typedef struct StateDict {
    const File *file;
    PickleValue root;
    uint64_t pickle_bytes;
    Storage *storages; /* sorted by key */
    uint32_t storage_count;
} StateDict;

/* Reads a pickle that names only the globals from which PyTorch rebuilds tensors. */
snug_status state_dict_read(Arena *arena, Cursor *cursor, StateDict *found);

/* NULL if there is none. */
Storage *state_dict_storage(const StateDict *saved, const char *key);

/* Adds the tensors, once the storages have their offsets. */
snug_status state_dict_add_tensors(const StateDict *saved, Directory *directory, snug_error *error);

#endif
