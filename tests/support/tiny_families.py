"""Seeded GGUF files of the families with experts, recurrent layers or windows, without PyTorch.

All are 256 wide and have `synthetic`'s vocabulary. As a program: tiny_families FAMILY OUT.gguf
"""

import sys
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from support import synthetic

WIDTH, FFN, HEADS, KV_HEADS, HEAD, VOCABULARY = 256, 256, 4, 2, 64, 512
KEY_HEADS, VALUE_HEADS, DELTA_HEAD, TAPS, LAYER_INPUT = 2, 4, 64, 4, 32
FAMILIES = ("qwen3moe", "qwen35", "qwen35moe", "gemma3", "gemma4", "gpt-oss")


def attention(family, head=HEAD, stores=True):
    yield "attn_q.weight", (HEADS * head * (2 if family.startswith("qwen35") else 1), WIDTH)
    yield "attn_output.weight", (WIDTH, HEADS * head)
    if stores:
        yield from ((f"attn_{part}.weight", (KV_HEADS * head, WIDTH)) for part in "kv")
    if family == "gpt-oss":
        yield "attn_sinks.weight", (HEADS,)
        yield from (("attn_q.bias", (HEADS * head,)), ("attn_output.bias", (WIDTH,)))
        yield from ((f"attn_{part}.bias", (KV_HEADS * head,)) for part in "kv")
    else:
        yield from ((f"attn_{part}_norm.weight", (head,)) for part in ("qk" if stores else "q"))


def delta_net():
    values = VALUE_HEADS * DELTA_HEAD
    columns = 2 * KEY_HEADS * DELTA_HEAD + values
    yield from (("attn_qkv.weight", (columns, WIDTH)), ("attn_gate.weight", (values, WIDTH)))
    yield from ((f"ssm_{part}.weight", (VALUE_HEADS, WIDTH)) for part in ("alpha", "beta"))
    yield from (("ssm_a", (VALUE_HEADS,)), ("ssm_dt.bias", (VALUE_HEADS,)))
    yield from (("ssm_conv1d.weight", (columns, TAPS)), ("ssm_norm.weight", (DELTA_HEAD,)))
    yield "ssm_out.weight", (WIDTH, values)


def gated(ending, *stack, biased=False):
    for part, size in (("gate", (FFN, WIDTH)), ("up", (FFN, WIDTH)), ("down", (WIDTH, FFN))):
        yield f"ffn_{part}{ending}.weight", (*stack, *size)
        if biased:
            yield f"ffn_{part}{ending}.bias", (*stack, size[0])


def feed_forward(family, experts):
    if not experts:
        yield from gated("")
        return
    yield "ffn_gate_inp.weight", (experts, WIDTH)
    yield from gated("_exps", experts, biased=family == "gpt-oss")
    if family == "gpt-oss":
        yield "ffn_gate_inp.bias", (experts,)
    if family == "qwen35moe":
        yield "ffn_gate_inp_shexp.weight", (WIDTH,)
        yield from gated("_shexp")


def layer_tensors(family, layer, layers, experts):
    """Even layers are recurrent or have the window. Gemma 4's last two share KV caches."""
    norms = ["attn_norm", "ffn_norm" if family == "qwen3moe" else "post_attention_norm"]
    norms += ["ffn_norm", "post_ffw_norm"] if family.startswith("gemma") else []
    yield from ((f"{norm}.weight", (WIDTH,)) for norm in norms)
    if family == "gemma4":
        yield from attention(family, HEAD * (1 + layer % 2), stores=layer < layers - 2)
        yield from (
            ("inp_gate.weight", (LAYER_INPUT, WIDTH)),
            ("proj.weight", (WIDTH, LAYER_INPUT)),
        )
        yield from (("post_norm.weight", (WIDTH,)), ("layer_output_scale.weight", (1,)))
    else:
        yield from delta_net() if "35" in family and layer % 2 == 0 else attention(family)
    yield from feed_forward(family, experts)


def tensors(family, layers, experts):
    yield from (("token_embd.weight", (VOCABULARY, WIDTH)), ("output_norm.weight", (WIDTH,)))
    if family == "gemma4":
        yield "per_layer_token_embd.weight", (VOCABULARY, layers * LAYER_INPUT)
        yield "per_layer_model_proj.weight", (layers * LAYER_INPUT, WIDTH)
        yield from (("per_layer_proj_norm.weight", (LAYER_INPUT,)), ("rope_freqs.weight", (HEAD,)))
    for layer in range(layers):
        for name, size in layer_tensors(family, layer, layers, experts):
            yield f"blk.{layer}.{name}", size
    yield "output.weight", (VOCABULARY, WIDTH)


