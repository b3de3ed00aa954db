import gc
import os
import signal
from pathlib import Path

import pytest
from support.program import BUILD, ROOT, SANITIZED

pytest_plugins = ["support.hub_user", "support.shim"]

# Only the tests of devices use the device module, whether or not it has been built.
os.environ["SNUG_GGML"] = ""

# KV caches spill into the build folder. Only downloaded models stay in the user's cache folder.
USERS_CACHES = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
os.environ.setdefault("HF_HOME", str(USERS_CACHES / "huggingface"))
os.environ["XDG_CACHE_HOME"] = str(BUILD / "caches")

# Idle threads of PyTorch and llama.cpp would spin on a core that another test could use.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

# A shell's background job ignores Ctrl-C, and the programs under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


# Their cases repeat much arithmetic over many models, which the sanitizers make slow.
THINNED_WHEN_SANITIZED = {
    "test_answers",
    "test_experts",
    "test_jobs",
    "test_packed_models",
    "test_packed_weights",
    "test_sparse_memory",
    "test_sparsify",
    "test_speculation",
}
THINNING = 4


def pytest_collection_modifyitems(items):
    """Each such test keeps a quarter of its cases, and the next test another quarter."""
    if not SANITIZED or "SNUG_SLOW_TESTS" in os.environ:
        return
    cases_by_test = {}
    for item in items:
        if item.path.stem in THINNED_WHEN_SANITIZED:
            cases_by_test.setdefault((item.path, item.originalname), []).append(item)
    for number, cases in enumerate(cases_by_test.values()):
        kept = cases[number % min(THINNING, len(cases)) :: THINNING]
        for item in set(cases) - set(kept):
            item.add_marker(pytest.mark.skip(reason="under a sanitizer, set SNUG_SLOW_TESTS=1"))


def pytest_collection_finish():
    """The collector need not walk the imported libraries again and again."""
    gc.freeze()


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
