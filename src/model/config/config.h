/* A model's settings in one form, whichever format and spelling they came in. */
#ifndef SNUG_MODEL_CONFIG_CONFIG_H
#define SNUG_MODEL_CONFIG_CONFIG_H

#include "graph/graph.h"
#include "model/config/rope.h"

/* Limits, all far above real models. They also keep every product of two within 32 bits. */
#define MAX_LAYERS 1024
#define MAX_HEADS 4096
#define MAX_HEAD_SIZE 4096
#define MAX_WIDTH (1u << 20)
#define MAX_VOCABULARY (1u << 24)
#define MAX_EXPERTS 2048
#define MAX_EXPERTS_USED 64
#define MAX_ALL_EXPERTS (1u << 17)
#define MAX_TAPS 16
#define MAX_DELTA_SIZE 256

#define ALIBI_USUAL_BIAS 8

typedef enum PositionKind { POSITIONS_ROTARY, POSITIONS_ALIBI, POSITIONS_TABLE } PositionKind;

typedef struct ExpertsConfig {
    uint32_t count;        /* in a layer; 0 is none */
    uint32_t used;         /* for each token */
    uint32_t width;        /* 0 becomes ffn_width */
    uint32_t shared_width; /* of the expert that every token uses; 0 is none */
    bool renormalised;
    bool scaled;             /* each has a factor for its share */
    bool biased;             /* the router too */
    const bool *dense_layer; /* which layers have a plain FFN instead; NULL is none */
} ExpertsConfig;

typedef struct DeltaNetConfig {
    uint32_t key_heads, value_heads, key_size, value_size, taps;
    const bool *recurrent_layer; /* which layers have a gated delta net instead of attention; NULL
                                    is none */
} DeltaNetConfig;

/* Where the layers with a window differ from the others. */
typedef struct LocalAttentionConfig {
    uint32_t kv_heads, head_size; /* 0 becomes the others' */
    RopeSettings rope;            /* if it has a layer_type */
} LocalAttentionConfig;

/* The part of a layer in which tokens look at earlier ones. */
typedef enum MixerKind { MIXER_ATTENTION, MIXER_DELTA_NET } MixerKind;
typedef enum FfnKind { FFN_DENSE, FFN_EXPERTS, FFN_NEURONS } FfnKind;

/* The settings that may differ from layer to layer. Blocks read these, and not the model-wide sizes
 * and patterns in ModelConfig that they are derived from. */
typedef struct LayerConfig {
    MixerKind mixer;
    uint32_t heads, kv_heads, head_size;
    uint32_t window; /* the sliding window in tokens, or 0 for full attention */
    float attention_scale;
    const RopeSettings *rope; /* NULL unless positions are rotary */
    bool keys_are_values;     /* one projection gives both keys and values */
    bool shares_kv;           /* the layer stores no keys or values, and reads those of kv_layer */
    uint32_t kv_layer;
    FfnKind ffn;
    uint32_t ffn_width; /* of the dense FFN, or the number of neurons */
} LayerConfig;

