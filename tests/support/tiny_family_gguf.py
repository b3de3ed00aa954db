"""`tiny_gguf` for the families of `tiny_family_cases`, with llama.cpp's keys and layouts."""

import gguf
import numpy as np
import torch

from support import tiny_gguf, tiny_models
from support.tiny_family_cases import FULL, LINEAR, LOCAL

ARCHITECTURES = {
    "mixtral": "llama",
    "qwen3_moe": "qwen3moe",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "gemma4_unified_text": "gemma4",
    "gpt_oss": "gpt-oss",
}
# The gguf package's map lacks these names, which llama.cpp's converter spells by hand.
BY_HAND = {
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "block_sparse_moe.router.weight": "ffn_gate_inp.weight",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "self_attn.sinks": "attn_sinks.weight",
    "layer_scalar": "layer_output_scale.weight",
}


def expert_tensors(architecture, name, weight, layout):
    ending = "bias" if name.endswith("bias") else "weight"
    if architecture == "gpt-oss" and ending == "weight":
        weight = weight.transpose(1, 2)
    if "down_proj" in name:
        return {f"ffn_down_exps.{ending}": weight}
    if layout == "fused":
        return {f"ffn_gate_up_exps.{ending}": weight}
    gate, up = (
        (weight[:, ::2], weight[:, 1::2]) if architecture == "gpt-oss" else weight.chunk(2, 1)
    )
    return {f"ffn_gate_exps.{ending}": gate, f"ffn_up_exps.{ending}": up}


def tiled(weight, config, head_lines, axis=0):
    """Orders the value heads, which end `axis`, by their place in a key head's group."""
    weight = weight.movedim(axis, 0)
    first = len(weight) - config.linear_num_value_heads * head_lines
    heads = weight[first:].reshape(config.linear_num_key_heads, -1, head_lines, *weight.shape[1:])
    return torch.cat([weight[:first], heads.transpose(0, 1).flatten(0, 2)]).movedim(0, axis)


def delta_tensor(name, weight, config):
    size = config.linear_value_head_dim
    if "norm" in name:
        return weight
    if "out_proj" in name:
        return tiled(weight, config, size, 1)
    if any(part in name for part in ("qkv", "_z", "conv1d")):
        return tiled(weight.squeeze(1), config, size)
    return tiled(-weight.exp() if "A_log" in name else weight, config, 1)


def tensors(architecture, config, weights, layout):
    for name, weight in weights.items():
        layer, _, own = name.removeprefix("model.layers.").partition(".")
        if ".experts." in name:
            parts = expert_tensors(architecture, name, weight, layout)
            yield from ((f"blk.{layer}.{part}", values) for part, values in parts.items())
            continue
        if "linear_attn" in name:
            weight = delta_tensor(name, weight, config)
        elif "norm" in name and architecture in ("gemma2", "gemma3", "qwen35", "qwen35moe"):
            weight = weight + 1
        elif architecture.startswith(("llama", "granite")) and ("q_proj" in own or "k_proj" in own):
            heads = config.num_attention_heads if "q_proj" in own else config.num_key_value_heads
            weight = tiny_gguf.adjacent_pairs(weight, heads)
        if own in BY_HAND:
            yield f"blk.{layer}.{BY_HAND[own]}", weight
        else:
            yield tiny_gguf.gguf_name(architecture, name, config.num_hidden_layers), weight


def add_delta_net(writer, config):
    writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
    writer.add_ssm_state_size(config.linear_key_head_dim)
    writer.add_ssm_group_count(config.linear_num_key_heads)
    writer.add_ssm_time_step_rank(config.linear_num_value_heads)
    writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)
    sections = config.rope_parameters.get("mrope_section", [11, 11, 10])
    writer.add_rope_dimension_sections([*sections, 0])
    if config.layer_types[0] == LINEAR:
        writer.add_full_attention_interval(config.layer_types.index(FULL) + 1)
    else:
        flags = [kind == LINEAR for kind in config.layer_types]
        writer.add_array(f"{writer.arch}.attention.recurrent_layers", flags)


