"""A header that claims absurd counts is refused in under a second of CPU time and 64 MiB.

Each is tried in a short file, and in one with 4 GiB of zeros, where the file's end does not help.
"""

import json
import resource
import struct

import pytest
from support import synthetic, torch_files
from support.program import SANITIZED, snug
from support.torch_files import Raw

HUGE = 2**63 - 1
ZEROS = 4 << 30
STRING, ARRAY = 8, 9
GGUF, SAFETENSORS, TORCH = "model.gguf", "model.safetensors", "pytorch_model.bin"


def text(string):
    return struct.pack("<Q", len(string)) + string.encode()


def gguf(tensors, pairs, rest=b""):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, pairs) + rest


def array(kind, count, key="a"):
    return text(key) + struct.pack("<IIQ", ARRAY, kind, count)


def vocabulary(count):
    model = text("tokenizer.ggml.model") + struct.pack("<I", STRING) + text("gpt2")
    return gguf(0, 2, model + array(STRING, count, "tokenizer.ggml.tokens"))


def safetensors(shape, end):
    entry = {"a": {"dtype": "F32", "shape": shape, "data_offsets": [0, end]}}
    return text(json.dumps(entry))


def zip64_end(entries, directory_bytes):
    """For a file that has only a local header's signature before it, and is followed by zeros."""
    record = struct.pack("<4s28xQQQ", b"PK\6\6", entries, directory_bytes, 0)
    locator = struct.pack("<4s4xQ4x", b"PK\6\7", 4)
    return b"PK\3\4" + record, locator + b"PK\5\6" + bytes(18)


def pickled(opcodes):
    return torch_files.dumps(Raw(opcodes))


def legacy(count, shape, copies=0):
    kind = torch_files.named("torch", "FloatStorage")
    base = Raw(torch_files.dumps(("storage", kind, "0", "cpu", count, None))[2:-1] + b"Q")
    tensor = torch_files.call("torch._utils", "_rebuild_tensor_v2", base, 0, shape, (1, 1))
    remembered = torch_files.dumps("a" * 1000)[2:-1] + b"q\0" + tensor + b"q\1s"
    root = Raw(b"}" + remembered + (b"(" + b"h\0h\1" * 1000 + b"u") * (copies // 1000))
    items = Raw(torch_files.LEGACY_MAGIC), 1001, {}, root, ["0"]
    return b"".join(map(torch_files.dumps, items)) + struct.pack("<q", count)


def bpe(token_id):
    return json.dumps({"model": {"type": "BPE", "vocab": {"a": token_id}, "merges": [7]}}).encode()


# A file's name, and its start or else its start and its end.
WEIGHTS = {
    "gguf tensors": (GGUF, gguf(HUGE, 0)),
    "gguf tensors at the limit": (GGUF, gguf(2**19, 0)),
    "gguf settings": (GGUF, gguf(0, HUGE)),
    "gguf settings at the limit": (GGUF, gguf(0, 2**16)),
    "gguf key": (GGUF, gguf(0, 1, struct.pack("<Q", HUGE))),
    "gguf string": (GGUF, gguf(0, 1, text("a") + struct.pack("<IQ", STRING, 2**31))),
    "gguf array": (GGUF, gguf(0, 1, array(STRING, HUGE))),
    "gguf strings at the limit": (GGUF, gguf(0, 2, array(STRING, 2**22))),
    "gguf arrays at the limit": (GGUF, gguf(0, 2, array(ARRAY, 2**22))),
    "gguf arrays": (GGUF, gguf(0, 2, array(ARRAY, 2**24))),
    "gguf rank": (GGUF, gguf(1, 0, text("a") + b"\xff" * 4)),
    "gguf shape": (GGUF, gguf(1, 0, text("a") + struct.pack("<IQQIQ", 2, HUGE, HUGE, 0, 0))),
    "safetensors length": (SAFETENSORS, struct.pack("<Q", HUGE) + b"{"),
    "safetensors length at the limit": (SAFETENSORS, struct.pack("<Q", 10**8) + b'{"'),
    "safetensors shape": (SAFETENSORS, safetensors([HUGE, HUGE], 4)),
    "safetensors range": (SAFETENSORS, safetensors([2**60], 2**62)),
    "zip entries": (TORCH, *zip64_end(HUGE, 46)),
    "zip entries at the limit": (TORCH, *zip64_end(2**18, 46)),
    "zip directory": (TORCH, *zip64_end(1, HUGE)),
    "pickle string": (TORCH, pickled(b"X\xff\xff\xff\x7f")),
    "pickle string at the limit": (TORCH, pickled(b"X" + struct.pack("<I", 31 << 20))),
    "pickle long string": (TORCH, pickled(b"\x8d" + struct.pack("<Q", HUGE))),
    "pickle memo": (TORCH, pickled(b"Nr\xff\xff\xff\x7f")),
    "pickle storage": (TORCH, legacy(2**60, (1, 1))),
    "pickle shape": (TORCH, legacy(1, (HUGE, HUGE))),
    "pickle references": (TORCH, legacy(1, (1, 1), copies=500_000)),
}
VOCABULARIES = {
    "gguf tokens": (GGUF, vocabulary(2**24)),
    "gguf tokens at the limit": (GGUF, vocabulary(2_000_000)),
    "tokenizer.json id": ("tokenizer.json", bpe(HUGE)),
    "tokenizer.json id at the limit": ("tokenizer.json", bpe(1_999_999)),
    "sentencepiece piece": ("tokenizer.model", b"\n" + b"\xff" * 8 + b"\x7f"),
}
COUNTS = """num_hidden_layers hidden_size intermediate_size vocab_size num_attention_heads head_dim
num_experts moe_intermediate_size""".split()


def cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def assert_refused_cheaply(*arguments):
    start = cpu_seconds()
    result = snug(*arguments, status=4)
    assert SANITIZED or (cpu_seconds() - start < 1 and result.peak_bytes < 64 << 20)
    return result.stderr


def write(folder, zeros, name, start, end=b""):
    (folder / "config.json").write_text('{"model_type": "llama"}')
    with open(folder / name, "wb") as out:
        out.write(start)
        out.seek(zeros, 1)
        out.write(end)
        out.truncate()
    return name


@pytest.mark.parametrize("case", WEIGHTS)
def test_weights(tmp_path, case):
    for zeros in (64, ZEROS):
        name = write(tmp_path, zeros, *WEIGHTS[case])
        assert name in assert_refused_cheaply("plan", tmp_path)


@pytest.mark.parametrize("case", VOCABULARIES)
def test_vocabularies(tmp_path, case):
    for zeros in (0, 39 << 20, 100 << 20, ZEROS):
        name = write(tmp_path, zeros, *VOCABULARIES[case])
        path = tmp_path / name
        assert name in assert_refused_cheaply("tokenize", path, "-p", "a")


@pytest.mark.parametrize("key", COUNTS)
def test_configs(tmp_path, key):
    experts = 2 * (key in ("num_experts", "moe_intermediate_size"))
    shape = synthetic.Shape(1, 64, 32, vocabulary=32, experts=experts, experts_used=1)
    synthetic.write_folder(tmp_path, shape)
    for count in (1024, 2**16, 2**24, 2**31 - 1, HUGE):
        (tmp_path / "config.json").write_text(json.dumps(synthetic.config(shape) | {key: count}))
        assert_refused_cheaply("plan", tmp_path)
