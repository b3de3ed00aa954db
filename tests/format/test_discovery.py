"""Which files of a folder are opened, and what is said of those that cannot be."""

import json

import pytest
from safetensors.numpy import save_file
from support import torch_files
from support.checkpoints import (
    assert_holds,
    configure,
    describe,
    random_arrays,
    refusal,
    write_gguf,
)

WANTED = random_arrays(seed=1)
OTHER = random_arrays(seed=2)


def write(path, arrays):
    if path.suffix.lower() == ".gguf":
        write_gguf(path, arrays)
    elif path.suffix.lower() == ".safetensors":
        save_file(arrays, path)
    elif path.suffix == ".json":
        path.write_text(json.dumps({"weight_map": dict.fromkeys(arrays, "absent-1-of-2.bin")}))
    else:
        torch_files.save(arrays, path)
    return path


@pytest.mark.parametrize(
    ("wanted", "others"),
    [
        ("model.safetensors", ["pytorch_model.bin", "consolidated.safetensors", "a.gguf"]),
        ("model.safetensors", ["model.safetensors.index.json", "adapter_model.safetensors"]),
        ("pytorch_model.bin", ["model.safetensors.index.json", "adapter_model.safetensors"]),
        ("weights.pth", ["training_args.bin", "optimizer.pt", "scheduler.pt", "rng_state_0.pth"]),
        ("gptq_model-4bit-128g.safetensors", ["pytorch_model.bin.index.json"]),
        ("llama-7b-4bit.pt", ["pytorch_model.bin.index.json"]),
        ("Model.SafeTensors", ["._Model.SafeTensors"]),
        ("a.Q4_0.GGUF", ["mmproj-a-f16.gguf", "imatrix.gguf", "ggml-model-q4_0.bin"]),
        ("a-imatrix-Q4_0.gguf", []),
        ("a-MTP-Q4_0.gguf", ["mtp-a-Q4_0.gguf", "dflash-a-BF16.gguf"]),
    ],
)
def test_the_right_file_is_chosen(tmp_path, wanted, others):
    write(configure(tmp_path) / wanted, WANTED)
    for name in others:
        write(tmp_path / name, OTHER)
    assert_holds(tmp_path, WANTED)


def test_two_quantisations_need_a_choice(tmp_path):
    named = write(configure(tmp_path) / "a.act-order.safetensors", WANTED)
    write(tmp_path / "b.safetensors", OTHER)
    assert "a.act-order.safetensors, b.safetensors" in refusal(tmp_path)
    assert assert_holds(named, WANTED)["settings"] == {"model_type": "llama"}
    packing = {"bits": 4, "model_file_base_name": "a.act-order"}
    (tmp_path / "quantize_config.json").write_text(json.dumps(packing))
    assert assert_holds(tmp_path, WANTED)["packing"] == packing


def test_several_ggufs_are_listed(tmp_path):
    write_gguf(tmp_path / "a.gguf", WANTED, split_max_tensors=1)
    write(tmp_path / "b.gguf", OTHER)
    assert refusal(tmp_path).endswith("one of them: a-00001-of-00003.gguf, b.gguf")


@pytest.mark.parametrize(
    ("folder", "weights"),
    [
        ("llama-30b", "llama-30b-4bit.pt"),
        ("llama-30b-hf", "llama-30b-4bit.pt"),
        ("LLaMA-30B", "llama-30b-4bit-128g.safetensors"),
        ("llama-30b-4bit-128g", "llama-30b-4bit-128g.pt"),
    ],
)
def test_weights_beside_their_config_folder(tmp_path, monkeypatch, folder, weights):
    write(configure(tmp_path / folder) / "pytorch_model.bin.index.json", OTHER)
    write(tmp_path / weights, WANTED)
    configure(tmp_path / "llama-3")
    write(tmp_path / "llama-3-4bit.pt", OTHER)
    for path in (tmp_path / weights, tmp_path / folder):
        assert assert_holds(path, WANTED)["home"] == str(tmp_path / folder)
    monkeypatch.chdir(tmp_path)
    for path in (weights, folder + "/"):
        assert_holds(path, WANTED)


def test_a_tokenizer_needs_neither_weights_nor_config(tmp_path):
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert describe(tmp_path, "settings")["settings"] is None


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.gguf", b"\n<!DOCTYPE html>\n<html>", "HTML page"),
        ("a.gguf", b"", "is empty"),
        ("a.gguf", bytes(4096), "unfinished download"),
        ("ggml-model-q4_0.bin", b"tjgg\3\0\0\0" + bytes(16), "GGJT"),
        ("model.bin", b"lmgg" + bytes(16), "old GGML"),
        ("pytorch_model.bin", b"Invalid username or password.", "web server's message (Invalid"),
        ("pytorch_model.bin", b"Some other words entirely.", "not a GGUF, safetensors or"),
        ("a.gguf", "GGUF\3\0\0\0".encode("utf-16"), "PowerShell"),
        ("model.onnx", b"\x08\x07" + bytes(16), "another runtime"),
        ("adapter_model.safetensors", b"", "LoRA adapter"),
        ("consolidated.00.pth", b"", "Meta's original layout"),
    ],
)
def test_what_is_not_a_model(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    assert cause in refusal(tmp_path / name)
    assert cause in refusal(tmp_path)


def test_an_adapter_under_another_name(tmp_path):
    arrays = {"q_proj.lora_A.weight": WANTED["t0.weight"]}
    assert "LoRA adapter" in refusal(write(tmp_path / "style.safetensors", arrays))


def test_incomplete_folders(tmp_path):
    assert "holds no weights" in refusal(tmp_path)
    weights = write(tmp_path / "model.safetensors", WANTED)
    assert "has no config.json" in refusal(tmp_path)
    weights.unlink()
    write(configure(tmp_path) / "pytorch_model.bin.index.json", WANTED)
    assert "absent-1-of-2.bin is missing" in refusal(tmp_path)


@pytest.mark.parametrize("name", ["a.gguf", "a.safetensors", "a.pt", "legacy.pt"])
def test_a_file_cut_off_anywhere(tmp_path, name):
    path = write(configure(tmp_path) / name, WANTED)
    if name == "legacy.pt":
        torch_files.save(WANTED, path, legacy=True)
    whole = path.read_bytes()
    for length in [*range(1, 40), *range(40, len(whole), 97), len(whole) - 1]:
        path.write_bytes(whole[:length])
        assert "cut off" in refusal(path), length
