"""Opens checkpoints through the probe, and writes small ones."""

import json
import subprocess

import gguf
import numpy as np
from safetensors.numpy import save_file

from support.program import probe

TRANSPOSED = 1


def _run(*arguments, status=0):
    command = [str(part) for part in (probe("checkpoint_probe"), *arguments)]
    done = subprocess.run(command, capture_output=True, timeout=120, check=False)
    assert done.returncode == status, f"status {done.returncode}: {done.stderr.decode()}"
    return done


def describe(path, mode="list"):
    return json.loads(_run(mode, path).stdout)


def refusal(path):
    """The message of a checkpoint that must be refused, within 64 MiB and without a leak."""
    return _run("list", path, status=4).stderr.decode()


def rows(path, module, shape, flags=0, step=64):
    """A weight's bytes as the kernels would see them. A shape of (0, n) binds a vector."""
    return _run("rows", path, module, *shape, flags, step).stdout


def bind_refusal(path, module, shape, flags=0):
    return _run("rows", path, module, *shape, flags, 64, status=4).stderr.decode()


def mutate(path, seed, rounds):
    """Opens copies with a few bytes changed, and returns how many were refused."""
    return json.loads(_run("mutate", path, seed, rounds).stdout)["refused"]


def stored_bytes(entry):
    with open(entry["file"], "rb") as source:
        source.seek(entry["offset"])
        return source.read(entry["bytes"])


def assert_holds(path, arrays):
    """Checks that the checkpoint has exactly these dense arrays, and returns its description."""
    found = describe(path)
    assert found["tensors"].keys() == arrays.keys()
    for name, array in arrays.items():
        assert found["tensors"][name]["shape"] == list(array.shape)
        assert stored_bytes(found["tensors"][name]) == array.tobytes()
    return found


def random_arrays(count=3, seed=0):
    rng = np.random.default_rng(seed)
    return {f"t{i}.weight": rng.standard_normal((4, 32)).astype("f4") for i in range(count)}


def configure(folder, **settings):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **settings}))
    return folder


def write_gguf(path, arrays, prepare=None, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    if prepare:
        prepare(writer)
    for name, array in arrays.items():
        writer.add_tensor(name, array)
    finish_gguf(writer)
    return path


def finish_gguf(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_shards(folder, arrays, stem="model", extension="safetensors", save=save_file):
    """Puts each array in a shard of its own, and returns the path of their index."""
    places = {}
    for number, (name, array) in enumerate(arrays.items(), 1):
        places[name] = f"{stem}-{number:05}-of-{len(arrays):05}.{extension}"
        save({name: array}, folder / places[name])
    index = folder / f"{stem}.{extension}.index.json"
    index.write_text(json.dumps({"metadata": {"total_size": 1}, "weight_map": places}))
    return index
