"""Tiny seeded drafting heads for the golden models, in every form of file, without PyTorch."""

import json
import re
import subprocess
from functools import cache

import gguf
import numpy as np

from support import packing, tiny_golden
from support.checkpoints import finish_gguf
from support.program import ROOT, probe, snug

GOLDEN_FILE = ROOT / "tests" / "model" / "heads" / "golden.json"
MTP_CASES = ("qwen3.5", "qwen3.5-mrope", "qwen3.5-ends-recurrent", "qwen3.5-moe")
ASSISTANT_CASES = ("gemma4", "gemma4-e2b", "gemma4-31b")
# The rounds cross position 128, where a page of the KV cache ends and a window's ring wraps.
PROMPT_LENGTH, GUESSES, ROUNDS = 124, 3, 3
TOKENS = [3 + (i * i * 7 + i * 31) % 317 for i in range(PROMPT_LENGTH + GUESSES * ROUNDS)]
ASSISTANT_WIDTH, ASSISTANT_FFN, ASSISTANT_HEADS = 64, 96, 4
ASSISTANT_LAYERS = ["sliding_attention"] * 3 + ["full_attention"]
MTP_OWN = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head_norm",
}
GGUF_PARTS = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "layer_scalar": "layer_output_scale",
    "self_attn.o_proj": "attn_output",
    "mlp.gate": "ffn_gate_inp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps",
    "mlp.experts.down_proj": "ffn_down_exps",
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "pre_projection": "nextn.pre_projection",
    "post_projection": "nextn.post_projection",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    **{f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
}

goldens = cache(tiny_golden.load)


def seeded(shapes):
    def values(name, shape):
        noise = tiny_golden.uniform_noise(f"head {name}", shape)
        gain = 0.2 if "q_norm" in name else 1  # sharper attention magnifies the cache's rounding
        return np.float32(gain * tiny_golden.scale_noise(name, noise))

    return {name: values(name, shape) for name, shape in shapes.items()}


def mtp_weights(case):
    """The head's layer has the shapes of one of the model's layers of full attention."""
    weights = goldens()[case].weights()
    layer = next(name for name in weights if "self_attn" in name).partition("self_attn")[0]
    width = goldens()[case].config["hidden_size"]
    shapes = {f"mtp.{name}.weight": (width,) for name in MTP_OWN}
    shapes["mtp.fc.weight"] = (width, 2 * width)
    for name, weight in weights.items():
        if name.startswith(layer):
            shapes["mtp.layers.0." + name.removeprefix(layer)] = weight.shape
    return seeded(shapes)


def assistant_config(case, width=ASSISTANT_WIDTH):
    model = goldens()[case].config
    text = model | {
        "hidden_size": width,
        "intermediate_size": ASSISTANT_FFN,
        "num_attention_heads": ASSISTANT_HEADS,
        "num_hidden_layers": len(ASSISTANT_LAYERS),
        "num_kv_shared_layers": len(ASSISTANT_LAYERS),
        "layer_types": ASSISTANT_LAYERS,
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
        "use_double_wide_mlp": False,
    }
    return {
        "architectures": ["Gemma4AssistantForCausalLM"],
        "model_type": "gemma4_assistant",
        "backbone_hidden_size": model["hidden_size"],
        "tie_word_embeddings": True,
        "text_config": text,
    }


def assistant_weights(config):
    text, backbone = config["text_config"], config["backbone_hidden_size"]
    width = text["hidden_size"]
    shapes = {
        "model.embed_tokens.weight": (text["vocab_size"], width),
        "model.norm.weight": (width,),
        "pre_projection.weight": (width, 2 * backbone),
        "post_projection.weight": (backbone, width),
    }
    for layer, kind in enumerate(ASSISTANT_LAYERS):
        head = text["global_head_dim" if kind == "full_attention" else "head_dim"]
        own = {part: (width,) for part in GGUF_PARTS if part.endswith("layernorm")}
        own |= {"self_attn.q_norm": (head,), "self_attn.q_proj": (ASSISTANT_HEADS * head, width)}
        own |= {"self_attn.o_proj": (width, ASSISTANT_HEADS * head)}
        own |= {f"mlp.{part}_proj": (ASSISTANT_FFN, width) for part in ("gate", "up")}
        own |= {"mlp.down_proj": (width, ASSISTANT_FFN)}
        shapes |= {f"model.layers.{layer}.{part}.weight": shape for part, shape in own.items()}
        shapes[f"model.layers.{layer}.layer_scalar"] = (1,)
    return seeded(shapes)


def write_model(folder, case, extra=None, **settings):
    golden = goldens()[case]
    return packing.write_folder(folder, golden.config | settings, golden.weights() | (extra or {}))


def write_assistant(folder, case, **settings):
    config = assistant_config(case) | settings
    return packing.write_folder(folder, config, assistant_weights(config))


