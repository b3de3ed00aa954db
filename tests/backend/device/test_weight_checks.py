"""ggml's rounding hides NaN and overflow, so such weights must not reach a device."""

import gguf
import numpy as np
import pytest
from support import synthetic
from support.devices import ON_GGML, needs_module, run

pytestmark = needs_module

F16_NAN, F16_INFINITY = 0x7E00, 0x7C00
QUANTISED_CACHE = ("-ctk", "q8_0", "-ctv", "q8_0")
SCALES = synthetic.UNIT_SCALES | synthetic.LOW_BIT_SCALES


def write(folder, mix):
    """A model, and its tensors, whose data writes through to it."""
    path = synthetic.write_gguf(folder / "tiny.gguf", mix=mix)
    return path, {tensor.name: tensor for tensor in gguf.GGUFReader(path, "r+").tensors}


@pytest.mark.parametrize("kind", SCALES, ids=lambda kind: kind.name)
def test_any_scale_of_a_block(tmp_path, kind):
    path, tensors = write(tmp_path, kind.name)
    run(path, *ON_GGML)
    tensor = tensors["blk.1.ffn_up.weight"]
    assert tensor.tensor_type == kind
    last_block = tensor.data[-1, -gguf.GGML_QUANT_SIZES[kind][1] :].view("<u2")
    for offset in SCALES[kind]:
        kept = last_block[offset // 2]
        for last_block[offset // 2] in (F16_NAN, F16_INFINITY):
            assert "weights are damaged" in run(path, *ON_GGML, status=4).stderr
        last_block[offset // 2] = kept


@pytest.mark.parametrize("name", ["attn_v", "attn_norm"])
@pytest.mark.parametrize("mix", ["F32", "F16", "BF16"])
def test_a_nan_before_a_quantised_cache(tmp_path, mix, name):
    path, tensors = write(tmp_path, mix)
    tensors[f"blk.1.{name}.weight"].data.view(np.uint8).reshape(-1)[-2048:][2:4] = 0xFF
    assert "weights are damaged" in run(path, *ON_GGML, *QUANTISED_CACHE, status=4).stderr


@pytest.mark.parametrize(
    ("up", "down"), [("attn_k", "attn_q"), ("attn_output", "attn_v"), ("ffn_norm", "ffn_up")]
)
def test_weights_that_leave_the_range(tmp_path, up, down):
    path, tensors = write(tmp_path, "F32")
    for exponent, status in [(10, 0), (7, 4)]:
        tensors[f"blk.1.{up}.weight"].data[:] *= 2.0**exponent
        tensors[f"blk.1.{down}.weight"].data[:] /= 2.0**exponent
        result = run(path, *ON_GGML, *QUANTISED_CACHE, status=status)
    assert "16-bit" in result.stderr
