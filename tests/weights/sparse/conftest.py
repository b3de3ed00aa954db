import dataclasses
import functools

import pytest
from support import powerinfer

# High enough that the mask takes out neurons that do fire.
THRESHOLD = 0.5


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    @functools.cache
    def write(shape="llama", kind="F16"):
        path = tmp_path_factory.mktemp("sparse") / "tiny.powerinfer.gguf"
        return powerinfer.write(path, shape, kind, statistics=True, threshold=THRESHOLD)

    return write


@pytest.fixture(scope="session")
def wide(tmp_path_factory):
    """20 to 30 MiB, mostly neurons, and more of them in a layer than one wave takes."""

    @functools.cache
    def write(name="llama", kind="Q4_0", layers=4):
        shape = dataclasses.replace(powerinfer.SHAPES[name], layers=layers, width=512, ffn=6000)
        path = tmp_path_factory.mktemp("sparse") / "wide.powerinfer.gguf"
        return powerinfer.write(path, shape, kind, statistics=True)

    return write
