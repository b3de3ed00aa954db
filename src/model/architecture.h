/* An Architecture gives a family's tensor names, default settings and forward pass. Each family has
 * a file in arch/, and a line in the registry in model.c. */
#ifndef SNUG_MODEL_ARCHITECTURE_H
#define SNUG_MODEL_ARCHITECTURE_H

#include "model/config/config.h"
#include "model/names.h"

struct Builder;

/* A kind of drafting head, which guesses tokens from a model's hidden state. */
typedef struct HeadKind {
    const char *name;
    /* Whether a checkpoint holds such a head, alone or with its model. */
    bool (*is_in)(const Checkpoint *checkpoint);
    /* Whether a checkpoint holds such a head and no model. */
    bool (*is_alone_in)(const Checkpoint *checkpoint);
    /* Emits the head's ops after the model's, with the weights of `source`. */
    void (*build)(struct Builder *builder, const Checkpoint *source);
} HeadKind;

typedef struct Architecture {
    const char *name;     /* config.json's model_type */
    const char *aliases;  /* other model types, separated by spaces; or NULL */
    bool multimodal;      /* the checkpoint may nest the text model's settings in text_config */
    ModelConfig defaults; /* what transformers assumes for keys that config.json omits */

    const ConfigKeys *keys;
    const char *own_keys; /* keys that this family reads and other families refuse; or NULL */
    const TensorNames *names;
    bool transposed;          /* the layers' matrices are stored [inputs, outputs] */
    bool grouped_qkv;         /* a fused QKV holds each KV head's queries, key and value together */
    bool interleaved_experts; /* in a fused expert, gate and up rows alternate */

    struct {
        const char *name;    /* general.architecture */
        bool adjacent_pairs; /* query and key rows are permuted so that RoPE pairs neighbours */
        bool fused_qkv;      /* llama.cpp expects one attn_qkv: all queries, keys, then values */
        bool rope_divisors;  /* llama.cpp looks for rope_freqs and LongRoPE's tensors */
        bool needs_divisors; /* llama.cpp requires rope_freqs */
        bool windows;        /* llama.cpp applies the sliding window */
        bool factors;        /* the scales of embeddings, residuals, scores and logits have keys */
        bool predictors;     /* PowerInfer's files can hold this architecture */
        const TensorNames *names; /* overrides for the usual GGUF tensor names, or NULL */
    } gguf;

    /* Reads the architecture's own settings, after config_read. May be NULL. */
    void (*read)(SettingsReader *reader, ModelConfig *config);
    /* Emits the ops, down to the logits. */
    void (*build)(struct Builder *builder);
    const HeadKind *head; /* the drafting head that this family may have, or NULL */
} Architecture;

/* Other architectures reuse Llama's config keys, tensor names, forward pass and sizes. */
extern const ConfigKeys llama_keys, mixtral_keys;
extern const TensorNames llama_names;
void llama_build(struct Builder *builder);

#define LLAMA_7B_SIZES .layers = 32, .width = 4096, .heads = 32
#define LLAMA_KEYS                                                                                 \
    .kv_heads = "num_key_value_heads", .head_size = "head_dim", .ffn_width = "intermediate_size",  \
    .epsilon = "rms_norm_eps"
#define EXPERT_KEYS                                                                                \
    .experts = "num_local_experts num_experts", .experts_used = "num_experts_per_tok"

/* Falcon reuses BLOOM's tensor names. */
extern const TensorNames bloom_names;

/* The older architectures inherit these defaults from GPT-2. */
#define GPT_STYLE                                                                                  \
    .centered_norms = true, .attention_bias = true, .ungated_ffn = true, .ffn_bias = true,         \
    .tied = true

#endif
