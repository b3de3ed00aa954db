/* What the pickle of a PyTorch checkpoint means: storages, and tensors that are views of them. */
#ifndef SNUG_FORMAT_TORCH_STATE_DICT_H
#define SNUG_FORMAT_TORCH_STATE_DICT_H

#include "format/directory.h"
#include "format/torch/pickle.h"

typedef struct storage {
    const char *key;
    weight_type type; /* TYPE_U8 if it is untyped */
    uint64_t count, bytes;
    uint64_t offset; /* in the file; 0 until the container's reader has found it */
} storage;

typedef struct state_dict {
    const file *source;
    pickle_value root;
    uint64_t pickle_bytes;
    storage *storages; /* sorted by key */
    uint32_t storage_count;
} state_dict;

/* Reads a pickle that names only the globals from which PyTorch rebuilds tensors. */
snug_status state_dict_read(arena *memory, cursor *input, state_dict *found);

/* NULL if there is none. */
storage *state_dict_storage(const state_dict *saved, const char *key);

/* Adds the tensors, once the storages have their offsets. */
snug_status state_dict_add_tensors(const state_dict *saved, directory *list, snug_error *error);

#endif
