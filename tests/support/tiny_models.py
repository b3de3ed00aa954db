"""Tiny seeded transformers models: one for each architecture and each setting that we read."""

import copy
import json
import zlib
from dataclasses import dataclass, field

import numpy as np
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from support.tiny_golden import scale_noise

VOCABULARY = 320
PROMPT = np.random.default_rng(0).integers(3, VOCABULARY, 29).tolist()

SIZES = {"vocab_size": VOCABULARY, "hidden_size": 96, "num_hidden_layers": 3}
GATED = {
    **SIZES,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "intermediate_size": 160,
    "max_position_embeddings": 128,
}
LLAMA = {"model_type": "llama", **GATED}
MISTRAL = {"model_type": "mistral", **GATED}
QWEN2 = {"model_type": "qwen2", **GATED}
QWEN3 = {"model_type": "qwen3", **GATED}
PHI3 = {"model_type": "phi3", **GATED, "pad_token_id": 0, "eos_token_id": 2}
GPT2 = {"model_type": "gpt2", "vocab_size": VOCABULARY, "n_embd": 96, "n_layer": 3, "n_head": 6}
BLOOM = {"model_type": "bloom", "vocab_size": VOCABULARY, "n_embed": 96, "n_layer": 3, "n_head": 6}
FALCON = {"model_type": "falcon", **SIZES, "num_attention_heads": 6}
FALCON_40B = {**FALCON, "new_decoder_architecture": True, "num_kv_heads": 2}
OPT = {"model_type": "opt", **SIZES, "num_attention_heads": 6, "ffn_dim": 160}

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
WINDOW = {"use_sliding_window": True, "sliding_window": 7}


def longrope(switch, pairs=8, **more):
    factors = {
        "short_factor": np.linspace(1.0, 2.0, pairs).tolist(),
        "long_factor": np.linspace(1.5, 9.0, pairs).tolist(),
    }
    scaling = {"type": "longrope", **factors, **more}
    return {"original_max_position_embeddings": switch, "rope_scaling": scaling}


@dataclass(frozen=True)
class Case:
    """A config.json, as a `base` and a `setting` that must change the base's logits.

    `gguf` says that GGUF can store the case, and `llama_cpp` that llama.cpp runs it correctly.
    A new or changed case needs new golden logits: see tests/model/golden/generate.py.
    """

    base: dict
    setting: dict = field(default_factory=dict)
    gguf: bool = True
    llama_cpp: bool = True

    @property
    def config(self):
        return {**self.base, **self.setting}


def yarn_case(option, **reach):
    return Case({**LLAMA, "rope_scaling": YARN}, {"rope_scaling": YARN | option}, **reach)


