"""Seeded Llama and Qwen checkpoints with random weights, written quickly at any size.

As a program: python synthetic.py SHAPE TYPE OUT.gguf, for example `8b Q4_K_M big.gguf`.
"""

import json
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type


@dataclass(frozen=True)
class Shape:
    layers: int = 2
    width: int = 256
    ffn: int = 512
    heads: int = 4
    kv_heads: int = 2
    vocabulary: int = 512
    context: int = 512
    tied: bool = False
    head: int = 0  # its size, where the heads do not make up the width
    experts: int = 0  # makes it a Qwen3-MoE, and `ffn` the width of each expert
    experts_used: int = 0
    delta_heads: int = 0  # makes it a Qwen3.5, with attention in every fourth layer only
    delta_key_heads: int = 0  # where they are fewer than delta_heads
    mtp: bool = False  # gives a Qwen3.5 GGUF an MTP head

    @property
    def head_size(self):
        return self.head or self.width // self.heads

    @property
    def architecture(self):
        return "qwen3moe" if self.experts else "qwen35" if self.delta_heads else "llama"


TINY = Shape()
SHAPES = {
    "tiny": TINY,
    "1b": Shape(16, 2048, 8192, 32, 8, 128256, 131072, tied=True),
    "7b": Shape(32, 4096, 11008, 32, 32, 32000, 2048),
    "8b": Shape(32, 4096, 14336, 32, 8, 128256, 131072),
    "70b": Shape(80, 8192, 28672, 64, 8, 128256, 131072),
    "30b-a3b": Shape(48, 2048, 768, 32, 4, 151936, 40960, head=128, experts=128, experts_used=8),
    "hybrid-0.8b": Shape(24, 1024, 3584, 8, 2, 248320, 262144, tied=True, head=256, delta_heads=16),
}
SHAPES["hybrid-27b"] = Shape(
    64, 5120, 17408, 24, 4, 248320, 262144, head=256, delta_heads=48, delta_key_heads=16, mtp=True
)
# Its head and its vocabulary are not cut, so a draft costs twice its true share.
SHAPES["hybrid-27b-32-layers"] = replace(SHAPES["hybrid-27b"], layers=32)
SHAPES["30b-a3b-8-layers"] = replace(SHAPES["30b-a3b"], layers=8)
# For bench/survey.py. A model cut to a few layers has its vocabulary cut in proportion.
SHAPES |= {
    "narrow": Shape(32, 1024, 2816, 16, 4, 32000, 32768, tied=True),
    "1.1b": Shape(22, 2048, 5632, 32, 4, 32000, 32768),
    "1b-4-layers": replace(SHAPES["1b"], layers=4, vocabulary=32064),
    "1b-8-layers": replace(SHAPES["1b"], layers=8, vocabulary=64128),
    "8b-2-layers": replace(SHAPES["8b"], layers=2, vocabulary=8032),
    "8b-4-layers": replace(SHAPES["8b"], layers=4, vocabulary=16032),
    "70b-2-layers": replace(SHAPES["70b"], layers=2, vocabulary=3200),
    "30b-a3b-3-layers": replace(SHAPES["30b-a3b"], layers=3, vocabulary=9504),
    "hybrid-8-layers": replace(SHAPES["hybrid-0.8b"], layers=8, vocabulary=82784),
}
DELTA_HEAD_SIZE = 128
DELTA_TAPS = 4
ATTENTION_INTERVAL = 4

# For each type, where a block keeps its f16 scales, and values that give weights of unit spread.
UNIT_SCALES = {
    Type.Q4_0: {0: 1 / 4.6},
    Type.Q4_1: {0: 1 / 4.6, 2: -7.5 / 4.6},
    Type.Q5_0: {0: 1 / 9.2},
    Type.Q5_1: {0: 1 / 9.2, 2: -15.5 / 9.2},
    Type.Q8_0: {0: 1 / 74},
    Type.Q2_K: {80: 1 / 14, 82: 1.5 / 14},
    Type.Q3_K: {108: 1 / 43},
    Type.Q4_K: {0: 1 / 260, 2: 7.5 / 260},
    Type.Q5_K: {0: 1 / 530, 2: 15.5 / 530},
    Type.Q6_K: {208: 1 / 1370},
    Type.IQ4_NL: {0: 1 / 67},
    Type.IQ4_XS: {0: 1 / 1240},
}
# The same for the types below 4 bits that few devices multiply. IQ1_M has no such field.
LOW_BIT_SCALES = {
    Type.IQ1_S: {0: 1 / 7.4},
    Type.IQ2_XXS: {0: 1 / 55},
    Type.IQ2_XS: {0: 1 / 58},
    Type.IQ2_S: {0: 1 / 59},
    Type.IQ3_XXS: {0: 1 / 155},
    Type.IQ3_S: {0: 1 / 145},
    Type.TQ1_0: {52: 1 / 0.82},
    Type.TQ2_0: {64: 1 / 0.71},
    Type.Q1_0: {0: 1},
}
IQ1_M_UNIT_SCALE = 1 / 7.4
FP4_UNIT_SCALE = 1 / 2.9
BLOCK_TYPES = (*UNIT_SCALES, *LOW_BIT_SCALES, Type.IQ1_M, Type.MXFP4, Type.NVFP4)
# Longer tensors repeat, out of step with their rows, so that large files are quick to write.
FRESH_BLOCKS = 1_000_003


