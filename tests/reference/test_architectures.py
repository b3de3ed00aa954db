"""Every architecture and setting against transformers, and its GGUF against llama.cpp too."""

import pytest
import torch
from support import tiny_gguf, tiny_models
from support.agreement import TOLERANCE, assert_follows, assert_llama_cpp_agrees
from support.baichuan import VOCABULARY_2, Baichuan
from support.program import snug
from support.tiny_models import CASES, PROMPT, build, distance, forward, save, weights_of

IN_GGUF = [name for name, case in CASES.items() if case.gguf]

torch.set_num_threads(1)


@pytest.mark.parametrize("name", CASES)
def test_checkpoint_matches_transformers(name, tmp_path):
    model = build(CASES[name].config)
    save(tmp_path, CASES[name].config, weights_of(model))
    assert_follows(tmp_path, forward(model))
    assert_follows(tmp_path, forward(model), "-b", 8, steps=2)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.setting])
def test_setting_moves_the_logits(name):
    """A setting that changed nothing would let its case pass even if Snug ignored the setting."""
    with_it, without = forward(build(CASES[name].config)), forward(build(CASES[name].base))
    assert distance(without(PROMPT), with_it(PROMPT)) > 4 * TOLERANCE


@pytest.mark.parametrize("name", IN_GGUF)
def test_gguf_matches_transformers(name, tmp_path):
    model = build(CASES[name].config)
    assert_follows(tiny_gguf.write(tmp_path / "tiny.gguf", model), forward(model), "-b", 16)


@pytest.mark.parametrize("name", [name for name in IN_GGUF if CASES[name].llama_cpp])
def test_gguf_matches_llama_cpp(name, tmp_path, llama_cpp):
    model = build(CASES[name].config)
    path = tiny_gguf.write(tmp_path / "tiny.gguf", model)
    assert_llama_cpp_agrees(llama_cpp, path, forward(model))


@pytest.mark.parametrize("window", [1, 64, 70])
def test_window_holds_over_many_cache_pages(window, tmp_path):
    config = tiny_models.MISTRAL | {"sliding_window": window, "max_position_embeddings": 512}
    model = build(config)
    save(tmp_path, config, weights_of(model))
    assert_follows(tmp_path, forward(model), "-b", 48, prompt=PROMPT * 11, steps=3)


@pytest.mark.parametrize(
    ("name", "prefix"), [("gpt2", "transformer."), ("bloom", "transformer."), ("opt", "model.")]
)
def test_bare_model_with_its_buffers(name, prefix, tmp_path):
    model = build(CASES[name].config)
    weights = {key.removeprefix(prefix): w for key, w in weights_of(model).items()}
    buffers = {
        "gpt2": {"h.0.attn.bias": torch.ones(1, 1, 8, 8), "h.0.attn.masked_bias": torch.ones(())},
        "opt": {"decoder.version": torch.ones(1)},
    }
    save(tmp_path, CASES[name].config, weights | buffers.get(name, {}))
    assert_follows(tmp_path, forward(model))


OLD_FALCON = {"vocab_size": tiny_models.VOCABULARY, "hidden_size": 96, "n_layer": 3, "n_head": 6}
OLD_CONFIGS = {
    "llama-mha": {
        **tiny_models.SIZES,
        "architectures": ["LLaMAForCausalLM"],
        "num_attention_heads": 6,
        "intermediate_size": 160,
        "max_sequence_length": 2048,
        "pad_token_id": -1,
    },
    "falcon-7b": {**OLD_FALCON, "model_type": "RefinedWebModel", "multi_query": True},
    "falcon-40b": {**OLD_FALCON, "model_type": "RefinedWeb", "n_head_kv": 2, "parallel_attn": True},
}


@pytest.mark.parametrize("name", OLD_CONFIGS)
def test_old_spellings(name, tmp_path):
    model = build(CASES[name].config)
    assert_follows(save(tmp_path, OLD_CONFIGS[name], weights_of(model)), forward(model))


@pytest.mark.parametrize("name", CASES)
def test_as_transformers_saves_it(name, tmp_path):
    model = build(CASES[name].config)
    model.save_pretrained(tmp_path)
    assert_follows(tmp_path, forward(model), steps=2)


def test_a_stored_head_wins_over_tying(tmp_path):
    model = build(CASES["llama"].config)
    save(tmp_path, CASES["llama-tied"].config, weights_of(model))
    assert_follows(tmp_path, forward(model))


def test_tied_table_stored_under_the_heads_name(tmp_path):
    model = build(CASES["llama-tied"].config)
    weights = weights_of(model)
    weights["lm_head.weight"] = weights.pop("model.embed_tokens.weight")
    assert_follows(save(tmp_path, CASES["llama-tied"].config, weights), forward(model))


def test_head_that_shares_storage_is_held_once(tmp_path):
    model = build(CASES["llama-tied"].config)
    once = save(tmp_path / "once", CASES["llama-tied"].config, weights_of(model))
    twice = save(tmp_path / "twice", CASES["llama-tied"].config, {})
    (twice / "model.safetensors").unlink()
    torch.save(model.state_dict(), twice / "pytorch_model.bin")
    assert_follows(twice, forward(model))
    counts = [snug("inspect", path, "--json").json()["parameters"] for path in (once, twice)]
    assert counts[0] == counts[1]


BAICHUANS = {
    "7b": {"alibi": False, "layers": 32},
    "13b": {"alibi": True, "layers": 40},
    "7b-shallow": {"alibi": False, "layers": 2},
    "13b-shallow": {"alibi": True, "layers": 2, "heads": 40, "width": 320},
    "2-7b": {"alibi": False, "layers": 2, "vocabulary": VOCABULARY_2},
    "2-13b": {"alibi": True, "layers": 40, "vocabulary": VOCABULARY_2},
}


@pytest.mark.parametrize("name", BAICHUANS)
def test_baichuan(name, tmp_path):
    model = Baichuan(**BAICHUANS[name])
    assert_follows(save(tmp_path, model.config, model.weights), model, "-b", 16, steps=3)


@pytest.mark.parametrize(("alibi", "layers"), [(False, 2), (True, 40)])
def test_baichuan_with_both_length_keys(alibi, layers, tmp_path):
    model = Baichuan(alibi, layers)
    config = model.config | {"max_position_embeddings": 4096, "model_max_length": 4096}
    assert_follows(save(tmp_path, config, model.weights), model, steps=2)


@pytest.mark.parametrize("name", ["7b", "13b", "2-7b"])
def test_baichuan_gguf(name, tmp_path):
    model = Baichuan(**BAICHUANS[name])
    assert_follows(model.write_gguf(tmp_path / "tiny.gguf"), model, steps=3)


@pytest.mark.parametrize("name", ["7b", "13b"])
def test_baichuan_gguf_matches_llama_cpp(name, tmp_path, llama_cpp):
    model = Baichuan(**BAICHUANS[name])
    assert_llama_cpp_agrees(llama_cpp, model.write_gguf(tmp_path / "tiny.gguf"), model)
