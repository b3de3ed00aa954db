"""Random packed weights with the values that they stand for, written from the formats' rules.

A packer takes (rng, rows, columns) and returns a module's tensors by suffix, and its f32 matrix.
"""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from support import synthetic

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
DTYPE_NAMES = {"f2": "F16", "f4": "F32", "i1": "I8", "i4": "I32", "i8": "I64", "u1": "U8"}


@dataclass
class Raw:
    """A tensor of a type that numpy lacks."""

    dtype: str
    bits: np.ndarray


def pack_fields(fields, bits):
    """Along the last axis, lowest bit first, into int32."""
    stream = (fields.astype(np.uint8)[..., None] >> np.arange(bits, dtype=np.uint8)) & 1
    stream = stream.reshape(*fields.shape[:-1], -1)
    stream = np.pad(stream, [(0, 0)] * (stream.ndim - 1) + [(0, -stream.shape[-1] % 32)])
    return np.ascontiguousarray(np.packbits(stream, axis=-1, bitorder="little")).view(np.int32)


def random_scales(rng, shape, size, dtype):
    """The stored tensor and its values."""
    scales = (rng.uniform(0.5, 1.5, shape) * size).astype(np.float32)
    if dtype == "BF16":
        bits = scales.view(np.uint32) & 0xFFFF0000
        return Raw(dtype, (bits >> 16).astype(np.uint16)), bits.view(np.float32)
    stored = scales.astype({"F16": np.float16, "F32": np.float32}[dtype])
    return stored, stored.astype(np.float32)


def transposed(tensor):
    return Raw(tensor.dtype, tensor.bits.T) if isinstance(tensor, Raw) else tensor.T


@dataclass
class Grid:
    """Codes [N, K], scales and zeros [N, G], and each column's group."""

    codes: np.ndarray
    stored_scales: object
    scales: np.ndarray
    zeros: np.ndarray
    groups: np.ndarray

    def values(self):
        return self.scales[:, self.groups] * np.float32(self.codes - self.zeros[:, self.groups])


def random_grid(rng, rows, columns, bits, group, dtype="F16", shuffled=False, symmetric=False):
    group = columns if group == -1 else group
    shape = (rows, math.ceil(columns / group))
    groups = np.arange(columns, dtype=np.int32) // group
    middle = 1 << (bits - 1)
    stored, scales = random_scales(rng, shape, columns**-0.5 / middle, dtype)
    return Grid(
        rng.integers(0, 1 << bits, (rows, columns)),
        stored,
        scales,
        np.full(shape, middle) if symmetric else rng.integers(0, 1 << bits, shape),
        rng.permutation(groups) if shuffled else groups,
    )


def gptq(rng, rows, columns, bits=4, group=128, version=1, g_idx=True, **options):
    grid = random_grid(rng, rows, columns, bits, group, **options)
    zeros = pack_fields(grid.zeros.T, bits)
    if version == 1 and bits == 3:
        zeros = pack_fields((grid.zeros.T - 1) % 8, bits)
    elif version == 1:
        zeros = zeros - np.int32({2: 0x55555555, 4: 0x11111111, 8: 0x01010101}[bits])
    tensors = {
        "qweight": pack_fields(grid.codes, bits).T,
        "qzeros": zeros,
        "scales": transposed(grid.stored_scales),
    }
    return tensors | ({"g_idx": grid.groups} if g_idx else {}), grid.values()


def early_gptq(rng, rows, columns, bits=4):
    grid = random_grid(rng, rows, columns, bits, -1, "F32")
    zeros = grid.scales * np.float32(grid.zeros + rng.uniform(-0.5, 0.5, grid.zeros.shape))
    tensors = {
        "qweight": pack_fields(grid.codes, bits).T,
        "scales": grid.scales,
        "zeros": zeros,
        "bias": np.zeros(rows, np.float32),
    }
    return tensors, grid.scales * np.float32(grid.codes) - zeros


