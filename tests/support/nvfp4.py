"""NVFP4 files as llama.cpp's converter writes them, with a scale for each whole matrix."""

import gguf
import numpy as np

from support import synthetic

BLOCK_BYTES, BLOCK_SCALES = 36, 4
OCTAVE = 8  # codes of E4M3


def write(path, shape, has_scales):
    """The model is the same either way: each scale is a power of 2 that its blocks make up for."""
    counts = {
        name: size[0] if len(size) == 3 else 1
        for name, _, size in synthetic.tensors(shape)
        if name != "token_embd" and synthetic.type_of(name, size, shape, "NVFP4").name == "NVFP4"
    }
    suffixes = (".scale", ".input_scale") if has_scales else ()
    extras = [(name + suffix, count) for name, count in counts.items() for suffix in suffixes]
    synthetic.write_gguf(path, shape, "NVFP4", extras=extras)
    stored = {tensor.name: tensor.data for tensor in gguf.GGUFReader(path, "r+").tensors}
    rng = np.random.default_rng(0)
    for name, count in counts.items():
        codes = stored[f"{name}.weight"].reshape(count, -1, BLOCK_BYTES)[..., :BLOCK_SCALES]
        codes[:] = OCTAVE + codes % OCTAVE  # subnormal codes would not shift by whole octaves
        if has_scales:
            octaves = rng.integers(1, 13, count, np.uint8)
            codes += OCTAVE * octaves[:, None, None]
            stored[f"{name}.scale"][:] = 0.5**octaves
    return path
