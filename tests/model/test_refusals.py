"""A model that we would get wrong exits 4 and names the cause. Harmless oddities change nothing."""

import json

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support import synthetic
from support.checkpoints import write_shards
from support.program import logits, snug

SHAPE = synthetic.Shape(layers=2, width=64, ffn=96, heads=4, kv_heads=2, vocabulary=288)
TOKENS = [5, 80, 13, 200, 7, 99]
ABSENT = object()


def changed(original, changes):
    return {key: item for key, item in (original | (changes or {})).items() if item is not ABSENT}


def zeros(*shape):
    return np.zeros(shape, np.float32)


def folder(parent, config=None, tensors=None):
    path = synthetic.write_folder(parent / "model", SHAPE, "F32")
    settings = json.loads((path / "config.json").read_text())
    (path / "config.json").write_text(json.dumps(changed(settings, config)))
    save_file(changed(load_file(path / "model.safetensors"), tensors), path / "model.safetensors")
    return path


def gguf_file(parent, keys=None, tensors=None, architecture="llama"):
    reader = gguf.GGUFReader(synthetic.write_gguf(parent / "clean.gguf", SHAPE, "F32"))
    clean = {
        name.removeprefix("llama."): field.contents()
        for name, field in reader.fields.items()
        if name.startswith("llama.")
    }
    writer = gguf.GGUFWriter(parent / "model.gguf", architecture)
    for key, item in changed(clean, keys).items():
        writer.add_key_value(f"{architecture}.{key}", item, gguf.GGUFValueType.get_type(item))
    for name, data in changed({t.name: t.data for t in reader.tensors}, tensors).items():
        writer.add_tensor(name, data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return parent / "model.gguf"


def refusal(path):
    return snug("run", path, "--tokens", "1,2", "-n", 1, "--json", status=4).stderr


def scaling(**parameters):
    return {"rope_scaling": parameters}


BAD_CONFIGS = [
    ({"rope_theta": float("nan")}, "rope_theta"),
    ({"model_type": "mamba"}, '"mamba" is not supported; the supported ones are llama, mistral'),
    ({"model_type": ABSENT, "architectures": []}, "lacks model_type"),
    ({"model_type": 7}, "model_type in config.json is 7, but must be a string"),
    ({"num_attention_heads": 0}, "num_attention_heads in config.json is 0"),
    ({"num_attention_heads": 6}, "64 does not divide into 6 heads"),
    ({"num_key_value_heads": 3}, "cannot share 3 key-value heads"),
    ({"num_key_value_heads": -2}, "num_key_value_heads in config.json is -2"),
    ({"num_hidden_layers": 10**9}, "from 1 to 1024"),
    ({"num_hidden_layers": 1.5}, "num_hidden_layers in config.json is 1.5"),
    ({"num_hidden_layers": 1}, "model.layers.1.input_layernorm.weight has no place"),
    ({"num_hidden_layers": 3}, "model.layers.2.input_layernorm.weight"),
    ({"hidden_size": "64"}, 'hidden_size in config.json is "64"'),
    ({"hidden_size": 2**32 + 64}, "hidden_size"),
    ({"vocab_size": [288]}, "vocab_size in config.json is a list"),
    ({"intermediate_size": 128}, "model.layers.0.mlp.gate_proj.weight"),
    ({"head_dim": 15}, "RoPE would rotate 15 columns"),
    ({"max_position_embeddings": 0}, "max_position_embeddings"),
    ({"rms_norm_eps": -1e-5}, "rms_norm_eps"),
    ({"tie_word_embeddings": "false"}, "must be true or false"),
    ({"hidden_act": "relu2"}, 'hidden_act in config.json is "relu2"'),
    ({"attention_bias": True}, "model.layers.0.self_attn.q_proj.bias"),
    ({"rope_theta": 0}, "rope_theta"),
    ({"rope_scaling": "linear"}, "must be an object"),
    (scaling(type="dynamic", factor=2.0), 'RoPE type "dynamic"'),
    ({"rope_parameters": {"rope_type": "mrope"}}, 'RoPE type "mrope"'),
    ({"rope_parameters": {"full_attention": {"rope_theta": 10}}}, "full_attention"),
    (scaling(factor=2.0), "lacks rope_type"),
    (scaling(type="linear"), "lacks factor"),
    (scaling(type="linear", factor=0), "factor in config.json is 0"),
    (scaling(type="llama3", factor=8.0, low_freq_factor=1.0), "lacks high_freq_factor"),
    (scaling(type="yarn", factor=2.0, extrapolation_factor=0.5), "extrapolation_factor"),
    (scaling(type="default", mrope_section=[2, 3, 3]), "mrope_section"),
    (scaling(type="longrope", short_factor=[1] * 8, long_factor=[1]), "must be a list of 8"),
    (scaling(type="longrope", short_factor=[0] * 8, long_factor=[1] * 8), "short_factor"),
    ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
    ({"sliding_window": 16}, "has no sliding window"),
    ({"layer_types": ["full_attention", "linear_attention"]}, '"linear_attention"'),
    ({"model_type": "mistral", "layer_types": ["full_attention"]}, "must be a list of 2"),
    ({"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
    ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
    ({"num_local_experts": 8}, "num_local_experts"),
    ({"clip_qkv": 8.0}, "clip_qkv"),
    ({"is_causal": False}, "is_causal"),
    ({"residual_multiplier": 0.22}, "residual_multiplier"),
    ({"alibi": True}, "alibi"),
    ({"pruned_heads": {"0": [1]}}, "pruned_heads"),
]


@pytest.mark.parametrize(("config", "cause"), BAD_CONFIGS)
def test_bad_config(config, cause, tmp_path):
    assert cause in refusal(folder(tmp_path, config))


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("lm_head.weight", ABSENT, "tie_word_embeddings is not true"),
        ("model.embed_tokens.weight", ABSENT, "missing"),
        ("model.layers.1.mlp.up_proj.weight", ABSENT, "missing"),
        ("model.layers.1.self_attn.k_proj.weight", zeros(64, 64), "[32, 64]"),
        ("model.layers.0.mlp.down_proj.weight", zeros(96, 64), "[64, 96]"),
        ("model.norm.weight", zeros(63), "63"),
        ("model.layers.0.self_attn.o_proj.bias", zeros(64), "no place"),
        ("model.layers.0.self_attn.q_norm.weight", zeros(16), "no place"),
        ("model.norm.bias", zeros(64), "no place"),
        ("lm_head.bias", zeros(288), "no place"),
    ],
)
def test_bad_tensor(name, data, cause, tmp_path):
    message = refusal(folder(tmp_path, tensors={name: data}))
    assert name in message
    assert cause in message


def test_harmless_extras_change_nothing(tmp_path):
    config = {
        "model_type": "LLaMA",
        "hidden_size": 64.0,
        "hidden_act": "SiLU",
        "head_dim": None,
        "rope_scaling": None,
        "rope_interleaved": False,
        "clip_qkv": None,
        "pruned_heads": {},
        "logits_scaling": 1.0,
        "sliding_window": 4,
        "use_sliding_window": False,
        "pretraining_tp": 2,
        "training": {"best_loss": float("inf"), "last_loss": float("nan")},
    }
    tensors = {
        "model.layers.0.self_attn.rotary_emb.inv_freq": zeros(8),
        "v_head.summary.weight": zeros(1, 64),
    }
    odd, clean = folder(tmp_path / "odd", config, tensors), folder(tmp_path / "clean")
    assert np.array_equal(logits(odd, TOKENS)[0], logits(clean, TOKENS)[0])


@pytest.mark.parametrize(
    ("key", "item"),
    [
        ("block_count", ABSENT),
        ("block_count", 0),
        ("attention.head_count", 0),
        ("attention.head_count", [4, 4]),
        ("attention.layer_norm_rms_epsilon", ABSENT),
        ("attention.layer_norm_rms_epsilon", float("nan")),
        ("attention.value_length", 32),
        ("attention.causal", False),
        ("attention.clamp_kqv", 8.0),
        ("attention.max_alibi_bias", 8.0),
        ("attention.sliding_window_pattern", [True]),
        ("embedding_length", "64"),
        ("expert_count", 4000),
        ("final_logit_softcapping", 30.0),
        ("rope.dimension_count", 18),
        ("rope.freq_base", float("inf")),
        ("rope.scaling.type", "dynamic"),
        ("rope.scaling.yarn_log_multiplier", 0.1),
        ("a_key_of_the_future", 3),
    ],
)
def test_bad_gguf_key(key, item, tmp_path):
    assert f"llama.{key}" in refusal(gguf_file(tmp_path, {key: item}))


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("token_embd.weight", ABSENT),
        ("blk.1.attn_v.weight", ABSENT),
        ("blk.0.attn_q.bias", zeros(32)),
        ("blk.2.attn_norm.weight", zeros(64)),
        ("output.weight", zeros(287, 64)),
        ("rope_freqs.weight", zeros(16)),
    ],
)
def test_bad_gguf_tensor(name, data, tmp_path):
    assert name in refusal(gguf_file(tmp_path, tensors={name: data}))


