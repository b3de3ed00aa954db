"""Writes the golden logits in this folder, one JSON file for each model family.

Run it from tests/, with PyTorch and transformers: python -m model.golden.generate [FAMILY...]

The cases are those of tiny_models and tiny_family_cases, and their logits come from transformers.
transformers has no Baichuan and no Bamboo, so support/baichuan.py and support/sparse_reference.py
compute those two.
"""

import json
import math
import re
import sys
import tempfile
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from support import (
    powerinfer,
    sparse_reference,
    tiny_family_cases,
    tiny_family_gguf,
    tiny_gguf,
    tiny_golden,
    tiny_models,
)
from support.baichuan import VOCABULARY_2, Baichuan
from support.tiny_golden import Golden
from support.tiny_models import PROMPT
from torch.overrides import TorchFunctionMode

STEPS = 5
TOLERANCE = 0.003  # for the rounding of the f16 KV cache, which is mostly under 0.001
SEEDS = 500
# Rounding must not change a choice, so the last candidate chosen has to lead the first one left out
# by this many standard deviations of the scores.
TOKEN_MARGIN, ROUTER_MARGIN = 0.03, 0.002

# Gemma scales its embeddings up, so they would drown what the layers add. Its logits must still be
# large enough to meet the soft cap, and gpt-oss's activations to meet their clamp at 7. The gains
# on queries and keys soften attention that is sharp enough to magnify the KV cache's rounding.
GEMMA_GAINS = {"embed_tokens.": 0.1, "model.norm": 8}
# A norm would cancel a wrong factor in these outputs, unless they are as faint as its epsilon.
GEMMA4_FAINT_OUTPUTS = {"per_layer_projection.weight": 0.001, "experts.down_proj": 0.001}
FAMILY_GAINS = {
    "gemma2": GEMMA_GAINS | {"q_proj": 0.6},
    "gemma3": GEMMA_GAINS | {"q_norm": 0.2, "k_norm": 0.2},
    "gemma4": GEMMA_GAINS | GEMMA4_FAINT_OUTPUTS | {"q_norm": 0.2},
    "gemma4_unified": GEMMA_GAINS | {"q_norm": 0.2},
    "qwen3_5": {"q_norm": 0.2},
    "gpt_oss": {"gate_up_proj": 4},
}

# Each family has one "precise" case. Muting attention's output removes the rounding of the f16 KV
# cache, which would hide a difference as small as that between GELU and its tanh approximation.
# Faint embeddings make the norms' epsilon count.
ATTENTION_OUTPUTS = [
    "o_proj",
    "attn.c_proj",
    "attention.dense",
    "self_attn.out_proj",
    "attn_output",
]
EMBEDDINGS = ["embed_tokens.", "embeddings.", "embed_positions", "wte", "wpe", "token_embd"]
PRECISE_GAINS = dict.fromkeys(ATTENTION_OUTPUTS, 1e-10) | dict.fromkeys(EMBEDDINGS, 0.002)
PRECISE_TOLERANCE = 3e-5


class TransformersModel:
    """A reference model. `load` sets its weights, and returns a function from tokens to logits."""

    source = "transformers"

    def __init__(self, case, gguf_module):
        self.config, self.converts, self.gguf_module = case.config, case.gguf, gguf_module
        self.has_one_gguf_layout = case.gguf
        self.model = tiny_models.build(self.config)
        self.shapes = {name: w.shape for name, w in tiny_models.weights_of(self.model).items()}

    def load(self, golden, weights):
        for name, tensor in tiny_models.stored_tensors(self.model).items():
            tensor.data = torch.from_numpy(weights[name])
        return tiny_models.forward(self.model)

    def write_gguf(self, path):
        return self.gguf_module.write(path, self.model)


class BaichuanModel:
    source, converts = "support/baichuan.py", True

    def __init__(self, **sizes):
        self.model = Baichuan(**sizes)
        self.config = self.model.config
        # Converters may or may not normalise version 2's head, or reorder rows for an unused RoPE.
        self.has_one_gguf_layout = not self.model.alibi and self.model.vocabulary != VOCABULARY_2
        self.shapes = {name: weight.shape for name, weight in self.model.weights.items()}

    def load(self, golden, weights):
        self.model.weights = {name: torch.from_numpy(weight) for name, weight in weights.items()}
        return self.model

    def write_gguf(self, path):
        return self.model.write_gguf(path)


class BambooModel:
    """The exact ReLU model, as --no-predictors runs it."""

    source, converts, has_one_gguf_layout = "support/sparse_reference.py", False, False

    def __init__(self):
        shape = powerinfer.Shape("bamboo", width=64, ffn=160, kv_heads=2, predictor=32)
        self.config, self.shapes = asdict(shape), dict(powerinfer.tensors(shape))

    def load(self, golden, weights):
        with tempfile.TemporaryDirectory() as folder:
            model = sparse_reference.Reference(golden.write(Path(folder), weights))
        return lambda tokens: model.logits(tokens, -math.inf)[-1]


@dataclass(frozen=True)
class Recipe:
    family: str
    make_model: partial
    gains: dict = field(default_factory=dict)
    tolerance: float = TOLERANCE
    prompt: tuple = tuple(PROMPT)


