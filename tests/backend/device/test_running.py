"""Models on ggml's CPU back end, which the shim also makes into several cards."""

import json
import subprocess
from functools import partial

import numpy as np
import pytest
from support import nvfp4, packing, synthetic
from support.devices import (
    MIB,
    MODULE,
    ON_GGML,
    ON_TWO_CARDS,
    PROMPT,
    assert_like_cpu,
    distances,
    logged,
    needs_module,
    run,
    shim,
)
from support.packing import awq, compressed, early_gptq, fp8, gptq
from support.program import SANITIZED, logits, probe, snug

pytestmark = needs_module

# ggml rounds activations to the weights' 16 bits, or like Snug to 8 bits in blocks.
FLOAT_TOLERANCE = 0.01
CODED_TOLERANCE = 0.05
PACKED_VALUES = 2 * (2 * 256 * 256 + 2 * 256 * 128 + 3 * 256 * 512)


def windowed(folder, window=70):
    synthetic.write_folder(folder, synthetic.Shape(layers=3, context=1024), "F32")
    config = json.loads((folder / "config.json").read_text())
    changes = {"model_type": "mistral", "architectures": None, "sliding_window": window}
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


def test_nvfp4_scales_apply_on_a_device_and_keep_experts_off_it(tmp_path):
    dense = nvfp4.write(tmp_path / "dense.gguf", synthetic.TINY, True)
    assert snug("plan", dense, *ON_GGML, "--json").json()["device_note"] is None
    shape = synthetic.Shape(ffn=256, experts=4, experts_used=2)
    mixture = nvfp4.write(tmp_path / "mixture.gguf", shape, True)
    assert (
        "a scale to each expert" in snug("plan", mixture, *ON_GGML, "--json").json()["device_note"]
    )
    for path in dense, mixture:
        ours, truth = logits(path, PROMPT, *ON_GGML)[0], logits(path, PROMPT)[0]
        assert np.linalg.norm(ours - truth) < CODED_TOLERANCE * np.linalg.norm(truth)


MIXES = ["F32", "F16", "BF16", "Q4_K_M", *(kind.name for kind in synthetic.UNIT_SCALES)]


@pytest.mark.parametrize("mix", MIXES)
def test_every_stored_type_runs_on_a_device(tmp_path, mix):
    path = synthetic.write_gguf(tmp_path / "model.gguf", mix=mix)
    snug("convert", path, tmp_path / "exact.gguf", "--type", "F32")
    assert snug("plan", path, *ON_GGML, "--json").json()["device_note"] is None
    ours, truth = logits(path, PROMPT, *ON_GGML)[0], logits(tmp_path / "exact.gguf", PROMPT)[0]
    assert distances(ours, truth) < (FLOAT_TOLERANCE if mix in ("F32", "F16") else CODED_TOLERANCE)


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
COMPRESSED = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
AWQ = {"quant_method": "awq", "version": "gemm", "bits": 4, "group_size": 128}
# A packer, its settings, and the bits that a value then takes on the device.
PACKINGS = {
    "gptq": (gptq, GPTQ, 5.5),
    "gptq symmetric": (partial(gptq, symmetric=True), GPTQ | {"sym": True}, 4.5),
    "gptq act-order": (partial(gptq, group=32, shuffled=True), GPTQ | {"group_size": 32}, 5.5),
    "gptq 2 bits": (partial(gptq, bits=2), GPTQ | {"bits": 2}, 4.5),
    "gptq 3 bits": (partial(gptq, bits=3, shuffled=True), GPTQ | {"bits": 3}, 4.5),
    "gptq 8 bits": (partial(gptq, bits=8, version=2), GPTQ | {"bits": 8, "format": "gptq_v2"}, 16),
    "early gptq": (early_gptq, None, 5),
    "awq": (awq, AWQ, 5.5),
    "compressed": (partial(compressed, dtype="BF16", shuffled=True), COMPRESSED, 5.5),
    "compressed 8": (partial(compressed, bits=8, group=-1, symmetric=True), COMPRESSED, 8.5),
    "fp8": (fp8, {"quant_method": "fp8", "weight_block_size": [128, 128]}, 16),
}


def write_packed(folder, packer, settings, shape=synthetic.TINY):
    packed, plain = packing.llama_tensors(lambda _: packer, shape)
    config = packing.llama_config(shape)
    return (
        packing.write_folder(folder / "packed", config | {"quantization_config": settings}, packed),
        packing.write_folder(folder / "plain", config, plain),
    )


def assert_packing_runs(packed, plain, bits, *flags):
    for prompt in (PROMPT, PROMPT[:1]):
        ours, truth = logits(packed, prompt, *flags, "-ngl", 2)[0], logits(plain, prompt)[0]
        assert distances(ours, truth).max() < CODED_TOLERANCE
    (device,) = snug("plan", packed, *flags, "-ngl", 2, "--json").json()["devices"]
    assert device["weight_bytes"] == pytest.approx(PACKED_VALUES * bits / 8, abs=24_000)


