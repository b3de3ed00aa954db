import struct

import gguf
import numpy as np
import pytest
from support import nvfp4, synthetic
from support.checkpoints import (
    assert_holds,
    describe,
    mutate,
    random_arrays,
    refusal,
    write_gguf,
)
from support.program import logits, snug

ARRAYS = random_arrays()


def text(string):
    return struct.pack("<Q", len(string)) + string.encode()


def entry(name, shape=(32,), kind=0, offset=0):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


def raw(pairs=(), tensors=(), version=3, counts=None):
    counts = counts or (len(tensors), len(pairs))
    return b"GGUF" + struct.pack("<IQQ", version, *counts) + b"".join([*pairs, *tensors])


def test_every_kind_of_setting(tmp_path):
    words = [f"word {i}" for i in range(30000)]
    numbers = {"uint8": 255, "int8": -3, "uint16": 65535, "int16": -300, "uint32": 2**32 - 1}
    numbers |= {"int32": -70000, "uint64": 2**62, "int64": -(2**62), "float32": 0.5}
    numbers |= {"float64": 0.1, "bool": True, "string": "héllo"}
    arrays = {"words": words, "long": list(range(-5, 5000)), "nested": [[1, 2], [3]]}

    def prepare(writer):
        for kind, number in numbers.items():
            getattr(writer, f"add_{kind}")(kind, number)
        for key, items in arrays.items():
            writer.add_array(key, items)

    found = assert_holds(write_gguf(tmp_path / "m.gguf", ARRAYS, prepare), ARRAYS)
    assert found["settings"] == {"general.architecture": "llama", **numbers, **arrays}


@pytest.mark.parametrize("alignment", [8, 4096])
def test_alignment(tmp_path, alignment):
    path = write_gguf(tmp_path / "m.gguf", ARRAYS, lambda w: w.add_custom_alignment(alignment))
    assert_holds(path, ARRAYS)


def test_version_2_without_an_extension(tmp_path):
    data = write_gguf(tmp_path / "m.gguf", ARRAYS).read_bytes()
    (tmp_path / "sha256-0123").write_bytes(data[:4] + b"\2" + data[5:])
    assert_holds(tmp_path / "sha256-0123", ARRAYS)


