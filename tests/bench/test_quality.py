"""The parts of bench/quality.py that need no llama.cpp."""

import gguf
import numpy as np
import pytest
import quality
from support import synthetic
from support.program import probe

TOKENS = np.arange(3, 83).reshape(2, 40)


def rows(model, step):
    return quality.snug_rows(probe("text_logits"), model, TOKENS, step, "-t", 1)


def test_a_widened_model_keeps_its_logits_in_prefill_and_decoding(tmp_path):
    shape = synthetic.Shape(width=192, ffn=320, heads=3, kv_heads=1)
    narrow, wide = synthetic.write_gguf(tmp_path / "a.gguf", shape, "F32"), tmp_path / "b.gguf"
    quality.widen(narrow, wide)
    assert all(tensor.shape[0] % 256 == 0 for tensor in gguf.GGUFReader(wide).tensors)
    truth = quality.Truth(rows(narrow, 1))
    assert truth.divergences(rows(wide, 0)).max() < 1e-4


def test_divergence_of_known_distributions():
    truth = quality.Truth(np.log([[0.5, 0.5], [0.9, 0.1]]))
    expected = [0.5 * np.log(0.5 / 0.25) + 0.5 * np.log(0.5 / 0.75), 0]
    assert truth.divergences(np.log([[0.25, 0.75], [0.9, 0.1]])) == pytest.approx(expected)
