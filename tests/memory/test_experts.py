"""Mixtures of experts, with room for all, some or none of them."""

import dataclasses
import functools
import json
import random
import subprocess

import gguf
import numpy as np
import pytest
from support import memory, packing, synthetic, tiny_families
from support.memory import (
    GIB,
    MIB,
    assert_promise_kept,
    budget,
    budget_between,
    faulty_disk,
    measures_memory,
    plan,
    prompt,
    run,
    token_ids,
)
from support.program import SANITIZED, logits, probe

SHAPE = synthetic.Shape(4, 256, 256, 4, 2, 2000, 8192, head=64, experts=48, experts_used=4)
# Mapped as stacks; too scattered to be mapped; and repacked.
KINDS = ["gguf", "scattered", "gptq"]
# Shares of the way from the least budget to one that streams nothing, with a number of threads.
TRIALS = [(0.5, 3)] if SANITIZED else [(0, 1), (0.25, 2), (0.8, 3)]


def write_scattered(folder, shape, packer=None):
    """A Hugging Face folder with a tensor for each matrix of each expert, in no order."""
    rng, tensors = np.random.default_rng(0), []
    for name, module, stack in synthetic.tensors(shape):
        if len(stack) < 3:
            (piece,) = synthetic.random_pieces(rng, name, stack, synthetic.Type.F32, shape)
            tensors.append((f"{module}.weight", piece.view(np.float32)))
            continue
        for expert in range(stack[0]):
            if packer:
                parts = packer(rng, *stack[1:])[0]
            else:
                parts = {"weight": rng.normal(0, stack[2] ** -0.5, stack[1:]).astype(np.float16)}
            tensors += [(f"{module.format(expert)}.{end}", part) for end, part in parts.items()]
    random.Random(0).shuffle(tensors)
    config = synthetic.config(shape)
    if packer:
        settings = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False}
        config["quantization_config"] = settings
    return packing.write_folder(folder, config, dict(tensors))


def write_transposed(folder, shape):
    """Stacks of experts stored by columns, with gate and up side by side."""
    rng, tensors = np.random.default_rng(0), {}
    for name, module, size in synthetic.tensors(shape):
        values = rng.standard_normal(size, np.float32) * np.float32(size[-1] ** -0.5)
        stacked = values.swapaxes(-1, 1 - len(size)).astype(np.float16)
        if name.endswith("up_exps"):
            both = np.concatenate([stacked, stacked[::-1]], axis=2)
            tensors[module.replace("{}.", "gate_")] = both
        elif name.endswith("down_exps"):
            tensors[module.replace("{}.", "")] = stacked.copy()
        elif len(size) < 3:
            tensors[f"{module}.weight"] = values + (len(size) == 1)
    return packing.write_folder(folder, synthetic.config(shape), tensors)


def write_family(family, kind, folder):
    tiny_families.write(folder / "model.gguf", family, kind, experts=32, used=4)
    return folder / "model.gguf"


@pytest.fixture(scope="module")
def mixtures(tmp_path_factory):
    writers = {
        "gguf": lambda folder: synthetic.write_gguf(folder / "model.gguf", SHAPE, "Q4_K_M"),
        "scattered": lambda folder: write_scattered(
            folder, dataclasses.replace(SHAPE, layers=2, experts=32)
        ),
        "gptq": lambda folder: write_scattered(
            folder, dataclasses.replace(SHAPE, layers=2, experts=64), packing.gptq
        ),
        "transposed": lambda folder: write_transposed(
            folder, dataclasses.replace(SHAPE, layers=2, experts=32, ffn=128)
        ),
        "gpt-oss": functools.partial(write_family, "gpt-oss", "Q8_0"),
        "hybrid": functools.partial(write_family, "qwen35moe", "Q8_0"),
    }
    return functools.cache(lambda kind: writers[kind](tmp_path_factory.mktemp(kind)))


@pytest.fixture(scope="module")
def mixture(mixtures):
    return mixtures("gguf")


def expert_tensors(model):
    return [tensor for tensor in gguf.GGUFReader(model).tensors if "_exps" in tensor.name]


@pytest.mark.parametrize("kind", [*KINDS, "transposed", "gpt-oss", "hybrid"])
def test_logits_are_identical_at_every_budget_batch_and_thread_count(mixtures, kind):
    model, tokens = mixtures(kind), token_ids(100)
    expected, _ = logits(model, tokens, "-t", 2, n=12)
    assert expected.std() > 0.1
    for (share, threads), batch in zip(TRIALS, [16, 100, 37], strict=False):
        flags = ("-b", batch, "-t", threads, "-c", 128)
        flags += budget_between(model, share, *flags)
        assert plan(model, *flags)["streamed_bytes_per_token"] > 0
        assert logits(model, tokens, *flags, n=12)[0].tobytes() == expected.tobytes()


