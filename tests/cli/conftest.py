import pytest
from support import synthetic


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return synthetic.write_gguf(tmp_path_factory.mktemp("cli") / "tiny.gguf", mix="Q8_0")


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A checkpoint without a tokenizer."""
    return synthetic.write_folder(tmp_path_factory.mktemp("cli") / "folder")


@pytest.fixture(scope="session")
def large_model(tmp_path_factory):
    """Too large for a small budget, and all holes, so it is for planning only."""
    path = tmp_path_factory.mktemp("cli") / "large.gguf"
    shape = synthetic.Shape(16, 2048, 8192, 32, 8, 512, 131072)
    return synthetic.write_gguf(path, shape, "Q8_0", hollow=True)
