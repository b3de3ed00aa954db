/* Which files of a folder are the model, judged by their names. */
#ifndef SNUG_FORMAT_DISCOVERY_H
#define SNUG_FORMAT_DISCOVERY_H

#include "format/checkpoint.h"
#include "format/file_name.h"

typedef struct Discovery {
    char name[FILE_NAME_BYTES]; /* a weight file or an index of shards */
    Folder *outer; /* the caller's to close: the parent folder, if the file is there; or NULL */
    bool is_gguf;  /* set also when the search fails for finding several */
} Discovery;

/* `base_name` is the file name, without an extension, that the settings prefer, or NULL. */
snug_status discover_weights(Ledger *ledger, Folder *folder, const char *base_name,
                             Discovery *discovery, snug_error *error);

/* For weights such as llama-30b-4bit.pt, opens the llama-30b folder beside them if it holds a
 * config.json. Otherwise `*found` is NULL. */
snug_status discover_config_folder(Ledger *ledger, Folder *outer, const char *weights_name,
                                   Folder **found, snug_error *error);

#endif
