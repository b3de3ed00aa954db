/* The roles that weights play in a model, and the tensor names that formats give to those roles. */
#ifndef SNUG_MODEL_NAMES_H
#define SNUG_MODEL_NAMES_H

#include <stdbool.h>
#include <stdint.h>

/* Each role, with its usual GGUF name, written as in TensorNames.modules. Code adds to role
 * numbers, so query, key and value must stay consecutive, and so must gate, up and down. */
#define EACH_ROLE(X)                                                                               \
    X(ROLE_TOKEN_TABLE, "token_embd")                                                              \
    X(ROLE_POSITION_TABLE, "position_embd")                                                        \
    X(ROLE_EMBEDDING_NORM, "token_embd_norm")                                                      \
    X(ROLE_PROJECT_IN, NULL)                                                                       \
    X(ROLE_PROJECT_OUT, NULL)                                                                      \
    X(ROLE_FINAL_NORM, "output_norm")                                                              \
    X(ROLE_HEAD, "output")                                                                         \
    X(ROLE_ROPE_DIVISORS, "rope_freqs")                                                            \
    X(ROLE_ROPE_SHORT_DIVISORS, "rope_factors_short")                                              \
    X(ROLE_ROPE_LONG_DIVISORS, "rope_factors_long")                                                \
    X(ROLE_LAYER_INPUT_TABLE, "per_layer_token_embd") /* Gemma 4's per-layer embeddings */         \
    X(ROLE_LAYER_INPUT_PROJECTION, "per_layer_model_proj")                                         \
    X(ROLE_LAYER_INPUT_NORM, "per_layer_proj_norm")                                                \
    X(ROLE_ASSISTANT_INPUT, "nextn.pre_projection")                                                \
    X(ROLE_ASSISTANT_OUTPUT, "nextn.post_projection")                                              \
    X(ROLE_ATTENTION_NORM, "attn_norm") /* from this role on, each layer has its own */            \
    X(ROLE_PARALLEL_ATTENTION_NORM, "attn_norm_2")                                                 \
    X(ROLE_PARALLEL_FFN_NORM, "attn_norm")                                                         \
    X(ROLE_QKV, "attn_qkv")                                                                        \
    X(ROLE_QUERY, "attn_q")                                                                        \
    X(ROLE_KEY, "attn_k")                                                                          \
    X(ROLE_VALUE, "attn_v")                                                                        \
    X(ROLE_QUERY_NORM, "attn_q_norm")                                                              \
    X(ROLE_KEY_NORM, "attn_k_norm")                                                                \
    X(ROLE_ATTENTION_OUTPUT, "attn_output")                                                        \
    X(ROLE_FFN_NORM, "ffn_norm")                                                                   \
    X(ROLE_GATE_UP, "ffn_up")                                                                      \
    X(ROLE_GATE, "ffn_gate")                                                                       \
    X(ROLE_UP, "ffn_up")                                                                           \
    X(ROLE_DOWN, "ffn_down")                                                                       \
    X(ROLE_NEURON_DOWN, "ffn_down_t") /* PowerInfer's transposed down */                           \
    X(ROLE_PREDICTOR_IN, "fc1")                                                                    \
    X(ROLE_PREDICTOR_OUT, "fc2")                                                                   \
    X(ROLE_SINKS, "attn_sinks")                                                                    \
    X(ROLE_AFTER_ATTENTION_NORM, "post_attention_norm")                                            \
    X(ROLE_AFTER_FFN_NORM, "post_ffw_norm")                                                        \
    X(ROLE_LAYER_INPUT_GATE, "inp_gate")                                                           \
    X(ROLE_LAYER_INPUT_OUTPUT, "proj")                                                             \
    X(ROLE_AFTER_LAYER_INPUT_NORM, "post_norm")                                                    \
    X(ROLE_LAYER_SCALE, "layer_output_scale")                                                      \
    X(ROLE_ROUTER, "ffn_gate_inp")                                                                 \
    X(ROLE_ROUTER_SCALE, "=ffn_gate_inp.scale")                                                    \
    X(ROLE_EXPERT_SCALES, "=ffn_down_exps.scale")                                                  \
    X(ROLE_EXPERT_GATE_UP, "ffn_gate_up_exps")                                                     \
    X(ROLE_EXPERT_GATE, "ffn_gate_exps ffn_gate.*")                                                \
    X(ROLE_EXPERT_UP, "ffn_up_exps ffn_up.*")                                                      \
    X(ROLE_EXPERT_DOWN, "ffn_down_exps ffn_down.*")                                                \
    X(ROLE_SHARED_ROUTER, "ffn_gate_inp_shexp")                                                    \
    X(ROLE_SHARED_GATE, "ffn_gate_shexp")                                                          \
    X(ROLE_SHARED_UP, "ffn_up_shexp")                                                              \
    X(ROLE_SHARED_DOWN, "ffn_down_shexp")                                                          \
    X(ROLE_EXPERTS_NORM, "pre_ffw_norm_2")                                                         \
    X(ROLE_AFTER_EXPERTS_NORM, "post_ffw_norm_2")                                                  \
    X(ROLE_AFTER_DENSE_NORM, "post_ffw_norm_1")                                                    \
    X(ROLE_MTP_EMBEDDING_NORM, "nextn.enorm")                                                      \
    X(ROLE_MTP_HIDDEN_NORM, "nextn.hnorm")                                                         \
    X(ROLE_MTP_INPUT, "nextn.eh_proj")                                                             \
    X(ROLE_MTP_FINAL_NORM, "nextn.shared_head_norm")                                               \
    X(ROLE_DELTA_QKV, "attn_qkv")                                                                  \
    X(ROLE_DELTA_GATE, "attn_gate")                                                                \
    X(ROLE_DELTA_DECAY, "ssm_alpha")                                                               \
    X(ROLE_DELTA_RATE, "ssm_beta")                                                                 \
    X(ROLE_DELTA_QKV_GATE, "attn_qkv_gate") /* newer GGUF files fuse these pairs */                \
    X(ROLE_DELTA_RATE_DECAY, "ssm_beta_alpha")                                                     \
    X(ROLE_DELTA_KERNEL, "ssm_conv1d")                                                             \
    X(ROLE_DELTA_DECAY_RATE, "=ssm_a")                                                             \
    X(ROLE_DELTA_DECAY_BIAS, "=ssm_dt.bias")                                                       \
    X(ROLE_DELTA_NORM, "ssm_norm")                                                                 \
    X(ROLE_DELTA_OUTPUT, "ssm_out")

