"""Models with experts, recurrent layers or borrowed caches: refusals and the cost of opening."""

import json

import gguf
import numpy as np
import pytest
from support import packing, synthetic, tiny_families, vocabularies
from support.program import SANITIZED, logits, snug

ABSENT = object()
TOKENS = list(range(3, 40))


def refusal(path):
    return snug("run", path, "--tokens", "1,2", "-n", 1, "--json", status=4).stderr


def rewritten(folder, family, keys=None, tensors=None):
    clean = tiny_families.write(folder / "clean.gguf", family, experts=4)
    return write_changed(clean, folder / "changed.gguf", keys, tensors)


def write_changed(source, path, keys=None, tensors=None, names=None):
    """`names` renames the architecture, and parts of tensors' names."""
    reader, names = gguf.GGUFReader(source), names or {}
    family = reader.fields["general.architecture"].contents()
    clean = {
        name.removeprefix(f"{family}."): field.contents()
        for name, field in reader.fields.items()
        if name.startswith(f"{family}.")
    }
    writer = gguf.GGUFWriter(path, names.get(family, family))
    synthetic.add_vocabulary(writer, tiny_families.VOCABULARY)
    for key, item in (clean | (keys or {})).items():
        if item is not ABSENT:
            full = key if key.startswith("tokenizer.") else f"{writer.arch}.{key}"
            writer.add_key_value(full, item, gguf.GGUFValueType.get_type(item))
    for name, data in ({t.name: t.data for t in reader.tensors} | (tensors or {})).items():
        if data is not ABSENT:
            old = next((part for part in names if part in name), "")
            writer.add_tensor(name.replace(old, names.get(old, "")), data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize(
    ("family", "key", "item", "cause"),
    [
        ("qwen3moe", "expert_used_count", 5, "5 of 4 experts"),
        ("qwen3moe", "expert_used_count", ABSENT, "lacks qwen3moe.expert_used_count"),
        ("qwen3moe", "expert_count", 3, "ffn_gate_inp.weight"),
        ("qwen3moe", "expert_feed_forward_length", 128, "[4, 128, 256]"),
        ("qwen3moe", "expert_gating_func", 2, "expert_gating_func"),
        ("qwen35", "ssm.group_count", 3, "3 key heads"),
        ("qwen35", "ssm.inner_size", 2, "share its columns"),
        ("qwen35", "ssm.conv_kernel", 17, "from 1 to 16"),
        ("qwen35", "full_attention_interval", 0, "full_attention_interval"),
        ("qwen35", "nextn_predict_layers", 4, "from 0 to 3"),
        ("gemma4", "attention.shared_kv_layers", 3, "no earlier layer of its type"),
        ("gemma4", "attention.head_count_kv", [2, 2, 1, 2], "layers of one type differ"),
        ("gemma4", "attention.head_count_kv", [3, 2, 3, 2], "cannot share 3"),
        ("gemma4", "feed_forward_length", [256], "a list of 4"),
        ("gemma4", "attention.value_length_swa", 32, "value_length_swa"),
        ("gemma4", "attention.sliding_window_pattern", ABSENT, "sliding_window_pattern"),
        ("gpt-oss", "attention.sliding_window", ABSENT, "lacks gpt-oss.attention.sliding_window"),
    ],
)
def test_bad_gguf_key(family, key, item, cause, tmp_path):
    assert cause in refusal(rewritten(tmp_path, family, {key: item}))


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("qwen3moe", "blk.3.ffn_up_exps.weight"),
        ("qwen35", "blk.2.ssm_a"),
        ("gemma4", "rope_freqs.weight"),
        ("gemma4", "blk.0.attn_v.weight"),
        ("gpt-oss", "blk.1.attn_sinks.weight"),
        ("gpt-oss", "blk.1.ffn_down_exps.bias"),
    ],
)
def test_missing_gguf_tensor(family, name, tmp_path):
    assert f"{name} is missing" in refusal(rewritten(tmp_path, family, tensors={name: ABSENT}))


