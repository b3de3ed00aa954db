"""Writes checkpoints of real shapes and random weights, at disk speed and in little memory.

They have no tokenizer, so run them with --tokens. Prints the path to give to snug.
"""

import argparse
import json
import math
import struct
import sys
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import IO, Any

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support import packing, synthetic, torch_files
from support.synthetic import Shape

GROUP = 128
# Longer tensors repeat, out of step with their rows.
FRESH_VALUES = 2_000_003
WIDTHS = {"F16": 2, "BF16": 2, "F32": 4, "I32": 4}
STORAGES = {"F16": "float16", "F32": "float32", "I32": "int32"}
# The spread of 4-bit codes that are all equally likely.
CODE_SPREAD = 4.6

Settings = dict[str, Any]


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    shape: tuple[int, ...]
    pattern: bytes

    @property
    def length(self) -> int:
        return math.prod(self.shape) * WIDTHS[self.dtype]

    def write(self, out: IO[bytes]) -> None:
        for start in range(0, self.length, len(self.pattern)):
            out.write(memoryview(self.pattern)[: self.length - start])


Packer = Callable[[str, int, int], Iterator[Tensor]]


@cache
def uniform(dtype: str, low: float, high: float, count: int = FRESH_VALUES) -> bytes:
    values = np.random.default_rng(0).uniform(low, high, count).astype(np.float32)
    if dtype == "BF16":
        return (values.view(np.uint32) >> 16).astype(np.uint16).tobytes()
    return values.astype(np.float16 if dtype == "F16" else np.float32).tobytes()


@cache
def random_codes() -> bytes:
    """Codes from 1 to 15, whose mean is the zero: a common offset would swamp the rest."""
    codes = np.random.default_rng(1).integers(1, 16, (2, 4 * FRESH_VALUES), np.uint8)
    return bytes(codes[0] | codes[1] << 4)


def scales_for(dtype: str, columns: int, factor: int = 1) -> bytes:
    size = factor / (CODE_SPREAD * math.sqrt(columns))
    return uniform(dtype, size / 2, 3 * size / 2, 100_003)


def plain(dtype: str, module: str, *shape: int) -> Iterator[Tensor]:
    reach = math.sqrt(3 / shape[-1])
    low, high = (0.5, 1.5) if len(shape) == 1 else (-reach, reach)
    yield Tensor(f"{module}.weight", dtype, shape, uniform(dtype, low, high))


