/* Decides from their names which files of a folder hold the model. */
#ifndef SNUG_FORMAT_DISCOVERY_H
#define SNUG_FORMAT_DISCOVERY_H

#include "format/checkpoint.h"
#include "format/file_name.h"

typedef struct Discovery {
    char name[FILE_NAME_BYTES]; /* a weight file or an index of shards */
    Folder *
        parent_folder; /* the parent folder if the file is there, else NULL; the caller closes it */
    bool is_gguf;      /* also set when the search fails because it found several GGUF files */
} Discovery;

/* `base_name` is the file name, without an extension, that the settings prefer, or NULL. */
snug_status discover_weights(Ledger *ledger, Folder *folder, const char *base_name,
                             Discovery *discovery, snug_error *error);

/* For weights such as llama-30b-4bit.pt, opens the llama-30b folder beside them if it holds a
 * config.json. Otherwise `*found` is NULL. */
snug_status discover_config_folder(Ledger *ledger, Folder *parent_folder, const char *weights_name,
                                   Folder **found, snug_error *error);

#endif
