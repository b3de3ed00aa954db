/* The model on offer. It changes only while the server has no request under way. */
#ifndef SNUG_SERVER_SERVED_H
#define SNUG_SERVER_SERVED_H

#include "server/sizing.h"
#include "snug.h"

typedef struct ServedModel {
    const snug_model *model;
    const snug_plan *plan;
    const snug_chat *chat; /* or NULL, and then `no_chat` says why */
    const char *no_chat;
    const char *name;
    bool name_required; /* requests that name another model are refused */
    snug_generate_options defaults;
    bool seeded; /* the defaults' seed is for every request that has none */
    ServerSizes sizes;
    int64_t started; /* Unix time */
} ServedModel;

#endif
