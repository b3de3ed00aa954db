"""Checkpoints that are not what their labels say, run as they are and converted."""

import json
import math
from dataclasses import replace
from functools import partial

import gguf
import numpy as np
import pytest
from support import checkpoints, packing, synthetic
from support import vocabularies as v
from support.program import logits, snug

PROMPT = list(range(3, 23))
SMALL = synthetic.Shape(layers=1, width=128, ffn=256, vocabulary=320)
GGML = "tokenizer.ggml."


def converted(source):
    out = source.with_name(f"{source.stem}-converted.gguf")
    snug("convert", source, out, "--type", "F32")
    return out


def distance(model, reference):
    ours, truth = logits(model, PROMPT)[0], logits(reference, PROMPT)[0]
    return np.linalg.norm(ours - truth) / np.linalg.norm(truth)


def write_gptq(folder, packer_for, **settings):
    packed, _ = packing.llama_tensors(packer_for, SMALL)
    settings = {"quant_method": "gptq", "group_size": 32} | settings
    config = packing.llama_config(SMALL) | {"quantization_config": settings}
    return packing.write_folder(folder, config, packed)


def gptq_of(**options):
    return lambda _: partial(packing.gptq, group=32, **options)


LABELS = {1: "gptq", 2: "gptq_v2"}


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("version", LABELS)
def test_symmetric_gptq_zeros_overrule_the_label(tmp_path, bits, version):
    packer = gptq_of(bits=bits, version=version, symmetric=True)
    right = write_gptq(tmp_path / "right", packer, sym=True, checkpoint_format=LABELS[version])
    wrong = write_gptq(tmp_path / "wrong", packer, sym=True, checkpoint_format=LABELS[3 - version])
    assert distance(wrong, right) == 0
    assert converted(wrong).read_bytes() == converted(right).read_bytes()


def test_symmetric_modules_tell_the_format_of_the_others(tmp_path):
    def packer(module):
        return partial(packing.gptq, group=32, version=2, symmetric="mlp" not in module)

    right = write_gptq(tmp_path / "right", packer, checkpoint_format="gptq_v2")
    assert distance(write_gptq(tmp_path / "unlabelled", packer), right) == 0


@pytest.mark.parametrize("sym", [True, False])
def test_asymmetric_gptq_follows_its_label(tmp_path, sym):
    packed, plain = packing.llama_tensors(gptq_of(version=1), SMALL)
    name = "model.layers.0.mlp.down_proj"
    # A group of zeros that looks like v2's proves nothing.
    packed[f"{name}.qzeros"][0] = np.uint32(0x88888888).view(np.int32)
    packed[f"{name}.scales"][0] = plain[f"{name}.weight"][:, :32] = 0
    settings = {"quant_method": "gptq", "group_size": 32, "sym": sym}
    config = packing.llama_config(SMALL)
    ours = packing.write_folder(tmp_path / "a", config | {"quantization_config": settings}, packed)
    assert distance(converted(ours), packing.write_folder(tmp_path / "b", config, plain)) < 1e-3


def test_the_quantisers_own_file_may_name_the_gptq_format(tmp_path):
    right = write_gptq(tmp_path / "right", gptq_of(version=2), sym=False, format="gptq_v2")
    silent = write_gptq(tmp_path / "silent", gptq_of(version=2), sym=False)
    (silent / "quantize_config.json").write_text(json.dumps({"checkpoint_format": "gptq_v2"}))
    assert distance(silent, right) == 0


QWEN3_5 = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "full_attention_interval": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "tie_word_embeddings": True,
}
EXPERTS = {
    "num_experts": 3,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}


def qwen3_5_tensors(with_experts):
    gated = {"gate_proj": (32, 64), "up_proj": (32, 64), "down_proj": (64, 32)}
    delta = {"in_proj_qkv": (64, 64), "in_proj_z": (32, 64), "out_proj": (64, 32), "norm": (16,)}
    delta |= {"in_proj_a": (2, 64), "in_proj_b": (2, 64), "conv1d": (64, 1, 4)}
    attention = {"q_proj": (128, 64), "k_proj": (32, 64), "v_proj": (32, 64), "o_proj": (64, 64)}
    attention |= {"q_norm": (32,), "k_norm": (32,)}
    ffn = {f"{part}.weight": shape for part, shape in gated.items()}
    if with_experts:
        ffn = {f"shared_expert.{part}": shape for part, shape in ffn.items()}
        ffn |= {"gate.weight": (3, 64), "shared_expert_gate.weight": (1, 64)}
        ffn |= {"experts.gate_up_proj": (3, 64, 64), "experts.down_proj": (3, 64, 32)}
    shapes = {"embed_tokens.weight": (64, 64), "norm.weight": (64,)}
    shapes |= {f"layers.0.linear_attn.{part}": (2,) for part in ("A_log", "dt_bias")}
    shapes |= {f"layers.0.linear_attn.{part}.weight": shape for part, shape in delta.items()}
    shapes |= {f"layers.1.self_attn.{part}.weight": shape for part, shape in attention.items()}
    for layer in ("layers.0", "layers.1"):
        shapes |= {f"{layer}.{n}_layernorm.weight": (64,) for n in ("input", "post_attention")}
        shapes |= {f"{layer}.mlp.{part}": shape for part, shape in ffn.items()}
    rng = np.random.default_rng(0)
    return {name: np.float32(rng.normal(0, 0.2, shape)) for name, shape in shapes.items()}


