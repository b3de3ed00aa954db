"""Every architecture and setting through ggml's CPU back end, against Snug's own."""

import pytest
from support import tiny_family_cases, tiny_gguf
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


FAMILIES = tiny_family_cases.CASES
DELTA = {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_num_value_heads": 8}
# These cases have ops or attributes that `tiny_families` lacks, at sizes that devices accept.
FAMILY_CHANGES = {
    "mixtral": {},
    "qwen3-moe-raw-shares": {},
    "qwen3-moe-dense-layer": {},
    "granitemoe": {},
    "qwen3.5-ends-recurrent": DELTA | {"linear_conv_kernel_dim": 3},
    "qwen3.5-moe": DELTA,
    "gemma2-caps": {},
    "gemma2": {"head_dim": 128, "attn_logit_softcapping": 1.0},
    "gemma4-rope": {},
    "gemma4-e2b": {},
    "gemma4-moe": tiny_family_cases.LAYER_INPUTS,
    "gpt-oss": {},
}


@pytest.mark.parametrize("name", FAMILY_CHANGES)
def test_newer_families_on_a_device(name, tmp_path, monkeypatch):
    config = FAMILIES[name].config | FAMILY_CHANGES[name]
    assert_runs_on_ggml(save(tmp_path, config, weights_of(build(config))), "-b", 16)
    if "expert" in str(config):
        for variable, text in shim(lacks="MUL_MAT_ID").items():
            monkeypatch.setenv(variable, text)
        cards = ["--device", "Card0,Card1"]
        assert_like_cpu(tmp_path, cards, "-b", 16, tolerance=TOLERANCE, prompt=PROMPT)


def test_a_delta_net_of_another_size_stays_on_the_cpu(tmp_path):
    config = FAMILIES["qwen3.5-uneven"].config
    save(tmp_path, config, weights_of(build(config)))
    assert "2 layers stay" in snug("plan", tmp_path, *ON_GGML, "--json").json()["device_note"]
    assert_like_cpu(tmp_path, ON_GGML, "-b", 16, tolerance=TOLERANCE, prompt=PROMPT)
