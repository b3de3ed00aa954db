"""Reads the golden logits in tests/model/golden, and rebuilds their checkpoints without PyTorch."""

import hashlib
import json
import math
from dataclasses import dataclass, field

import gguf
import numpy as np

from support import packing, powerinfer, synthetic
from support.checkpoints import finish_gguf
from support.program import ROOT

FOLDER = ROOT / "tests" / "model" / "golden"
STORED_LOGITS = 40  # for each step, spread evenly over the vocabulary


def scale_noise(name, noise, transposed=False):
    """Turns noise of unit variance into a tensor's weights, as an array or a PyTorch tensor.

    Unlike transformers' own initial values, these make attention sharp and every term count.
    """
    if name.endswith("A_log"):
        return noise - 3
    if name.endswith("bias"):
        return 0.3 * noise
    if noise.ndim == 1:
        return 1 + 0.3 * noise
    is_table = any(part in name for part in ("embed", "wte", "wpe"))
    return noise * (0.5 if is_table else 1 / math.sqrt(noise.shape[0 if transposed else 1]))


def uniform_noise(key, shape):
    """NumPy may change its random streams between versions, so a hash supplies the bits."""
    bits = np.frombuffer(hashlib.shake_128(key.encode()).digest(2 * math.prod(shape)), "<i2")
    return bits.reshape(shape) * (math.sqrt(3) / 2**15)


def digest(tensors):
    total = hashlib.sha256()
    for name in sorted(tensors):
        total.update(name.encode())
        total.update(np.ascontiguousarray(tensors[name], "<f4"))
    return total.hexdigest()[:16]


def gguf_digest(path):
    """Leaves out the tensors that come from exp or pow, whose last bits depend on the library."""
    tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors}
    return digest({k: t for k, t in tensors.items() if not k.endswith("ssm_a") and "rope" not in k})


def sample(logits):
    return logits[..., np.linspace(0, logits.shape[-1] - 1, STORED_LOGITS).astype(int)]


def distances(ours, truth):
    """The relative error of each step's logits."""
    return np.linalg.norm(np.subtract(ours, truth), axis=-1) / np.linalg.norm(truth, axis=-1)


@dataclass
class Golden:
    """The recipe for a tiny checkpoint, and what the reference implementation makes of it."""

    family: str
    reference: str  # the implementation that computed the logits
    config: dict  # config.json, or for Bamboo the fields of a powerinfer.Shape
    tensors: list  # [name, shape], or [name with {} for the layer, shape, layers]
    gains: dict  # a tensor whose name contains a key is multiplied by that key's value
    prompt: list
    tolerance: float
    converts: bool  # whether `snug convert` can write the model as GGUF
    seed: int = 0
    weights_digest: str = ""
    gguf_digest: str | None = None  # of the tensors as llama.cpp's converter lays them out
    tokens: list = field(default_factory=list)  # the greedy continuation of the prompt
    logits: list = field(default_factory=list)  # a sample of the logits behind each token

    def weights(self):
        weights = {}
        for pattern, shape, *layers in self.tensors:
            gain = math.prod(gain for part, gain in self.gains.items() if part in pattern)
            for name in map(pattern.format, *layers) if layers else [pattern]:
                noise = uniform_noise(f"{self.seed} {name}", shape)
                weights[name] = np.float32(gain * scale_noise(name, noise, ".c_" in name))
        return weights

    def write(self, folder, weights):
        """Returns the checkpoint's path. Bamboo runs only from a PowerInfer file."""
        if self.family != "bamboo":
            return packing.write_folder(folder, self.config, weights)
        path, shape = folder / "model.powerinfer.gguf", powerinfer.Shape(**self.config)
        writer = gguf.GGUFWriter(path, shape.architecture)
        powerinfer.add_settings(writer, shape)
        synthetic.add_vocabulary(writer, shape.vocabulary)
        for name, weight in weights.items():
            writer.add_tensor(name, weight)
        finish_gguf(writer)
        with open(path, "r+b") as out:
            out.write(powerinfer.MAGIC)
        return path


def load():
    """Every committed golden, by the name of its case."""
    return {
        name: Golden(**fields)
        for path in sorted(FOLDER.glob("*.json"))
        for name, fields in json.loads(path.read_text()).items()
    }