@pytest.mark.parametrize("name", PACKINGS)
def test_packed_checkpoints_reach_a_device_in_the_narrowest_type_that_holds_them(tmp_path, name):
    packer, settings, bits = PACKINGS[name]
    assert_packing_runs(*write_packed(tmp_path, packer, settings), bits, *ON_GGML)


def test_a_device_with_fewer_types_takes_a_wider_one(tmp_path, variables):
    variables(shim(fault="no Q5_0"))
    assert_packing_runs(*write_packed(tmp_path, awq, AWQ), 8.5, "--device", "Card0")


def test_groups_that_no_ggml_type_has_stay_on_the_cpu(tmp_path):
    packed, _ = write_packed(tmp_path, partial(gptq, group=16), GPTQ | {"group_size": 16})
    assert "cannot multiply INT4 in groups of 16" in run(packed, *ON_GGML).stderr
    assert_like_cpu(packed, ON_GGML, tolerance=FLOAT_TOLERANCE)


def test_a_false_claim_of_symmetry_is_caught(tmp_path):
    packed, _ = write_packed(tmp_path, gptq, GPTQ | {"sym": True})
    assert '"sym": true' in run(packed, *ON_GGML, status=4).stderr


@pytest.mark.parametrize(
    "flags", ["", "-ts 1,2", "-ngl 1", "-ngl 6", "-sm none", "--vram-budget 5M,6M -b 16"]
)
def test_placements_agree_with_the_cpu_and_allocate_what_they_plan(
    model, tmp_path, variables, flags
):
    placement = [*ON_TWO_CARDS, *flags.split()]
    variables(shim(fault="small buffers"))
    assert_like_cpu(model, placement, tolerance=FLOAT_TOLERANCE)
    report = run(model, *placement, env={"SHIM_LOG": tmp_path / "log"}).json()
    planned = snug("plan", model, *placement, "--tokens", "1," * 39 + "1", "-n", 4, "--json").json()
    for index, (device, plan) in enumerate(zip(report["devices"], planned["devices"], strict=True)):
        allocated = sum(logged(tmp_path / "log", "allocation", index))
        assert allocated == plan["planned_bytes"] - plan["headroom_bytes"]
        assert allocated == device["allocated_bytes"]


def test_layers_that_a_device_cannot_run_stay_on_the_cpu_between_those_that_it_can(
    tmp_path, variables
):
    path = synthetic.write_gguf(tmp_path / "mixed.gguf", synthetic.Shape(layers=8), "Q4_K_M")
    variables(shim(fault="no Q6_K"))
    report = run(path, *ON_TWO_CARDS).json()
    assert [device["layers"] for device in report["devices"]] == [2, 2]
    assert "4 layers stay on the CPU: Card0 cannot multiply Q6_K" in report["device_note"]
    assert_like_cpu(path, ON_TWO_CARDS, tolerance=2 * CODED_TOLERANCE)


@pytest.mark.parametrize("fault", ["none", "no flash"])
def test_a_window_wraps_around_a_devices_cache(tmp_path, variables, fault):
    variables(shim(fault=fault))
    flags = [*ON_TWO_CARDS, "-ngl", 2]
    assert_like_cpu(
        windowed(tmp_path), flags, "-b", 48, prompt=PROMPT * 15, tolerance=FLOAT_TOLERANCE
    )