def mtp_tensors(family, layers, experts):
    own = [(f"nextn.{norm}.weight", (WIDTH,)) for norm in ("enorm", "hnorm", "shared_head_norm")]
    own += [
        ("nextn.eh_proj.weight", (WIDTH, 2 * WIDTH)),
        *layer_tensors(family, 1, layers, experts),
    ]
    return [(f"blk.{layers}.{name}", size) for name, size in own]


def own_keys(family, layers, window):
    if family.startswith("qwen35"):
        keys = {
            "ssm.conv_kernel": TAPS,
            "ssm.state_size": DELTA_HEAD,
            "ssm.group_count": KEY_HEADS,
            "ssm.time_step_rank": VALUE_HEADS,
            "ssm.inner_size": VALUE_HEADS * DELTA_HEAD,
            "full_attention_interval": 2,
            "rope.dimension_count": 16,
            "rope.dimension_sections": [3, 3, 2, 0],
        }
        return keys | ({"expert_shared_feed_forward_length": FFN} if "moe" in family else {})
    if family == "gemma4":
        return {
            "attention.sliding_window": window,
            "attention.sliding_window_pattern": [layer % 2 == 0 for layer in range(layers)],
            "attention.shared_kv_layers": 2,
            "attention.key_length": 2 * HEAD,
            "attention.value_length": 2 * HEAD,
            "attention.key_length_swa": HEAD,
            "attention.value_length_swa": HEAD,
            "embedding_length_per_layer_input": LAYER_INPUT,
            "final_logit_softcapping": 30.0,
        }
    windows = {"attention.sliding_window": window, "attention.sliding_window_pattern": 2}
    return {} if family == "qwen3moe" else windows


def add_random(writer, rng, name, size, kind):
    if len(size) == 1 or name.endswith(("bias", "conv1d.weight")):
        values = rng.uniform(0.5, 1.5, size).astype(np.float32)
        if name.endswith(("bias", "conv1d.weight", "shexp.weight")):
            values -= 1
        small = name.endswith("attn_q_norm.weight") and writer.arch == "gemma4"
        writer.add_tensor(name, values * (-0.1 if name.endswith("ssm_a") else 0.1 if small else 1))
        return
    if "gate_inp" in name or size[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
        kind = Type.F32
    rows = synthetic.random_rows(rng, int(np.prod(size[:-1])), size[-1], kind)
    writer.add_tensor(name, rows.reshape(*size[:-1], -1), raw_dtype=kind)


def write(
    path,
    family,
    kind="F16",
    layers=4,
    experts=8,
    used=2,
    window=16,
    context=512,
    seed=0,
    markers=(),
    mtp=False,
):
    """`kind` is a type for `synthetic.random_rows`. Gemma 4 needs an even 4 layers or more."""
    experts = experts if family in ("qwen3moe", "qwen35moe", "gpt-oss") else 0
    keys = {
        "block_count": layers,
        "context_length": context,
        "embedding_length": WIDTH,
        "feed_forward_length": FFN,
        "attention.head_count": HEADS,
        "attention.head_count_kv": KV_HEADS,
        "attention.key_length": HEAD,
        "attention.value_length": HEAD,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 100000.0,
    }
    if experts:
        keys |= {"expert_count": experts, "expert_used_count": used}
        keys["expert_feed_forward_length"] = FFN
    if mtp:
        keys |= {"block_count": layers + 1, "nextn_predict_layers": 1}
    writer = gguf.GGUFWriter(path, family)
    adders = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}
    for key, value in (keys | own_keys(family, layers, window)).items():
        adders[type(value)](f"{family}.{key}", value)
    synthetic.add_vocabulary(writer, VOCABULARY, markers)
    rng = np.random.default_rng(seed)
    for name, size in [
        *tensors(family, layers, experts),
        *(mtp_tensors(family, layers, experts) if mtp else ()),
    ]:
        add_random(writer, rng, name, size, Type[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(path)


if __name__ == "__main__":
    write(sys.argv[2], sys.argv[1])
