/* What each weight is for, and what the formats call it. */
#ifndef SNUG_MODEL_NAMES_H
#define SNUG_MODEL_NAMES_H

#include <stdint.h>

typedef enum weight_role {
    ROLE_TOKEN_TABLE,
    ROLE_POSITION_TABLE,
    ROLE_EMBEDDING_NORM,
    ROLE_PROJECT_IN,
    ROLE_PROJECT_OUT,
    ROLE_FINAL_NORM,
    ROLE_HEAD,
    ROLE_ROPE_DIVISORS,
    ROLE_ROPE_SHORT_DIVISORS,
    ROLE_ROPE_LONG_DIVISORS,

    ROLE_ATTENTION_NORM, /* from here on, each layer has its own */
    ROLE_PARALLEL_ATTENTION_NORM,
    ROLE_PARALLEL_FFN_NORM,
    ROLE_QKV,
    ROLE_QUERY,
    ROLE_KEY,
    ROLE_VALUE,
    ROLE_QUERY_NORM,
    ROLE_KEY_NORM,
    ROLE_ATTENTION_OUTPUT,
    ROLE_FFN_NORM,
    ROLE_GATE_UP,
    ROLE_GATE,
    ROLE_UP,
    ROLE_DOWN,
    ROLE_COUNT
} weight_role;

#define ROLE_FIRST_IN_LAYER ROLE_ATTENTION_NORM

typedef struct tensor_names {
    const char *trunk; /* before all but the head; a checkpoint may leave it out */
    const char *layer; /* before a layer's number */
    const char *modules[ROLE_COUNT];
} tensor_names;

extern const tensor_names gguf_names;

typedef struct tensor_name {
    char text[128];
} tensor_name;

/* `suffix` is ".weight", ".bias", or "" for the module. The role must have a name. */
tensor_name names_spell(const tensor_names *names, weight_role role, uint32_t layer,
                        const char *suffix);

/* Overlays the names that `changes` has. */
void names_merge(tensor_names *names, const tensor_names *changes);

#endif