def as_mlx_saves(name, array):
    if name.endswith("gate_up_proj"):
        for part, half in zip(("gate", "up"), np.split(array, 2, axis=1), strict=True):
            yield name.replace("experts.gate_up_proj", f"switch_mlp.{part}_proj.weight"), half
    elif name.endswith("experts.down_proj"):
        yield name.replace("experts.down_proj", "switch_mlp.down_proj.weight"), array
    elif "conv1d" in name:
        yield name, array.swapaxes(1, 2)
    else:
        yield name, array + ("norm" in name and "linear_attn" not in name)


@pytest.mark.parametrize("model_type", ["qwen3_5", "qwen3_5_moe"])
def test_qwen3_5_saved_by_mlx(tmp_path, model_type):
    with_experts = model_type.endswith("moe")
    config = {"model_type": model_type, "text_config": QWEN3_5 | (EXPERTS if with_experts else {})}
    tensors = qwen3_5_tensors(with_experts)
    usual = {f"model.language_model.{name}": array for name, array in tensors.items()}
    saved = [pair for item in tensors.items() for pair in as_mlx_saves(*item)]
    original = packing.write_folder(tmp_path / "original", config, usual)
    mlx = packing.write_folder(
        tmp_path / "mlx", config, {f"language_model.model.{name}": array for name, array in saved}
    )
    assert distance(mlx, original) == 0
    assert converted(mlx).read_bytes() == converted(original).read_bytes()


def with_keys(source, name, changes):
    """A copy of a GGUF file with other metadata. None removes a key."""
    reader = gguf.GGUFReader(source)
    keys = {k: f.contents() for k, f in reader.fields.items() if not k.startswith("GGUF.")}
    writer = gguf.GGUFWriter(source.with_name(f"{name}.gguf"), keys.pop("general.architecture"))
    for key, item in (keys | changes).items():
        if item is not None:
            writer.add_key_value(key, item, gguf.GGUFValueType.get_type(item))
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data)
    checkpoints.finish_gguf(writer)
    return source.with_name(f"{name}.gguf")


def test_ollamas_head_dim(tmp_path):
    clean = synthetic.write_gguf(tmp_path / "clean.gguf", SMALL)
    theirs = with_keys(clean, "ollama", {"llama.attention.head_dim": 32})
    assert distance(theirs, clean) == 0
    assert distance(converted(theirs), converted(clean)) == 0
    odd = with_keys(clean, "odd", {"llama.attention.head_dim": 16, "llama.rope.dimension_count": 8})
    assert "heads of 32" in snug("run", odd, "--tokens", 1, status=4).stderr


@pytest.mark.parametrize("head", [16, 64])
def test_ollama_turns_whole_heads_that_have_a_size_of_their_own(tmp_path, head):
    clean = synthetic.write_gguf(tmp_path / "clean.gguf", replace(SMALL, head=head))
    keys = {"llama.attention.head_dim": head, "llama.rope.dimension_count": 32}
    theirs = with_keys(clean, "ollama", keys)
    assert distance(theirs, clean) == 0
    assert distance(converted(theirs), converted(clean)) == 0


def test_ollamas_qwen3_with_experts(tmp_path):
    shape = replace(SMALL, experts=4, experts_used=2)
    clean = synthetic.write_gguf(tmp_path / "clean.gguf", shape)
    assert distance(with_keys(clean, "on", {"qwen3moe.norm_top_k_prob": True}), clean) == 0
    assert distance(with_keys(clean, "off", {"qwen3moe.norm_top_k_prob": False}), clean) > 0.01


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


@pytest.mark.parametrize(
    ("key", "number"),
    [
        ("attn_factor", 0.8782488562869419),
        ("attn_factor", 1.0),
        ("attn_factor", 1.3),
        ("attention_factor", 1 + 0.1 * math.log(4)),
    ],
)
def test_yarn_attn_factor_as_llama_cpps_converter_copies_it(tmp_path, key, number):
    _, plain = packing.llama_tensors(lambda _: None, SMALL)
    config = packing.llama_config(SMALL) | {"rope_scaling": YARN | {key: number}}
    folder = packing.write_folder(tmp_path / "model", config, plain)
    keys = {"llama.rope.scaling.attn_factor": None, "llama.rope.scaling.yarn_attn_factor": number}
    theirs = with_keys(converted(folder), "theirs", keys)
    assert distance(theirs, folder) < 1e-3
    assert distance(converted(theirs), folder) < 1e-3


