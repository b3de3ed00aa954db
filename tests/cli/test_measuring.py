"""perplexity and bench."""

import math

import numpy as np
import pytest
from support.cli import BOS, byte_tokens
from support.program import SANITIZED, logits, snug

TEXT = "Twelve-tokens</s>make-one-chunk-here"


def loss(model, context, token):
    row = logits(model, context)[0][0].astype(float)
    return np.logaddexp.reduce(row) - row[token]


def test_perplexity_scores_the_second_half_of_each_chunk(folder):
    tokens = np.random.default_rng(0).integers(3, 512, 2 * 8 + 5).tolist()
    losses = [loss(folder, tokens[c : c + i], tokens[c + i]) for c in (0, 8) for i in (5, 6, 7)]
    result = snug("perplexity", folder, "--tokens", str(tokens), "-c", 8, "--json").json()
    expected = math.exp(np.mean(losses))
    assert (result["chunks"], result["scored_tokens"]) == (2, 6)
    assert result["perplexity"] == pytest.approx(expected, rel=0.01)
    error = expected * np.std(losses, ddof=1) / math.sqrt(6)
    assert result["standard_error"] == pytest.approx(error, rel=0.03)


def test_each_chunk_starts_with_bos_and_special_spellings_stay_text(model):
    tokens = byte_tokens(TEXT)
    tokens[12] = tokens[24] = BOS
    flags = ("perplexity", model, "-c", 12, "--json")
    result = snug(*flags, stdin=TEXT + "\n").json()
    assert result["chunks"] == 3
    assert result["perplexity"] == snug(*flags, "--tokens", str(tokens)).json()["perplexity"]
    assert result["perplexity"] != snug(*flags, "--no-bos", stdin=TEXT).json()["perplexity"]
    assert snug(*flags, "--chunks", 1, stdin=TEXT).json()["scored_tokens"] == 5


def test_a_short_text_is_refused_with_both_counts(model):
    message = snug("perplexity", model, "-p", "abc", status=2).stderr
    assert "has 5 tokens" in message and "512" in message


@pytest.mark.skipif(SANITIZED, reason="sanitizers add memory of their own")
def test_a_long_text_stays_inside_the_plan(model):
    result = snug("perplexity", model, "--chunks", 1, "--json", stdin="some words\n" * 200_000)
    assert result.peak_bytes <= result.json()["planned_peak_bytes"]


def test_bench_reports_each_test(model):
    flags = ("bench", model, "-p", 16, "-n", 4, "-d", 8, "-r", 2)
    result = snug(*flags, "-np", 3, "--json").json()
    prompt, decode = result["tests"]
    assert (prompt["name"], decode["name"]) == ("pp16 x 3 @ d8", "tg4 x 3 @ d8")
    assert len(prompt["samples"]) == len(decode["samples"]) == 2
    assert result["tokens_per_second"] == pytest.approx(np.mean(decode["samples"]))
    assert result["prompt_tokens_per_second"] == pytest.approx(np.mean(prompt["samples"]))
    assert decode["deviation"] == pytest.approx(np.std(decode["samples"], ddof=1), abs=0.01)
    text = snug(*flags, "-p", 0).stdout
    assert "tg4 @ d8" in text and "pp" not in text
