"""A PowerInfer model's hottest neurons on a device, and the others on the CPU."""

import functools

import pytest
from support import powerinfer
from support.devices import (
    GIB,
    ON_GGML,
    assert_like_cpu,
    card,
    hot_share_budget,
    needs_module,
    npu,
    run,
    shim,
    write_record,
)
from support.memory import budget_between
from support.program import logits, snug

SMALL = ("-b", 16, "-c", 64)
PROMPT = list(range(3, 23))
NEURONS = 2 * 1024


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    @functools.cache
    def write(shape="llama", kind="F16"):
        path = tmp_path_factory.mktemp("neurons") / "tiny.powerinfer.gguf"
        return powerinfer.write(path, shape, kind, statistics=True, threshold=0.25)

    return write


@needs_module
@pytest.mark.parametrize(
    ("shape", "kind", "share", "flags"),
    [
        *[(shape, "F16", 0.5, ()) for shape in powerinfer.TINY],
        ("llama", "Q4_0", 0.5, ()),
        ("opt", "F16", 1, ()),
        ("bamboo", "F16", 0.5, ("--no-predictors",)),
    ],
)
def test_logits(shape, kind, share, flags, tiny):
    model, flags = tiny(shape, kind), (*SMALL, *flags)
    where = *ON_GGML, *hot_share_budget(model, share, *ON_GGML, *flags)
    report = run(model, *where, *flags).json()
    (device,) = report["devices"]
    assert device["neurons"] == report["neurons_on_devices"] == pytest.approx(share * NEURONS, 0.3)
    assert device["neurons"] + report["neurons_in_memory"] == NEURONS
    assert device["allocated_bytes"] == device["planned_bytes"] - device["headroom_bytes"]
    assert_like_cpu(model, where, *flags, tolerance=0.02 if kind == "F16" else 0.06, prompt=PROMPT)


@needs_module
def test_device_memory_and_disk_together(tmp_path, variables):
    variables(shim())
    shape = powerinfer.Shape(ffn=8192)
    model = powerinfer.write(tmp_path / "wide.gguf", shape, statistics=True)
    flags = "--device", "Card0", *SMALL, "-t", 1
    flags += hot_share_budget(model, 0.2, *flags)
    resident = logits(model, PROMPT, *flags, n=2)[0]
    flags += budget_between(model, 0.9, *flags)
    plan = snug("plan", model, *flags, "--json").json()
    tiers = plan["neurons_on_devices"], plan["neurons_in_memory"]
    assert min(tiers) > 0 and sum(tiers) < plan["neuron_count"]
    assert logits(model, PROMPT, *flags, n=2)[0].tobytes() == resident.tobytes()


def replay(model, device, folder, *flags):
    record = write_record(folder / "devices.json", [device])
    return snug("plan", model, "--device-record", record, "--mem", "8G", *SMALL, *flags)


def test_the_plan_counts_hot_neurons_cache_and_scratch(tiny, tmp_path):
    whole = replay(tiny(), card(GIB), tmp_path, "--json").json()["devices"][0]
    assert whole["neurons"] == NEURONS and whole["neuron_bytes"] == NEURONS * 3 * 256 * 2
    smaller = card(whole["planned_bytes"] - whole["neuron_bytes"] // 2)
    plan = replay(tiny(), smaller, tmp_path, "--json").json()
    (device,) = plan["devices"]
    assert device["layers"] == 2 and 0.3 * NEURONS < device["neurons"] < 0.6 * NEURONS
    assert device["planned_bytes"] <= device["budget_bytes"]
    assert f"{NEURONS - device['neurons']} neurons" in plan["device_note"]
    shown = replay(tiny(), smaller, tmp_path).stdout
    assert all(part in shown for part in ("hot neurons", "cache", "scratch"))


def test_a_device_that_cannot_mask_leaves_the_neurons_to_the_cpu(tiny, tmp_path):
    plan = replay(tiny(), npu(2 * GIB), tmp_path, "--json").json()
    assert plan["devices"][0]["layers"] == 2 and plan["neurons_on_devices"] == 0
    assert "CANN0 lacks the op scale" in plan["device_note"]


@needs_module
def test_a_vram_budget_without_an_accelerator_is_only_noted(tiny):
    result = run(tiny(), "--vram-budget", 12, env={"GGML_VK_VISIBLE_DEVICES": ""})
    assert "no accelerator was found" in result.stderr and result.json()["devices"] == []
