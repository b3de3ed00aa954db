"""Single packed weights: bound, read in ranges, repacked and unpacked."""

import subprocess
from functools import partial

import numpy as np
import pytest
from support import packing
from support.packing import awq, compressed, early_gptq, fp8, gptq
from support.program import probe

MODULE = "model.layers.0.mlp.down_proj"


def gptq_settings(**settings):
    return {"quant_method": "gptq", "bits": 4, "group_size": 128} | settings


def awq_settings(**settings):
    return {"quant_method": "awq", "version": "gemm", "group_size": 128} | settings


def compressed_settings(scheme=None, **weights):
    group = {"weights": {"group_size": 128} | weights} | (scheme or {})
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": group},
    }


class Weight:
    def __init__(self, folder, packer, settings, rows=168, columns=640):
        self.folder, self.settings, self.shape = folder, settings, (rows, columns)
        self.parts, self.values = packer(np.random.default_rng(5), rows, columns)
        self.others = {}

    def run(self, read_rows=1024, repack_rows=1024):
        config = {"model_type": "llama", "quantization_config": self.settings}
        tensors = {f"{MODULE}.{suffix}": part for suffix, part in self.parts.items()}
        packing.write_folder(self.folder, config, tensors | self.others)
        command = [probe("weight_rows"), self.folder, MODULE, *self.shape, read_rows, repack_rows]
        return subprocess.run([str(part) for part in command], capture_output=True, check=False)

    def assert_read(self, rounding=0.0):
        for ranges in [(1024, 1024), (96, 32)]:
            result = self.run(*ranges)
            assert result.returncode == 0, result.stderr
            actual = np.frombuffer(result.stdout, np.float32).reshape(self.shape)
            assert abs(actual - self.values).max() <= rounding * abs(self.values).max()

    def assert_refused(self, *words):
        result = self.run()
        assert result.returncode == 4, result.stderr
        for word in words:
            assert word in result.stderr.decode()


@pytest.fixture
def make(tmp_path):
    return partial(Weight, tmp_path)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("group", [-1, 16, 24, 128, 256])
@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("version", [1, 2])
def test_gptq(make, bits, group, shuffled, version):
    packer = partial(gptq, bits=bits, group=group, shuffled=shuffled, version=version)
    name = {1: "gptq", 2: "gptq_v2"}[version]
    make(packer, gptq_settings(bits=bits, group_size=group, checkpoint_format=name)).assert_read()


@pytest.mark.parametrize("packer", [gptq, compressed])
@pytest.mark.parametrize("bits", [3, 4, 8])
@pytest.mark.parametrize("columns", [100, 4544, 11008, 28672, 53248])
def test_reordered_rows_of_any_length(make, packer, bits, columns):
    settings = (
        gptq_settings(group_size=64) if packer is gptq else compressed_settings(group_size=64)
    )
    packer = partial(packer, bits=bits, group=64, shuffled=True)
    make(packer, settings, rows=50, columns=columns).assert_read()


@pytest.mark.parametrize("packer", [gptq, awq, compressed])
@pytest.mark.parametrize(("dtype", "rounding"), [("BF16", 0), ("F32", 2e-7)])
def test_scales_of_other_types(make, packer, dtype, rounding):
    make(partial(packer, dtype=dtype), None).assert_read(rounding)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_the_first_gptq_files_have_scaled_zeros(make, bits):
    make(partial(early_gptq, bits=bits), None).assert_read()


@pytest.mark.parametrize("group", [-1, 32, 256])
def test_an_undeclared_group_size_comes_from_the_shapes(make, group):
    make(partial(gptq, group=group, g_idx=False), None).assert_read()


def test_an_undeclared_group_size_that_could_be_either_is_refused(make):
    make(partial(gptq, group=96, g_idx=False), None, columns=192).assert_refused("group_size")


def test_dynamic_overrides_bits_and_group_size(make):
    settings = gptq_settings(group_size=32, dynamic={"+:.*down.*": {"bits": 8, "group_size": 96}})
    make(partial(gptq, bits=8, group=96), settings, columns=192).assert_read()


def test_the_newer_key_for_the_format_is_read(make):
    make(partial(gptq, version=2), gptq_settings(format="GPTQ_V2")).assert_read()


@pytest.mark.parametrize(("group", "columns"), [(-1, 72), (32, 640), (128, 640), (128, 4544)])
def test_awq(make, group, columns):
    settings = awq_settings(version="GEMM", group_size=group)
    make(partial(awq, group=group), settings, columns=columns).assert_read()


def test_awq_with_its_first_settings_file(make):
    make(awq, {"w_bit": 4, "q_group_size": 128, "version": "GEMM"}).assert_read()


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("group", [-1, 32, 128])
@pytest.mark.parametrize(
    "options", [{"symmetric": True}, {}, {"packed_zeros": False}, {"shuffled": True}]
)
def test_compressed_tensors(make, bits, group, options):
    packer = partial(compressed, bits=bits, group=group, **options)
    make(packer, compressed_settings(group_size=group), rows=165, columns=644).assert_read()


