"""The budget never changes the answers."""

import numpy as np
import pytest
from support.memory import KINDS, budget_between, measures_memory, plan, token_ids
from support.program import SANITIZED, logits

# Shares of the way from the least budget to one that streams nothing, with a number of threads.
TRIALS = [(0.3, 3)] if SANITIZED else [(0, 1), (0.3, 3), (0.7, 2), (1, 5)]


@pytest.mark.parametrize(
    ("kind", "cache_type", "batch"),
    [*((kind, "f16", 32) for kind in KINDS), ("gguf", "q8_0", 5), ("window", "q4_0", 24)],
)
def test_logits_are_identical_at_every_budget_and_thread_count(models, kind, cache_type, batch):
    model, tokens = models(kind), token_ids(200 if kind == "window" else 35)
    flags = ("-b", batch, "-ctk", cache_type, "-ctv", cache_type)
    expected, _ = logits(model, tokens, *flags, "-t", 2, n=4)
    assert expected.std() > 0.1
    for share, threads in TRIALS:
        chosen = (*flags, "-t", threads)
        chosen += budget_between(model, share, *chosen)
        assert logits(model, tokens, *chosen, n=4)[0].tobytes() == expected.tobytes()


@measures_memory
def test_the_planners_own_choice_of_batch_changes_nothing(model):
    tokens, least = token_ids(70), budget_between(model, 0)
    assert plan(model, *least)["batch"] < len(tokens) < plan(model)["batch"]
    assert logits(model, tokens, *least)[0].tobytes() == logits(model, tokens)[0].tobytes()


@pytest.mark.parametrize(("name", "bits", "error"), [("q8_0", 8.5, 0.02), ("q4_0", 4.5, 0.25)])
def test_a_quantised_cache_is_smaller_and_close(models, large_model, name, bits, error):
    model, tokens, flags = models("safetensors"), token_ids(24), ("-ctk", name, "-ctv", name)
    # A layer's part of a page is padded to whole disk blocks, which the wider model fills.
    smaller, plain = (plan(large_model, "-c", 1024, *each)["cache_bytes"] for each in (flags, ()))
    assert smaller / plain == pytest.approx(bits / 16, rel=0.01)
    exact, rounded = logits(model, tokens)[0], logits(model, tokens, *flags)[0]
    assert 0 < np.linalg.norm(rounded - exact) < error * np.linalg.norm(exact)
