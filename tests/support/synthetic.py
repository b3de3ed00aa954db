"""Seeded Llama checkpoints with random weights, written quickly at any size.

As a program: python synthetic.py SHAPE TYPE OUT.gguf, for example `8b Q4_K_M big.gguf`.
"""

import json
import sys
from dataclasses import dataclass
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


TINY = Shape()
SHAPES = {
    "tiny": TINY,
    "1b": Shape(16, 2048, 8192, 32, 8, 128256, 131072, tied=True),
    "8b": Shape(32, 4096, 14336, 32, 8, 128256, 131072),
    "70b": Shape(80, 8192, 28672, 64, 8, 128256, 131072),
}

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
# Longer tensors repeat, out of step with their rows, so that large files are quick to write.
FRESH_BLOCKS = 1_000_003


def random_rows(rng, rows, columns, kind):
    """The stored bytes of a matrix that keeps its input's scale."""
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    count = rows * columns // block_values
    fresh = min(count, FRESH_BLOCKS)
    if kind in UNIT_SCALES:
        blocks = np.frombuffer(rng.bytes(fresh * block_bytes), np.uint8).reshape(fresh, -1).copy()
        spread = rng.uniform(0.5, 1.5, (fresh, 1)) * rng.choice([-1, 1], (fresh, 1))
        for offset, scale in UNIT_SCALES[kind].items():
            scales = (spread * scale * columns**-0.5).astype("<f2")
            blocks[:, offset : offset + 2] = scales.view(np.uint8)
    else:
        values = rng.standard_normal((fresh, 1), np.float32) * np.float32(columns**-0.5)
        blocks = gguf.quantize(values.reshape(1, -1), kind).view(np.uint8)
    return np.resize(blocks, (rows, count * block_bytes // rows))


def tensors(shape):
    """GGUF name, Hugging Face name and shape of each tensor."""
    width, kv_width = shape.width, shape.width // shape.heads * shape.kv_heads
    yield "token_embd", "model.embed_tokens", (shape.vocabulary, width)
    for i in range(shape.layers):
        for ours, theirs, size in [
            ("attn_norm", "input_layernorm", (width,)),
            ("attn_q", "self_attn.q_proj", (width, width)),
            ("attn_k", "self_attn.k_proj", (kv_width, width)),
            ("attn_v", "self_attn.v_proj", (kv_width, width)),
            ("attn_output", "self_attn.o_proj", (width, width)),
            ("ffn_norm", "post_attention_layernorm", (width,)),
            ("ffn_gate", "mlp.gate_proj", (shape.ffn, width)),
            ("ffn_up", "mlp.up_proj", (shape.ffn, width)),
            ("ffn_down", "mlp.down_proj", (width, shape.ffn)),
        ]:
            yield f"blk.{i}.{ours}", f"model.layers.{i}.{theirs}", size
    yield "output_norm", "model.norm", (width,)
    if not shape.tied:
        yield "output", "lm_head", (shape.vocabulary, width)


def type_of(name, size, shape, mix):
    """Q4_K_M is llama-quantize's mix of types; any other name means that type throughout."""
    if len(size) == 1:
        return Type.F32
    if mix != "Q4_K_M":
        return Type[mix]
    if name == ("token_embd" if shape.tied else "output"):
        return Type.Q6_K
    if name.endswith(("attn_v", "ffn_down")):
        layer, eighth = int(name.split(".")[1]), shape.layers // 8
        if layer < eighth or layer >= 7 * shape.layers // 8 or (layer - eighth) % 3 == 2:
            return Type.Q6_K
    return Type.Q4_K


def random_tensor(rng, size, kind):
    if len(size) == 1:
        return gguf.quantize(rng.uniform(0.5, 1.5, size).astype(np.float32), kind).view(np.uint8)
    return random_rows(rng, *size, kind)


def add_vocabulary(writer, size):
    """Byte fallback, the word mark and then made-up words, so that any text tokenizes."""
    words = ["▁"] + [f"▁w{i}" for i in range(size - 260)]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<unk>", "<s>", "</s>"] + [f"<0x{i:02X}>" for i in range(256)] + words)
    writer.add_token_scores([0.0] * size)
    writer.add_token_types([2, 3, 3] + [6] * 256 + [1] * len(words))
    writer.add_unk_token_id(0)
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)


def write_gguf(path, shape=TINY, mix="F16", seed=0, hollow=False):
    """A `hollow` file has holes for weights, so it takes no time and no disk."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(shape.layers)
    writer.add_context_length(shape.context)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.ffn)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_rope_dimension_count(shape.width // shape.heads)
    writer.add_rope_freq_base(500000.0)
    writer.add_layer_norm_rms_eps(1e-5)
    add_vocabulary(writer, shape.vocabulary)
    entries = []
    for name, _, size in tensors(shape):
        kind = type_of(name, size, shape, mix)
        stored = gguf.quant_shape_to_byte_shape(size, kind)
        length = int(np.prod(stored))
        writer.add_tensor_info(f"{name}.weight", stored, np.dtype(np.uint8), length, kind)
        entries.append((size, kind, length))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    rng = np.random.default_rng(seed)
    with open(path, "r+b") as out:
        out.seek(0, 2)
        for size, kind, length in entries:
            out.seek(-out.tell() % 32, 1)
            if hollow:
                out.seek(length, 1)
            else:
                out.write(random_tensor(rng, size, kind).data)
        out.truncate()
    return Path(path)


def write_folder(folder, shape=TINY, kind="BF16", seed=0):
    """A Hugging Face folder in F32, F16 or BF16, without a tokenizer."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = {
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
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    header, end = {}, 0
    for _, name, size in tensors(shape):
        start, end = end, end + int(np.prod(size)) * gguf.GGML_QUANT_SIZES[Type[kind]][1]
        header[f"{name}.weight"] = {"dtype": kind, "shape": size, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    rng = np.random.default_rng(seed)
    with open(folder / "model.safetensors", "wb") as out:
        out.write(len(text).to_bytes(8, "little") + text)
        for _, _, size in tensors(shape):
            out.write(random_tensor(rng, size, Type[kind]).data)
    return folder


if __name__ == "__main__":
    write_gguf(sys.argv[3], SHAPES[sys.argv[1]], sys.argv[2])