def long_prompt_recipe():
    """Spans many pages of the KV cache, and reaches gpt-oss's default window and slow RoPE pairs.

    Every expert is in use, since some choice among this many tokens would always be narrow.
    """
    config = tiny_family_cases.GPT_OSS | {"num_experts_per_tok": 6}
    del config["sliding_window"]
    make_model = partial(TransformersModel, tiny_models.Case(config), tiny_family_gguf)
    return Recipe("gpt_oss", make_model, prompt=tuple(PROMPT * 20))


def list_recipes():
    recipes = {}
    for module, writer in ((tiny_models, tiny_gguf), (tiny_family_cases, tiny_family_gguf)):
        for name, case in module.CASES.items():
            family = case.config["model_type"].removesuffix("_text")
            make_model = partial(TransformersModel, case, writer)
            recipes[name] = Recipe(family, make_model, FAMILY_GAINS.get(family, {}))
    for name, sizes in {
        "baichuan-7b": {"alibi": False, "layers": 2},
        "baichuan-13b": {"alibi": True, "layers": 40, "width": 40, "ffn": 32},
        "baichuan2": {"alibi": False, "layers": 2, "width": 20, "vocabulary": VOCABULARY_2},
    }.items():
        recipes[name] = Recipe("baichuan", partial(BaichuanModel, **sizes))
    recipes["gpt-oss-long"] = long_prompt_recipe()
    recipes["bamboo"] = Recipe("bamboo", partial(BambooModel))
    for recipe in list(recipes.values()):
        precise = replace(recipe, gains=recipe.gains | PRECISE_GAINS, tolerance=PRECISE_TOLERANCE)
        recipes.setdefault(f"{recipe.family}-precise", precise)
    return recipes


RECIPES = list_recipes()


def margin(scores, chosen):
    """The least lead, over all rows, of the best `chosen` scores, in standard deviations."""
    ranked = -np.sort(-scores)
    return ((ranked[..., chosen - 1] - ranked[..., chosen]) / scores.std(-1)).min()


class RouterMargins(TorchFunctionMode):
    """Watches topk, with which every router in transformers chooses its experts."""

    least = math.inf

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function in (torch.topk, torch.Tensor.topk):
            chosen = kwargs["k"] if "k" in kwargs else args[1]
            if chosen < args[0].shape[-1]:
                self.least = min(self.least, margin(args[0].numpy(), chosen))
        return function(*args, **kwargs)


def decode(next_logits, prompt):
    """The greedy tokens and their logits, or None if a token or an expert wins too narrowly."""
    tokens, rows = [], []
    for _ in range(STEPS):
        with RouterMargins() as routers:
            rows.append(next_logits(prompt + tokens))
        if routers.least < ROUTER_MARGIN or margin(rows[-1], 1) < TOKEN_MARGIN:
            return None
        tokens.append(int(rows[-1].argmax()))
    return tokens, np.array(rows)


def group_layers(shapes):
    """Lists a tensor once for all the layers in which it has the same shape."""
    groups = {}
    for name, shape in shapes.items():
        layer = re.search(r"\.(\d+)\.", name)
        pattern = name.replace(layer[0], ".{}.", 1) if layer else name
        groups.setdefault((pattern, tuple(shape)), []).extend([int(layer[1])] if layer else [])
    return [
        [pattern, list(shape), *([layers] if layers else [])]
        for (pattern, shape), layers in groups.items()
    ]


def generate(name):
    """Takes the first seed that gives no narrow choice."""
    recipe = RECIPES[name]
    model = recipe.make_model()
    tensors = group_layers(model.shapes)
    gains = {k: gain for k, gain in recipe.gains.items() if any(k in t[0] for t in tensors)}
    golden = Golden(
        recipe.family,
        model.source,
        model.config,
        tensors,
        gains,
        list(recipe.prompt),
        recipe.tolerance,
        model.converts,
    )
    for golden.seed in range(SEEDS):
        weights = golden.weights()
        if decoded := decode(model.load(golden, weights), golden.prompt):
            break
    else:
        raise ValueError(f"{name}: every seed gives a narrow choice of token or expert")
    golden.tokens, rows = decoded
    golden.logits = [[float(f"{x:.6g}") for x in row] for row in tiny_golden.sample(rows)]
    golden.weights_digest = tiny_golden.digest(weights)
    if model.has_one_gguf_layout:
        with tempfile.TemporaryDirectory() as folder:
            golden.gguf_digest = tiny_golden.gguf_digest(model.write_gguf(Path(folder) / "x.gguf"))
    return golden


def to_json(goldens):
    """One line for each field, so that a diff shows which ones changed."""
    compact = partial(json.dumps, separators=(",", ":"))
    cases = []
    for name, golden in goldens.items():
        lines = [f'  "{key}": {compact(value)}' for key, value in asdict(golden).items()]
        cases.append(f' "{name}": {{\n' + ",\n".join(lines) + "\n }")
    return "{\n" + ",\n".join(cases) + "\n}\n"


def main(families):
    known = sorted({recipe.family for recipe in RECIPES.values()})
    if not set(families) <= set(known):
        sys.exit(f"the families are {', '.join(known)}")
    torch.set_num_threads(1)
    for family in families or known:
        goldens = {name: generate(name) for name in RECIPES if RECIPES[name].family == family}
        (tiny_golden.FOLDER / f"{family}.json").write_text(to_json(goldens))


if __name__ == "__main__":
    main(sys.argv[1:])
