import json
import struct

import numpy as np
import pytest
from safetensors.numpy import save_file
from support.checkpoints import (
    TRANSPOSED,
    assert_holds,
    bind_refusal,
    configure,
    mutate,
    random_arrays,
    refusal,
    rows,
    write_shards,
)

ARRAYS = random_arrays()


@pytest.fixture
def folder(tmp_path):
    return configure(tmp_path)


def test_types_and_shapes(folder):
    kinds = ["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "bool"]
    arrays = {kind: np.arange(6).reshape(2, 3).astype(kind) for kind in kinds}
    arrays |= {"scalar": np.array(3, "f4"), "empty": np.zeros((0, 4), "f4")}
    save_file(arrays, folder / "model.safetensors", metadata={"format": "pt"})
    assert assert_holds(folder, arrays)["tensors"]["f2"]["type"] == "F16"


def test_hundreds_of_shards_from_any_of_their_files(folder):
    arrays = random_arrays(300)
    index = write_shards(folder, arrays)
    shard = folder / "model-00007-of-00300.safetensors"
    for path in (folder, index, shard, folder / "config.json"):
        assert assert_holds(path, arrays)["files"] == 300
    index.unlink()
    assert_holds(folder, arrays)


def test_an_index_saved_on_windows(folder):
    index = write_shards(folder, ARRAYS)
    index.write_text(index.read_text().replace(", ", ",\r\n"), encoding="utf-16")
    assert_holds(folder, ARRAYS)


@pytest.mark.parametrize("keep_index", [True, False])
@pytest.mark.parametrize("number", [1, 3])
def test_a_missing_shard_is_named(folder, number, keep_index):
    index = write_shards(folder, ARRAYS)
    name = f"model-0000{number}-of-00003.safetensors"
    (folder / name).unlink()
    if not keep_index:
        index.unlink()
    assert f"{name} is missing" in refusal(folder)


@pytest.mark.parametrize(
    ("place", "cause"),
    [
        ("../outside.safetensors", "outside its folder"),
        ("a/../../outside.safetensors", "outside its folder"),
        ("/outside.safetensors", "outside its folder"),
        ("model-00002-of-00003.safetensors", "puts tensor extra in model-00002"),
        (7, "must map tensors to file names"),
    ],
)
def test_a_wrong_index(folder, place, cause):
    index = write_shards(folder, ARRAYS)
    content = json.loads(index.read_text())
    content["weight_map"]["extra"] = place
    index.write_text(json.dumps(content))
    assert cause in refusal(folder)


def test_a_tensor_in_two_shards(folder):
    write_shards(folder, ARRAYS)
    save_file(ARRAYS, folder / "model-00001-of-00003.safetensors")
    assert "t1.weight" in refusal(folder)
    assert "duplicate" in refusal(folder)


def member(name, shape="[2]", offsets="[0,8]", dtype="F32"):
    return f'"{name}":{{"dtype":"{dtype}","shape":{shape},"data_offsets":{offsets}}}'


DAMAGE = {
    "overlap": ([member("a"), member("b", offsets="[4,12]")], "tensors a and b overlap"),
    "duplicate": ([member("a"), member("a", offsets="[8,16]")], "duplicate of tensor a"),
    "outside": ([member("a", offsets="[800,808]")], "tensor a needs"),
    "wrong size": ([member("a", shape="[3]")], "does not match its 8 bytes"),
    "overflow": ([member("a", shape=f"[{2**62},4]", offsets="[0,0]")], "does not match"),
    "negative": ([member("a", shape="[-2]")], "tensor a needs a dtype"),
    "backwards": ([member("a", offsets="[8,0]")], "ascending"),
    "foreign type": ([member("a", dtype="F4")], "tensor a has type F4"),
    "endless shape": ([member("a", shape="[" + "1," * 4_000_000 + "2]")], "limit"),
    "bad JSON": ([member("a"), ""], "not valid JSON"),
    "no tensors": ([], "holds no weights"),
}


@pytest.mark.parametrize("case", DAMAGE)
def test_damage_is_named(folder, case):
    members, cause = DAMAGE[case]
    header = ("{" + ",".join(members) + "}").encode()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + bytes(64))
    assert cause in refusal(folder)


def test_an_absurd_header_length(folder):
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", 2**63) + b"{}")
    assert "its header claims" in refusal(folder)


@pytest.mark.parametrize("kind", ["f2", "f4"])
@pytest.mark.parametrize("shape", [(70, 100), (128, 64), (1, 40), (40, 1)])
def test_rows_plain_and_transposed(folder, kind, shape):
    array = np.random.default_rng(0).standard_normal(shape).astype(kind)
    save_file({"a.weight": array}, folder / "model.safetensors")
    assert rows(folder, "a", shape) == array.tobytes()
    assert rows(folder, "a", shape[::-1], TRANSPOSED) == array.T.tobytes()


def test_binding_names_the_tensor(folder):
    arrays = {"a.weight": np.zeros((4, 8), "f4"), "b.weight": np.zeros((4, 8), "i8")}
    save_file(arrays, folder / "model.safetensors")
    assert "has shape [4, 8], but the settings call for [8, 4]" in bind_refusal(folder, "a", (8, 4))
    assert "call for [32]" in bind_refusal(folder, "a.weight", (0, 32))
    assert "has type I64" in bind_refusal(folder, "b", (4, 8))
    assert "tensor c.weight is missing" in bind_refusal(folder, "c", (4, 8))


def test_mutated_headers(folder):
    write_shards(folder, {f"t{i}": np.zeros((1, 2), "f4") for i in range(2)})
    assert mutate(folder, seed=1, rounds=2000) > 500