def add_two_ropes(writer, config):
    full = config.rope_parameters[FULL]
    writer.add_rope_freq_base(full["rope_theta"])
    writer.add_rope_freq_base_swa(config.rope_parameters[LOCAL]["rope_theta"])
    if full["rope_type"] == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(full["factor"])


def add_gemma4(writer, config):
    full, local = (config.per_layer_config[kind].head_dim for kind in (FULL, LOCAL))
    writer.add_key_length_swa(local)
    writer.add_value_length_swa(local)
    writer.add_rope_dimension_count(full)
    writer.add_rope_dimension_count_swa(local)
    writer.add_sliding_window_pattern([kind == LOCAL for kind in config.layer_types])
    writer.add_shared_kv_layers(config.num_kv_shared_layers)
    writer.add_embedding_length_per_layer_input(config.hidden_size_per_layer_input)
    turning = int(full * config.rope_parameters[FULL]["partial_rotary_factor"] / 2)
    divisors = [1.0] * turning + [1e30] * (full // 2 - turning)
    writer.add_tensor("rope_freqs.weight", np.float32(divisors))


def add_own_keys(writer, config, head_size):
    if writer.arch in ("gemma3", "gemma4"):
        add_two_ropes(writer, config)
    elif writer.arch != "gemma2":
        tiny_gguf.add_rope(writer, config, head_size)
    if writer.arch == "gemma4":
        add_gemma4(writer, config)
    if writer.arch == "gemma3" and config.layer_types.index(FULL) != 5:
        writer.add_sliding_window_pattern(config.layer_types.index(FULL) + 1)
    if writer.arch.startswith("qwen35"):
        add_delta_net(writer, config)
    for key, add in [
        ("sliding_window", writer.add_sliding_window),
        ("attn_logit_softcapping", writer.add_attn_logit_softcapping),
        ("final_logit_softcapping", writer.add_final_logit_softcapping),
        ("embedding_multiplier", writer.add_embedding_scale),
        ("residual_multiplier", writer.add_residual_scale),
        ("attention_multiplier", writer.add_attention_scale),
        ("logits_scaling", writer.add_logit_scale),
        ("num_experts_per_tok", writer.add_expert_used_count),
        ("top_k_experts", writer.add_expert_used_count),
        ("shared_expert_intermediate_size", writer.add_expert_shared_feed_forward_length),
    ]:
        if getattr(config, key, None):
            add(getattr(config, key))


def one_or_each(sizes):
    return sizes[0] if len(set(sizes)) == 1 else sizes


def write(path, model, layout="stacked"):
    """Experts are "stacked", "fused" with gate and up together, or as in 2023 "apart"."""
    config, layers = model.config, model.config.num_hidden_layers
    architecture = ARCHITECTURES.get(config.model_type, config.model_type)
    named = dict(tensors(architecture, config, tiny_models.weights_of(model), layout))
    downs = [named.get(f"blk.{i}.ffn_down.weight") for i in range(layers)]
    stack = named.get("blk.0.ffn_down_exps.weight")
    by_layer = list(config.per_layer_config) if architecture == "gemma4" else [config]
    sizes = {
        "layers": layers,
        "context": config.max_position_embeddings,
        "width": config.hidden_size,
        "ffn": one_or_each([(stack if down is None else down).shape[-1] for down in downs]),
        "heads": config.num_attention_heads,
        "kv_heads": one_or_each([layer.num_key_value_heads for layer in by_layer]),
        "vocabulary": config.vocab_size,
    }
    writer = tiny_gguf.start(path, architecture, sizes)
    head_size = getattr(by_layer[-1], "head_dim", None) or sizes["width"] // sizes["heads"]
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    add_own_keys(writer, config, head_size)
    if stack is not None:
        writer.add_expert_count(len(stack))
        if architecture not in ("llama", "granitemoe"):
            writer.add_expert_feed_forward_length(stack.shape[-1])
    for name, weight in named.items():
        if layout == "apart" and "_exps" in name:
            for expert, matrix in enumerate(weight):
                writer.add_tensor(name.replace("_exps", f".{expert}"), matrix.contiguous().numpy())
        else:
            writer.add_tensor(name, weight.contiguous().numpy())
    tiny_gguf.close(writer)
    return path