def awq(rng, rows, columns, group=128, **options):
    def interleaved(fields):
        eights = fields.T.reshape(-1, rows // 8, 8)[..., AWQ_ORDER]
        return pack_fields(eights.reshape(-1, rows), 4)

    grid = random_grid(rng, rows, columns, 4, group, **options)
    tensors = {
        "qweight": interleaved(grid.codes),
        "qzeros": interleaved(grid.zeros),
        "scales": transposed(grid.stored_scales),
    }
    return tensors, grid.values()


def compressed(rng, rows, columns, bits=4, group=128, packed_zeros=True, **options):
    grid = random_grid(rng, rows, columns, bits, group, **options)
    tensors = {
        "weight_packed": pack_fields(grid.codes, bits),
        "weight_scale": grid.stored_scales,
        "weight_shape": np.int64([rows, columns]),
    }
    if not options.get("symmetric"):
        signed = np.int8(grid.zeros - (1 << (bits - 1)))
        tensors["weight_zero_point"] = pack_fields(grid.zeros.T, bits).T if packed_zeros else signed
    if options.get("shuffled"):
        tensors["weight_g_idx"] = grid.groups
    return tensors, grid.values()


def e4m3_values(codes):
    exponent, fraction = np.int32(codes >> 3 & 15), (codes & 7) / 8
    magnitude = np.where(exponent == 0, fraction / 64, (1 + fraction) * 2.0 ** (exponent - 7))
    return np.float32(np.where(codes & 128, -magnitude, magnitude))


def fp8(rng, rows, columns, block=(128, 128), name="weight_scale_inv", dtype="F32", rank=2):
    """-1 in `block` means the whole axis. A lower `rank` drops axes of length 1 from the scales."""
    codes = np.uint8(rng.integers(0, 127, (rows, columns)) + 128 * rng.integers(0, 2, columns))
    tall, wide = (rows if block[0] == -1 else block[0]), (columns if block[1] == -1 else block[1])
    shape = (math.ceil(rows / tall), math.ceil(columns / wide))
    stored, scales = random_scales(rng, shape[:rank], columns**-0.5 / 100, dtype)
    spread = scales.reshape(shape).repeat(tall, 0).repeat(wide, 1)[:rows, :columns]
    return {"weight": Raw("F8_E4M3", codes), name: stored}, e4m3_values(codes) * spread


def safetensors_header(entries):
    """For tensors given as (name, dtype, shape, bytes), whose data follows in that order."""
    header, end = {}, 0
    for name, dtype, shape, length in entries:
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + length]}
        end += length
    text = json.dumps(header).encode()
    text += b" " * (-(8 + len(text)) % 64)
    return len(text).to_bytes(8, "little") + text


def write_folder(folder, config, tensors):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    arrays, entries = [], []
    for name, tensor in tensors.items():
        array = tensor.bits if isinstance(tensor, Raw) else np.asarray(tensor)
        dtype = tensor.dtype if isinstance(tensor, Raw) else DTYPE_NAMES[array.dtype.str[1:]]
        arrays.append(array.tobytes())
        entries.append((name, dtype, array.shape, array.nbytes))
    header = safetensors_header(entries)
    (folder / "model.safetensors").write_bytes(header + b"".join(arrays))
    return folder


def llama_tensors(packer_for, shape=synthetic.TINY, seed=0):
    """A model's tensors, packed and as plain f32. `packer_for(module)` gives a packer or None."""
    rng = np.random.default_rng(seed)
    packed, plain = {}, {}
    for _, module, size in synthetic.tensors(shape):
        packer = packer_for(module) if module.endswith("_proj") else None
        if packer:
            parts, values = packer(rng, *size)
        else:
            values = synthetic.random_tensor(rng, size, synthetic.Type.F32).view(np.float32)
            parts = {"weight": values}
        packed |= {f"{module}.{suffix}": part for suffix, part in parts.items()}
        plain[f"{module}.weight"] = values
    return packed, plain


def llama_config(shape=synthetic.TINY):
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": shape.width,
        "intermediate_size": shape.ffn,
        "vocab_size": shape.vocabulary,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "tie_word_embeddings": shape.tied,
        "max_position_embeddings": shape.context,
        "rms_norm_eps": 1e-5,
    }


def write_gpt2(folder, layers=2, width=512, vocabulary=2000, positions=1024):
    """Its matrices are stored transposed."""
    rng = np.random.default_rng(0)

    def matrix(rows, columns):
        return rng.standard_normal((rows, columns), np.float32) * np.float32(width**-0.5)

    tensors = {"wte.weight": matrix(vocabulary, width), "wpe.weight": matrix(positions, width)}
    modules = {"ln_f": (width,)}
    for layer in range(layers):
        modules |= {
            f"h.{layer}.ln_1": (width,),
            f"h.{layer}.attn.c_attn": (width, 3 * width),
            f"h.{layer}.attn.c_proj": (width, width),
            f"h.{layer}.ln_2": (width,),
            f"h.{layer}.mlp.c_fc": (width, 4 * width),
            f"h.{layer}.mlp.c_proj": (4 * width, width),
        }
    for name, size in modules.items():
        tensors[f"{name}.weight"] = matrix(*size) if len(size) == 2 else np.ones(size, np.float32)
        tensors[f"{name}.bias"] = matrix(1, size[-1])[0]
    config = {"model_type": "gpt2", "n_layer": layers, "n_embd": width, "n_head": 8}
    config |= {"vocab_size": vocabulary, "n_positions": positions}
    return write_folder(folder, config, tensors)