CASES = {
    "llama": Case(LLAMA),
    "llama-mha": Case(LLAMA, {"num_key_value_heads": None}),
    "llama-tied": Case(LLAMA, {"tie_word_embeddings": True}),
    "llama-head-dim": Case(LLAMA, {"head_dim": 32}),
    "llama-attention-bias": Case(LLAMA, {"attention_bias": True}),
    "llama-mlp-bias": Case(LLAMA, {"mlp_bias": True}),
    "llama-epsilon": Case(LLAMA, {"rms_norm_eps": 0.2}),
    "llama-relu": Case(LLAMA, {"hidden_act": "relu"}, gguf=False),
    "llama-theta": Case(LLAMA, {"rope_theta": 500000.0}),
    "llama-theta-v5": Case(LLAMA, {"rope_parameters": {"rope_type": "default", "rope_theta": 99}}),
    "llama-linear": Case(LLAMA, {"rope_scaling": {"type": "linear", "factor": 3.0}}),
    "llama3": Case(LLAMA, {"rope_scaling": LLAMA3, "rope_theta": 500.0}),
    "llama3-v5": Case(LLAMA, {"rope_parameters": LLAMA3 | {"rope_theta": 500.0}}),
    "yarn": Case(LLAMA, {"rope_scaling": YARN}),
    "yarn-v5": Case(LLAMA, {"rope_parameters": YARN | {"rope_theta": 500.0}}),
    "yarn-bare": Case(LLAMA, {"rope_scaling": {"type": "yarn", "factor": 4.0}}),
    "yarn-attention-factor": yarn_case({"attention_factor": 0.8}),
    "yarn-mscale": yarn_case({"mscale": 3.0, "mscale_all_dim": 0.5}),
    "yarn-betas": yarn_case({"beta_fast": 1.0, "beta_slow": 0.05}, llama_cpp=False),
    "yarn-untruncated": yarn_case({"truncate": False}, llama_cpp=False),
    "mistral": Case(MISTRAL, {"head_dim": 32, "sliding_window": None}),
    "mistral-window": Case(MISTRAL, {"sliding_window": 7}, llama_cpp=False),
    "qwen2": Case(QWEN2),
    "qwen2-window-off": Case(QWEN2 | {"sliding_window": 7, "max_window_layers": 0}),
    "qwen2-window": Case(QWEN2, WINDOW | {"max_window_layers": 1}, llama_cpp=False),
    "qwen2-yarn": Case(QWEN2, {"rope_scaling": YARN}),
    "qwen3": Case(QWEN3),
    "qwen3-tied": Case(QWEN3, {"head_dim": 32, "tie_word_embeddings": True}),
    "qwen3-bias": Case(QWEN3, {"attention_bias": True}, gguf=False),
    "qwen3-layer-types": Case(
        QWEN3,
        WINDOW | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]},
        llama_cpp=False,
    ),
    "phi3": Case(PHI3),
    "phi3-window": Case(PHI3, {"sliding_window": 7}, llama_cpp=False),
    "phi3-partial": Case(PHI3, {"partial_rotary_factor": 0.75}),
    "phi3-short": Case(PHI3, longrope(64), llama_cpp=False),
    "phi3-long": Case(PHI3, longrope(16)),
    "phi3-switch": Case(PHI3, longrope(len(PROMPT) + 2, type="su"), llama_cpp=False),
    "phi3-long-partial": Case(
        PHI3, longrope(16, 4, attention_factor=1.4) | {"partial_rotary_factor": 0.5}
    ),
    "gpt2": Case(GPT2),
    "gpt2-untied": Case(GPT2, {"n_inner": 160, "tie_word_embeddings": False}),
    "gpt2-relu": Case(GPT2, {"activation_function": "relu"}, gguf=False),
    "gpt2-unscaled": Case(GPT2, {"scale_attn_weights": False}, gguf=False),
    "gpt2-by-layer": Case(GPT2, {"scale_attn_by_inverse_layer_idx": True}, gguf=False),
    "bloom": Case(BLOOM),
    "bloom-residual": Case(BLOOM, {"apply_residual_connection_post_layernorm": True}, gguf=False),
    "falcon-7b": Case(FALCON),
    "falcon-40b": Case(FALCON_40B),
    "falcon2": Case(
        FALCON_40B,
        {
            "num_ln_in_parallel_attn": 1,
            "ffn_hidden_size": 160,
            "rope_theta": 500042.0,
            "tie_word_embeddings": False,
        },
    ),
    "falcon-mha": Case(FALCON, {"multi_query": False}),
    "falcon-alibi": Case(FALCON, {"alibi": True}, gguf=False),
    "falcon-rw": Case(
        FALCON,
        {"alibi": True, "bias": True, "multi_query": False, "parallel_attn": False},
        gguf=False,
    ),
    "opt": Case(OPT, llama_cpp=False),
    "opt-post-norm": Case(OPT, {"do_layer_norm_before": False}, gguf=False),
    "opt-350m": Case(OPT, {"do_layer_norm_before": False, "word_embed_proj_dim": 64}, gguf=False),
    "opt-no-final-norm": Case(OPT, {"_remove_final_layer_norm": True}, gguf=False),
    "opt-galactica": Case(
        OPT,
        {
            "activation_function": "gelu",
            "enable_bias": False,
            "layer_norm_elementwise_affine": False,
        },
        gguf=False,
    ),
}


def random_parameter(name, shape, transposed=False):
    """The name is the seed, so two configurations differ only where their settings do."""
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
    return scale_noise(name, noise, transposed)


def stored_tensors(model):
    scalars = {name: b for name, b in model.named_buffers() if name.endswith("layer_scalar")}
    return dict(model.named_parameters()) | scalars


def build(config):
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(**copy.deepcopy(config)), attn_implementation="eager"
    )
    return randomise(model)


def randomise(model):
    for name, parameter in stored_tensors(model).items():
        parameter.data = random_parameter(name, parameter.shape, ".c_" in name)
    return model.eval()


def weights_of(model):
    """A tied head appears once, as in a published checkpoint."""
    return {name: parameter.detach() for name, parameter in stored_tensors(model).items()}


def save(folder, config, weights):
    """Writes config.json as given: transformers would respell it and fill in its defaults."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: w.contiguous() for name, w in weights.items()}, folder / "model.safetensors")
    return folder


def forward(model):
    """Returns a function from a list of tokens to the logits of the next token."""

    @torch.no_grad()
    def next_logits(tokens):
        return model(torch.tensor([tokens]), use_cache=False).logits[0, -1].float().numpy()

    return next_logits


def distance(ours, truth):
    return float(np.linalg.norm(ours - truth) / np.linalg.norm(truth))
