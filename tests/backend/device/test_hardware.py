"""A real accelerator against the CPU. SNUG_TEST_DEVICE names it, as `snug devices` does."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import powerinfer, synthetic, tiny_families
from support.devices import MODULE, PROMPT, assert_like_cpu, distances, hot_share_budget, run
from support.jobs import Session
from support.program import probe
from support.serving import TEXT, serving

DEVICE = os.environ.get("SNUG_TEST_DEVICE")
pytestmark = pytest.mark.skipif(not DEVICE, reason="SNUG_TEST_DEVICE names no accelerator")

ON_DEVICE = ("--device", DEVICE)
# GPUs sum products of many tokens in f16, and round activations to 8 bits for quantised weights.
TOLERANCE = 0.02
CODED_TOLERANCE = 0.1
# Decoding passes 256 KV cells, where a device changes graphs, and lasts until CUDA replays one.
LONG = {"prompt": (PROMPT * 7)[:251], "steps": 10}


@pytest.mark.parametrize("mix", ["F32", "F16", "BF16", *(t.name for t in synthetic.UNIT_SCALES)])
def test_weight_types(tmp_path, mix):
    path = synthetic.write_gguf(tmp_path / "model.gguf", mix=mix)
    tolerance = TOLERANCE if mix in ("F32", "F16") else CODED_TOLERANCE
    assert_like_cpu(path, ON_DEVICE, "-b", 36, tolerance=tolerance)


@pytest.mark.parametrize("layers", ["all", 2])
@pytest.mark.parametrize("family", tiny_families.FAMILIES)
def test_families(tmp_path, family, layers):
    """With every expert in use, rounding cannot tip the router's choice."""
    path = tiny_families.write(tmp_path / "tiny.gguf", family, used=8)
    assert_like_cpu(path, (*ON_DEVICE, "-ngl", layers), "-b", 48, tolerance=TOLERANCE, **LONG)


@pytest.mark.parametrize("flags", [(), ("-ncmoe", 2)])
@pytest.mark.parametrize(
    ("family", "kind", "used"),
    [("qwen3moe", "F32", 2), ("qwen3moe", "Q4_K", 8), ("gpt-oss", "MXFP4", 8)],
)
def test_experts(tmp_path, family, kind, used, flags):
    path = tiny_families.write(tmp_path / "tiny.gguf", family, kind, used=used)
    tolerance = TOLERANCE if kind == "F32" else CODED_TOLERANCE
    assert_like_cpu(path, (*ON_DEVICE, *flags), "-b", 16, tolerance=tolerance, steps=6)


@pytest.mark.parametrize(("kind", "tolerance"), [("q8_0", CODED_TOLERANCE), ("q4_0", 0.25)])
def test_quantised_caches(model, kind, tolerance):
    flags = ("-ctk", kind, "-ctv", kind)
    assert_like_cpu(model, (*ON_DEVICE, "-ngl", "all"), *flags, tolerance=tolerance, **LONG)


@pytest.mark.parametrize(
    ("size", "kv_heads"), [(32, 2), (80, 4), (128, 1), (256, 2), (512, 1), (512, 2), (512, 4)]
)
def test_head_sizes_and_groups(tmp_path, size, kv_heads):
    path = synthetic.write_gguf(tmp_path / "a.gguf", synthetic.Shape(head=size, kv_heads=kv_heads))
    assert_like_cpu(path, (*ON_DEVICE, "-ngl", "all"), tolerance=TOLERANCE, **LONG)


@pytest.mark.parametrize(("shape", "kind"), [("llama", "Q4_0"), ("falcon", "F16"), ("opt", "F16")])
def test_hot_neurons(tmp_path, shape, kind):
    path = powerinfer.write(tmp_path / "tiny.gguf", shape, kind, statistics=True, threshold=0.25)
    flags = ("-b", 16, "-c", 64)
    where = *ON_DEVICE, *hot_share_budget(path, 0.5, *ON_DEVICE, *flags)
    report = run(path, *where, *flags).json()
    assert report["neurons_on_devices"] > 0 and report["neurons_in_memory"] > 0
    assert_like_cpu(path, where, *flags, tolerance=CODED_TOLERANCE)


@pytest.mark.parametrize("family", ["qwen35moe", "gemma4", "gpt-oss"])
def test_several_sequences_share_passes(tmp_path, variables, family):
    variables({"SNUG_GGML": str(MODULE)})
    path = tiny_families.write(tmp_path / "tiny.gguf", family, used=8)
    passes = ["0:0:10:1,1:0:10:1,2:0:7:0,3:0:21:3", "0:10:1:1,1:10:1:1,2:7:1:1,3:21:1:1"]
    passes += ["3:22:2:2,1:11:2:2", "2:8:5:0", "0:11:3:2,1:0:3:2", "1:3:1:1,2:13:1:1"]
    done = [
        subprocess.run([probe("sequences"), path, where, *passes], capture_output=True, check=True)
        for where in (DEVICE, "none")
    ]
    ours, truth = (np.frombuffer(each.stdout, "<f4").reshape(19, -1) for each in done)
    assert 0 < distances(ours, truth).max() < TOLERANCE


@pytest.mark.parametrize("family", ["qwen35", "gemma4"])
def test_a_shared_prefix_is_copied_on_the_device(tmp_path, family):
    path = tiny_families.write(tmp_path / "tiny.gguf", family)
    results = []
    for devices in (DEVICE, "none"):
        with Session(path, 2, devices=devices, env={"SNUG_GGML": str(MODULE)}) as session:
            for name in range(2):
                assert session.start(name, [*(PROMPT * 7), 200 + name], 1)
            session.finish()
            results.append(session.end(1))
    assert min(result["reused"] for result in results) > 0
    assert distances(*(np.array(result["logits"]) for result in results)) < TOLERANCE


def test_a_servers_slots_keep_their_sequences_apart(model):
    """Rounding depends on the batch and may tip a close choice, so a few texts may differ."""
    bodies = [
        {"prompt": [3 + i] * (5 + 9 * i), "max_tokens": 6, "temperature": 0} for i in range(8)
    ]

    def texts(*flags):
        with serving(model, "-c", 256, *flags) as server, ThreadPoolExecutor(8) as clients:
            replies = clients.map(lambda body: server.post(TEXT, body).json(), bodies)
            return [reply["choices"][0]["text"] for reply in replies]

    ours, truth = texts(*ON_DEVICE, "-np", 4), texts("--device", "none", "-np", 1)
    assert len(set(truth)) == len(bodies)
    assert sum(one == other for one, other in zip(ours, truth, strict=True)) >= 6
