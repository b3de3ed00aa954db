/* The roles that weights play in a model, and the tensor names that formats give to those roles. */
#ifndef SNUG_MODEL_NAMES_H
#define SNUG_MODEL_NAMES_H

#include <stdbool.h>
#include <stdint.h>

typedef enum WeightRole {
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
    ROLE_LAYER_INPUT_TABLE, /* Gemma 4's embeddings for each layer */
    ROLE_LAYER_INPUT_PROJECTION,
    ROLE_LAYER_INPUT_NORM,

    ROLE_ATTENTION_NORM, /* this role and all later ones exist once for each layer */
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
    ROLE_NEURON_DOWN, /* PowerInfer's transposed down, with a row for each neuron */
    ROLE_PREDICTOR_IN,
    ROLE_PREDICTOR_OUT,
    ROLE_SINKS,
    ROLE_AFTER_ATTENTION_NORM,
    ROLE_AFTER_FFN_NORM,
    ROLE_LAYER_INPUT_GATE,
    ROLE_LAYER_INPUT_OUTPUT,
    ROLE_AFTER_LAYER_INPUT_NORM,
    ROLE_LAYER_SCALE,

    ROLE_ROUTER,
    ROLE_ROUTER_SCALE,
    ROLE_EXPERT_SCALES,
    ROLE_EXPERT_GATE_UP,
    ROLE_EXPERT_GATE, /* blocks rely on the order gate, up, down, here and for the other gates */
    ROLE_EXPERT_UP,
    ROLE_EXPERT_DOWN,
    ROLE_SHARED_ROUTER,
    ROLE_SHARED_GATE,
    ROLE_SHARED_UP,
    ROLE_SHARED_DOWN,
    ROLE_EXPERTS_NORM,
    ROLE_AFTER_EXPERTS_NORM,
    ROLE_AFTER_DENSE_NORM,

    ROLE_DELTA_QKV,
    ROLE_DELTA_GATE,
    ROLE_DELTA_DECAY,
    ROLE_DELTA_RATE,
    ROLE_DELTA_KERNEL,
    ROLE_DELTA_DECAY_RATE,
    ROLE_DELTA_DECAY_BIAS,
    ROLE_DELTA_NORM,
    ROLE_DELTA_OUTPUT,
    ROLE_COUNT,
    ROLE_NONE = ROLE_COUNT
} WeightRole;

#define ROLE_FIRST_IN_LAYER ROLE_ATTENTION_NORM

/* A module may have several spellings, separated by spaces. In one, `*` stands for an expert's
 * number, and a leading `=` marks a bare parameter: it has no ".weight", and its bias is "_bias".
 */
typedef struct TensorNames {
    const char *prefix; /* starts every name but the head's; a checkpoint may omit it */
    const char *layer;  /* the word before a layer's number */
    const char *modules[ROLE_COUNT];
} TensorNames;

extern const TensorNames gguf_names;

typedef struct TensorName {
    char text[160];
    bool bare;
    bool numbered; /* the name contains an expert's number */
} TensorName;

typedef struct NameChoice {
    WeightRole role; /* must have a name in the TensorNames */
    uint32_t spelling, layer, expert;
} NameChoice;

uint32_t names_spellings(const TensorNames *names, WeightRole role);

/* `suffix` is ".weight", ".bias", or "" for the module. */
TensorName names_spell(const TensorNames *names, NameChoice choice, const char *suffix);

/* Replaces each name in `names` that `changes` also has. */
void names_merge(TensorNames *names, const TensorNames *changes);

#endif
