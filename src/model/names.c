#include "model/names.h"

#include <inttypes.h>
#include <stdio.h>

const tensor_names gguf_names = {.trunk = "",
                                 .layer = "blk",
                                 .modules = {
                                     [ROLE_TOKEN_TABLE] = "token_embd",
                                     [ROLE_POSITION_TABLE] = "position_embd",
                                     [ROLE_EMBEDDING_NORM] = "token_embd_norm",
                                     [ROLE_FINAL_NORM] = "output_norm",
                                     [ROLE_HEAD] = "output",
                                     [ROLE_ROPE_DIVISORS] = "rope_freqs",
                                     [ROLE_ROPE_SHORT_DIVISORS] = "rope_factors_short",
                                     [ROLE_ROPE_LONG_DIVISORS] = "rope_factors_long",
                                     [ROLE_ATTENTION_NORM] = "attn_norm",
                                     [ROLE_PARALLEL_ATTENTION_NORM] = "attn_norm_2",
                                     [ROLE_PARALLEL_FFN_NORM] = "attn_norm",
                                     [ROLE_QKV] = "attn_qkv",
                                     [ROLE_QUERY] = "attn_q",
                                     [ROLE_KEY] = "attn_k",
                                     [ROLE_VALUE] = "attn_v",
                                     [ROLE_QUERY_NORM] = "attn_q_norm",
                                     [ROLE_KEY_NORM] = "attn_k_norm",
                                     [ROLE_ATTENTION_OUTPUT] = "attn_output",
                                     [ROLE_FFN_NORM] = "ffn_norm",
                                     [ROLE_GATE_UP] = "ffn_up",
                                     [ROLE_GATE] = "ffn_gate",
                                     [ROLE_UP] = "ffn_up",
                                     [ROLE_DOWN] = "ffn_down",
                                 }};

tensor_name names_spell(const tensor_names *names, weight_role role, uint32_t layer,
                        const char *suffix) {
    tensor_name name;
    if (role >= ROLE_FIRST_IN_LAYER) {
        snprintf(name.text, sizeof name.text, "%s%s.%" PRIu32 ".%s%s", names->trunk, names->layer,
                 layer, names->modules[role], suffix);
    } else {
        snprintf(name.text, sizeof name.text, "%s%s%s", role == ROLE_HEAD ? "" : names->trunk,
                 names->modules[role], suffix);
    }
    return name;
}

void names_merge(tensor_names *names, const tensor_names *changes) {
    names->trunk = changes->trunk ? changes->trunk : names->trunk;
    names->layer = changes->layer ? changes->layer : names->layer;
    for (weight_role role = 0; role < ROLE_COUNT; role++) {
        if (changes->modules[role]) {
            names->modules[role] = changes->modules[role];
        }
    }
}
