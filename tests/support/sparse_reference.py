"""A PowerInfer model in plain NumPy: every neuron is computed, and the rejected ones are masked."""

import numpy as np

from support import powerinfer

OPT_POSITION_OFFSET = 2


def relu(x):
    return np.maximum(x, 0)


def as_int8(x):
    blocks = x.reshape(len(x), -1, 32)
    scales = np.maximum(np.abs(blocks).max(-1, keepdims=True), 1e-30) / 127
    return (np.round(blocks / scales) * scales).reshape(x.shape)


class Reference:
    """With `coded`, a matrix's input is rounded to 8 bits, as every engine does for quantised
    weights. Otherwise scores near the threshold would give another mask."""

    def __init__(self, path, coded=False):
        self.coded = coded
        self.keys, tensors = powerinfer.read(path)
        self.tensors = {name: values.astype(np.float64) for name, values in tensors.items()}
        self.architecture = self.keys["general.architecture"]
        self.gated = self.architecture in ("llama", "bamboo")
        self.heads = self.setting("attention.head_count")
        self.kv_heads = self.setting("attention.head_count_kv", self.heads)
        self.kept = []  # for each layer of the last call, the mask

    def setting(self, name, usual=None):
        return self.keys.get(f"{self.architecture}.{name}", usual)

    def linear(self, name, x):
        x = as_int8(x) if self.coded else x
        return x @ self.tensors[f"{name}.weight"].T + self.tensors.get(f"{name}.bias", 0)

    def norm(self, name, x):
        x = x if self.gated else x - x.mean(-1, keepdims=True)
        x = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)
        return x * self.tensors[f"{name}.weight"] + self.tensors.get(f"{name}.bias", 0)

    def rotate(self, x):
        if self.architecture == "opt":
            return x
        half = x.shape[-1] // 2
        angles = np.arange(len(x))[:, None, None] * 10000.0 ** (-np.arange(half) / half)
        one, other = (np.s_[::2], np.s_[1::2]) if self.gated else (np.s_[:half], np.s_[half:])
        turned = np.empty_like(x)
        turned[..., one] = x[..., one] * np.cos(angles) - x[..., other] * np.sin(angles)
        turned[..., other] = x[..., one] * np.sin(angles) + x[..., other] * np.cos(angles)
        return turned

    def attention(self, layer, x):
        count, width = x.shape
        size = width // self.heads
        if self.architecture == "falcon":
            bounds = [width, width + self.kv_heads * size]
            parts = np.split(self.linear(f"{layer}.attn_qkv", x), bounds, axis=1)
        else:
            parts = [self.linear(f"{layer}.attn_{part}", x) for part in "qkv"]
        queries, keys, values = (part.reshape(count, -1, size) for part in parts)
        keys, values = (
            part.repeat(self.heads // self.kv_heads, axis=1) for part in (self.rotate(keys), values)
        )
        scores = np.einsum("qhd,khd->hqk", self.rotate(queries), keys) / size**0.5
        shares = np.tril(np.exp(scores - scores.max(-1, keepdims=True)))
        mixed = np.einsum("hqk,khd->qhd", shares / shares.sum(-1, keepdims=True), values)
        return self.linear(f"{layer}.attn_output", mixed.reshape(count, width))

    def ffn(self, layer, x, residual, threshold):
        scores = self.linear(f"{layer}.fc2", relu(self.linear(f"{layer}.fc1", residual)))
        self.kept.append(scores >= threshold)
        up = self.linear(f"{layer}.ffn_up", x)
        activity = up if self.architecture == "llama" else relu(up)
        if self.gated:
            activity = activity * relu(self.linear(f"{layer}.ffn_gate", x))
        change = (activity * self.kept[-1]) @ self.tensors[f"{layer}.ffn_down_t.weight"]
        return change + self.tensors.get(f"{layer}.ffn_down_t.bias", 0)

    def logits(self, tokens, threshold=None):
        """A row for each token. A threshold of -inf gives the exact ReLU model."""
        if threshold is None:
            threshold = self.keys.get("powerinfer.sparse_threshold", 0)
        self.kept = []
        table = self.tensors["token_embd.weight"]
        x = table[tokens]
        if self.architecture == "opt":
            x = x + self.tensors["position_embd.weight"][OPT_POSITION_OFFSET:][: len(x)]
        for layer in (f"blk.{i}" for i in range(self.setting("block_count"))):
            normed = self.norm(f"{layer}.attn_norm", x)
            if self.architecture == "falcon":
                apart = f"{layer}.attn_norm_2.weight" in self.tensors
                attended = self.norm(f"{layer}.attn_norm_2", x) if apart else normed
                x = x + self.attention(layer, attended) + self.ffn(layer, normed, x, threshold)
            else:
                x = x + self.attention(layer, normed)
                x = x + self.ffn(layer, self.norm(f"{layer}.ffn_norm", x), x, threshold)
        return self.norm("output_norm", x) @ self.tensors.get("output.weight", table).T