def store_scales(blocks, kind, spread, gain):
    """Gives random blocks the scales that make their weights' spread `spread` times `gain`."""
    if kind == Type.MXFP4:
        blocks[:, :1] = np.rint(np.log2(abs(spread) * FP4_UNIT_SCALE * gain)) + 127
    elif kind == Type.NVFP4:
        # E4M3 has eight codes to an octave, and steps of 2^-9 below code 8.
        scales = abs(spread) * FP4_UNIT_SCALE * gain
        codes = np.where(scales < 2**-6, scales * 2**9, 8 * (np.log2(scales) + 7))
        blocks[:, :4] = np.clip(np.rint(codes) + (blocks[:, :4] & 1) - 1, 1, 126)
    elif kind == Type.IQ1_M:
        bits = (spread * IQ1_M_UNIT_SCALE * gain).astype("<f2").view("<u2")
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | (bits >> np.arange(0, 16, 4) & 15) << 4
    else:
        for offset, scale in (UNIT_SCALES | LOW_BIT_SCALES)[kind].items():
            blocks[:, offset : offset + 2] = (spread * scale * gain).astype("<f2").view(np.uint8)


def random_rows(rng, rows, columns, kind, gain=1):
    """The stored bytes of a matrix that keeps its input's scale, times `gain`."""
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    count = rows * columns // block_values
    fresh = min(count, FRESH_BLOCKS)
    if kind in BLOCK_TYPES:
        blocks = np.frombuffer(rng.bytes(fresh * block_bytes), np.uint8).reshape(fresh, -1).copy()
        spread = rng.uniform(0.5, 1.5, (fresh, 1)) * rng.choice([-1, 1], (fresh, 1))
        if kind == Type.TQ2_0:  # No quantiser writes code 3, so it becomes 1, which means zero.
            blocks &= ~((blocks & 0x55) << 1)
        store_scales(blocks, kind, spread, gain * columns**-0.5)
    else:
        values = rng.standard_normal((fresh, 1), np.float32) * np.float32(gain * columns**-0.5)
        blocks = gguf.quantize(values.reshape(1, -1), kind).view(np.uint8)
    return np.resize(blocks, (rows, count * block_bytes // rows))


def attention_tensors(shape):
    width, head = shape.width, shape.head_size
    queries = shape.heads * head
    yield "attn_q", "self_attn.q_proj", (queries * (2 if shape.delta_heads else 1), width)
    yield "attn_k", "self_attn.k_proj", (shape.kv_heads * head, width)
    yield "attn_v", "self_attn.v_proj", (shape.kv_heads * head, width)
    yield "attn_output", "self_attn.o_proj", (width, queries)
    if shape.architecture != "llama":
        yield "attn_q_norm", "self_attn.q_norm", (head,)
        yield "attn_k_norm", "self_attn.k_norm", (head,)


def delta_net_tensors(shape):
    """Only GGUF files have these."""
    width, heads = shape.width, shape.delta_heads
    inner = heads * DELTA_HEAD_SIZE
    mixed = inner + 2 * (shape.delta_key_heads or heads) * DELTA_HEAD_SIZE
    yield "attn_qkv", None, (mixed, width)
    yield "attn_gate", None, (inner, width)
    yield "ssm_conv1d", None, (mixed, DELTA_TAPS)
    yield "ssm_dt", None, (heads,)
    yield "ssm_a", None, (heads,)
    yield "ssm_beta", None, (heads, width)
    yield "ssm_alpha", None, (heads, width)
    yield "ssm_norm", None, (DELTA_HEAD_SIZE,)
    yield "ssm_out", None, (width, inner)


def ffn_tensors(shape):
    norm = "post_attention_norm" if shape.delta_heads else "ffn_norm"
    yield norm, "post_attention_layernorm", (shape.width,)
    if shape.experts:
        yield "ffn_gate_inp", "mlp.gate", (shape.experts, shape.width)
    wide = (shape.ffn, shape.width)
    for name, size in [("gate", wide), ("up", wide), ("down", wide[::-1])]:
        if shape.experts:
            yield f"ffn_{name}_exps", f"mlp.experts.{{}}.{name}_proj", (shape.experts, *size)
        else:
            yield f"ffn_{name}", f"mlp.{name}_proj", size


def tensors(shape):
    """GGUF name, Hugging Face name and shape of each tensor."""
    yield "token_embd", "model.embed_tokens", (shape.vocabulary, shape.width)
    for i in range(shape.layers + shape.mtp):
        recurrent = shape.delta_heads and (i + 1) % ATTENTION_INTERVAL != 0 and i < shape.layers
        for ours, theirs, size in [
            ("attn_norm", "input_layernorm", (shape.width,)),
            *(delta_net_tensors(shape) if recurrent else attention_tensors(shape)),
            *ffn_tensors(shape),
        ]:
            yield f"blk.{i}.{ours}", f"model.layers.{i}.{theirs}", size
    if shape.mtp:
        yield f"blk.{shape.layers}.nextn.eh_proj", None, (shape.width, 2 * shape.width)
        for norm in ("enorm", "hnorm", "shared_head_norm"):
            yield f"blk.{shape.layers}.nextn.{norm}", None, (shape.width,)
    yield "output_norm", "model.norm", (shape.width,)
    if not shape.tied:
        yield "output", "lm_head", (shape.vocabulary, shape.width)


def type_of(name, size, shape, mix):
    """Q4_K_M is llama-quantize's mix of types; any other name means that type throughout."""
    if len(size) == 1 or name.endswith(("ffn_gate_inp", "ssm_conv1d")):
        return Type.F32
    if mix != "Q4_K_M":
        return Type[mix]
    if name == ("token_embd" if shape.tied else "output"):
        return Type.Q6_K
    if name.endswith(("attn_v", "ffn_down", "ffn_down_exps")):
        layer, eighth = int(name.split(".")[1]), shape.layers // 8
        if layer < eighth or layer >= 7 * shape.layers // 8 or (layer - eighth) % 3 == 2:
            return Type.Q6_K
    return Type.Q4_K


def random_tensor(rng, size, kind, gain=1):
    if len(size) == 1:
        return gguf.quantize(rng.uniform(0.5, 1.5, size).astype(np.float32), kind).view(np.uint8)
    return random_rows(rng, *size, kind, gain)


def random_pieces(rng, name, size, kind, shape):
    """The stored bytes of a tensor, an expert at a time."""
    if name.endswith("ssm_a"):
        yield -rng.uniform(0.01, 1, size).astype(np.float32)
    elif len(size) == 3:
        # Each expert starts a row later in the same random rows.
        experts, rows, columns = size
        stored = random_rows(rng, rows + experts, columns, kind)
        yield from (stored[first : first + rows] for first in range(experts))
    elif name == "token_embd" and shape.experts:
        # Random layers pull all tokens the same way, and so towards the same few experts, unless
        # the embedding weighs as much as all of them.
        yield random_tensor(rng, size, kind, (shape.width * shape.layers) ** 0.5)
    else:
        yield random_tensor(rng, size, kind)


def add_vocabulary(writer, size, markers=()):
    """Byte fallback, the word mark and then made-up words, so that any text tokenizes."""
    words = ["▁"] + [f"▁w{i}" for i in range(size - 260 - len(markers))] + list(markers)
    types = [1 if word not in markers else 3 if "|" in word else 4 for word in words]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<unk>", "<s>", "</s>"] + [f"<0x{i:02X}>" for i in range(256)] + words)
    writer.add_token_scores([0.0] * size)
    writer.add_token_types([2, 3, 3] + [6] * 256 + types)
    writer.add_unk_token_id(0)
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)


def add_settings(writer, shape):
    writer.add_block_count(shape.layers + shape.mtp)
    if shape.mtp:
        writer.add_uint32("qwen35.nextn_predict_layers", 1)
    writer.add_context_length(shape.context)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.ffn)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_rope_dimension_count(shape.head_size // (4 if shape.delta_heads else 1))
    writer.add_rope_freq_base(500000.0)
    writer.add_layer_norm_rms_eps(1e-5)
    if shape.head:
        writer.add_key_length(shape.head)
        writer.add_value_length(shape.head)
    if shape.experts:
        writer.add_expert_count(shape.experts)
        writer.add_expert_used_count(shape.experts_used)
        writer.add_expert_feed_forward_length(shape.ffn)
    if shape.delta_heads:
        third = shape.head_size // 24
        writer.add_rope_dimension_sections(
            [third + 1, shape.head_size // 8 - 2 * third - 1, third, 0]
        )
        writer.add_ssm_conv_kernel(DELTA_TAPS)
        writer.add_ssm_state_size(DELTA_HEAD_SIZE)
        writer.add_ssm_group_count(shape.delta_key_heads or shape.delta_heads)
        writer.add_ssm_time_step_rank(shape.delta_heads)
        writer.add_ssm_inner_size(shape.delta_heads * DELTA_HEAD_SIZE)
        writer.add_uint32("qwen35.full_attention_interval", ATTENTION_INTERVAL)


def write_gguf(path, shape=TINY, mix="F16", seed=0, hollow=False, extras=()):
    """A `hollow` file has holes for matrices, so it takes no time and no disk.

    Its norms and the last byte of each matrix are set, or it would be an unfinished download.
    `extras` lists further vectors, as pairs of a name and a length.
    """
    writer = gguf.GGUFWriter(path, shape.architecture)
    add_settings(writer, shape)
    add_vocabulary(writer, shape.vocabulary)
    # OpenVINO needs this key, whatever its value.
    writer.add_file_type(getattr(gguf.LlamaFileType, f"MOSTLY_{mix}", gguf.LlamaFileType.GUESSED))
    entries = []
    for name, _, size in tensors(shape):
        kind = type_of(name, size, shape, mix)
        stored = gguf.quant_shape_to_byte_shape(size, kind)
        length = int(np.prod(stored))
        suffix = {"ssm_a": "", "ssm_dt": ".bias"}.get(name.rpartition(".")[2], ".weight")
        writer.add_tensor_info(name + suffix, stored, np.dtype(np.uint8), length, kind)
        entries.append((name, size, kind, length))
    for name, count in extras:
        writer.add_tensor_info(name, (count,), np.dtype(np.float32), 4 * count)
        entries.append((name, (count,), Type.F32, 4 * count))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    rng = np.random.default_rng(seed)
    with open(path, "r+b") as out:
        out.seek(0, 2)
        for name, size, kind, length in entries:
            out.seek(-out.tell() % 32, 1)
            if hollow and len(size) > 1:
                out.seek(length - 1, 1)
                out.write(b"\1")
            else:
                out.writelines(piece.data for piece in random_pieces(rng, name, size, kind, shape))
    return Path(path)


def config(shape):
    settings = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": shape.layers,
        "hidden_size": shape.width,
        "intermediate_size": shape.ffn,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "vocab_size": shape.vocabulary,
        "max_position_embeddings": shape.context,
        "tie_word_embeddings": shape.tied,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    if shape.experts:
        settings |= {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe"}
        settings |= {"num_experts": shape.experts, "num_experts_per_tok": shape.experts_used}
        settings |= {"moe_intermediate_size": shape.ffn, "norm_topk_prob": True}
        settings |= {"head_dim": shape.head_size}
    return settings


def write_folder(folder, shape=TINY, kind="BF16", seed=0):
    """A Hugging Face folder in F32, F16 or BF16, without a tokenizer."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config(shape), indent=2))
    header, end = {}, 0
    for _, name, stack in tensors(shape):
        size = stack[-2:]
        for expert in range(stack[0] if len(stack) == 3 else 1):
            start, end = end, end + int(np.prod(size)) * gguf.GGML_QUANT_SIZES[Type[kind]][1]
            entry = {"dtype": kind, "shape": size, "data_offsets": [start, end]}
            header[f"{name.format(expert)}.weight"] = entry
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    rng = np.random.default_rng(seed)
    with open(folder / "model.safetensors", "wb") as out:
        out.write(len(text).to_bytes(8, "little") + text)
        for name, _, size in tensors(shape):
            out.writelines(
                piece.data for piece in random_pieces(rng, name, size, Type[kind], shape)
            )
    return folder


if __name__ == "__main__":
    write_gguf(sys.argv[3], SHAPES[sys.argv[1]], sys.argv[2])