#define ROLE_ID(id, gguf_name) id,
typedef enum WeightRole { EACH_ROLE(ROLE_ID) ROLE_COUNT, ROLE_NONE = ROLE_COUNT } WeightRole;

#define ROLE_FIRST_IN_LAYER ROLE_ATTENTION_NORM

/* Each entry of `modules` lists spellings, separated by spaces. `*` stands for an expert's number.
 * A leading `=` marks a bare parameter, whose name lacks ".weight" and whose bias adds "_bias".
 * A leading `/` marks a layer's weight whose name lacks the layer. */
typedef struct TensorNames {
    const struct TensorNames *base; /* gives the names that are NULL here; or NULL */
    const char *prefix;             /* starts every name but the head's; a checkpoint may omit it */
    const char *layer;              /* the word before a layer's number */
    const char *modules[ROLE_COUNT];
} TensorNames;

extern const TensorNames gguf_names;

typedef struct TensorName {
    char text[160];
    bool numbered; /* the name contains an expert's number */
} TensorName;

typedef struct NameChoice {
    WeightRole role; /* must have a name in the TensorNames */
    uint32_t spelling, layer, expert;
} NameChoice;

uint32_t names_spellings(const TensorNames *names, WeightRole role);

/* Returns the full name of the chosen module, with a `suffix` such as ".weight", ".bias" or "". */
TensorName names_spell(const TensorNames *names, NameChoice choice, const char *suffix);

/* Returns a copy of `names` in which each NULL name is taken from its chain of bases. */
TensorNames names_resolve(const TensorNames *names);

#endif