def test_a_vocabulary_alone_only_tokenizes(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", {})
    assert describe(path, "settings")["settings"] == {"general.architecture": "llama"}
    assert "only tokenize" in refusal(path)


def test_a_remote_header_takes_few_requests(tmp_path):
    words = [f"word number {i}" for i in range(128000)]
    path = write_gguf(tmp_path / "m.gguf", ARRAYS, lambda w: w.add_array("words", words))
    assert describe(path, "remote")["reads"] <= 6


@pytest.fixture
def parts(tmp_path):
    write_gguf(tmp_path / "m.gguf", ARRAYS, split_max_tensors=1, small_first_shard=True)
    return sorted(tmp_path.iterdir())


def test_any_part_opens_the_set(parts):
    for path in [*parts, parts[0].parent]:
        assert assert_holds(path, ARRAYS)["settings"]["general.architecture"] == "llama"
    assert describe(parts[2], "settings")["settings"]["general.architecture"] == "llama"


def test_a_missing_part_is_named(parts):
    parts[2].unlink()
    assert f"{parts[2].name} is missing" in refusal(parts[0])


def test_a_part_under_the_wrong_name(parts):
    parts[2].write_bytes(parts[1].read_bytes())
    assert "is not part 3 of 4" in refusal(parts[0])
    assert "one of 4 parts" in refusal(parts[0].rename(parts[0].with_name("renamed.gguf")))


TYPE_ARRAY = struct.pack("<I", 9)
DAMAGE = {
    "absurd tensor count": (raw(counts=(2**60, 0)), "claims 1152921504606846976 tensors"),
    "absurd setting count": (raw(counts=(0, 2**40)), "settings, and the limit"),
    "absurd array": (raw([text("a") + TYPE_ARRAY + struct.pack("<IQ", 8, 2**50)]), "items"),
    "absurd string": (raw([text("a") + struct.pack("<IQ", 8, 2**64 - 1)]), "cut off"),
    "deep arrays": (raw([text("a") + TYPE_ARRAY + struct.pack("<IQ", 9, 1) * 99]), "nested"),
    "unknown setting type": (raw([text("a") + struct.pack("<I", 77)]), "unknown type 77"),
    "duplicate setting": (raw([text("a") + struct.pack("<IB", 0, 1)] * 2), "duplicate"),
    "odd alignment": (raw([text("general.alignment") + struct.pack("<II", 4, 0)]), "power of two"),
    "version 1": (raw(version=1), "version 1"),
    "version 4": (raw(version=4), "version 4"),
    "duplicate": (raw(tensors=[entry("a"), entry("a", offset=128)]), "duplicate of tensor a"),
    "overlap": (raw(tensors=[entry("a"), entry("b", offset=64)]), "tensors a and b overlap"),
    "outside": (raw(tensors=[entry("a", offset=2**64 - 32)]), "tensor a needs"),
    "overflow": (raw(tensors=[entry("a", (2**40, 2**40))]), "tensor a needs"),
    "unaligned": (raw(tensors=[entry("a", offset=4)]), "not aligned"),
    "half a block": (raw(tensors=[entry("a", (48, 2), kind=8)]), "not whole Q8_0 blocks"),
    "five dimensions": (raw(tensors=[entry("a", (1,) * 5)]), "5 dimensions"),
    "foreign type": (raw(tensors=[entry("a", kind=42)]), "tensor a has type Q2_0"),
    "type of a fork": (raw(tensors=[entry("a", kind=139)]), "tensor a has type IQ4_K"),
    "type of safetensors": (raw(tensors=[entry("a", kind=64)]), "type unknown (id 64)"),
}


@pytest.mark.parametrize("case", DAMAGE)
def test_damage_is_named(tmp_path, case):
    header, cause = DAMAGE[case]
    with open(tmp_path / "m.gguf", "wb") as out:
        out.write(header)
        out.truncate(2**33)
    assert cause in refusal(tmp_path / "m.gguf")


def test_big_endian(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", ARRAYS, endianess=gguf.GGUFEndian.BIG)
    assert "big-endian" in refusal(path)


def test_adapter(tmp_path):
    assert "LoRA" in refusal(
        write_gguf(tmp_path / "m.gguf", ARRAYS, lambda w: w.add_type("adapter"))
    )


def test_mutated_headers(tmp_path):
    def prepare(writer):
        writer.add_array("words", ["a", "bc"])
        writer.add_array("nested", [[1.0], [2.0]])

    arrays = {f"t{i}": np.zeros((1, 8), "f4") for i in range(4)}
    assert mutate(write_gguf(tmp_path / "m.gguf", arrays, prepare), seed=1, rounds=5000) > 1000


@pytest.mark.parametrize(
    "shape",
    [
        synthetic.TINY,
        synthetic.Shape(ffn=256, experts=4, experts_used=2),
        synthetic.Shape(layers=4, delta_heads=2),
    ],
    ids=["dense", "experts", "hybrid"],
)
def test_nvfp4_scales_of_whole_matrices_equal_scales_in_the_blocks(tmp_path, shape):
    plain, scaled = (nvfp4.write(tmp_path / f"{kind}.gguf", shape, kind) for kind in (False, True))
    assert logits(scaled, [3, 4, 5], n=3)[0].tobytes() == logits(plain, [3, 4, 5], n=3)[0].tobytes()
    refused = snug("convert", scaled, tmp_path / "out.gguf", status=4).stderr
    assert "scales for whole matrices cannot be converted" in refused


@pytest.mark.parametrize(("name", "count"), [("token_embd.scale", 1), ("blk.0.ffn_up.scale", 2)])
def test_a_scale_that_cannot_be_applied_is_refused(tmp_path, name, count):
    model = synthetic.write_gguf(tmp_path / "model.gguf", mix="NVFP4", extras=[(name, count)])
    assert name in snug("plan", model, status=4).stderr
