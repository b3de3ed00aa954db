import zipfile

import numpy as np
import pytest
from support import torch_files
from support.checkpoints import (
    TRANSPOSED,
    assert_holds,
    configure,
    describe,
    mutate,
    random_arrays,
    refusal,
    rows,
    write_shards,
)
from support.torch_files import Raw, call, view, write_zip

ARRAYS = random_arrays()
STORAGE = np.arange(20000, dtype="f4")


@pytest.fixture
def path(tmp_path):
    return configure(tmp_path) / "pytorch_model.bin"


@pytest.mark.parametrize("legacy", [False, True])
def test_both_forms(path, legacy):
    assert_holds(torch_files.save(ARRAYS, path, legacy), ARRAYS)


def test_zip64(path, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 100)
    assert b"PK\6\6" in torch_files.save(ARRAYS, path).read_bytes()
    assert_holds(path, ARRAYS)


def test_shards_reuse_storage_keys(path):
    write_shards(path.parent, ARRAYS, "pytorch_model", "bin", torch_files.save)
    assert_holds(path.parent, ARRAYS)


@pytest.mark.parametrize("legacy", [False, True])
def test_a_remote_file_takes_few_requests(path, legacy):
    found = describe(torch_files.save(random_arrays(200), path, legacy), "remote")
    assert len(found["tensors"]) == 200
    assert found["reads"] < 12


@pytest.mark.parametrize(
    "strides", [(40, 1), (50, 1), (1, 70), (1, 99), (200, 3), (2, 300), (3, 5), (0, 1), (1, 0)]
)
def test_views(path, strides):
    write_zip(path, {"a.weight": view("0", STORAGE, 7, (70, 40), strides)}, {"0": STORAGE})
    seen = np.lib.stride_tricks.as_strided(STORAGE[7:], (70, 40), [4 * step for step in strides])
    assert rows(path, "a", (70, 40)) == seen.tobytes()
    assert rows(path, "a", (70, 40), step=1) == seen.tobytes()
    assert rows(path, "a", (40, 70), TRANSPOSED) == seen.T.tobytes()


def test_a_strided_vector(path):
    write_zip(path, {"a": view("0", STORAGE, 1, (40,), (3,))}, {"0": STORAGE})
    assert rows(path, "a", (0, 40)) == STORAGE[1:121:3].tobytes()


def test_nested_and_shared(path):
    shared = view("0", STORAGE, 0, (20000,), (1,))
    root = {"epoch": 3, "model": {"state_dict": {"a": shared, "b": shared, 5: None}}}
    assert_holds(write_zip(path, root, {"0": STORAGE}), {"a": STORAGE, "b": STORAGE})


def test_a_foreign_global_is_named_and_not_run(path):
    witness = path.parent / "witness"
    root = {"a": call("os", "mkdir", str(witness))}
    assert "global os.mkdir" in refusal(write_zip(path, root, {}))
    assert "global os.mkdir" in refusal(torch_files.write_legacy(path, root, {}))
    path.write_bytes(torch_files.dumps(root))
    assert "global os.mkdir" in refusal(path)
    assert not witness.exists()


DAMAGE = {
    "past the storage": ({"a": view("0", STORAGE, 1, (20000,), (1,))}, "outside its storage"),
    "overflow": ({"a": view("0", STORAGE, 0, (2**40, 2**40), (2**40, 1))}, "outside its storage"),
    "negative stride": ({"a": view("0", STORAGE, 9, (2,), (-1,))}, "not a plain view"),
    "absent storage": ({"a": view("1", STORAGE, 0, (2,), (1,))}, "storage 1 is missing"),
    "short storage": ({"a": view("0", STORAGE[:9], 0, (2,), (1,))}, "wrong size"),
    "bare tensor": (view("0", STORAGE, 0, (2,), (1,)), "no state dict"),
    "dict in itself": (Raw(b"}q\0X\5\0\0\0modelh\0s"), "holds no weights"),
    "deep marks": (Raw(b"(" * 100000), "nests too deeply"),
    "deep stack": (Raw(b"N" * 100000), "overflows its stack"),
    "deep tuples": (Raw(b"N" + b"\x85" * 4_000_000), "limit"),
    "absurd memo": (Raw(b"Nr\xff\xff\xff\xff"), "too many objects"),
    "absurd string": (Raw(b"X\xff\xff\xff\xff"), "inside a string"),
    "empty stack": (Raw(b"R"), "empty stack"),
    "extension code": (Raw(b"\x82\1"), "opcode 0x82"),
}


@pytest.mark.parametrize("case", DAMAGE)
def test_damage_is_named(path, case):
    root, cause = DAMAGE[case]
    assert cause in refusal(write_zip(path, root, {"0": STORAGE}))


def test_archives_that_cannot_be_read_in_place(path):
    assert "zip -0" in refusal(torch_files.save(ARRAYS, path, compression=zipfile.ZIP_DEFLATED))
    assert "big-endian" in refusal(torch_files.save(ARRAYS, path, byte_order="big"))
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("model/config.json", "{}")
    assert "unzip it" in refusal(path)


@pytest.mark.parametrize("legacy", [False, True])
def test_mutated_headers(path, legacy):
    torch_files.save({f"t{i}": np.zeros((1, 2), "f4") for i in range(3)}, path, legacy)
    assert mutate(path, seed=1, rounds=3000) > 500
