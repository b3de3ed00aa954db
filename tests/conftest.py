import os
from pathlib import Path

import pytest
from support.program import ROOT

pytest_plugins = ["support.hub_user"]

# Only the tests of devices use the device module, whether or not it has been built.
os.environ["SNUG_GGML"] = ""


@pytest.fixture(scope="session")
def shared_data():
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the outside test data in ../shared/data is absent")
    return folder


@pytest.fixture(scope="session")
def llama_cpp():
    folder = os.environ.get("LLAMA_CPP_BIN")
    if not folder:
        pytest.skip("LLAMA_CPP_BIN does not name a folder of llama.cpp's programs")
    return lambda name: Path(folder) / name


@pytest.fixture(scope="session")
def real_model():
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

    def download(name):
        try:
            folder = snapshot_download(
                name, allow_patterns=["*.json", "*.safetensors", "*.txt"], ignore_patterns=["*/*"]
            )
        except (HfHubHTTPError, LocalEntryNotFoundError) as refusal:
            pytest.skip(f"{name} cannot be downloaded: {refusal}")
        return Path(folder)

    return download