def scales_and_zeros(module: str, rows: int, columns: int, zero: bytes) -> Iterator[Tensor]:
    groups = columns // GROUP
    yield Tensor(f"{module}.qzeros", "I32", (groups, rows // 8), zero * 65536)
    yield Tensor(f"{module}.scales", "F16", (groups, rows), scales_for("F16", columns))


def gptq(act_order: bool, module: str, rows: int, columns: int) -> Iterator[Tensor]:
    groups = np.arange(columns, dtype=np.int32) // GROUP
    if act_order:
        groups = np.random.default_rng(list(module.encode())).permutation(groups)
    yield Tensor(f"{module}.qweight", "I32", (columns // 8, rows), random_codes())
    yield from scales_and_zeros(module, rows, columns, b"\x77")
    yield Tensor(f"{module}.g_idx", "I32", (columns,), groups.tobytes())


def awq(module: str, rows: int, columns: int) -> Iterator[Tensor]:
    yield Tensor(f"{module}.qweight", "I32", (columns, rows // 8), random_codes())
    yield from scales_and_zeros(module, rows, columns, b"\x88")


def early_gptq(module: str, rows: int, columns: int) -> Iterator[Tensor]:
    yield Tensor(f"{module}.zeros", "F32", (rows, 1), scales_for("F32", columns, 8))
    yield Tensor(f"{module}.scales", "F32", (rows, 1), scales_for("F32", columns))
    yield Tensor(f"{module}.bias", "F32", (rows,), bytes(65536))
    yield Tensor(f"{module}.qweight", "I32", (columns // 8, rows), random_codes())


def baichuan(module: str, rows: int, columns: int) -> Iterator[Tensor]:
    if module.endswith("q_proj"):
        yield from plain("F16", module.replace("q_proj", "W_pack"), 3 * rows, columns)
    elif not module.endswith(("k_proj", "v_proj")):
        yield from plain("F16", module, rows, columns)


def model_tensors(shape: Shape, dtype: str, packer: Packer) -> list[Tensor]:
    found: list[Tensor] = []
    for _, module, size in synthetic.tensors(shape):
        found += packer(module, *size) if module.endswith("_proj") else plain(dtype, module, *size)
    return found


def state_dict_pickle(tensors: list[Tensor]) -> bytes:
    """With tensor i in storage i."""
    views = {}
    for key, tensor in enumerate(tensors):
        # Only its type and size are read, so it takes no memory.
        storage = np.broadcast_to(np.zeros((), STORAGES[tensor.dtype]), tensor.shape)
        strides = (*tensor.shape[1:], 1)
        views[tensor.name] = torch_files.view(str(key), storage, 0, tensor.shape, strides)
    return bytes(torch_files.dumps(views))


def write_pytorch(path: Path, tensors: list[Tensor]) -> None:
    with open(path, "wb") as out, zipfile.ZipFile(out, "w") as archive:
        archive.writestr("archive/data.pkl", state_dict_pickle(tensors))
        for key, tensor in enumerate(tensors):
            entry = zipfile.ZipInfo(f"archive/data/{key}")
            # The fixed header, the zip64 field and the padding's own header come to 54 bytes.
            padding = -(out.tell() + len(entry.filename) + 54) % 64
            entry.extra = b"FB" + struct.pack("<H", padding) + b"Z" * padding
            with archive.open(entry, "w", force_zip64=True) as data:
                tensor.write(data)
        archive.writestr("archive/version", "3\n")


def write_safetensors(path: Path, tensors: list[Tensor]) -> None:
    with open(path, "wb") as out:
        out.write(packing.safetensors_header((t.name, t.dtype, t.shape, t.length) for t in tensors))
        for tensor in tensors:
            tensor.write(out)


def write_config(folder: Path, shape: Shape, settings: Settings) -> None:
    folder.mkdir(parents=True)
    config = packing.llama_config(shape) | settings
    kept = {key: item for key, item in config.items() if item is not None}
    (folder / "config.json").write_text(json.dumps(kept, indent=2))


def make_llama(dtype: str, packer: Packer, settings: Settings, folder: Path, shape: Shape) -> Path:
    write_config(folder, shape, {"rope_theta": 500000.0} | settings)
    write_safetensors(folder / "model.safetensors", model_tensors(shape, dtype, packer))
    return folder


def make_packed(packer: Packer, **settings: Any) -> Callable[[Path, Shape], Path]:
    declared = {"quantization_config": {"bits": 4, "group_size": GROUP} | settings}
    return partial(make_llama, "F16", packer, declared)


OLD_CONFIG: Settings = {
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": None,
    "num_key_value_heads": None,
}
LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def make_march_2023(folder: Path, shape: Shape) -> Path:
    names = {"architectures": ["LLaMAForCausalLM"], "max_sequence_length": 2048}
    write_config(folder, shape, OLD_CONFIG | names | {"bos_token_id": 0, "eos_token_id": 1})
    path = folder.with_name(f"{folder.name}-4bit.pt")
    write_pytorch(path, model_tensors(shape, "F16", early_gptq))
    return path


def make_baichuan(folder: Path, shape: Shape) -> Path:
    names = {"architectures": ["BaichuanForCausalLM"], "model_type": "baichuan"}
    write_config(folder, shape, OLD_CONFIG | names | {"model_max_length": 1048576})
    tensors = model_tensors(shape, "F16", baichuan)
    per_shard = math.ceil(len(tensors) / 3)
    places: dict[str, str] = {}
    for shard in range(3):
        name = f"pytorch_model-{shard + 1:05}-of-00003.bin"
        own = tensors[shard * per_shard : (shard + 1) * per_shard]
        write_pytorch(folder / name, own)
        places |= {tensor.name: name for tensor in own}
    index = {"metadata": {"total_size": sum(t.length for t in tensors)}, "weight_map": places}
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps(index, indent=2))
    return folder


ONE_B = synthetic.SHAPES["1b"]
MODELS: dict[str, tuple[Shape, Callable[[Path, Shape], Path]]] = {
    "gptq-1b": (ONE_B, make_packed(partial(gptq, False), quant_method="gptq", desc_act=False)),
    "gptq-act-order-1b": (
        ONE_B,
        make_packed(partial(gptq, True), quant_method="gptq", desc_act=True),
    ),
    "awq-1b": (ONE_B, make_packed(awq, quant_method="awq", version="gemm", zero_point=True)),
    "llama-30b": (Shape(60, 6656, 17920, 52, 52, 32000, 2048), make_march_2023),
    "baichuan-13b": (Shape(40, 5120, 13696, 40, 40, 64000, 4096), make_baichuan),
    "llama-3.1-8b": (
        synthetic.SHAPES["8b"],
        partial(make_llama, "BF16", partial(plain, "BF16"), {"rope_scaling": LLAMA_3_ROPE}),
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("parent", type=Path, help="the folder to put the model's own folder in")
    parser.add_argument("--tiny", action="store_true", help="the same files, at about a megabyte")
    arguments = parser.parse_args()
    shape, make = MODELS[arguments.model]
    if arguments.tiny:
        shape = replace(synthetic.TINY, kv_heads=synthetic.TINY.heads, tied=shape.tied)
    folder = arguments.parent / arguments.model
    if folder.exists():
        parser.error(f"{folder} exists already")
    print(make(folder, shape))


if __name__ == "__main__":
    main()
