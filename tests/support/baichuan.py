"""Baichuan in PyTorch. transformers has none, so this follows the published models' description."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from support import tiny_gguf, tiny_models

VOCABULARY_2 = 125696
EPSILON = 1e-6


def slopes(heads):
    """For 40 heads: 2^(-(h+1)/4) up to h = 31, then 2^(-(2(h-32)+1)/8)."""
    whole = 2 ** int(math.log2(heads))
    first = [2 ** (-8 * (h + 1) / whole) for h in range(whole)]
    return torch.tensor(first + [2 ** (-4 * (2 * h + 1) / whole) for h in range(heads - whole)])


def rotate(x):
    half = x.shape[-1] // 2
    angles = torch.outer(torch.arange(x.shape[-2]), 10000.0 ** -(torch.arange(half) / half))
    turned = torch.complex(x[..., :half], x[..., half:]) * torch.exp(1j * angles)
    return torch.cat([turned.real, turned.imag], -1)


@dataclass
class Baichuan:
    alibi: bool
    layers: int
    heads: int = 5
    width: int = 80
    ffn: int = 96
    vocabulary: int = tiny_models.VOCABULARY

    def __post_init__(self):
        shapes = {
            "model.embed_tokens": (self.vocabulary, self.width),
            "model.norm": (self.width,),
            "lm_head": (self.vocabulary, self.width),
        }
        for i in range(self.layers):
            for module, shape in {
                "input_layernorm": (self.width,),
                "self_attn.W_pack": (3 * self.width, self.width),
                "self_attn.o_proj": (self.width, self.width),
                "post_attention_layernorm": (self.width,),
                "mlp.gate_proj": (self.ffn, self.width),
                "mlp.up_proj": (self.ffn, self.width),
                "mlp.down_proj": (self.width, self.ffn),
            }.items():
                shapes[f"model.layers.{i}.{module}"] = shape
        self.weights = {
            f"{name}.weight": tiny_models.random_parameter(name, shape)
            for name, shape in shapes.items()
        }
        self.weights["lm_head.weight"] *= 0.5 + torch.arange(self.vocabulary)[:, None] % 7 / 3

    @property
    def config(self):
        return {
            "architectures": ["BaichuanForCausalLM"],
            "model_type": "baichuan",
            "num_hidden_layers": self.layers,
            "hidden_size": self.width,
            "intermediate_size": self.ffn,
            "num_attention_heads": self.heads,
            "vocab_size": self.vocabulary,
            "hidden_act": "silu",
            "rms_norm_eps": EPSILON,
            "tie_word_embeddings": False,
            "model_max_length" if self.alibi else "max_position_embeddings": 4096,
        }

    def norm(self, x, module):
        return F.rms_norm(x, (self.width,), self.weights[f"{module}.weight"], EPSILON)

    def linear(self, x, module):
        return x @ self.weights[f"{module}.weight"].T

    def attention(self, x, layer):
        packed = self.linear(x, f"{layer}.self_attn.W_pack")
        q, k, v = packed.reshape(len(x), 3, self.heads, -1).permute(1, 2, 0, 3)
        if not self.alibi:
            q, k = rotate(q), rotate(k)
        ahead = torch.arange(len(x)) - torch.arange(len(x))[:, None]
        scores = q @ k.mT / math.sqrt(q.shape[-1])
        if self.alibi:
            scores += slopes(self.heads)[:, None, None] * ahead
        mixed = scores.masked_fill(ahead > 0, -math.inf).softmax(-1) @ v
        return self.linear(mixed.transpose(0, 1).flatten(1), f"{layer}.self_attn.o_proj")

    def head(self):
        head = self.weights["lm_head.weight"]
        return F.normalize(head) if self.vocabulary == VOCABULARY_2 else head

    def __call__(self, tokens):
        x = self.weights["model.embed_tokens.weight"][tokens]
        for layer in (f"model.layers.{i}" for i in range(self.layers)):
            x = x + self.attention(self.norm(x, f"{layer}.input_layernorm"), layer)
            y = self.norm(x, f"{layer}.post_attention_layernorm")
            gate, up = (self.linear(y, f"{layer}.mlp.{part}_proj") for part in ("gate", "up"))
            x = x + self.linear(F.silu(gate) * up, f"{layer}.mlp.down_proj")
        return (self.head() @ self.norm(x[-1], "model.norm")).numpy()

    def write_gguf(self, path):
        """Like ik_llama.cpp's converter, this leaves the head as it is stored."""
        sizes = {**vars(self), "context": 4096, "kv_heads": self.heads}
        writer = tiny_gguf.start(path, "baichuan", sizes)
        writer.add_layer_norm_rms_eps(EPSILON)
        writer.add_rope_dimension_count(self.width // self.heads)
        writer.add_tensor_data_layout("Meta AI original pth")
        weights = {}
        for name, weight in self.weights.items():
            if "W_pack" in name:
                for part, rows in zip("qkv", weight.chunk(3), strict=True):
                    weights[name.replace("W_pack", f"{part}_proj")] = rows
            else:
                weights[name] = weight
        tiny_gguf.finish(writer, weights, sizes)
        return path
