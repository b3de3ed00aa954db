"""Files that PyTorch and llama.cpp wrote themselves."""

import argparse
import subprocess

import numpy as np
import pytest
import torch
from support import checkpoints, torch_files
from support.checkpoints import assert_holds, describe, mutate, refusal, rows, stored_bytes

FORMS = [
    pytest.param({"_use_new_zipfile_serialization": zipped, "pickle_protocol": protocol}, id=name)
    for name, zipped, protocol in [("zip", 1, 2), ("zip4", 1, 4), ("old", 0, 2), ("old4", 0, 4)]
]


@pytest.fixture
def path(tmp_path):
    torch.manual_seed(0)
    return checkpoints.configure(tmp_path) / "pytorch_model.bin"


def raw(tensor):
    return tensor.detach().contiguous().view(torch.uint8).numpy().tobytes()


@pytest.mark.parametrize("form", FORMS)
def test_every_dtype(path, form):
    names = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
    names |= {"F64": torch.float64, "I64": torch.int64, "I32": torch.int32, "I16": torch.int16}
    names |= {"I8": torch.int8, "U8": torch.uint8, "BOOL": torch.bool, "U16": torch.uint16}
    names |= {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "U32": torch.uint32}
    saved = {name: (torch.rand(5, 7) * 99).to(dtype)[1:] for name, dtype in names.items()}
    torch.save(saved, path, **form)
    found = describe(path)["tensors"]
    for name, tensor in saved.items():
        assert (found[name]["type"], found[name]["shape"]) == (name, [4, 7])
        assert stored_bytes(found[name]) == raw(tensor)


@pytest.mark.parametrize("form", FORMS)
def test_views_and_parameters_in_a_training_checkpoint(path, form):
    base = torch.randn(100, 90).bfloat16()
    marked, noted = torch.nn.Parameter(base[3:]), base[:50].clone()
    marked.shared = noted.shared = True
    views = [base, base.T, base[10:80, 5:45], base[::2, ::3], base[7].expand(33, 90), marked, noted]
    state = torch.nn.LayerNorm(4).state_dict()
    state.update({f"{i}.weight": view for i, view in enumerate(views)})
    state["empty"] = torch.zeros(0)
    extras = {"step": torch.tensor(5), "rates": [0.1, 2**70], "shape": base.shape}
    torch.save({"model": state, **extras}, path, **form)
    assert describe(path)["tensors"].keys() == state.keys()
    for i, view in enumerate(views):
        assert rows(path, str(i), view.shape) == raw(view)


@pytest.mark.parametrize("form", FORMS)
def test_thousands_of_tensors(path, form):
    arrays = checkpoints.random_arrays(2500)
    torch.save({name: torch.from_numpy(array) for name, array in arrays.items()}, path, **form)
    assert_holds(path, arrays)


@pytest.mark.parametrize("form", FORMS)
def test_other_objects_are_refused_by_name(path, form):
    torch.save({"args": argparse.Namespace()}, path, **form)
    assert "global argparse.Namespace" in refusal(path)
    torch.save(torch.nn.Linear(2, 2), path, **form)
    assert "global torch.nn.modules.linear.Linear" in refusal(path)
    torch.save({"a": torch.ones(2)._neg_view()}, path, **form)
    assert "not a plain view" in refusal(path)


@pytest.mark.parametrize("form", FORMS)
def test_mutated_headers(path, form):
    torch.save(torch.nn.Linear(2, 2).state_dict(keep_vars=True), path, **form)
    assert mutate(path, seed=2, rounds=5000) > 500


@pytest.mark.parametrize("legacy", [False, True])
def test_pytorch_loads_what_our_generator_writes(path, legacy):
    arrays = checkpoints.random_arrays()
    loaded = torch.load(torch_files.save(arrays, path, legacy), map_location="cpu")
    assert all(np.array_equal(loaded[name], array) for name, array in arrays.items())


def test_split_and_merged_by_llama_cpp(tmp_path, llama_cpp):
    arrays = checkpoints.random_arrays(7)
    whole = checkpoints.write_gguf(tmp_path / "whole.gguf", arrays)
    split = [llama_cpp("llama-gguf-split")]
    options = ["--split-max-tensors", "3", "--no-tensor-first-split"]
    subprocess.run([*split, *options, whole, tmp_path / "m"], check=True)
    parts = sorted(tmp_path.glob("m-*"))
    for part in parts:
        assert assert_holds(part, arrays)["files"] == len(parts) > 2
    subprocess.run([*split, "--merge", parts[0], tmp_path / "merged.gguf"], check=True)
    assert_holds(tmp_path / "merged.gguf", arrays)
