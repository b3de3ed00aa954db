/* From a model's name to its files: a path, Ollama's store, or the Hugging Face cache and hub. */
#ifndef SNUG_HUB_HUB_H
#define SNUG_HUB_HUB_H

#include "base/file.h"

typedef enum HubNeed {
    HUB_NEED_WEIGHTS,   /* downloads whatever running needs, unless the cache has it */
    HUB_NEED_HEADERS,   /* downloads no weights: files that are not cached are read by range */
    HUB_NEED_TOKENIZER, /* like HUB_NEED_HEADERS, and accepts a repository without weights */
    HUB_NEED_LATEST     /* like HUB_NEED_WEIGHTS, but asks for a newer revision and repairs files */
} HubNeed;

typedef struct HubRequest {
    HubNeed need;
    const snug_progress *progress; /* or NULL; it must outlive the folder that is found */
    /* May refuse a model by its headers before its weights are downloaded. It takes over
     * `remote->folder`, and closes it before it returns. May be NULL. */
    snug_status (*check_headers)(void *user, const Location *remote, snug_error *error);
    void *user;
} HubRequest;

/* Finds or downloads the model `name`. Using the network leaves about 11 MiB of libraries resident
 * outside the ledger, so measure the process and read its limits after this call. */
snug_status hub_locate(Ledger *ledger, const char *name, const HubRequest *request,
                       Location *location, snug_error *error);

/* If the model at `path` lies in the cache, adds the command that repairs it to the message. */
void hub_suggest_repair(Ledger *ledger, const char *path, snug_error *error);

#endif
