"""A weight store that moves from plan to plan between passes."""

import dataclasses
import functools
import json
import random
import subprocess

import numpy as np
import pytest
from support import packing, powerinfer, synthetic
from support.memory import MIB, measures_memory
from support.program import probe

DENSE = synthetic.Shape(4, 512, 1536, 8, 4, 2000, 1024)
MIXTURE = synthetic.Shape(3, 256, 256, 4, 2, 2000, 1024, head=64, experts=96, experts_used=4)
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
KINDS = ["mapped", "repacked", "by columns", "experts", "repacked experts", "neurons"]


def write_repacked(folder):
    packer = functools.partial(packing.gptq, shuffled=True)
    shape = dataclasses.replace(DENSE, layers=8)
    config = packing.llama_config(shape) | {"quantization_config": GPTQ}
    return packing.write_folder(folder, config, packing.llama_tensors(lambda _: packer, shape)[0])


def write_relu(folder):
    synthetic.write_folder(folder, DENSE, "F16")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"hidden_act": "relu"}))
    return folder


def write_repacked_experts(folder):
    rng, tensors = np.random.default_rng(0), {}
    for name, module, stack in synthetic.tensors(MIXTURE):
        if len(stack) < 3:
            (values,) = synthetic.random_pieces(rng, name, stack, synthetic.Type.F32, MIXTURE)
            tensors[f"{module}.weight"] = values.view(np.float32)
            continue
        for expert in range(stack[0]):
            parts = packing.gptq(rng, *stack[1:])[0]
            tensors |= {f"{module.format(expert)}.{end}": part for end, part in parts.items()}
    config = synthetic.config(MIXTURE) | {"quantization_config": GPTQ | {"desc_act": False}}
    return packing.write_folder(folder, config, tensors)


def write_sparse(folder):
    shape = dataclasses.replace(powerinfer.SHAPES["llama"], layers=4, width=512, ffn=6000)
    return powerinfer.write(folder / "model.powerinfer.gguf", shape, "Q4_0", statistics=True)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    writers = {
        "mapped": lambda folder: synthetic.write_gguf(folder / "model.gguf", DENSE, "F16"),
        "large": lambda folder: synthetic.write_gguf(
            folder / "model.gguf", dataclasses.replace(DENSE, layers=48), "Q8_0", hollow=True
        ),
        "repacked": write_repacked,
        "by columns": write_relu,
        "experts": lambda folder: synthetic.write_gguf(folder / "model.gguf", MIXTURE, "Q8_0"),
        "repacked experts": write_repacked_experts,
        "neurons": write_sparse,
    }
    return functools.cache(lambda kind: writers[kind](tmp_path_factory.mktemp("resize")))


def resize(model, *steps):
    """Runs the probe, and checks what must hold after every step."""
    command = [probe("resize"), model, *steps]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    reports = [json.loads(line) for line in done.stdout.splitlines()]
    for step, report in zip(steps, reports, strict=True):
        assert report["same"] and report["pass_allocations"] == 0, step
        assert report["used"] <= report["planned"], step
        assert not report["is_shed"], step
        if step[0] == "u" or report["failed"]:
            assert report["used_before"] == 0, step
    return reports


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", KINDS)
def test_any_sequence_of_budgets_keeps_the_logits_and_the_ceiling(models, kind, seed):
    rng = random.Random(seed)
    shares = [
        rng.choice([0, 1, rng.random(), rng.random(), rng.uniform(0.7, 1)]) for _ in range(40)
    ]
    reports = resize(models(kind), *(f"{rng.choice('rrrrrrrucsdl')}{share}" for share in shares))
    assert len({report["streamed"] for report in reports}) > 5


@pytest.mark.parametrize("kind", KINDS)
def test_a_failed_resize_leaves_a_store_that_loads_again(models, kind):
    reports = resize(models(kind), "r0.3", "c1", "r0.2", "s0.9", "s1", "r0")
    assert [report["failed"] for report in reports] == [0, 1, 0, 1, 1, 0]


@pytest.mark.parametrize("kind", ["large", "repacked", "neurons"])
def test_rows_that_stay_resident_are_not_read_again(models, kind):
    first, same, smaller, larger = resize(models(kind), "r0.9", "r0.9", "r0.7", "r0.9")
    assert same["loaded"] == same["resize_allocations"] == 0
    assert smaller["loaded"] < 0.05 * first["loaded"]
    assert 0 < larger["loaded"] < 0.5 * first["loaded"]


@pytest.mark.parametrize("kind", ["mapped", "repacked", "by columns"])
def test_a_pass_resumes_at_any_op_after_a_resize(models, kind):
    assert all(report["streamed"] > 0 for report in resize(models(kind), "r0", "m0.5", "m0.5"))


def test_a_mapped_model_shrinks_without_reading(models):
    _, smaller = resize(models("mapped"), "r1", "r0.6")
    assert smaller["streamed"] > 0 and smaller["loaded"] == 0


def test_pinned_rows_are_mapped_and_planned_as_mapped(models):
    for report in resize(models("large"), "r0.3", "r0.7", "r0.5"):
        assert report["streamed"] > 0
        assert report["mapped"] == report["planned_mapped"] > 0.5 * report["used"]


@pytest.mark.parametrize("kind", ["experts", "repacked experts"])
def test_slots_start_full_and_survive_a_resize(models, kind):
    first, smaller, larger = resize(models(kind), "r0.9", "r0.8", "r0.9")
    assert first["expert_hits"] > 10
    assert smaller["loaded"] == 0
    assert 0 < larger["loaded"] < 0.3 * first["loaded"]


@pytest.mark.parametrize("kind", ["experts", "repacked experts"])
@pytest.mark.parametrize(("before", "step"), [("r0.8", "d0.8"), ("r1", "r0.8")])
def test_the_most_used_experts_fill_the_slots(models, kind, before, step):
    assert resize(models(kind), *[before] * 8, step)[-1]["holds_hottest"]


@measures_memory
@pytest.mark.parametrize("kind", KINDS)
def test_shrinking_gives_memory_back_to_the_system(models, kind):
    full, smallest = resize(models(kind), "r1", "r0")
    assert smallest["process_growth"] < smallest["used"] - full["used"] + MIB < -4 * MIB


@measures_memory
@pytest.mark.parametrize("kind", ["repacked", "by columns", "repacked experts", "neurons"])
def test_shedding_gives_owned_rows_back_and_a_resize_reads_them_again(models, kind):
    _, shed = resize(models(kind), "r0.9", "d0.9")
    assert shed["was_shed"] and shed["given_back"] > 2 * MIB


@pytest.mark.parametrize("share", [0.6, 1])
def test_shedding_keeps_mapped_rows(models, share):
    first, shed = resize(models("mapped"), f"r{share}", f"d{share}")
    assert first["loaded"] > 0
    assert shed["was_shed"] and shed["loaded"] == 0


@pytest.mark.parametrize("kind", KINDS)
def test_shedding_ends_a_resize_and_leaves_the_flag(models, kind):
    _, shed = resize(models(kind), "r0", "l1")
    assert shed["failed"] and shed["was_shed"]


@pytest.mark.parametrize("kind", KINDS)
def test_shedding_from_another_thread_changes_no_logit(models, kind):
    assert all(report["same"] for report in resize(models(kind), "t0.9", "t0.4", "t1"))
