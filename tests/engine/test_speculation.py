"""Drafts change how many passes a text takes, and never the text or its logits."""

import dataclasses

import numpy as np
import pytest
from support import synthetic
from support.memory import (
    LAYER_TOKEN_BYTES,
    assert_promise_kept,
    budget_between,
    measures_memory,
    run,
    write_cache_heavy,
)
from support.memory import prompt as long_prompt
from support.program import SANITIZED, logits, snug

SHAPE = synthetic.Shape(layers=2, width=512, ffn=1024, vocabulary=4096)
PROMPT = [5, 6, 7, 8, 5, 6, 7]


@pytest.fixture(scope="module")
def write(tmp_path_factory):
    def write(mix="Q4_K_M", seed=0, **changes):
        path = tmp_path_factory.mktemp("speculation") / "model.gguf"
        return synthetic.write_gguf(path, dataclasses.replace(SHAPE, **changes), mix, seed)

    return write


def generate(model, *flags, n=48, prompt=PROMPT):
    tokens = ",".join(map(str, prompt))
    return snug("run", model, "--tokens", tokens, "-n", n, "--ignore-eos", "--json", *flags).json()


@pytest.mark.parametrize("mix", ["Q4_K_M", "Q4_0", "Q5_1", "F16"])
def test_checked_drafts_have_the_logits_of_plain_decoding(write, mix):
    model = write(mix)
    plain, _ = logits(model, PROMPT, n=48)
    for flags in [("-md", model, "--draft", 24), ("-md", write(seed=1)), ("--draft", 8)]:
        assert np.array_equal(plain, logits(model, PROMPT, *flags, n=48)[0])


@pytest.mark.parametrize("seed", [1, 2])
def test_sampling_gives_the_same_text_with_drafts(write, seed):
    model = write()
    flags = ("--temp", 0.7, "--top-k", 2, "--repeat-penalty", 1.1, "--seed", seed)
    drafted = generate(model, *flags, "-md", model)
    assert 0 < drafted["accepted_tokens"] < drafted["drafted_tokens"]
    assert drafted["tokens"] == generate(model, *flags)["tokens"]


def test_drafts_that_keep_missing_are_paused(write):
    result = generate(write(), "--temp", 0, "-md", write(seed=1), n=256)
    assert result["accepted_tokens"] <= 2
    assert 0 < result["drafted_tokens"] < 256 * 0.08


def test_a_repeating_text_is_guessed_from_its_own_ngrams(tmp_path):
    # With so few words, phrases are bound to come back.
    model = synthetic.write_folder(tmp_path, dataclasses.replace(SHAPE, vocabulary=9))
    drafted = generate(model, "--temp", 0, "--draft", 16, n=200)
    assert drafted["accepted_tokens"] > 20
    assert drafted["tokens"] == generate(model, "--temp", 0, n=200)["tokens"]


def test_drafts_stop_at_the_end_of_the_context(write):
    model = write()
    drafted = generate(model, "--temp", 0, "-c", 40, "-md", model, "--draft", 64, n=100)
    assert drafted["tokens"] == generate(model, "--temp", 0, "-c", 40, n=100)["tokens"]
    assert len(drafted["tokens"]) == 40 - len(PROMPT)


@pytest.mark.skipif(SANITIZED, reason="the sanitizers' own memory hides the budget")
def test_one_pass_over_the_disk_checks_a_whole_draft(write):
    model = write("F32")
    draft = model.with_name("draft.gguf")
    snug("convert", model, draft, "--type", "Q8_0")
    flags = ("--temp", 0, "-c", 128, "--mem", "26M")
    plain, drafted = generate(model, *flags), generate(model, *flags, "-md", draft)
    assert plain["tokens"] == drafted["tokens"]
    assert 0 < drafted["disk_read_bytes"] < plain["disk_read_bytes"] / 2


@measures_memory
def test_the_caches_of_a_model_and_its_draft_both_spill(tmp_path):
    layers, tokens = 12, 880
    model = write_cache_heavy(tmp_path / "model.gguf", layers)
    flags = (*long_prompt(tokens), "-n", 40)
    least = budget_between(model, 0, *flags, "-md", model)
    run(model, *flags, "--logits", tmp_path / "plain")
    drafted = run(model, *flags, "-md", model, *least, "--logits", tmp_path / "drafted")
    report = assert_promise_kept(drafted)
    assert report["budget_bytes"] < layers * tokens * LAYER_TOKEN_BYTES, "neither cache fits"
    assert (tmp_path / "drafted").read_bytes() == (tmp_path / "plain").read_bytes()
    assert report["accepted_tokens"] == report["drafted_tokens"] > 20
