"""Helpers for the tests of accelerators."""

import json
import re

import numpy as np
import pytest

from support.program import BUILD, logits, probe, snug

MIB = 1 << 20
GIB = 1 << 30
MODULE = BUILD / "snug-ggml"
PROMPT = list(range(3, 43))
ON_GGML = ("--device", "ggml-cpu")
ON_TWO_CARDS = ("--device", "Card0,Card1")

needs_module = pytest.mark.skipif(
    not MODULE.exists(), reason="there is no device module: see 'make test-devices'"
)

FLOATS = ["F32", "F16", "BF16"]
BLOCKS = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]
ABILITIES = "arithmetic gather rms_norm layer_norm rope partial_rope attention".split()
ABILITIES += ["silu", "gelu", "gelu_tanh", "relu"]
LATER_ABILITIES = "sigmoid clamped_swiglu scale tanh sinks flash_sinks flash_cap route".split()
LATER_ABILITIES += ["expert_biases", "convolve", "delta_net"]


def card(size, **changes):
    """What ggml's CUDA back end answers, going by its source."""
    heads = [40, 64, 72, 80, 96, 112, 128, 256]
    return {
        "name": "CUDA",
        "description": "A card",
        "backend": "cuda",
        "bus_id": "",
        "kind": "discrete",
        "total_bytes": size,
        "free_bytes": size,
        "headroom_bytes": 640 * MIB,
        "driver_bytes": 256 * MIB,
        "host_bytes": 896 * MIB,
        "alignment": 128,
        "row_padding": 512,
        "max_tensor_bytes": 64 * GIB,
        "matrix_types": FLOATS + BLOCKS,
        "expert_types": FLOATS + BLOCKS,
        "cache_types": ["F16", "Q8_0", "Q4_0"],
        "abilities": ABILITIES + LATER_ABILITIES,
        "flash_heads": {"F16 F16": heads, "Q8_0 Q8_0": [64, 96, 128, 256]},
    } | changes


def npu(size):
    """The same for CANN on an Ascend 910B."""
    return card(
        size,
        name="CANN",
        backend="cann",
        headroom_bytes=GIB,
        matrix_types=[*FLOATS, "Q4_0", "Q8_0"],
        expert_types=[*FLOATS, "Q4_0", "Q8_0"],
        abilities=ABILITIES,
        cache_types=["F16"],
        flash_heads={"F16 F16": list(range(8, 513, 8))},
    )


def write_record(path, devices):
    numbered = [device | {"name": f"{device['name']}{i}"} for i, device in enumerate(devices)]
    path.write_text(json.dumps({"devices": numbered}))
    return path


def shim(cards=(GIB, GIB), **settings):
    """The variables that put tests/backend/device/shim.c before ggml."""
    return {
        "LD_PRELOAD": str(probe("libggml_shim.so")),
        "ASAN_OPTIONS": "verify_asan_link_order=0",
        "SHIM_CARDS": ",".join(map(str, cards)),
        **{f"SHIM_{name.upper()}": str(text) for name, text in settings.items()},
    }


def run(model, *flags, prompt=PROMPT, **options):
    tokens = ",".join(map(str, prompt))
    greedy = ["--temp", 0, "--ignore-eos", "--json"]
    return snug("run", model, "--tokens", tokens, "-n", 4, *greedy, *flags, **options)


def host_expert_layers(plan):
    """The layers that are on a device without their experts."""
    return sum(map(int, re.findall(r"the experts of (\d+) layer", plan["device_note"] or "")))


def logged(path, what, index):
    lines = [line.split() for line in path.read_text().splitlines()]
    return [int(amount) for kind, owner, amount in lines if (kind, int(owner)) == (what, index)]


def distances(ours, truth):
    return np.linalg.norm(ours - truth, axis=-1) / np.linalg.norm(truth, axis=-1)


def assert_like_cpu(model, on_devices, *flags, tolerance, prompt=PROMPT, steps=3):
    """Rounding may tip a greedy choice, after which the two runs are of different texts."""
    ours, new = logits(model, prompt, "-t", 1, *on_devices, *flags, n=steps)
    truth, theirs = logits(model, prompt, "-t", 1, "--device", "none", *flags, n=steps)
    if new != theirs:
        rows = [
            logits(model, prompt + new[:i], "--device", "none", *flags)[0] for i in range(steps)
        ]
        truth = np.concatenate(rows)
    worst = distances(ours, truth).max()
    assert 0 < worst < tolerance, f"the logits are {worst} apart"


def hot_share_budget(model, share, *flags):
    """A budget for all of a PowerInfer model's layers, and for about this share of its neurons."""
    (whole,) = snug("plan", model, *flags, "--json").json()["devices"]
    size = whole["planned_bytes"] - int((1 - share) * whole["neuron_bytes"])
    return "--vram-budget", f"{size}B"
