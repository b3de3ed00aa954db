"""Every model family's logits against stored ones from transformers. See golden/generate.py."""

import numpy as np
import pytest
from support import packing, tiny_golden
from support.program import logits, snug

GOLDENS = tiny_golden.load()


def assert_golden_logits(path, golden, batch):
    """Prefills the prompt in batches of this size, then decodes through the KV cache."""
    exact = ["--no-predictors"] if golden.family == "bamboo" else []
    rows, tokens = logits(path, golden.prompt, "-t", 1, "-b", batch, *exact, n=len(golden.tokens))
    errors = tiny_golden.distances(tiny_golden.sample(rows), golden.logits)
    assert errors.max() < golden.tolerance, f"-b {batch} on {path}: errors by step {errors}"
    assert tokens == golden.tokens


@pytest.mark.parametrize("name", GOLDENS)
def test_logits_match_the_reference(name, tmp_path):
    golden = GOLDENS[name]
    weights = golden.weights()
    assert tiny_golden.digest(weights) == golden.weights_digest, (
        "the weights rebuilt from the seed are not those behind the stored logits, which is no "
        "fault of the engine: if tiny_golden.py changed on purpose, run golden/generate.py"
    )
    path = golden.write(tmp_path, weights)
    assert snug("inspect", path, "--json").json()["architecture"] == golden.family
    assert_golden_logits(path, golden, batch=len(golden.prompt))
    assert_golden_logits(path, golden, batch=1)
    if not golden.converts:
        return
    converted = tmp_path / "converted.gguf"
    snug("convert", path, converted, "--type", "F32", "-t", 1)
    assert_golden_logits(converted, golden, batch=8)
    # The logits would not show a wrong layout that the converter and the reader agree on.
    if golden.gguf_digest:
        assert tiny_golden.gguf_digest(converted) == golden.gguf_digest, (
            "the converted tensors' names or contents are not those of llama.cpp's converter"
        )


def test_every_family_has_golden_logits(tmp_path):
    """The refusal of an unknown architecture lists the whole registry."""
    packing.write_folder(tmp_path, {"model_type": "unknown"}, {"x": np.float32([0])})
    listing = snug("inspect", tmp_path, status=4).stderr.split("the supported ones are ")[1]
    assert set(listing.strip().split(", ")) == {golden.family for golden in GOLDENS.values()}, (
        "add a case to tests/support/tiny_family_cases.py and run golden/generate.py"
    )
