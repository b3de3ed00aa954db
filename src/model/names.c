#include "model/names.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

const TensorNames gguf_names = {.prefix = "",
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
                                    [ROLE_NEURON_DOWN] = "ffn_down_t",
                                    [ROLE_PREDICTOR_IN] = "fc1",
                                    [ROLE_PREDICTOR_OUT] = "fc2",
                                    [ROLE_LAYER_INPUT_TABLE] = "per_layer_token_embd",
                                    [ROLE_LAYER_INPUT_PROJECTION] = "per_layer_model_proj",
                                    [ROLE_LAYER_INPUT_NORM] = "per_layer_proj_norm",
                                    [ROLE_SINKS] = "attn_sinks",
                                    [ROLE_AFTER_ATTENTION_NORM] = "post_attention_norm",
                                    [ROLE_AFTER_FFN_NORM] = "post_ffw_norm",
                                    [ROLE_LAYER_INPUT_GATE] = "inp_gate",
                                    [ROLE_LAYER_INPUT_OUTPUT] = "proj",
                                    [ROLE_AFTER_LAYER_INPUT_NORM] = "post_norm",
                                    [ROLE_LAYER_SCALE] = "layer_output_scale",
                                    [ROLE_ROUTER] = "ffn_gate_inp",
                                    [ROLE_ROUTER_SCALE] = "=ffn_gate_inp.scale",
                                    [ROLE_EXPERT_SCALES] = "=ffn_down_exps.scale",
                                    [ROLE_EXPERT_GATE_UP] = "ffn_gate_up_exps",
                                    [ROLE_EXPERT_GATE] = "ffn_gate_exps ffn_gate.*",
                                    [ROLE_EXPERT_UP] = "ffn_up_exps ffn_up.*",
                                    [ROLE_EXPERT_DOWN] = "ffn_down_exps ffn_down.*",
                                    [ROLE_SHARED_ROUTER] = "ffn_gate_inp_shexp",
                                    [ROLE_SHARED_GATE] = "ffn_gate_shexp",
                                    [ROLE_SHARED_UP] = "ffn_up_shexp",
                                    [ROLE_SHARED_DOWN] = "ffn_down_shexp",
                                    [ROLE_EXPERTS_NORM] = "pre_ffw_norm_2",
                                    [ROLE_AFTER_EXPERTS_NORM] = "post_ffw_norm_2",
                                    [ROLE_AFTER_DENSE_NORM] = "post_ffw_norm_1",
                                    [ROLE_DELTA_QKV] = "attn_qkv",
                                    [ROLE_DELTA_GATE] = "attn_gate",
                                    [ROLE_DELTA_DECAY] = "ssm_alpha",
                                    [ROLE_DELTA_RATE] = "ssm_beta",
                                    [ROLE_DELTA_KERNEL] = "ssm_conv1d",
                                    [ROLE_DELTA_DECAY_RATE] = "=ssm_a",
                                    [ROLE_DELTA_DECAY_BIAS] = "=ssm_dt.bias",
                                    [ROLE_DELTA_NORM] = "ssm_norm",
                                    [ROLE_DELTA_OUTPUT] = "ssm_out",
                                }};

uint32_t names_spellings(const TensorNames *names, WeightRole role) {
    uint32_t count = 0;
    for (const char *rest = names->modules[role]; rest; rest = strchr(rest + 1, ' ')) {
        count++;
    }
    return count;
}

TensorName names_spell(const TensorNames *names, NameChoice choice, const char *suffix) {
    const char *module = names->modules[choice.role];
    for (uint32_t i = 0; i < choice.spelling; i++) {
        module += strcspn(module, " ") + 1;
    }
    TensorName name = {.bare = *module == '='};
    if (name.bare) {
        module++;
        suffix = strcmp(suffix, ".weight") == 0 ? ""
                 : strcmp(suffix, ".bias") == 0 ? "_bias"
                                                : suffix;
    }
    char layer[48] = "", expert[12] = "";
    if (choice.role >= ROLE_FIRST_IN_LAYER) {
        snprintf(layer, sizeof layer, "%s.%" PRIu32 ".", names->layer, choice.layer);
    }
    const int before = (int)strcspn(module, "* ");
    name.numbered = module[before] == '*';
    if (name.numbered) {
        snprintf(expert, sizeof expert, "%" PRIu32, choice.expert);
    }
    const char *after = module + before + name.numbered;
    snprintf(name.text, sizeof name.text, "%s%s%.*s%s%.*s%s",
             choice.role == ROLE_HEAD ? "" : names->prefix, layer, before, module, expert,
             (int)strcspn(after, " "), after, suffix);
    return name;
}

void names_merge(TensorNames *names, const TensorNames *changes) {
    names->prefix = changes->prefix ? changes->prefix : names->prefix;
    names->layer = changes->layer ? changes->layer : names->layer;
    for (WeightRole role = 0; role < ROLE_COUNT; role++) {
        if (changes->modules[role]) {
            names->modules[role] = changes->modules[role];
        }
    }
}
