"""The committed golden logits are what their generator makes today."""

from dataclasses import replace

import pytest
import torch
from model.golden.generate import RECIPES, generate
from support import tiny_golden

GOLDENS = tiny_golden.load()

torch.set_num_threads(1)


def test_the_files_hold_exactly_the_generators_cases():
    assert GOLDENS.keys() == RECIPES.keys()


@pytest.mark.parametrize("name", RECIPES)
def test_regenerated_golden_matches_the_committed_one(name):
    """PyTorch's last bits depend on the processor, so the logits need only be close."""
    fresh, committed = generate(name), GOLDENS[name]
    assert replace(fresh, logits=[]) == replace(committed, logits=[])
    assert tiny_golden.distances(fresh.logits, committed.logits).max() < committed.tolerance / 2
