/* One architecture: its names, its defaults and its forward pass. Each has a file arch_*.c. */
#ifndef SNUG_MODEL_ARCHITECTURE_H
#define SNUG_MODEL_ARCHITECTURE_H

#include "model/design.h"
#include "model/names.h"

struct builder;

typedef struct architecture {
    const char *name;    /* config.json's model_type */
    const char *aliases; /* other model types, separated by spaces; or NULL */
    design defaults;     /* transformers', for keys that config.json leaves out */

    const config_keys *keys;
    const tensor_names *family_names; /* what `names` changes, or NULL */
    const tensor_names *names;
    bool transposed;  /* the layers' matrices are stored [inputs, outputs] */
    bool grouped_qkv; /* a fused QKV holds each key head's queries, key and value together */

    struct {
        const char *name;    /* general.architecture */
        bool adjacent_pairs; /* query and key rows are reordered so that RoPE turns neighbours */
        bool fused_qkv;      /* llama.cpp expects one attn_qkv: all queries, keys, then values */
        bool rope_divisors;  /* llama.cpp looks for rope_freqs and LongRoPE's tensors */
    } gguf;

    /* Reads the architecture's own settings, after design_read. May be NULL. */
    void (*read)(settings *reader, design *shape);
    /* Emits the ops, down to the logits. */
    void (*build)(struct builder *b);
    /* Why llama.cpp would not run this design as it is meant, or NULL. May be NULL. */
    const char *(*llama_cpp_caveat)(const design *shape);
} architecture;

/* The architecture that a checkpoint's settings name, or NULL after refusing it. For GGUF, this
 * also points `reader` at that architecture's keys. */
const architecture *architecture_find(settings *reader, bool gguf);

/* Llama's parts, which most later architectures share. */
extern const config_keys llama_keys;
extern const tensor_names llama_names;
void llama_build(struct builder *b);

/* Falcon was derived from BLOOM. */
extern const tensor_names bloom_names;

/* The defaults that the older architectures have from GPT. */
#define GPT_STYLE                                                                                  \
    .centered_norms = true, .qkv_bias = true, .output_bias = true, .ffn_bias = true, .tied = true

#endif
