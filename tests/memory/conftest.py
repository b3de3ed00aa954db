"""Models of 15 to 30 MiB: large enough that a small budget streams them, and quick to run."""

import dataclasses
import functools
import json

import pytest
from support import packing, synthetic

SHAPE = synthetic.Shape(4, 512, 1536, 8, 4, 2000, 8192)


def write_gptq(folder):
    shape = dataclasses.replace(SHAPE, layers=8)
    packer = functools.partial(packing.gptq, shuffled=True)
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 128}
    config = packing.llama_config(shape) | {"quantization_config": settings}
    return packing.write_folder(folder, config, packing.llama_tensors(lambda _: packer, shape)[0])


def write_windowed(folder):
    synthetic.write_folder(folder, dataclasses.replace(SHAPE, tied=True), "F16")
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "mistral", "architectures": None, "sliding_window": 70}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Gives the model of one of support.memory.KINDS."""
    writers = {
        "gguf": lambda folder: synthetic.write_gguf(
            folder / "model.gguf", dataclasses.replace(SHAPE, layers=10), "Q4_K_M"
        ),
        "safetensors": lambda folder: synthetic.write_folder(folder, SHAPE),
        "gpt2": packing.write_gpt2,
        "gptq": write_gptq,
        "window": write_windowed,
    }
    return functools.cache(lambda kind: writers[kind](tmp_path_factory.mktemp(kind)))


@pytest.fixture(scope="session")
def model(models):
    return models("gguf")


@pytest.fixture(scope="session")
def large_model(tmp_path_factory):
    """About 300 MiB, all holes."""
    shape = synthetic.Shape(16, 1024, 4096, 16, 8, 32000, 131072)
    path = tmp_path_factory.mktemp("large") / "large.gguf"
    return synthetic.write_gguf(path, shape, "Q8_0", hollow=True)
