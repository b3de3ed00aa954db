import pytest
from support import synthetic


@pytest.fixture(autouse=True)
def with_module(monkeypatch):
    """Snug finds the module beside itself. ggml's idle threads are kept from spinning."""
    monkeypatch.delenv("SNUG_GGML")
    monkeypatch.setenv("OMP_WAIT_POLICY", "passive")


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("devices") / "model.gguf"
    return synthetic.write_gguf(path, synthetic.Shape(layers=6), "F16")


@pytest.fixture
def variables(monkeypatch):
    def set_all(chosen):
        for name, text in chosen.items():
            monkeypatch.setenv(name, text)

    return set_all