def test_draft_layers_and_other_media_change_nothing(tmp_path):
    keys = {"block_count": 5, "nextn_predict_layers": 1, "vision.block_count": 2}
    names = ["blk.4.nextn.eh_proj.weight", "blk.4.attn_q.weight", "v.blk.0.attn_q.weight"]
    odd = rewritten(tmp_path, "qwen35", keys, dict.fromkeys(names, np.zeros((4, 32), np.float32)))
    assert np.array_equal(logits(odd, TOKENS)[0], logits(tmp_path / "clean.gguf", TOKENS)[0])
    assert "multi-token" in snug("convert", odd, tmp_path / "out.gguf", status=4).stderr


YARN = {"rope.scaling.factor": 32.0, "rope.scaling.original_context_length": 16}
OLLAMA_GEMMA3 = {"attention.layer_norm_rms_epsilon": ABSENT, "rope.freq_base": ABSENT}
OLLAMA_QWEN = {
    "attention.head_count_kv": [0, 2],
    "full_attention_interval": ABSENT,
    "image_token_id": 7,
    "mrope_sections": [3, 3, 2],
    "rope.dimension_sections": [3, 3, 2],
    "rope.mrope_interleaved": True,
    "rope.mrope_section": [3, 3, 2],
    "ssm.v_head_reordered": True,
    "vision_end_token_id": 9,
    "vision_start_token_id": 8,
}
# The family, its layers, the keys in llama.cpp's terms and in Ollama's, and Ollama's names.
DIALECTS = {
    "gemma3:1b": (
        "gemma3",
        26,
        {"rope.freq_base": 500.0, "rope.freq_base_swa": 50.0},
        OLLAMA_GEMMA3
        | {"rope.global.freq_base": 500.0, "rope.local.freq_base": 50.0}
        | {"final_logit_softcapping": 30.0},
        {},
    ),
    "gemma3:4b": (
        "gemma3",
        34,
        {"rope.freq_base": 1e6, "rope.scaling.type": "linear", "rope.scaling.factor": 8.0},
        OLLAMA_GEMMA3 | {"mm.tokens_per_image": 256, "vision.block_count": 27},
        {},
    ),
    "gemma4": (
        "gemma4",
        4,
        {},
        {"tokenizer.ggml.pre": "gemma4", "tokenizer.ggml.merges": ["a b"]},
        {},
    ),
    "qwen3.5": ("qwen35", 2, {}, OLLAMA_QWEN, {"ssm_dt.bias": "ssm_dt"}),
    "qwen3.5:35b": (
        "qwen35moe",
        2,
        {},
        OLLAMA_QWEN | {"feed_forward_length": 0, "norm_top_k_prob": True},
        {"ssm_dt.bias": "ssm_dt"},
    ),
    "gpt-oss": (
        "gpt-oss",
        2,
        YARN | {"rope.scaling.type": "yarn"},
        YARN | {"expert_feed_forward_length": ABSENT},
        {
            "gpt-oss": "gptoss",
            "attn_output": "attn_out",
            "attn_sinks.weight": "attn_sinks",
            "post_attention_norm": "ffn_norm",
        },
    ),
}


@pytest.mark.parametrize("name", DIALECTS)
def test_a_file_from_ollamas_converter(name, tmp_path):
    family, layers, usual_keys, own_keys, names = DIALECTS[name]
    clean = tiny_families.write(tmp_path / "clean.gguf", family, layers=layers, experts=4)
    spare = ["mtp.fc.weight", "v.blk.0.attn_q.weight"] if family != "gpt-oss" else []
    tensors = dict.fromkeys(spare, np.zeros((4, 32), np.float32))
    theirs = write_changed(clean, tmp_path / "ollama.gguf", own_keys, tensors, names)
    expected = logits(write_changed(clean, tmp_path / "usual.gguf", usual_keys), TOKENS)[0]
    assert np.array_equal(logits(theirs, TOKENS)[0], expected)

    out = tmp_path / "out.gguf"
    snug("convert", theirs, out, "--type", "F16")
    assert np.array_equal(logits(out, TOKENS)[0], expected)
    keys = {key.removeprefix(f"{family}.") for key in gguf.GGUFReader(out).fields}
    assert keys >= usual_keys.keys()
    assert not keys & {"rope.local.freq_base", "ssm.v_head_reordered"}


