"""Every architecture and setting through ggml's CPU back end, against Snug's own."""

import pytest
from support import tiny_gguf
from support.baichuan import VOCABULARY_2, Baichuan
from support.devices import MODULE, ON_GGML, assert_like_cpu, needs_module, shim
from support.program import snug
from support.tiny_models import CASES, PROMPT, build, save, weights_of

pytestmark = needs_module

# ggml sums attention in f16, and takes GPT-2's activation from a table of f16.
TOLERANCE = 0.005


@pytest.fixture(autouse=True)
def with_module(monkeypatch):
    monkeypatch.setenv("SNUG_GGML", str(MODULE))


def assert_runs_on_ggml(path, *flags):
    assert snug("plan", path, *ON_GGML, "--json").json()["device_note"] is None
    assert_like_cpu(path, ON_GGML, *flags, tolerance=TOLERANCE, prompt=PROMPT, steps=4)


@pytest.mark.parametrize("name", CASES)
def test_checkpoint_on_a_device(name, tmp_path):
    model = build(CASES[name].config)
    assert_runs_on_ggml(save(tmp_path, CASES[name].config, weights_of(model)), "-b", 16)
    if CASES[name].gguf:
        assert_runs_on_ggml(tiny_gguf.write(tmp_path / "tiny.gguf", model), "-b", 32)


@pytest.mark.parametrize("name", ["bloom", "falcon-rw", "opt-350m", "qwen3-layer-types"])
def test_split_between_the_cpu_and_two_cards_without_flash_attention(name, tmp_path, monkeypatch):
    save(tmp_path, CASES[name].config, weights_of(build(CASES[name].config)))
    for variable, text in shim(fault="no flash").items():
        monkeypatch.setenv(variable, text)
    split = ["--device", "Card0,Card1", "-ngl", 2, "-ts", "1,1"]
    assert_like_cpu(tmp_path, split, "-b", 16, tolerance=TOLERANCE, prompt=PROMPT)


@pytest.mark.parametrize("alibi", [False, True])
def test_baichuan_on_a_device(alibi, tmp_path):
    """Baichuan 2 scales its logits by the lengths of the output matrix's rows."""
    model = Baichuan(alibi, layers=2, vocabulary=VOCABULARY_2)
    assert_runs_on_ggml(save(tmp_path, model.config, model.weights), "-b", 16)
