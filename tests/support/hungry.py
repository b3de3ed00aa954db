"""Narrow models with many wide heads. A token takes about 32 KiB of KV cache, as it does in a model
of 1B parameters, and little arithmetic."""

from dataclasses import replace
from unittest import mock

from support import synthetic, tiny_families

CONTEXT = 16384
TOKEN_BYTES = 32 * 1024
DENSE = synthetic.Shape(16, 32, 32, 4, 4, vocabulary=288, context=CONTEXT, head=128)


def write_family(path, family, **settings):
    with mock.patch.multiple(tiny_families, WIDTH=32, FFN=32, HEADS=8, KV_HEADS=8):
        return tiny_families.write(path, family, "Q8_0", context=CONTEXT, **settings)


def write_shape(path, **changes):
    return synthetic.write_gguf(path, replace(DENSE, **changes), "F32")


WRITERS = {
    "dense": write_shape,
    "window": lambda path: write_family(path, "gemma3", layers=16, window=400),
    "hybrid": lambda path: write_family(path, "qwen35", layers=32),
    "shared": lambda path: write_family(path, "gemma4", layers=16, window=100),
    "experts": lambda path: write_shape(path, experts=16, experts_used=2),
    # These two have weights worth moving: 75 MiB that are mapped, and 130 MiB that need slots.
    "large": lambda path: write_shape(path, layers=8, width=256, vocabulary=60_000, tied=True),
    "large-experts": lambda path: write_shape(
        path, layers=8, width=128, ffn=128, experts=80, experts_used=2
    ),
}