def test_ollamas_interleaved_experts_are_refused(tmp_path):
    clean = tiny_families.write(tmp_path / "clean.gguf", "gpt-oss", layers=2, experts=4)
    names = {"gpt-oss": "gptoss", "ffn_gate_exps": "ffn_gate_up_exps"}
    assert "first layout" in refusal(write_changed(clean, tmp_path / "old.gguf", names=names))


def test_suppressed_tokens_are_never_written(tmp_path):
    tokenizer = vocabularies.style("gpt-2")
    shape = synthetic.Shape(layers=1, vocabulary=tokenizer.get_vocab_size())
    folder = synthetic.write_folder(tmp_path / "model", shape, "F32")
    tokenizer.save(str(folder / "tokenizer.json"))
    raw = logits(folder, TOKENS)[0]
    *_, third, second, best = np.argsort(raw[0]).tolist()
    settings = {"suppress_tokens": [best, -1, 1 << 40, second]}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    snug("convert", folder, tmp_path / "out.gguf", "--type", "F32")
    field = gguf.GGUFReader(tmp_path / "out.gguf").fields["tokenizer.ggml.suppress_tokens"]
    assert (field.types[-1], field.contents()) == (gguf.GGUFValueType.INT32, [best, second])
    rows, written = logits(folder, TOKENS)
    assert np.array_equal(rows, raw)
    assert written == logits(tmp_path / "out.gguf", TOKENS)[1] == [third]


def test_a_tokenizer_may_have_more_tokens_than_the_model(tmp_path):
    """As in Gemma 3 1B, which has no row for the image's token."""
    tokenizer = vocabularies.style("gpt-2")
    shape = synthetic.Shape(layers=1, vocabulary=tokenizer.get_vocab_size())
    tokenizer.add_special_tokens(["<image_soft_token>"])
    tokenizer.save(str(synthetic.write_folder(tmp_path, shape) / "tokenizer.json"))
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert snug("chat", tmp_path, "-n", 2, "--json", stdin="Hi").json()["answers"]
    assert "outside" in snug("run", tmp_path, "-p", "<image_soft_token>", status=2).stderr