def test_an_order_that_was_never_set_is_the_natural_one(make):
    weight = make(compressed, compressed_settings())
    weight.parts["weight_g_idx"] = np.full(640, -1, np.int32)
    weight.assert_read()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"block": (48, 80), "dtype": "BF16"},
        {"block": (1, -1), "name": "weight_scale"},
        {"block": (1, -1), "name": "weight_scale", "rank": 1},
        {"block": (-1, -1), "name": "weight_scale", "rank": 0},
    ],
)
def test_fp8(make, options):
    settings = {"quant_method": "fp8", "weight_block_size": options.get("block", (128, 128))}
    make(partial(fp8, **options), settings, rows=300, columns=650).assert_read()


@pytest.mark.parametrize("packer", [gptq, awq, partial(compressed, symmetric=True), fp8])
def test_rows_keep_about_their_stored_width(make, packer):
    weight = make(packer, None, rows=128, columns=4096)
    stored = sum(getattr(part, "bits", part).nbytes for part in weight.parts.values())
    assert 128 * int(weight.run().stderr.split()[1]) < 1.04 * stored


@pytest.mark.parametrize(
    ("packer", "settings", "word"),
    [
        (gptq, gptq_settings(checkpoint_format="marlin"), "marlin"),
        (gptq, gptq_settings(is_marlin_format=True), "Marlin"),
        (gptq, gptq_settings(format="bitblas"), "bitblas"),
        (gptq, gptq_settings(checkpoint_format="gptq_p"), "gptq_p"),
        (gptq, gptq_settings(checkpoint_format=2), "checkpoint_format"),
        (gptq, gptq_settings(pack_dtype="int16"), "int16"),
        (gptq, gptq_settings(adapter={"name": "lora"}), "adapter"),
        (gptq, {"quant_method": "auto-round"}, "auto-round"),
        (awq, awq_settings(version="GEMV"), "GEMV"),
        (awq, awq_settings(format="gemv_fast"), "gemv_fast"),
        (awq, awq_settings(backend="llm-awq"), "llm-awq"),
        (compressed, compressed_settings() | {"format": "marlin-24"}, "marlin-24"),
        (compressed, compressed_settings() | {"transform_config": {"u": 1}}, "transform_config"),
        (compressed, compressed_settings({"input_activations": {"type": "int"}}), "activations"),
        (compressed, compressed_settings(actorder="group"), "weight_g_idx"),
        (partial(compressed, symmetric=True), compressed_settings(symmetric=False), "zero_point"),
    ],
)
def test_other_settings_are_refused_by_name(make, packer, settings, word):
    make(packer, settings).assert_refused(word)


@pytest.mark.parametrize(
    ("suffixes", "word"),
    [
        (["weight", "weight.absmax"], "bitsandbytes"),
        (["weight", "scales", "biases"], "MLX"),
        (["B", "s"], "Marlin"),
        (["q_weight"], "EXL2"),
        (["weight_packed", "weight_global_scale"], "NVFP4"),
        (["weight", "weight_scale"], "U8"),
    ],
)
def test_other_layouts_are_refused_by_name(make, suffixes, word):
    weight = make(gptq, None)
    weight.parts = {suffix: np.zeros((168, 640), np.uint8) for suffix in suffixes}
    weight.assert_refused(word, MODULE)


def test_awqs_scaled_activation_is_refused(make):
    weight = make(awq, awq_settings())
    weight.others["model.layers.0.mlp.act.scales"] = np.ones(640, np.float16)
    weight.assert_refused("mlp.act.scales")


PARTS = [
    (gptq, "qweight qzeros scales g_idx"),
    (early_gptq, "qweight zeros scales"),
    (awq, "qweight qzeros scales"),
    (partial(compressed, shuffled=True), "weight_packed weight_zero_point weight_g_idx"),
]


@pytest.mark.parametrize(
    ("packer", "suffix"), [(packer, name) for packer, names in PARTS for name in names.split()]
)
@pytest.mark.parametrize(
    "damage",
    [lambda part: part[..., :-1], lambda part: part[None], lambda part: part.astype(np.uint8)],
)
def test_a_part_of_the_wrong_shape_or_type_is_named(make, packer, suffix, damage):
    weight = make(packer, awq_settings() if packer is awq else None)
    weight.parts[suffix] = damage(weight.parts[suffix])
    weight.assert_refused(f"{MODULE}.{suffix}")


@pytest.mark.parametrize(
    ("packer", "suffix"),
    [(gptq, "qzeros"), (awq, "scales"), (compressed, "weight_scale"), (fp8, "weight_scale_inv")],
)
def test_a_missing_part_is_named(make, packer, suffix):
    weight = make(packer, {"quant_method": "fp8"} if packer is fp8 else None)
    del weight.parts[suffix]
    weight.assert_refused(f"{MODULE}.{suffix}", "missing")


@pytest.mark.parametrize(
    ("group", "word"), [(-1, "group -1"), (5, "group 5"), (2**31 - 1, "0 to 4"), (4, "uneven")]
)
def test_a_wrong_group_index_is_refused(make, group, word):
    weight = make(gptq, gptq_settings())
    weight.parts["g_idx"][7] = group
    weight.assert_refused("g_idx", word)
