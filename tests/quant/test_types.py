"""Unpackers and quantisers against the gguf package and numpy."""

import subprocess

import gguf
import numpy as np
import pytest
from support import rows, synthetic

QUANTISED = (
    "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS "
    "IQ3_S IQ4_NL IQ4_XS MXFP4 NVFP4 TQ1_0 TQ2_0"
).split()
# Root-mean-square error on normal values, with a margin of 2%.
K_ERRORS = {"Q4_K": 0.073, "Q5_K": 0.037, "Q6_K": 0.018}
# Half the step of a subnormal f16 scale, times the largest multiple and code.
K_ERROR_FLOOR = 2**-25 * 128 * 32


def assert_same_bits(actual, expected):
    """NaNs need only be NaNs."""
    assert actual.shape == expected.shape
    numbers = ~np.isnan(expected)
    assert np.array_equal(~np.isnan(actual), numbers)
    assert actual[numbers].tobytes() == expected[numbers].tobytes()


def varied_values(columns):
    generator = np.random.default_rng(1)
    values = generator.standard_t(4, (400, columns)) * np.logspace(-9, 2, 400)[:, None]
    values[0] = 0
    values[1] = -0.25
    values[2] = np.resize([3, -3, 1.5], columns)
    values[3] = np.resize(np.arange(-127, 127, 8.5), columns)
    values[4] = np.resize([127, 0.49999997, 0.5, -0.5, 2.5, -0.49999997], columns)
    return values.astype(np.float32)


@pytest.mark.parametrize("name", QUANTISED)
def test_random_blocks_unpack_as_in_the_gguf_package(name):
    kind = gguf.GGMLQuantizationType[name]
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    columns = 1024 + block_values
    shape = (300, columns // block_values * block_bytes)
    stored = np.random.default_rng(kind.value).integers(0, 256, shape, np.uint8)
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(stored, kind)
    assert_same_bits(rows.unpack(name, columns, stored), expected)


def test_q1_0_has_a_sign_for_each_bit_from_the_lowest():
    """The gguf package cannot unpack it."""
    generator = np.random.default_rng(4)
    scales = generator.standard_normal((7, 9, 1)).astype("<f2")
    bits = generator.integers(0, 2, (7, 9, 128), np.uint8)
    blocks = [scales.view(np.uint8), np.packbits(bits, axis=2, bitorder="little")]
    expected = np.where(bits, scales, -scales).astype(np.float32).reshape(7, -1)
    assert_same_bits(rows.unpack("Q1_0", 9 * 128, np.concatenate(blocks, 2)), expected)


@pytest.mark.parametrize("kind", synthetic.BLOCK_TYPES, ids=lambda kind: kind.name)
def test_synthetic_rows_keep_their_inputs_scale(kind):
    stored = synthetic.random_rows(np.random.default_rng(5), 64, 4096, kind)
    lengths = np.linalg.norm(rows.unpack(kind.name, 4096, stored), axis=1)
    assert lengths.mean() == pytest.approx(1, abs=0.2)


def test_every_16_bit_float_unpacks():
    codes = np.resize(np.arange(65536, dtype=np.uint16), (64, 1031))
    assert_same_bits(rows.unpack("F16", 1031, codes), codes.view(np.float16).astype(np.float32))
    widened = (codes.astype(np.uint32) << 16).view(np.float32)
    assert_same_bits(rows.unpack("BF16", 1031, codes), widened)


@pytest.mark.parametrize(("name", "dtype"), [("F32", np.float32), ("F64", np.float64)])
def test_wide_floats_unpack(name, dtype):
    values = np.random.default_rng(2).standard_normal((3, 531)).astype(dtype)
    assert_same_bits(rows.unpack(name, 531, values), values.astype(np.float32))


@pytest.mark.parametrize("name", ["Q8_0", "Q4_0", "Q5_0", "BF16", "F16", "F32"])
def test_simple_quantisers_write_the_gguf_packages_bytes(name):
    values = varied_values(288 if name.startswith("Q") else 291)
    expected = gguf.quantize(values, gguf.GGMLQuantizationType[name])
    assert rows.quantize(name, values).tobytes() == expected.tobytes()


def test_f16_rounds_as_numpy_does_around_every_boundary():
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    middles = (halves + np.append(halves[1:], np.float32(65536))) / 2
    near = [np.nextafter(middles, np.float32(side)) for side in (0, np.inf)]
    values = np.concatenate([halves, middles, *near, np.float32([np.inf, np.nan, 1e30])])
    values = np.stack([values, -values])
    with np.errstate(over="ignore"):
        assert_same_bits(rows.quantize("F16", values).view(np.float16), values.astype(np.float16))


def round_trip(name, values):
    return gguf.dequantize(rows.quantize(name, values), gguf.GGMLQuantizationType[name])


@pytest.mark.parametrize("name", K_ERRORS)
def test_k_quantisers_keep_normal_values(name):
    values = np.random.default_rng(3).standard_normal((200, 512)).astype(np.float32)
    assert np.sqrt(np.mean((round_trip(name, values) - values) ** 2)) < K_ERRORS[name]


@pytest.mark.parametrize("name", K_ERRORS)
def test_k_quantisers_keep_flat_one_sided_sparse_and_tiny_rows(name):
    values = varied_values(512)
    sparse = values * (np.arange(512) % 97 == 0)
    values = np.concatenate([values, abs(values), -abs(values), sparse, values * 1e-30])
    errors = abs(round_trip(name, values) - values).max(axis=1)
    assert np.all(errors <= 1.5 * K_ERRORS[name] * abs(values).max(axis=1) + K_ERROR_FLOOR)


@pytest.mark.parametrize("name", ["Q8_0", "Q4_0", "Q5_0", *K_ERRORS])
@pytest.mark.parametrize("bad", [np.nan, -np.inf, 1e12, -3e38])
def test_values_that_cannot_be_stored_are_refused(name, bad):
    values = np.ones((1, 512), np.float32)
    values[0, 300] = bad
    with pytest.raises(subprocess.CalledProcessError) as refusal:
        rows.quantize(name, values)
    assert refusal.value.returncode == 1
