"""Seeds for the weight formats and for configs. Each generator takes an empty folder."""

import importlib.util
import zipfile
from dataclasses import replace
from unittest import mock

import numpy as np
from format.test_packed_models import PACKINGS
from fuzz.bundles import REMOTE_ZEROS, bundle, hollow, hollow_folder, member
from support import checkpoints, packing, powerinfer, synthetic, tiny_families, torch_files

SHAPE = synthetic.Shape(layers=1, width=128, ffn=128, heads=4, kv_heads=2, vocabulary=260)
CONFIG = member("config.json", {})
ARRAYS = {"a.weight": np.zeros((2, 3), "f4"), "b": np.zeros(2, "f2"), "c": np.zeros((1, 2), "i8")}
STORAGE = np.zeros(12, "f4")
VIEWS = {"a": (1, (3, 2), (1, 4)), "b": (0, (2, 2), (5, 2)), "c": (2, (), ())}


def no_vocabulary(writer, size, *_):
    writer.add_vocab_size(size)


def transformers_models():
    """Every family and setting, where PyTorch is at hand."""
    if importlib.util.find_spec("torch") is None:
        return
    from support import tiny_family_cases, tiny_family_gguf, tiny_gguf, tiny_models

    for cases, writer in (
        (tiny_models.CASES, tiny_gguf),
        (tiny_family_cases.CASES, tiny_family_gguf),
    ):
        for case in cases.values():
            yield case, tiny_models.build(case.config), writer


def every_type(writer):
    for kind in "uint8 int8 uint16 int16 uint32 int32 uint64 int64 float32 float64 bool".split():
        getattr(writer, f"add_{kind}")(kind, 1)
    writer.add_custom_alignment(8)
    writer.add_array("nested", [[1], [2, 3]])
    writer.add_array("words", ["a", "bc"])
    writer.add_array("long", [False] * 1100)


def gguf(folder):
    path = folder / "model.gguf"
    arrays = {name: ARRAYS[name] for name in ("a.weight", "b")}
    yield hollow(checkpoints.write_gguf(path, arrays, every_type))
    checkpoints.write_gguf(path, arrays, split_max_tensors=1)
    yield b"".join(map(hollow, sorted(folder.glob("*-of-*"))))
    with mock.patch.object(synthetic, "add_vocabulary", no_vocabulary):
        yield hollow(synthetic.write_gguf(path, SHAPE, "Q4_0"))
        yield hollow(synthetic.write_gguf(path, replace(SHAPE, delta_heads=1, mtp=True), "Q4_0"))
        for family in tiny_families.FAMILIES:
            yield hollow(tiny_families.write(path, family, "Q4_0", experts=2))
        for name in powerinfer.TINY:
            shape = replace(powerinfer.SHAPES[name], layers=1, ffn=128)
            with powerinfer.magic_accepted():
                yield hollow(powerinfer.write(path, shape, "Q4_0", threshold=0.5))
        for case, model, writer in transformers_models():
            if case.gguf:
                with mock.patch("support.tiny_gguf.start.__defaults__", (no_vocabulary,)):
                    writer.write(path, model)
                yield hollow(path)


def safetensors(folder):
    yield hollow(packing.write_folder(folder, {}, ARRAYS) / "model.safetensors") + CONFIG
    (folder / "model.safetensors").unlink()
    checkpoints.write_shards(folder, ARRAYS)
    yield hollow_folder(folder)
    for packer, settings in PACKINGS.values():
        tensors, _ = packing.llama_tensors(lambda _, packer=packer: packer, SHAPE)
        config = packing.llama_config(SHAPE)
        path = packing.write_folder(folder / "packed", config, tensors) / "model.safetensors"
        apart = {"config.json": config, "quantize_config.json": settings or {}}
        yield hollow(path) + bundle(apart)


def config(folder):
    for packer, settings in PACKINGS.values():
        tensors, _ = packing.llama_tensors(lambda _, packer=packer: packer, SHAPE)
        packed = packing.llama_config(SHAPE) | {"quantization_config": settings}
        yield hollow_folder(packing.write_folder(folder, packed, tensors))
    experts = synthetic.Shape(1, 64, 32, vocabulary=32, experts=2, experts_used=1)
    yield hollow_folder(synthetic.write_folder(folder, experts))
    text = (folder / "config.json").read_text()
    yield member("config.json", text.encode("utf-16")) + hollow(folder / "model.safetensors")
    for case, model, _ in transformers_models():
        from support.tiny_models import save, weights_of

        yield hollow_folder(save(folder, case.config, weights_of(model)))


def state_dicts(legacy):
    views = {name: torch_files.view("0", STORAGE, *at, legacy) for name, at in VIEWS.items()}
    hooks = torch_files.call("collections", "OrderedDict")
    parameter = torch_files.call("torch._utils", "_rebuild_parameter", views["a"], True, hooks)
    # What torch_files never writes: the memo, short forms, frames, floats and a built state.
    rare = b"\x95" + bytes(8) + b"](K\1M\1\2J\1\2\3\4G" + bytes(8) + b"\x8c\1a\x94h\0U\1bq\1C\1c"
    rare += b"r\2\0\0\0j\2\0\0\0\x86N\x85)N\x87e\x88a"
    built = torch_files.Raw(hooks + b"}X\1\0\0\0kNsb")
    yield views
    yield {"model": {"state_dict": views | {"p": parameter}}, "x": torch_files.Raw(rare), 1: built}


def pickle(folder):
    path = folder / "pytorch_model.bin"
    yield member(path.name, torch_files.save(ARRAYS, path, legacy=True).read_bytes()) + CONFIG
    for root in state_dicts(legacy=True):
        torch_files.write_legacy(path, root, {"0": STORAGE})
        yield member(path.name, path.read_bytes()) + CONFIG


def zip_archive(folder):
    path = folder / "pytorch_model.bin"
    for limit in (zipfile.ZIP64_LIMIT, 10):
        for root in state_dicts(legacy=False):
            with mock.patch.object(zipfile, "ZIP64_LIMIT", limit):
                torch_files.write_zip(path, root, {"0": STORAGE})
            yield member(path.name, path.read_bytes()) + CONFIG
    yield member(path.name, torch_files.save(ARRAYS, path).read_bytes(), REMOTE_ZEROS) + CONFIG
