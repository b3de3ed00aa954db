/* ModelConfig holds a model's settings in one form, whichever format and spelling they came in. */
#ifndef SNUG_MODEL_CONFIG_CONFIG_H
#define SNUG_MODEL_CONFIG_CONFIG_H

#include "graph/graph.h"
#include "model/config/rope.h"

/* These limits lie far above real models, and keep the products of sizes within 32 bits. */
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
    uint32_t count;        /* the experts in a layer; 0 for a dense model */
    uint32_t used;         /* the experts that each token uses */
    uint32_t width;        /* an expert's hidden size; 0 becomes ffn_width */
    uint32_t shared_width; /* the hidden size of the expert that every token uses; 0 is none */
    bool renormalised;
    bool scaled;             /* each expert has a stored factor for its routing weight */
    bool biased;             /* the experts and the router have biases */
    const bool *dense_layer; /* the layers that have a dense FFN instead; NULL is none */
} ExpertsConfig;

typedef struct DeltaNetConfig {
    uint32_t key_heads, value_heads, key_size, value_size, taps;
    /* The layers with a delta net instead of attention; NULL is none. */
    const bool *recurrent_layer;
} DeltaNetConfig;

/* The settings of the layers with a sliding window, where they differ from the other layers'. */
typedef struct LocalAttentionConfig {
    uint32_t kv_heads, head_size; /* 0 takes the size of the full-attention layers */
    RopeSettings rope;            /* applies only if its layer_type is set */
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
    bool skips_first; /* see AttentionOp */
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
    bool bare_norms;      /* norms have no weight or bias */
    bool offset_norms;    /* a norm multiplies by 1 + its stored weight */
    bool gated_attention; /* each query head comes with a gate for its output */
    bool sinks;           /* attention sinks: each head's softmax has an extra learned score */
    bool value_norms;     /* each value head is normalised, without a weight */
    bool keys_are_values; /* in full-attention layers, one projection gives keys and values */
    bool head_norms;      /* each query and key head is normalised before RoPE */
    bool layer_scales;    /* each layer's result is multiplied by a stored factor */
    bool rectified_up;    /* both inputs of the gated FFN pass a ReLU */
    bool ungated_ffn;     /* the FFN is down(f(up(x))) */
    bool has_predictors;  /* the FFNs are stored as PowerInfer's neurons */
    bool attention_bias, ffn_bias;
    bool unbiased_output; /* attention_bias does not apply to attention's output projection */
    bool tied;            /* the token table serves as the output matrix if none is stored */
    bool unit_head_rows;  /* NormHead: each row of the head is divided by its length */
    bool head_outliers;   /* a few inputs of the head dwarf the rest, so int8 cannot hold them */

    PositionKind positions;
    RopeSettings rope;
    uint32_t position_offset; /* see AnglesOp */
    float alibi_bias;         /* ALiBi's smallest slope is 2 to the power of −alibi_bias */
    bool alibi_before_scale;  /* ALiBi's bias is scaled along with the dot products */
    uint32_t window;          /* the sliding window in tokens; 0 is none */
    uint32_t window_period;   /* every nth layer has full attention by default; 0: none has */
    bool *window_layer;       /* which layers have the window; NULL is all */

    float embedding_scale, residual_scale, logit_divisor; /* 0 is none */
    float attention_scale;                                /* 0 becomes 1 / sqrt(head_size) */
    bool scale_by_depth;            /* layer i divides the attention scale by i + 1 */
    float attention_cap, logit_cap; /* 0 is none */
    uint32_t mtp_layers;            /* layers for multi-token prediction, which GGUF stores last */
    uint32_t backbone_width;        /* the hidden size of the model that an assistant drafts for */
    uint32_t kv_shared_layers; /* the number of trailing layers that read an earlier KV cache */
    uint32_t kv_shared_ffn_width;
    uint32_t layer_input_width, layer_input_rows; /* the size of the per-layer embeddings, or 0 */
    LocalAttentionConfig local;
    ExpertsConfig experts;
    DeltaNetConfig delta;

    const char *llama_cpp_caveat; /* why llama.cpp would run this model wrongly, or NULL */
    const LayerConfig *layer;     /* one for each layer, from config_complete on */
} ModelConfig;

/* Tests a layer by the model-wide settings, so it works before ModelConfig.layer is filled. */
typedef bool LayerTest(const ModelConfig *config, uint32_t layer);

static inline bool config_has_window(const ModelConfig *config, uint32_t layer) {
    return config->window != 0 && (!config->window_layer || config->window_layer[layer]);
}

static inline bool config_shares_kv(const ModelConfig *config, uint32_t layer) {
    return layer >= config->layers - config->kv_shared_layers;
}

static inline bool config_is_recurrent(const ModelConfig *config, uint32_t layer) {
    return config->delta.recurrent_layer && config->delta.recurrent_layer[layer];
}

/* The keys of config.json that differ between families. A key is NULL if the family lacks it. */
typedef struct ConfigKeys {
    const char *kv_heads, *head_size, *ffn_width, *epsilon, *activation;
    const char *experts, *experts_used, *expert_width;
    bool listed_sizes; /* GGUF may list FFN widths and KV heads by layer, for the family to read */
} ConfigKeys;

/* Reads the sizes that every architecture has into `config`, which comes in with the defaults. */
void config_read(SettingsReader *reader, const ConfigKeys *keys, ModelConfig *config);

/* Reads sliding_window and layer_types from config.json. For GGUF, config_read reads the window. */
void config_read_window(SettingsReader *reader, ModelConfig *config);

/* Reads the experts' counts and width. config_read calls it if `keys->experts` is set. */
void config_read_experts(SettingsReader *reader, const ConfigKeys *keys, ExpertsConfig *experts);

void config_require_experts(SettingsReader *reader, const ModelConfig *config);

/* Reads a size that GGUF must state. `*size` comes in as the default for config.json. */
void config_read_size(SettingsReader *reader, const char *spellings, GgufKey key, uint32_t max,
                      uint32_t *size);

/* Returns a flag for each layer: whether it is of the `special` type rather than full attention.
 * `types` lists the layers' types. If it is NULL, all but every `period`th layer are special. */
bool *config_read_layer_types(SettingsReader *reader, const Value *types, const char *special,
                              uint32_t period, const ModelConfig *config);

/* Call this after Architecture.read. It derives the sizes that are still 0, checks that the sizes
 * agree, reads the settings of RoPE or ALiBi, and fills `config->layer`. */
void config_complete(SettingsReader *reader, ModelConfig *config);

#endif