@pytest.mark.parametrize(
    ("model_type", "config", "cause"),
    [
        ("mixtral", {"num_local_experts": 1}, "2 of 1 experts"),
        ("mixtral", {"num_local_experts": 2048, "num_hidden_layers": 65}, "more than the limit"),
        ("qwen3_moe", {"num_experts_per_tok": 65}, "from 1 to 64"),
        ("qwen3_moe", {"mlp_only_layers": 3}, "mlp_only_layers"),
        ("qwen3_moe", {"use_qk_norm": False}, "use_qk_norm"),
        ("qwen3_next", {}, '"qwen3_next" is not supported'),
        ("qwen3_5", {"text_config": []}, "text_config"),
        ("qwen3_5", {"text_config": {"attn_output_gate": False}}, "attn_output_gate"),
        ("qwen3_5_text", {"hidden_act": "gelu"}, "only silu"),
        ("qwen3_5_text", {"layer_types": ["sliding_attention"] * 32}, "and linear_attention"),
        ("qwen3_5_moe_text", {"num_experts": 0}, "no experts"),
        ("granitemoe", {"logits_scaling": 0}, "logits_scaling"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma2", {"final_logit_softcapping": -1}, "final_logit_softcapping"),
        ("gemma3_text", {"attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        ("gemma3_text", {"rope_parameters": {"rope_theta": 10}}, "may hold only"),
        ("gemma3n", {}, '"gemma3n" is not supported'),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4_text", {"num_kv_shared_layers": 30}, "from 0 to 29"),
        ("gemma4_text", {"enable_moe_block": True}, "no experts"),
        ("gemma4_text", {"vocab_size_per_layer_input": 100}, "vocab_size_per_layer_input"),
        ("gemma4_text", {"per_layer_config": {"05": {"head_dim": 512}}}, "one type differ"),
        ("gemma4_text", {"per_layer_config": {"05": {"sliding_window": 9}}}, "may set only"),
        ("gpt_oss", {"swiglu_limit": 5.0}, "swiglu_limit"),
    ],
)
def test_bad_config(model_type, config, cause, tmp_path):
    packing.write_folder(tmp_path, config | {"model_type": model_type}, {"x": np.float32([0])})
    assert cause in refusal(tmp_path)


WIDTH, INNER = 64, 32


def hollow_folder(folder, config, expert_tensors):
    """A tiny model with experts, whose weights are a hole in the file."""
    sizes = {
        "hidden_size": WIDTH,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 32,
    }
    config = sizes | {"vocab_size": 64, "intermediate_size": INNER, "num_hidden_layers": 1} | config
    shapes = {"model.embed_tokens": (64, WIDTH), "lm_head": (64, WIDTH), "model.norm": (WIDTH,)}
    entries = [(f"{name}.weight", "F16", shape) for name, shape in shapes.items()]
    own = [(f"self_attn.{part}_proj.weight", "F16", (WIDTH, WIDTH)) for part in "qkvo"]
    own += [(f"{norm}_layernorm.weight", "F16", (WIDTH,)) for norm in ("input", "post_attention")]
    for layer in range(config["num_hidden_layers"]):
        entries += [(f"model.layers.{layer}.{name}", *rest) for name, *rest in own + expert_tensors]
    size = {"F16": 2, "F32": 4}
    entries = [(*entry, int(np.prod(entry[2])) * size.get(entry[1], 1)) for entry in entries]
    (folder / "config.json").write_text(json.dumps(config))
    with open(folder / "model.safetensors", "wb") as out:
        out.truncate(out.write(packing.safetensors_header(entries)) + sum(e[3] for e in entries))
    return folder


def separate_experts(count):
    shapes = {"w1": (INNER, WIDTH), "w2": (WIDTH, INNER), "w3": (INNER, WIDTH)}
    return [("block_sparse_moe.gate.weight", "F16", (count, WIDTH))] + [
        (f"block_sparse_moe.experts.{expert}.{name}.weight", "F16", shape)
        for expert in range(count)
        for name, shape in shapes.items()
    ]


def test_a_missing_or_unlike_expert_is_named(tmp_path):
    *whole, (name, _, shape) = separate_experts(8)
    hollow_folder(tmp_path, {"model_type": "mixtral"}, whole)
    assert f"{name} is missing" in refusal(tmp_path)
    hollow_folder(tmp_path, {"model_type": "mixtral"}, [*whole, (name, "F32", shape)])
    assert f"{name} are stored in different ways" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ([("", "F8_E4M3", (8, 2 * INNER, WIDTH))], "stacks FP8"),
        ([("_blocks", "U8", (8, 2 * INNER, 2, 16))], "gate_up_proj_scales is missing"),
        ([("_blocks", "U8", (8, INNER, 2, 16))], "[8, 64, 2, 16]"),
        ([("_blocks", "F16", (8, 2 * INNER, 2, 16))], "of type U8"),
    ],
)
def test_bad_stack(tensors, cause, tmp_path):
    stacks = [(f"mlp.experts.gate_up_proj{ending}", *rest) for ending, *rest in tensors]
    hollow_folder(tmp_path, {"model_type": "mixtral"}, separate_experts(8)[:1] + stacks)
    assert cause in refusal(tmp_path)


@pytest.mark.skipif(SANITIZED, reason="the sanitizers' own memory would be measured")
def test_tens_of_thousands_of_experts_open_in_little_memory(tmp_path):
    config = {"model_type": "mixtral", "num_local_experts": 512, "num_hidden_layers": 48}
    result = snug("inspect", hollow_folder(tmp_path, config, separate_experts(512)), "--json")
    assert result.json()["parameters"] > 48 * 512 * 3 * INNER * WIDTH
    assert result.peak_bytes < 40 << 20
