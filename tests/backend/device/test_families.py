"""Experts, recurrent layers, sinks and borrowed caches, on ggml's CPU back end."""

import random
import subprocess

import numpy as np
import pytest
from support import tiny_families
from support.devices import (
    MODULE,
    ON_GGML,
    ON_TWO_CARDS,
    PROMPT,
    assert_like_cpu,
    distances,
    host_expert_layers,
    logged,
    needs_module,
    run,
    shim,
)
from support.jobs import Session
from support.memory import budget_between
from support.program import logits, probe, snug

pytestmark = needs_module

WITH_EXPERTS = ["qwen3moe", "qwen35moe", "gpt-oss"]
ON_CARD = ("--device", "Card0")
SMALL = ("-b", 16, "-c", 128)
# ggml sums attention in f16.
TOLERANCE = 0.01
CODED_TOLERANCE = 0.1


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")

    def write(family, kind="F32", **settings):
        path = folder / f"{family}-{kind}-{'-'.join(map(str, settings.values()))}.gguf"
        return path if path.exists() else tiny_families.write(path, family, kind, **settings)

    return write


def plan_of(model, *flags, **options):
    return snug("plan", model, *flags, "--json", **options).json()


def room_for_experts_of(layers, model):
    """A budget that leaves a card the experts of so many of the model's 4 layers."""
    (whole,) = plan_of(model, *ON_CARD, *SMALL)["devices"]
    each = 8 * 3 * tiny_families.WIDTH * tiny_families.FFN * 4
    return "--vram-budget", f"{(whole['planned_bytes'] - int((3.5 - layers) * each)) >> 10}K"


@pytest.mark.parametrize("family", tiny_families.FAMILIES)
def test_each_family_runs_whole_on_a_device(tiny, family):
    plan = plan_of(tiny(family), *ON_GGML)
    assert plan["device_note"] is None and plan["devices"][0]["layers"] == 4
    assert plan["cache_bytes"] == 0
    assert_like_cpu(tiny(family), ON_GGML, *SMALL, tolerance=TOLERANCE)


@pytest.mark.parametrize("family", tiny_families.FAMILIES)
def test_each_family_splits_between_the_cpu_and_two_cards(tiny, tmp_path, variables, family):
    model = tiny(family, layers=6)
    layers, split = (5, [1, 4]) if family == "gemma4" else (4, [2, 2])
    flags = [*ON_TWO_CARDS, "-ngl", layers, "-ts", ",".join(map(str, split))]
    variables(shim(fault="no flash"))
    assert_like_cpu(model, flags, *SMALL, tolerance=TOLERANCE)
    report = run(model, *flags, *SMALL, env={"SHIM_LOG": tmp_path / "log"}).json()
    assert [device["layers"] for device in report["devices"]] == split
    for index, device in enumerate(report["devices"]):
        allocated = sum(logged(tmp_path / "log", "allocation", index))
        assert allocated == device["planned_bytes"] - device["headroom_bytes"]


def test_layers_that_share_a_cache_stay_together(tiny, variables):
    variables(shim())
    model = tiny("gemma4", layers=6)
    assert plan_of(model, *ON_CARD, "-ngl", 1)["devices"][0]["layers"] == 4
    even = plan_of(model, *ON_TWO_CARDS, "-ts", "1,1")
    assert [device["layers"] for device in even["devices"]] == [2, 4]


@pytest.mark.parametrize("kept", [0, 2])
@pytest.mark.parametrize("family", WITH_EXPERTS)
def test_a_small_card_takes_every_layer_and_leaves_experts_to_the_host(
    tiny, variables, family, kept
):
    variables(shim())
    flags = [*ON_CARD, *room_for_experts_of(kept, tiny(family))]
    report = run(tiny(family), *flags, *SMALL).json()
    (device,) = report["devices"]
    assert device["layers"] == 4 and host_expert_layers(report) == 4 - kept
    assert device["allocated_bytes"] == device["planned_bytes"] - device["headroom_bytes"]
    assert report["streamed_bytes_per_token"] == 0
    assert_like_cpu(tiny(family), flags, *SMALL, tolerance=TOLERANCE)


@pytest.mark.parametrize("family", WITH_EXPERTS)
def test_experts_come_from_the_disk_beside_a_card_with_the_same_logits(tiny, variables, family):
    variables(shim())
    model = tiny(family)
    flags = [*ON_CARD, *room_for_experts_of(1, model), *SMALL, "-t", 1]
    tight = budget_between(model, 0.4, *flags)
    report = run(model, *flags, *tight).json()
    assert report["streamed_bytes_per_token"] > 0 and host_expert_layers(report) == 3
    np.testing.assert_array_equal(
        logits(model, PROMPT, *flags, *tight, n=4)[0], logits(model, PROMPT, *flags, n=4)[0]
    )


