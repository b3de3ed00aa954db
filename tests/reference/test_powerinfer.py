"""Snug and PowerInfer's CPU build, on the same files. POWERINFER_BIN names its `main` program."""

import json
import os
import re
import subprocess

import numpy as np
import pytest
from support import powerinfer, relu_models
from support.program import logits, snug

NEW_TOKENS = 24
PROMPTS = ["Once upon a time", "A cat", "The quick brown fox jumps over the lazy dog", "1, 2, 3"]
# The engines round differently, so either token is right where the best two logits are this close.
NEAR_TIE = {"F16": 0.02, "Q4_0": 0.1}


@pytest.fixture(scope="module")
def program():
    if not os.environ.get("POWERINFER_BIN"):
        pytest.skip("POWERINFER_BIN does not name PowerInfer's main program")
    return os.environ["POWERINFER_BIN"]


def their_tokens(program, path, prompt, folder):
    """The prompt's ids and the new ones. On one thread, since its threads race to add up."""
    greedy = ["--temp", "0", "--repeat-penalty", "1", "-n", str(NEW_TOKENS), "-t", "1"]
    command = [program, "-m", path, "-p", prompt, *greedy, "--logdir", folder, "--log-disable"]
    subprocess.run(command, capture_output=True, check=True, cwd=path.parent)
    log = next(folder.iterdir()).read_text(errors="replace")
    return [
        json.loads(re.search(rf"^{key}: (\[.*\])", log, re.MULTILINE)[1])
        for key in ("prompt_tokens", "output_tokens")
    ]


def assert_same_tokens(program, path, kind, folder):
    matched = total = 0
    for number, prompt in enumerate(PROMPTS):
        given, theirs = their_tokens(program, path, prompt, folder / f"log{number}")
        total += len(theirs)
        while theirs:
            rows, ours = logits(path, given, "-t", 1, n=len(theirs))
            same = int(np.argmin(np.append(np.equal(ours, theirs), False)))
            matched += same
            if same < len(theirs):
                gap = (rows[same].max() - rows[same][theirs[same]]) / rows[same].std()
                assert gap < NEAR_TIE[kind], f"{prompt!r}: {ours} against {theirs}"
            given, theirs = given + theirs[: same + 1], theirs[same + 1 :]
    print(f"{matched} of {total} tokens match")
    assert total > NEW_TOKENS
    assert matched >= 0.9 * total


@pytest.mark.parametrize("kind", NEAR_TIE)
@pytest.mark.parametrize("shape", powerinfer.TINY)
def test_greedy_tokens_match(program, tmp_path, shape, kind):
    path = powerinfer.write(tmp_path / "tiny.powerinfer.gguf", shape, kind)
    assert_same_tokens(program, path, kind, tmp_path)


def test_both_heed_the_files_threshold(program, tmp_path):
    """A threshold of 1 drops neurons that matter, so a program that ignored it would differ."""
    path = powerinfer.write(tmp_path / "high.powerinfer.gguf", threshold=1.0)
    assert_same_tokens(program, path, "F16", tmp_path)
    usual = powerinfer.write(tmp_path / "usual.powerinfer.gguf")
    assert logits(path, [1, 300], n=NEW_TOKENS)[1] != logits(usual, [1, 300], n=NEW_TOKENS)[1]


@pytest.mark.parametrize("kind", NEAR_TIE)
@pytest.mark.parametrize("family", relu_models.NAMES)
def test_it_runs_what_sparsify_writes(program, tmp_path, family, kind):
    source = relu_models.write(
        tmp_path / "source", family, shape=relu_models.shape_of(family, width=256)
    )
    path = tmp_path / "new.powerinfer.gguf"
    flags = ["-p", relu_models.text(600), "--epochs", 1, "--type", kind, "-t", 1, "--json"]
    assert snug("sparsify", source, path, *flags).json()["caveat"] is None
    assert_same_tokens(program, path, kind, tmp_path)