def test_a_batch_reads_every_expert_once(mixture):
    flags = (*prompt(300), "-b", 300, "-c", 320, "-n", 1)
    report = run(mixture, *flags, *budget_between(mixture, 0.5, *flags)).json()
    sizes = [int(tensor.n_bytes) for tensor in expert_tensors(mixture)]
    # The last layer sees only the last token. An expert that was loaded into a slot is a hit.
    hits, misses = report["expert_hits"], report["expert_misses"]
    assert hits > 0 and hits + misses == SHAPE.experts * (SHAPE.layers - 1) + SHAPE.experts_used
    each = [sum(sizes[i : i + 3]) // SHAPE.experts for i in range(0, len(sizes), 3)]
    # Each read is widened to whole blocks.
    assert misses * min(each) <= report["disk_read_bytes"] <= misses * (max(each) + 3 * 2 * 4096)


@measures_memory
@pytest.mark.parametrize("share", [0, 0.3, 0.999, 1])
@pytest.mark.parametrize("kind", KINDS)
def test_the_bounds_hold_after_every_expert_has_been_used(mixtures, kind, share):
    flags = (*prompt(300), "-b", 300, "-c", 320)
    result = run(mixtures(kind), *flags, *budget_between(mixtures(kind), share, *flags))
    report = assert_promise_kept(result)
    assert report["finish_detail"] == "context_full"
    assert (report["disk_read_bytes"] > 0) == (share < 1)
    assert report["planned_peak_bytes"] <= 1.02 * result.peak_bytes + 16 * MIB


@measures_memory
@pytest.mark.parametrize("share", [0, 0.5])
def test_a_token_reads_what_the_plan_says_if_routing_is_even(mixture, share):
    flags = (*prompt(3), "-c", 256, "--temp", 100, "--top-k", 0, "--seed", 1)
    flags += budget_between(mixture, share, *flags)
    short, long = (run(mixture, *flags, "-n", count).json() for count in (40, 140))
    measured = (long["disk_read_bytes"] - short["disk_read_bytes"]) / 100
    assert measured == pytest.approx(long["streamed_bytes_per_token"], rel=0.15)


def test_experts_in_steady_use_are_read_only_once(mixture):
    """Attention over equal tokens gives the same at every position, and so do the routers."""
    flags = ("-b", 1, "-c", 128, "-n", 1)
    flags += budget_between(mixture, 0.5, *flags)
    short, long = (run(mixture, *flags, "--tokens", ",".join("7" * n)).json() for n in (2, 60))
    assert 0 < long["disk_read_bytes"] <= 1.2 * short["disk_read_bytes"]


@measures_memory
@pytest.mark.parametrize("share", [0, 0.5, 1])
@pytest.mark.parametrize("kind", ["gguf", "gptq"])
def test_a_loaded_session_allocates_nothing(mixtures, kind, share):
    size = int(budget_between(mixtures(kind), share)[1][:-1]) if share < 1 else GIB
    command = [probe("allocations"), mixtures(kind), str(size + 2 * MIB), "f16"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode == memory.FILTERS_UNAVAILABLE:
        pytest.skip("this system cannot filter system calls")
    assert done.returncode == 0, done.stderr
    counts = json.loads(done.stdout)
    assert counts["streamed"] == (share < 1) and counts["running"] == 0


def test_a_file_system_without_direct_reads(mixture):
    tokens, flags = token_ids(20), budget_between(mixture, 0.5)
    buffered, _ = logits(mixture, tokens, *flags, n=4, wrapper=faulty_disk("direct-opens"))
    assert buffered.tobytes() == logits(mixture, tokens, n=4)[0].tobytes()


def test_an_expert_that_cannot_be_read_is_an_error(mixture):
    wrapper = faulty_disk("reads-from", expert_tensors(mixture)[-1].data_offset + 8192)
    flags = (*prompt(3), *budget_between(mixture, 0.5))
    message = run(mixture, *flags, wrapper=wrapper, status=1).stderr
    assert f"cannot read {mixture}: Input/output error" in message


@measures_memory
def test_the_ladder_for_a_30b_model(tmp_path):
    shape = dataclasses.replace(synthetic.SHAPES["30b-a3b"], vocabulary=32000)
    model = synthetic.write_gguf(tmp_path / "holes.gguf", shape, "Q4_K_M", hollow=True)
    plans = {size: plan(model, *budget(size * GIB)) for size in (0.125, 0.5, 2, 8, 16, 20)}
    for size, chosen in plans.items():
        assert chosen["fits"] and chosen["peak_bytes"] <= size * GIB
        assert size == 20 or chosen["peak_bytes"] > size * GIB - 8 * MIB
    reads = [chosen["streamed_bytes_per_token"] for chosen in plans.values()]
    assert reads == sorted(set(reads), reverse=True) and reads[-1] == 0
    assert {chosen["context"] for chosen in plans.values()} == {shape.context}
    assert plans[2]["batch"] == 1024
    # With 2 GiB, only experts are read: no more than a token's 8 of each layer's 128.
    all_experts = sum(int(tensor.n_bytes) for tensor in expert_tensors(model))
    assert 0.9 * all_experts / 16 < plans[2]["streamed_bytes_per_token"] < all_experts / 16
