"""A number that Snug cannot hold gives the right logits or an error, and never other text."""

import shutil

import gguf
import numpy as np
import pytest
from support import synthetic, tiny_families
from support.devices import distances
from support.program import logits, snug
from support.serving import serving

PROMPT = list(range(3, 23))
CACHES = ["f16", "q8_0", "q4_0"]
# Scaling the first up and the second down by a power of two changes no bit of an f32 model.
PAIRS = {
    "key": ("attn_k", "attn_q"),
    "query": ("attn_q", "attn_k"),
    "value": ("attn_v", "attn_output"),
    "too small": ("attn_output", "attn_v"),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return synthetic.write_gguf(tmp_path_factory.mktemp("ranges") / "tiny.gguf", mix="F32")


def edited(source, folder):
    """A copy, and its tensors as arrays that write through to it."""
    path = shutil.copy(source, folder / "edited.gguf")
    return path, {tensor.name: tensor.data for tensor in gguf.GGUFReader(path, "r+").tensors}


def rescaled(model, folder, pair, exponent, layer=1):
    path, tensors = edited(model, folder)
    for name, sign in zip(PAIRS[pair], (1, -1), strict=True):
        tensors[f"blk.{layer}.{name}.weight"] *= 2.0 ** (sign * exponent)
    return path


def run(path, *flags, status):
    tokens = ",".join(map(str, PROMPT))
    return snug("run", path, "--tokens", tokens, "-n", 2, *flags, status=status)


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("exponent", [17, 40])
@pytest.mark.parametrize("pair", PAIRS)
def test_attention_beyond_the_caches_range_is_named(model, tmp_path, pair, exponent, cache):
    result = run(rescaled(model, tmp_path, pair, exponent), "-ctk", cache, "-ctv", cache, status=4)
    assert result.stdout.strip() == ""
    assert pair in result.stderr and "16-bit KV cache" in result.stderr


@pytest.mark.parametrize(("cache", "tolerance"), [("f16", 0.002), ("q8_0", 0.02)])
@pytest.mark.parametrize("pair", PAIRS)
def test_attention_near_the_ends_of_the_range_is_right(model, tmp_path, pair, cache, tolerance):
    flags = ("-ctk", cache, "-ctv", cache)
    ours, _ = logits(rescaled(model, tmp_path, pair, 13), PROMPT, *flags)
    assert distances(ours, logits(model, PROMPT)[0]).max() < tolerance


def test_an_untrained_token_and_a_dead_layer_are_no_fault(model, tmp_path):
    results = []
    for size in (1e-21, 0):
        path, tensors = edited(model, tmp_path)
        tensors["token_embd.weight"][PROMPT[0]] *= size
        tensors["blk.1.attn_v.weight"] *= size
        results.append(logits(path, PROMPT)[0])
    assert distances(*results).max() < 0.001


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("number", [np.nan, np.inf])
@pytest.mark.parametrize("name", ["attn_q", "attn_k", "attn_v"])
def test_one_weight_that_is_not_finite_is_named(model, tmp_path, name, number, cache):
    path, tensors = edited(model, tmp_path)
    tensors[f"blk.{synthetic.TINY.layers - 1}.{name}.weight"][5, 7] = number
    assert "weights are damaged" in run(path, "-ctk", cache, "-ctv", cache, status=4).stderr
    tokens = ",".join(map(str, PROMPT))
    assert "damaged" in snug("perplexity", path, "--tokens", tokens, "-c", 8, status=4).stderr


@pytest.mark.parametrize("family", tiny_families.FAMILIES)
def test_no_op_swallows_a_nan(tmp_path, family):
    """Each tensor of a layer in turn gets one. It may only go unnoticed where it is not read."""
    path = tiny_families.write(tmp_path / "whole.gguf", family, "F32")
    clean = run(path, "--temp", 0, "--logits", tmp_path / "clean", status=0)
    tensors = gguf.GGUFReader(path, "r+").tensors
    chosen = [item for item in tensors if item.name.startswith(("blk.0.", "blk.3.", "output"))]
    for tensor in chosen:
        values = tensor.data.reshape(-1)
        kept, values[-1] = values[-1], np.nan
        result = run(path, "--temp", 0, "--logits", tmp_path / "logits", status=None)
        values[-1] = kept
        if result.status != 4:
            assert "_exps" in tensor.name and result.stdout == clean.stdout, tensor.name
            assert (tmp_path / "logits").read_bytes() == (tmp_path / "clean").read_bytes()


def test_a_token_out_of_range_fails_its_own_request_alone(model, tmp_path):
    path, tensors = edited(model, tmp_path)
    tensors["token_embd.weight"][:, 0] = 0
    tensors["token_embd.weight"][99, 0] = 1
    tensors["blk.0.attn_v.weight"][0, 0] = 1e9
    start = [*range(3, 80)]
    with serving(path) as server:

        def ask(prompt):
            body = {"prompt": prompt, "max_tokens": 1, "temperature": 0, "logprobs": 1}
            return server.post("/v1/completions", body)

        failed = ask([*start, 99, 4])
        assert failed.status == 500 and "has a value of" in failed.json()["error"]["message"]
        after = ask([*start, 5]).json()
    with serving(path) as server:
        assert after["choices"] == ask([*start, 5]).json()["choices"]