typedef struct ModelConfig {
    uint32_t layers, width, vocabulary, context;
    uint32_t heads;
    uint32_t kv_heads;  /* 0 becomes `heads` */
    uint32_t head_size; /* 0 becomes width / heads */
    uint32_t ffn_width; /* 0 becomes 4 × width */
    float epsilon;
    Activation activation;

    bool centered_norms;  /* LayerNorm with a bias rather than RMSNorm */
    bool bare_norms;      /* without weight or bias */
    bool offset_norms;    /* their weights are stored less one */
    bool gated_attention; /* each query head comes with a gate for its output */
    bool sinks;           /* each head has a score that no value goes with */
    bool value_norms;     /* each value head is normalised, without a weight */
    bool keys_are_values; /* in layers without the window, one projection gives both */
    bool head_norms;      /* each query and key head is normalised before RoPE */
    bool rectified_up;    /* both inputs of the gated FFN pass a ReLU */
    bool ungated_ffn;     /* the FFN is down(f(up(x))) */
    bool has_predictors;  /* the FFNs are stored as PowerInfer's neurons */
    bool attention_bias, ffn_bias;
    bool unbiased_output; /* attention's output projection lacks a bias even so */
    bool tied;            /* without a head of its own, the embedding table serves */
    bool unit_head_rows;  /* NormHead: each row of the head is divided by its length */
    bool head_outliers;   /* a few inputs of the head dwarf the rest, so int8 cannot hold them */

    PositionKind positions;
    RopeSettings rope;
    float alibi_bias;        /* slopes fall to 2 to the minus this */
    bool alibi_before_scale; /* the bias is scaled along with the dot products */
    uint32_t window;         /* 0 is none */
    uint32_t window_period; /* unless the settings list them, every nth layer lacks it; 0 is none */
    bool *window_layer;     /* which layers have the window; NULL is all */

    float embedding_scale, residual_scale, logit_divisor; /* 0 is none */
    float attention_scale;                                /* 0 becomes 1 / sqrt(head_size) */
    bool scale_by_depth;            /* layer i divides the attention scale by i + 1 */
    float attention_cap, logit_cap; /* 0 is none */
    uint32_t mtp_layers; /* for multi-token prediction, stored after the others and never run */
    uint32_t kv_shared_layers; /* the last ones, which read an earlier layer's keys and values */
    uint32_t kv_shared_ffn_width;
    uint32_t layer_input_width, layer_input_rows; /* of the embeddings that each layer has; or 0 */
    LocalAttentionConfig local;
    ExpertsConfig experts;
    DeltaNetConfig delta;

    const LayerConfig *layer; /* one for each layer, from config_complete on */
} ModelConfig;

/* These two expand the model-wide patterns, for use before `layer` is filled. */
static inline bool config_has_window(const ModelConfig *config, uint32_t layer) {
    return config->window != 0 && (!config->window_layer || config->window_layer[layer]);
}

static inline bool config_shares_kv(const ModelConfig *config, uint32_t layer) {
    return layer >= config->layers - config->kv_shared_layers;
}

/* The keys of config.json that differ between families. NULL where the family has no such key. */
typedef struct ConfigKeys {
    const char *kv_heads, *head_size, *ffn_width, *epsilon, *activation;
    const char *experts, *experts_used, *expert_width;
    bool listed_sizes; /* GGUF may list the FFN's width and the key heads by layer; `read` takes
                          them */
} ConfigKeys;

/* Reads the sizes that every architecture has into `config`, which comes in with the defaults. */
void config_read(SettingsReader *reader, const ConfigKeys *keys, ModelConfig *config);

/* Reads config.json's sliding_window and layer_types. Without the latter, layers from
 * `first_layer` on have the window. */
void config_read_window(SettingsReader *reader, uint32_t first_layer, ModelConfig *config);

/* config_read calls this where `keys` has them. */
void config_read_experts(SettingsReader *reader, const ConfigKeys *keys, ExpertsConfig *experts);

/* For a design that has no plain FFN to fall back on, or was told to have experts. */
void config_require_experts(SettingsReader *reader, const ModelConfig *config);

/* Reads a size that GGUF must state, and that comes in with its default. */
void config_read_size(SettingsReader *reader, const char *spellings, GgufKey key, uint32_t max,
                      uint32_t *size);

/* For each layer, whether it is of the `special` type rather than full attention: from `types`,
 * config.json's layer_types or GGUF's flags, or else all but every `period`th. */
bool *config_read_layer_types(SettingsReader *reader, const Value *types, const char *special,
                              uint32_t period, const ModelConfig *config);

/* Once the architecture has had its say: derives what is still 0, checks that the sizes agree, and
 * reads the settings of the chosen kind of positions. */
void config_complete(SettingsReader *reader, ModelConfig *config);

#endif
