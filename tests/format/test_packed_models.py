"""Whole packed models against the same weights in f32."""

import subprocess
import sys
from functools import partial

import numpy as np
import pytest
from support import packing, synthetic
from support.packing import awq, compressed, early_gptq, fp8, gptq
from support.program import ROOT, logits, snug

PROMPT = list(range(3, 43))
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
COMPRESSED = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
PACKINGS = {
    "gptq": (gptq, GPTQ),
    "gptq act-order": (partial(gptq, group=32, shuffled=True), GPTQ | {"group_size": 32}),
    "gptq group 16": (partial(gptq, group=16), GPTQ | {"group_size": 16}),
    "gptq group 96": (partial(gptq, group=96, shuffled=True), GPTQ | {"group_size": 96}),
    "gptq 2 bits": (partial(gptq, bits=2, symmetric=True), GPTQ | {"bits": 2}),
    "gptq 3 bits": (partial(gptq, bits=3, shuffled=True), GPTQ | {"bits": 3}),
    "gptq 8 bits": (partial(gptq, bits=8, version=2), GPTQ | {"bits": 8, "format": "gptq_v2"}),
    "early gptq": (early_gptq, None),
    "awq": (awq, {"quant_method": "awq", "version": "gemm", "bits": 4, "group_size": 128}),
    "compressed": (partial(compressed, dtype="BF16", shuffled=True), COMPRESSED),
    "compressed channels": (partial(compressed, bits=8, group=-1, symmetric=True), COMPRESSED),
    "fp8": (fp8, {"quant_method": "fp8", "weight_block_size": [128, 128]}),
}


def write_pair(folder, packer_for, settings, shape=synthetic.TINY):
    packed, plain = packing.llama_tensors(packer_for, shape)
    config = packing.llama_config(shape)
    return (
        packing.write_folder(folder / "packed", config | {"quantization_config": settings}, packed),
        packing.write_folder(folder / "plain", config, plain),
    )


def assert_same_model(packed, plain, *flags):
    """Integer kernels round activations to 8 bits."""
    for prompt in (PROMPT, PROMPT[:1]):
        actual, expected = logits(packed, prompt, *flags)[0], logits(plain, prompt)[0]
        assert np.linalg.norm(actual - expected) < 0.04 * np.linalg.norm(expected)


@pytest.mark.parametrize("name", PACKINGS)
def test_logits_match_the_dequantised_model(tmp_path, name):
    packer, settings = PACKINGS[name]
    assert_same_model(*write_pair(tmp_path, lambda _: packer, settings))


def test_layers_may_differ_in_bits_and_order_or_stay_unquantised(tmp_path):
    def packer_for(module):
        if module.endswith(("k_proj", "0.mlp.up_proj")):
            return None
        return partial(gptq, bits=8 if "gate" in module else 4, shuffled="v_proj" not in module)

    assert_same_model(*write_pair(tmp_path, packer_for, GPTQ))


def test_a_damaged_group_index_stops_the_load(tmp_path):
    packed, _ = packing.llama_tensors(lambda _: gptq)
    packed["model.layers.1.mlp.up_proj.g_idx"][9] = 2
    packing.write_folder(tmp_path, packing.llama_config(), packed)
    assert "up_proj.g_idx" in snug("run", tmp_path, "--tokens", "1", "-n", 1, status=4).stderr


@pytest.mark.parametrize(
    "name", ["gptq-1b", "gptq-act-order-1b", "awq-1b", "llama-30b", "baichuan-13b", "llama-3.1-8b"]
)
def test_the_benchmarks_checkpoints_run(tmp_path, name):
    command = [sys.executable, ROOT / "bench" / "make_packed.py", name, tmp_path, "--tiny"]
    path = subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    assert 0.3 < logits(path, PROMPT, n=2)[0].std() < 3
