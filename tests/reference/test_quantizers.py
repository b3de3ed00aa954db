"""The K quantisers against those that llama-quantize calls, in the library beside it."""

import ctypes

import gguf
import numpy as np
import pytest
from support import rows

SHAPE = (256, 2048)
VALUES = {
    "normal": lambda rng: rng.standard_normal(SHAPE) * 0.02,
    "heavy tails": lambda rng: rng.standard_t(3, SHAPE) * 0.02,
    "uniform": lambda rng: rng.uniform(-1, 1, SHAPE),
    "positive": lambda rng: abs(rng.standard_normal(SHAPE)),
    "uneven columns": lambda rng: rng.standard_normal(SHAPE) * rng.lognormal(-5, 1, SHAPE[1]),
    "negative": lambda rng: -abs(rng.standard_normal(SHAPE)),
    "sparse": lambda rng: rng.standard_normal(SHAPE) * (rng.random(SHAPE) < 0.02),
    "flat groups": lambda rng: rng.standard_normal((SHAPE[0], SHAPE[1] // 32)).repeat(32, 1),
    "few levels": lambda rng: rng.integers(-8, 8, SHAPE) / 64,
    "tiny": lambda rng: rng.standard_normal(SHAPE) * 1e-5,
}


@pytest.fixture
def ggml_quantize(llama_cpp):
    folder = llama_cpp("llama-quantize").resolve().parent
    paths = [place / "libggml-base.so" for place in (folder, folder.parent / "lib")]
    found = [path for path in paths if path.exists()]
    if not found:
        pytest.skip("libggml-base.so is not beside llama-quantize")
    function = ctypes.CDLL(found[0]).ggml_quantize_chunk
    pointer = ctypes.c_void_p
    function.argtypes = [ctypes.c_int, pointer, pointer, *[ctypes.c_int64] * 3, pointer]

    def quantize(kind, values):
        stored = np.zeros(gguf.quant_shape_to_byte_shape(values.shape, kind), np.uint8)
        function(kind.value, values.ctypes.data, stored.ctypes.data, 0, *values.shape, None)
        return stored

    return quantize


@pytest.mark.parametrize("name", ["Q4_K", "Q5_K", "Q6_K"])
@pytest.mark.parametrize("spread", VALUES)
def test_values_are_those_of_llama_quantize(ggml_quantize, name, spread):
    """A group whose scale is zero may have any codes, so bytes could differ."""
    kind = gguf.GGMLQuantizationType[name]
    values = VALUES[spread](np.random.default_rng(4)).astype(np.float32)
    ours, theirs = rows.quantize(name, values), ggml_quantize(kind, values)
    np.testing.assert_array_equal(gguf.dequantize(ours, kind), gguf.dequantize(theirs, kind))
