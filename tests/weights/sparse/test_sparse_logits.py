"""PowerInfer files against a dense reference with the same mask."""

import numpy as np
import pytest
from support import powerinfer, synthetic
from support.cluster import needs_mpi, ranks
from support.memory import token_ids
from support.program import logits, snug
from support.sparse_reference import Reference

PROMPT = token_ids(14)
# The cache's rounding flips some 8-bit codes of the activations, which has cost up to 0.034.
TOLERANCES = {"F16": 0.002, "Q4_0": 0.04, "Q8_0": 0.04, "Q5_1": 0.04}
# A model that ignored the mask would be at least this far off.
MASK_EFFECT = 0.05


def distance(ours, truth):
    return (np.linalg.norm(ours - truth, axis=1) / np.linalg.norm(truth, axis=1)).max()


def compare(model, kind, *flags, threshold=None):
    """Snug's distance from the reference, and from the reference with the other mask."""
    ours, new = logits(model, PROMPT, "-t", 1, *flags, n=3)
    reference = Reference(model, coded=kind != "F16")
    other = None if threshold == -np.inf else -np.inf
    return [
        distance(ours, reference.logits(PROMPT + new[:-1], cut)[-len(new) :])
        for cut in (threshold, other)
    ]


@pytest.mark.parametrize("kind", ["F16", "Q4_0"])
@pytest.mark.parametrize("shape", powerinfer.TINY)
def test_logits(shape, kind, tiny):
    same_mask, no_mask = compare(tiny(shape, kind), kind)
    assert same_mask < TOLERANCES[kind] and no_mask > MASK_EFFECT


@pytest.mark.parametrize("kind", ["Q8_0", "Q5_1"])
def test_other_types(kind, tiny):
    assert compare(tiny("llama", kind), kind)[0] < TOLERANCES[kind]


@pytest.mark.parametrize("shape", powerinfer.TINY)
def test_without_predictors_it_is_the_exact_model(shape, tiny):
    exact, masked = compare(tiny(shape), "F16", "--no-predictors", threshold=-np.inf)
    assert exact < TOLERANCES["F16"] and masked > MASK_EFFECT


@pytest.mark.parametrize("threshold", [-1e9, 0, 1.25, 1e9])
def test_a_flag_overrides_the_threshold(threshold, tiny):
    flags = "--sparse-threshold", threshold
    assert compare(tiny("opt"), "F16", *flags, threshold=threshold)[0] < TOLERANCES["F16"]


def test_inspect_counts_the_neurons_and_names_the_predictors(tiny):
    shown = snug("inspect", tiny(), "--json").json()
    values = sum(tensor.size for tensor in powerinfer.read(tiny())[1].values())
    assert shown["has_predictors"] and shown["parameters"] == values


def test_opt_has_two_positions_fewer_than_its_table(tiny):
    assert snug("plan", tiny("opt"), "--json").json()["context"] == 2048


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--sparse-threshold", 1, "--no-predictors"], "turns them off"),
        (["--sparse-threshold", "nan"], "--sparse-threshold"),
    ],
)
def test_wrong_flags(flags, words, tiny):
    assert words in snug("plan", tiny(), *flags, status=2).stderr


def test_a_threshold_needs_predictors(tmp_path):
    model = synthetic.write_gguf(tmp_path / "dense.gguf", synthetic.Shape(), "F16", hollow=True)
    assert "snug sparsify" in snug("plan", model, "--sparse-threshold", 1, status=2).stderr


@pytest.mark.parametrize(
    ("shape", "old", "new", "words"),
    [
        ("llama", b"blk.1.fc2.", b"blk.1.fc9.", "blk.1.fc2.weight is missing"),
        ("llama", b"blk.0.fc1.", b"blk.0.fc9.", "blk.0.fc1.weight is missing"),
        ("llama", b"PWRI", b"GGUF", "ffn_down.weight is missing"),
        ("bamboo", b"PWRI", b"GGUF", "only from a PowerInfer file"),
        ("llama", b"llama", b"qwen2", "only llama, bamboo, falcon and opt"),
    ],
)
def test_damaged_files(shape, old, new, words, tiny, tmp_path):
    contents = tiny(shape, "Q4_0").read_bytes()
    assert old in contents
    (tmp_path / "bad.gguf").write_bytes(contents.replace(old, new))
    assert words in snug("plan", tmp_path / "bad.gguf", status=4).stderr


def test_converting_is_refused(tiny, tmp_path):
    assert "PowerInfer" in snug("convert", tiny(), tmp_path / "out.gguf", status=4).stderr
    assert not list(tmp_path.iterdir())


@needs_mpi
@pytest.mark.parametrize("shape", ["opt", "falcon"])
def test_ranks_give_the_same_bits(shape, tiny):
    flags = tiny(shape), PROMPT, "-t", 1, "-c", 64
    assert logits(*flags, n=3, wrapper=ranks(2))[0].tobytes() == logits(*flags, n=3)[0].tobytes()
