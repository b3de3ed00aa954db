"""Neurons in memory and on the disk, with and without statistics."""

import json
import shutil

import numpy as np
import pytest
from support import powerinfer, synthetic, torch_files
from support.memory import (
    assert_promise_kept,
    budget_between,
    faulty_disk,
    measures_memory,
    plan,
    prompt,
    run,
    token_ids,
)
from support.program import logits, snug

SMALL = ("-c", 256)
TOKENS = token_ids(40)


def bits(model, *flags, **options):
    rows = logits(model, TOKENS, *SMALL, *flags, n=6, **options)[0]
    assert np.isfinite(rows).all()
    return rows.tobytes()


def between(model, share, *flags):
    return budget_between(model, share, *SMALL, *flags)


def assert_same_bits_everywhere(model, *flags):
    resident = bits(model, "-t", 1, *flags)
    for share, threads, batch in [(0, 1, 13), (0.6, 3, 32)]:
        trial = "-t", threads, "-b", batch, *flags
        trial += between(model, share, *trial)
        assert plan(model, *SMALL, *trial)["streamed_bytes_per_token"] > 0
        assert bits(model, *trial) == resident


@pytest.mark.parametrize(
    ("shape", "flags"),
    [(("llama", "Q4_0"), ()), (("llama", "Q4_0"), ("--no-predictors",)), (("opt", "F16", 2), ())],
)
def test_bits_do_not_depend_on_budget_threads_or_batch(shape, flags, wide):
    assert_same_bits_everywhere(wide(*shape), *flags)


def test_an_ordinary_relu_model_keeps_its_bits_too(tmp_path):
    synthetic.write_folder(tmp_path, synthetic.Shape(3, 512, 2080, 8, 4, 500, 1024), "F16")
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"hidden_act": "relu"}))
    assert_same_bits_everywhere(tmp_path)


def test_without_direct_reads(wide):
    flags = "-t", 1, *between(wide(), 0.5, "-t", 1)
    assert bits(wide(), *flags, wrapper=faulty_disk("direct-opens")) == bits(wide(), "-t", 1)


def test_a_failing_disk_is_reported(wide):
    wrapper = faulty_disk("direct-opens") + faulty_disk("reads-from", wide().stat().st_size // 2)
    result = run(wide(), *prompt(4), *SMALL, *between(wide(), 0.7), wrapper=wrapper, status=1)
    assert "Input/output error" in result.stderr


def disk_reads(model, tokens, *flags):
    """The bytes that so many random tokens read."""
    sampled = "--temp", 1e6, "--top-k", 0, "--top-p", 1, "--min-p", 0, "--seed", 1
    result = run(model, *prompt(1), "-n", tokens, *SMALL, *flags, *sampled)
    return assert_promise_kept(result)["disk_read_bytes"]


@measures_memory
@pytest.mark.parametrize("share", [0, 1])
def test_the_plan_holds_a_full_batch(share, wide):
    flags = "-t", 2, "-b", 64
    assert_promise_kept(
        run(wide(), *prompt(64), "-n", 2, *SMALL, *flags, *between(wide(), share, *flags))
    )


@pytest.fixture
def bare(wide, tmp_path):
    """The same model in a folder of its own."""
    (tmp_path / "model.gguf").hardlink_to(wide())
    return tmp_path / "model.gguf"


def test_only_predicted_cold_neurons_are_read(wide):
    flags = "-t", 1, *between(wide(), 0.7, "-t", 1)
    planned = plan(wide(), *SMALL, *flags)
    assert planned["neuron_note"] is None and planned["neuron_count"] == 4 * 6000
    assert planned["streamed_bytes_per_token"] == planned["neuron_bytes_per_token"]
    cold = planned["neuron_count"] - planned["neurons_in_memory"]
    # The coldest fire on about 2% of tokens. Picked at random, it would be 10%.
    assert 0 < planned["neuron_bytes_per_token"] < 0.04 * cold * 3 * (288 + 512)


def test_without_statistics_it_learns_the_hot_neurons(wide, tmp_path):
    model = wide("opt", "F32", 1)  # short rows would share reads with most of their neighbours
    bare = tmp_path / "model.gguf"
    bare.hardlink_to(model)
    flags = "-t", 1, *between(model, 0.6, "-t", 1)
    result = run(bare, *prompt(3), "-n", 1, *SMALL, *flags)
    assert "activation/activation_0.pt" in result.stderr and "snug sparsify" in result.stderr
    assert bits(bare, *flags) == bits(model, "-t", 1)
    first, middle, last = (disk_reads(bare, tokens, *flags) for tokens in (2, 40, 50))
    assert 0 < (last - middle) / 10 < 0.5 * first / 2
    assert 0 < disk_reads(model, 2, *flags) < 0.7 * first


def save_counts(path, values, write=torch_files.write_zip):
    legacy = write is torch_files.write_legacy
    write(path, torch_files.view("0", values, 0, values.shape, (1,), legacy), {"0": values})


@pytest.mark.parametrize(
    ("dtype", "write"), [(np.int64, torch_files.write_legacy), (np.float32, torch_files.write_zip)]
)
def test_statistics_of_other_types(dtype, write, wide, bare):
    counts = powerinfer.firing_rates(powerinfer.Shape(ffn=6000)) * powerinfer.PROFILED_TOKENS
    (bare.parent / "activation").mkdir()
    for layer in range(4):
        save_counts(bare.parent / f"activation/activation_{layer}.pt", counts.astype(dtype), write)
    flags = *SMALL, *between(wide(), 0.7)
    expected = plan(wide(), *flags)["neuron_bytes_per_token"]
    planned = plan(bare, *flags)
    assert planned["neuron_note"] is None
    assert planned["neuron_bytes_per_token"] == pytest.approx(expected, rel=0.02)


DAMAGE = {
    "has shape [5], but the layer has 6000": lambda path: save_counts(path, np.ones(5, np.int32)),
    "is not a count": lambda path: save_counts(path, np.full(6000, np.nan, np.float32)),
    "holds no bare tensor": lambda path: torch_files.save({"a": np.ones(6000, np.int32)}, path),
    "is not a PyTorch file": lambda path: path.write_text("version https://git-lfs.github.com"),
    "there is no activation/activation_2.pt": lambda path: path.unlink(),
}


@pytest.mark.parametrize("words", DAMAGE)
def test_damaged_statistics_are_named_and_left_out(words, wide, bare):
    shutil.copytree(wide().parent / "activation", bare.parent / "activation")
    DAMAGE[words](bare.parent / "activation/activation_2.pt")
    assert words in plan(bare)["neuron_note"]


def test_a_vram_budget_without_an_accelerator_is_only_noted(tiny):
    command = "run", "-m", tiny(), "-n", 4, "-t", 8, "-p", "Once upon a time", "--vram-budget", 12
    assert "no accelerator was found" in snug(*command).stderr
    assert "no device module" in snug(*command, "-ngl", 1, status=2).stderr