@pytest.mark.parametrize(("group", "flash"), [(1, False), (2, False), (4, True)])
def test_wide_heads_get_flash_attention_where_cuda_has_a_kernel(tmp_path, variables, group, flash):
    shape = synthetic.Shape(layers=1, head=512, kv_heads=4 // group)
    path, flags = synthetic.write_gguf(tmp_path / "wide.gguf", shape), ["--device", "Card0"]
    variables(shim(fault="CUDA's wide heads"))
    assert_like_cpu(path, flags, tolerance=FLOAT_TOLERANCE)
    (device,) = snug("plan", path, *flags, "-c", 8192, "-b", 64, "--json").json()["devices"]
    scores_bytes = 8192 * 64 * shape.heads * 4
    assert (device["scratch_bytes"] < scores_bytes) == flash


@pytest.mark.parametrize("kinds", [("q8_0", "q8_0"), ("q8_0", "f16"), ("q4_0", "q4_0")])
def test_quantised_caches(model, kinds):
    tolerance = 0.25 if "q4_0" in kinds else CODED_TOLERANCE
    assert_like_cpu(model, ON_GGML, "-ctk", kinds[0], "-ctv", kinds[1], tolerance=tolerance)


@pytest.mark.parametrize("fault", ["none", "no flash"])
def test_several_sequences_share_passes(tmp_path, variables, fault):
    passes = ["0:0:10:1,1:0:10:1,2:0:7:0,3:0:21:3", "0:10:1:1,1:10:1:1,2:7:1:1,3:21:1:1"]
    passes += ["3:22:2:2,1:11:2:2", "2:3:5:0", "1:13:1:1,2:8:1:1"]
    passes += [f"0:{at}:47:0,1:{14 + at // 47}:1:1" for at in range(11, 400, 47)]
    passes += ["0:434:1:1,1:23:1:1"]
    variables(shim(fault=fault) | {"SNUG_GGML": str(MODULE)})
    done = [
        subprocess.run(
            [probe("sequences"), windowed(tmp_path), where, *passes],
            capture_output=True,
            check=True,
        )
        for where in ("Card0,Card1", "none")
    ]
    ours, truth = (np.frombuffer(run.stdout, "<f4").reshape(26, -1) for run in done)
    assert 0 < distances(ours, truth).max() < FLOAT_TOLERANCE
    assert done[0].stderr == done[1].stderr == b"0\n", "the window has overwritten position 9"


def test_speculation_and_scoring_work_on_devices(model, variables):
    variables(shim())
    plain = run(model, *ON_TWO_CARDS, "-n", 24, "--draft", 0).json()
    drafted = run(model, *ON_TWO_CARDS, "-n", 24, "-md", model, "--draft", 4).json()
    assert drafted["tokens"] == plain["tokens"] and drafted["accepted_tokens"] > 10

    scoring = ["perplexity", model, "--tokens", ",".join(map(str, PROMPT * 4)), "-c", 64, "--json"]
    ours, truth = (snug(*scoring, "--device", on).json() for on in ("Card0,Card1", "none"))
    assert ours["devices"][1]["graphs_run"] > 2
    assert ours["perplexity"] == pytest.approx(truth["perplexity"], rel=0.005)
    snug("bench", model, *ON_TWO_CARDS, "-np", 3, "-p", 8, "-n", 4, "-d", 20, "-r", 2)


def test_graphs_are_reused_between_tokens(model, tmp_path, variables):
    def graphs_for(tokens):
        variables(shim(log=tmp_path / str(tokens)))
        (device,) = run(model, "--device", "Card0", "-n", tokens, "--draft", 0).json()["devices"]
        assert device["graphs_run"] >= tokens
        return len(logged(tmp_path / str(tokens), "graph", 0))

    assert graphs_for(2) == graphs_for(200) == graphs_for(300) - 1


@pytest.mark.skipif(SANITIZED, reason="a sanitizer takes memory of its own")
def test_uploads_take_little_of_the_host_and_the_rest_streams(tmp_path, variables):
    shape = synthetic.Shape(layers=12, width=1024, ffn=4096, heads=16, kv_heads=4)
    path = synthetic.write_gguf(tmp_path / "large.gguf", shape, "Q8_0")
    flags = [*ON_GGML, "-b", 16, "-c", 64]
    result = run(path, *flags, "--mem", "160M")
    report = result.json()
    assert report["streamed_bytes_per_token"] > 0 and 0 < report["devices"][0]["layers"] < 12
    assert result.peak_bytes < report["measured_peak_bytes"] <= report["planned_peak_bytes"]
    assert_like_cpu(path, [*flags, "--mem", "160M"], tolerance=CODED_TOLERANCE)

    variables(shim())
    planned = snug("plan", path, "--device", "Card0", "--json").json()
    assert planned["peak_bytes"] < 100 * MIB < path.stat().st_size / 1.8


def test_cann_gets_quantised_matrices_whole(tmp_path, variables):
    shape = synthetic.Shape(layers=1, width=1024, ffn=5120, heads=16, kv_heads=4)
    path = synthetic.write_gguf(tmp_path / "wide.gguf", shape, "Q8_0")
    (tmp_path / "libggml-cann.so").symlink_to(probe("libggml_shim.so"))
    variables(shim(cards=(2048 * MIB,), fault="old CANN", folder=tmp_path))
    assert_like_cpu(path, ["--device", "Card0"], "-b", 16, "-c", 64, tolerance=CODED_TOLERANCE)


@pytest.mark.parametrize(
    ("name", "kind"), [("Orin", "shared"), ("NVIDIA GB10", "shared"), ("NVIDIA GB200", "discrete")]
)
def test_nvidias_integrated_chips_are_known_by_name(name, kind):
    found = snug("devices", "--record", env=shim(model=name)).json()["devices"]
    assert {device["kind"] for device in found if device["description"] == name} == {kind}


def test_a_record_replays_to_the_same_plan(model, tmp_path, variables):
    variables(shim(cards=(9 * MIB, 5 * MIB)))
    (tmp_path / "record.json").write_text(snug("devices", "--record").stdout)
    flags = ["plan", model, *ON_TWO_CARDS, "--mem", "1G", "--json"]
    live = snug(*flags).json()
    replayed = snug(*flags, "--device-record", tmp_path / "record.json", env={"SNUG_GGML": ""})
    assert live["fits_this_machine"] and replayed.json() == live | {"fits_this_machine": False}
    listed = {device["name"]: device for device in snug("devices", "--json").json()["devices"]}
    assert listed["Card1"]["free_bytes"] == 5 * MIB and "Card1" in snug("devices").stdout
