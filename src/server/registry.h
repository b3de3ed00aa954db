/* Finds the served model by the name in a request. A server offers exactly one model. */
#ifndef SNUG_SERVER_REGISTRY_H
#define SNUG_SERVER_REGISTRY_H

#include "base/text_view.h"
#include "server/rejection.h"

/* A loaded model. `snug serve` replaces it only while no request refers to it. */
typedef struct ServedModel {
    const snug_model *model;
    const snug_plan *plan;
    snug_session *session;
    const snug_chat *chat;  /* NULL if the model has no usable chat template */
    const char *chat_error; /* the reason why `chat` is NULL */
    const char *name;
    bool name_required; /* when false, the model also answers requests that name another model */
    snug_generate_options defaults;
    bool seeded;       /* `defaults.seed` applies to every request that brings no seed */
    int64_t loaded_at; /* the Unix time at which the model was loaded */
} ServedModel;

typedef struct ModelRegistry {
    const ServedModel *served;
} ModelRegistry;

static inline const ServedModel *registry_find(const ModelRegistry *registry, TextView name) {
    return text_equals(name, text_of(registry->served->name)) ? registry->served : NULL;
}

/* Returns the model that answers a request for `name`, or NULL with a rejection. `name.data` is a C
 * string, or NULL for a request that names no model. */
static inline const ServedModel *registry_resolve(const ModelRegistry *registry, TextView name,
                                                  Rejection *rejection) {
    const ServedModel *served = registry->served;
    if (name.data == NULL || !served->name_required || registry_find(registry, name) != NULL) {
        return served;
    }
    rejection_set(rejection, REJECTED_UNKNOWN_MODEL, "model",
                  "there is no model '%.200s'; this server has '%s'", name.data, served->name);
    return NULL;
}

#endif