def vocabulary_keys(style, landmarks):
    """Another converter's keys for a small tokenizer, filled up to the ids of the landmarks."""
    model = json.loads(v.style_json(style))["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    tokens += [f"<filler {i}>" for i in range(len(tokens), max(landmarks, default=0) + 1)]
    for index, spelling in landmarks.items():
        tokens[index] = spelling
    merges = [" ".join(pair) for pair in model["merges"]]
    return {GGML + "model": "gpt2", GGML + "tokens": tokens, GGML + "merges": merges}


def tokenize(model, text):
    return snug("tokenize", model, "--json", stdin=text).json()["tokens"]


LLAMA3 = {128000: "<|begin_of_text|>", 128006: "<|start_header_id|>", 128009: "<|eot_id|>"}
PROSE = " ".join(v.random_texts(3, 40, rare=0)).replace("\0", "")


@pytest.mark.parametrize("keys", [{}, {GGML + "pre": "default", GGML + "bos_token_id": 128000}])
def test_llama_3_without_a_pre_tokenizer(tmp_path, keys):
    path = v.write_gguf(tmp_path / "v.gguf", vocabulary_keys("llama-bpe", LLAMA3) | keys)
    expected = v.style("llama-bpe").encode(PROSE, add_special_tokens=False).ids
    assert tokenize(path, PROSE) == [128000, *expected]


@pytest.mark.parametrize(
    ("pre", "landmarks", "architecture"),
    [
        ("qwen2", {151643: "<|endoftext|>"}, "llama"),
        ("gpt-2", {50256: "<|endoftext|>"}, "llama"),
        ("dbrx", {100257: "<|endoftext|>"}, "phi3"),
        ("qwen2", {}, "qwen3"),
        ("gpt-4o", {}, "gpt-oss"),
        ("falcon", {}, "falcon"),
        ("default", {}, "llama"),
    ],
)
def test_other_vocabularies_without_a_pre_tokenizer(tmp_path, pre, landmarks, architecture):
    keys = vocabulary_keys("dbrx", landmarks) | {"general.architecture": architecture}
    named = v.write_gguf(tmp_path / "named.gguf", vocabulary_keys("dbrx", {}) | {"pre": pre})
    assert tokenize(v.write_gguf(tmp_path / "v.gguf", keys), PROSE) == tokenize(named, PROSE)


def test_pixtral_splits_as_tekken(tmp_path):
    keys = vocabulary_keys("tekken", {}) | {"pre": "pixtral"}
    assert (
        tokenize(v.write_gguf(tmp_path / "v.gguf", keys), PROSE)
        == v.style("tekken").encode(PROSE).ids
    )


def test_convert_names_the_missing_pre_tokenizer(tmp_path):
    keys = vocabulary_keys("llama-bpe", {900: "<|begin_of_text|>", 901: "<|eot_id|>"})
    keys |= dict.fromkeys(GGML + key for key in ("scores", "token_type", "bos_token_id"))
    clean = synthetic.write_gguf(tmp_path / "clean.gguf", replace(SMALL, vocabulary=902))
    out = converted(with_keys(clean, "unnamed", keys | {GGML + "pre": "default"}))
    assert gguf.GGUFReader(out).fields[GGML + "pre"].contents() == "llama-bpe"
    expected = v.style("llama-bpe").encode(PROSE, add_special_tokens=False).ids
    assert tokenize(out, PROSE) == [900, *expected]


@pytest.mark.parametrize("by", ["spelling", "list"])
def test_gemma_4s_and_ollamas_end_tokens(tmp_path, by):
    def run(model):
        return snug("run", model, "--tokens", 300, "-n", 4, "--temp", 0, "--json").json()

    clean = synthetic.write_gguf(tmp_path / "clean.gguf", SMALL)
    assert run(clean)["finish_reason"] == "length"
    end = run(clean)["tokens"][1]
    tokens = gguf.GGUFReader(clean).fields[GGML + "tokens"].contents()
    tokens[end] = "<|tool_response>"
    keys = {GGML + "tokens": tokens} if by == "spelling" else {GGML + "eos_token_ids": [2, end]}
    theirs = with_keys(clean, "theirs", keys)
    assert run(theirs)["finish_reason"] == run(converted(theirs))["finish_reason"] == "stop"


def write_with_adapter(folder):
    v.write_folder(
        synthetic.write_folder(folder, SMALL),
        tokenizer_json=v.style("gpt-2"),
        adapter_config_json={"peft_type": "LORA", "r": 8},
    )
    return folder


def test_an_adapter_beside_its_base_is_refused(tmp_path):
    folder = write_with_adapter(tmp_path / "model")
    for command in (
        ["run", folder, "--tokens", 1],
        ["run", folder / "model.safetensors", "--tokens", 1],
        ["plan", folder],
        ["convert", folder, tmp_path / "out.gguf"],
    ):
        assert "adapter_config.json" in snug(*command, status=4).stderr
    assert tokenize(folder, "Hello") == v.style("gpt-2").encode("Hello").ids
    (folder / "adapter_config.json").unlink()
    snug("run", folder, "--tokens", 1, "-n", 1)


def test_an_adapter_on_the_hub_is_refused(tmp_path, user):
    files = {path.name: path.read_bytes() for path in write_with_adapter(tmp_path / "m").iterdir()}
    user.hub.publish("org/tuned", files)
    for command in (["run", "org/tuned", "--tokens", 1], ["plan", "org/tuned"]):
        assert "adapter_config.json" in snug(*command, status=4).stderr