def write_guessable(folder, case):
    """A model whose layers add little to its embeddings, and a head that passes those through, so
    that most guesses are right and some are not. An assistant goes into a folder beside it."""
    golden = goldens()[case]
    settings = {"tie_word_embeddings": False, "max_position_embeddings": 2048}
    width = golden.config["hidden_size"]
    passes_embedding = np.eye(width, 2 * width, dtype=np.float32)
    output = seeded({"lm_head.weight": (golden.config["vocab_size"], width)})

    def faint(weights):
        outputs = ("o_proj", "out_proj", "down_proj")
        if case in ASSISTANT_CASES:
            outputs = ("post_attention_layernorm", "post_feedforward_layernorm", "post_per_layer")
        return {
            k: w * np.float32(0.04 if any(o in k for o in outputs) else 1)
            for k, w in weights.items()
        }

    weights = faint(golden.weights()) | output
    if case in MTP_CASES:
        weights |= faint(mtp_weights(case))
        weights["mtp.fc.weight"] = passes_embedding
        weights["mtp.pre_fc_norm_embedding.weight"] = np.full(width, -0.5, np.float32)
        weights["mtp.norm.weight"] = weights["model.norm.weight"]
    else:
        config = assistant_config(case, width) | {"tie_word_embeddings": False}
        own = (
            faint(assistant_weights(config)) | output | {"pre_projection.weight": passes_embedding}
        )
        own["model.norm.weight"] = weights["model.norm.weight"]
        packing.write_folder(f"{folder}-assistant", config, own)
    return write_model(folder, case, weights, **settings)


def convert(folder, path, kind="F32"):
    snug("convert", folder, path, "--type", kind, "-t", 1)
    return path


def gguf_name(name, first_layer=0):
    name = name.removesuffix(".weight")
    if found := re.fullmatch(r"\w+\.layers\.(\d+)\.(.*)", name):
        return f"blk.{first_layer + int(found[1])}.{GGUF_PARTS[found[2]]}.weight"
    if name.startswith("mtp."):
        return f"blk.{first_layer}.nextn.{MTP_OWN[name.removeprefix('mtp.')]}.weight"
    return f"{GGUF_PARTS[name]}.weight"


def write_gguf(path, architecture, keys, tensors):
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture)
    adders = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}
    for key, value in keys.items():
        adders[type(value)](f"{architecture}.{key}", value)
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor)
    finish_gguf(writer)
    return path


def mtp_gguf_tensors(case, weights):
    layers = goldens()[case].config["num_hidden_layers"]
    return {gguf_name(name, layers): w + ("norm" in name) for name, w in weights.items()}


def write_mtp_gguf(path, case, weights=None):
    """As `convert_hf_to_gguf.py --mtp` does, this repeats the model's embeddings."""
    golden = goldens()[case]
    tensors = mtp_gguf_tensors(case, weights or mtp_weights(case))
    tensors["token_embd.weight"] = golden.weights()["model.embed_tokens.weight"]
    keys = {"block_count": golden.config["num_hidden_layers"] + 1, "nextn_predict_layers": 1}
    return write_gguf(path, "qwen35moe" if "moe" in case else "qwen35", keys, tensors)


def write_assistant_gguf(path, case):
    config = assistant_config(case)
    text, layers = config["text_config"], len(ASSISTANT_LAYERS)
    full, local = text["global_head_dim"], text["head_dim"]
    kv_heads = text["num_key_value_heads"]
    keys = {
        **dict.fromkeys(
            ["block_count", "nextn_predict_layers", "attention.shared_kv_layers"], layers
        ),
        **dict.fromkeys(["attention.key_length", "attention.value_length"], full),
        **dict.fromkeys(["attention.key_length_swa", "attention.value_length_swa"], local),
        "context_length": text["max_position_embeddings"],
        "embedding_length": text["hidden_size"],
        "embedding_length_out": config["backbone_hidden_size"],
        "embedding_length_per_layer_input": 0,
        "feed_forward_length": ASSISTANT_FFN,
        "attention.head_count": ASSISTANT_HEADS,
        "attention.head_count_kv": [kv_heads] * 3
        + [text.get("num_global_key_value_heads", kv_heads)],
        "attention.layer_norm_rms_epsilon": 1e-6,
        "attention.sliding_window": text["sliding_window"],
        "attention.sliding_window_pattern": [kind != "full_attention" for kind in ASSISTANT_LAYERS],
        "rope.freq_base": 1e6,
        "rope.freq_base_swa": 1e4,
        "rope.dimension_count": full,
        "rope.dimension_count_swa": local,
    }
    tensors = {gguf_name(name): weight for name, weight in assistant_weights(config).items()}
    tensors["rope_freqs.weight"] = np.float32([1] * (full // 8) + [1e30] * (3 * full // 8))
    return write_gguf(path, "gemma4-assistant", keys, tensors)


def head_logits(model, head="-", batch=32):
    """A row for each guess of each round. See tests/probes/head_logits.c."""
    command = [probe("head_logits"), model, head, batch, PROMPT_LENGTH, *TOKENS]
    done = subprocess.run(list(map(str, command)), capture_output=True, timeout=120, check=False)
    assert done.returncode == 0, done.stderr.decode()
    return np.frombuffer(done.stdout, "<f4").reshape(GUESSES * ROUNDS, -1)


@cache
def golden_logits():
    return json.loads(GOLDEN_FILE.read_text())