@pytest.mark.parametrize(
    ("family", "kind", "used"),
    [("qwen3moe", "Q4_K", 8), ("gpt-oss", "MXFP4", 8), ("qwen3moe", "F32", 1)],
)
def test_quantised_experts_and_any_number_in_use(tiny, family, kind, used):
    """With every expert in use, rounding cannot tip the router's choice."""
    model = tiny(family, kind, used=used)
    assert plan_of(model, *ON_GGML)["device_note"] is None
    assert_like_cpu(model, ON_GGML, *SMALL, tolerance=CODED_TOLERANCE)


@pytest.mark.parametrize(
    ("family", "lacking", "note"),
    [
        (
            "qwen3moe",
            "MUL_MAT_ID",
            "the experts of 4 layers stay on the CPU: Card0 cannot multiply",
        ),
        (
            "gpt-oss",
            "ADD_ID",
            "the experts of 4 layers stay on the CPU: Card0 lacks the op expert_b",
        ),
        ("qwen35moe", "GATED_DELTA_NET", "2 layers stay on the CPU: Card0 lacks the op delta_net"),
    ],
)
def test_what_a_card_lacks_stays_on_the_cpu(tiny, variables, family, lacking, note):
    variables(shim(lacks=lacking))
    assert note in plan_of(tiny(family), *ON_CARD)["device_note"]
    assert_like_cpu(tiny(family), ON_CARD, *SMALL, tolerance=TOLERANCE)


@pytest.mark.parametrize(
    ("family", "lacking"), [("qwen35moe", ""), ("qwen35moe", "MUL_MAT_ID"), ("gemma4", "")]
)
def test_several_sequences_share_passes_and_start_afresh(tiny, variables, family, lacking):
    passes = ["0:0:10:1,1:0:10:1,2:0:7:0,3:0:21:3", "0:10:1:1,1:10:1:1,2:7:1:1,3:21:1:1"]
    passes += ["3:22:2:2,1:11:2:2", "2:8:5:0", "0:11:3:2,1:0:3:2", "1:3:1:1,2:13:1:1"]
    variables(shim(lacks=lacking) | {"SNUG_GGML": str(MODULE)})
    command = [probe("sequences"), tiny(family)]
    done = [
        subprocess.run([*command, where, *passes], capture_output=True, check=True).stdout
        for where in ("Card0,Card1", "none")
    ]
    ours, truth = (np.frombuffer(output, "<f4").reshape(19, -1) for output in done)
    assert 0 < distances(ours, truth).max() < TOLERANCE


def text(seed, count):
    return random.Random(seed).choices(range(3, 200), k=count)


def on_cards(model, *settings, **named):
    cards = shim() | {"SNUG_GGML": str(MODULE)}
    return Session(
        model, *settings, devices="Card0,Card1", env=cards | named.pop("env", {}), **named
    )


def assert_like_cold_run(model, prompt, result):
    with Session(model) as alone:
        cold = alone.generate(prompt, len(result["tokens"]))
    assert distances(np.array(result["logits"]), np.array(cold["logits"])) < 2 * TOLERANCE


@pytest.mark.parametrize("family", ["qwen35", "gemma3"])
def test_a_turn_that_rewrites_an_answer_returns_to_a_snapshot(tiny, family):
    """The answer is long enough to wrap around a device's ring."""
    first = text(1, 100)
    second = first[:-1] + text(3, 4)
    with on_cards(tiny(family)) as session:
        session.generate(first, 270)
        warm = session.generate(second, 1)
    assert warm["reused"] == len(first) - 1
    assert_like_cold_run(tiny(family), second, warm)


@pytest.mark.parametrize("family", ["qwen35", "gemma4"])
def test_jobs_share_their_opening(tiny, family):
    prompts = [text(1, 270) + [200 + name] * 3 for name in range(3)]
    with on_cards(tiny(family), 3) as session:
        for name, prompt in enumerate(prompts):
            assert session.start(name, prompt, 1)
        session.finish()
        results = [session.end(name) for name in range(3)]
    assert min(result["reused"] for result in results[1:]) >= 256
    for prompt, result in zip(prompts, results, strict=True):
        assert_like_cold_run(tiny(family), prompt, result)


def test_a_hybrid_speculates(tiny, variables):
    variables(shim())
    model, prompt = tiny("qwen35"), text(1, 12) * 4
    plain = run(model, *ON_TWO_CARDS, "-n", 24, "--draft", 0, prompt=prompt).json()
    rough = tiny("qwen35", seed=1)
    for draft, least in ((model, 10), (rough, 0)):
        flags = ["-n", 24, "-md", draft, "--draft", 4]
        drafted = run(model, *ON_TWO_CARDS, *flags, prompt=prompt).json()
        assert drafted["tokens"] == plain["tokens"]
        assert drafted["drafted_tokens"] > 0 and drafted["accepted_tokens"] >= least


def test_a_copy_that_fails_fails_the_job(tiny):
    with on_cards(tiny("qwen35"), env={"SHIM_FAULT": "abort in a copy"}) as session:
        assert session.start(0, text(1, 20))
        session.finish()
        assert session.ask("end", 0)["status"] == 1