def test_unknown_gguf_architecture(tmp_path):
    assert '"mamba" is not supported' in refusal(gguf_file(tmp_path, architecture="mamba"))


def test_harmless_gguf_keys_change_nothing(tmp_path):
    keys = {
        "vocab_size": 288,
        "expert_count": 0,
        "attention.causal": True,
        "attention.key_length": 16,
        "attention.value_length": 16,
        "attention.sliding_window": 0,
        "rope.scaling.type": "none",
        "rope.scaling.finetuned": True,
        "tensor_data_layout": "Meta AI original pth",
    }
    odd = gguf_file(tmp_path, keys)
    assert np.array_equal(logits(odd, TOKENS)[0], logits(tmp_path / "clean.gguf", TOKENS)[0])


def test_old_gguf_spelling_of_linear_scaling(tmp_path):
    old = logits(gguf_file(tmp_path, {"rope.scale_linear": 4.0}), TOKENS)[0]
    keys = {"rope.scaling.type": "linear", "rope.scaling.factor": 4.0}
    assert np.array_equal(old, logits(gguf_file(tmp_path, keys), TOKENS)[0])
    assert not np.allclose(old, logits(tmp_path / "clean.gguf", TOKENS)[0], atol=1e-2)


@pytest.mark.parametrize("tied", [True, False])
def test_an_index_that_lists_a_dropped_head_and_buffers(tmp_path, tied):
    whole = folder(tmp_path, {"tie_word_embeddings": tied}, {"lm_head.weight": ABSENT})
    weights = whole / "model.safetensors"
    index = write_shards(whole, load_file(weights))
    content = json.loads(index.read_text())
    shard = content["weight_map"]["model.norm.weight"]
    for name in ("lm_head.weight", "model.layers.0.self_attn.rotary_emb.inv_freq"):
        content["weight_map"][name] = shard
    index.write_text(json.dumps(content))
    if tied:
        assert np.array_equal(logits(index, TOKENS)[0], logits(weights, TOKENS)[0])
    else:
        assert "lacks lm_head.weight" in refusal(index)
