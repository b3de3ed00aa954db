"""Several ranks give the answers of one process, bit for bit."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import synthetic
from support.cluster import launch, needs_mpi, network, ranks
from support.memory import (
    LAYER_TOKEN_BYTES,
    MIB,
    NO_SPILL,
    budget,
    measures_memory,
    plan,
    prompt,
    token_ids,
    write_cache_heavy,
)
from support.program import logits, snug
from support.serving import CHAT, TEXT, serving

pytestmark = needs_mpi

# Several chunks, and past every window.
PROMPT = token_ids(150)


def assert_same_logits(model, wrapper, *flags):
    alone, tokens = logits(model, PROMPT, "-t", 1, "-c", 256, n=6)
    spread, spread_tokens = logits(model, PROMPT, "-t", 1, "-c", 256, *flags, n=6, wrapper=wrapper)
    assert np.isfinite(alone).all() and spread_tokens == tokens
    assert spread.tobytes() == alone.tobytes()


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("kind", ["dense", "qwen3moe", "qwen35"])
def test_logits(kind, count, model_of):
    assert_same_logits(model_of(kind), ranks(count))


@pytest.mark.parametrize("kind", ["folder", "qwen35moe", "gemma3", "gemma4", "gpt-oss"])
def test_logits_of_other_layouts(kind, model_of):
    assert_same_logits(model_of(kind), ranks(2), "-b", 32)


@pytest.mark.parametrize("experts", [0, 16])
def test_logits_of_ranks_that_stream(experts, tmp_path):
    shape = synthetic.Shape(4, 512, 512 if experts else 8192, 8, experts=experts, experts_used=2)
    model = synthetic.write_gguf(tmp_path / "model.gguf", shape, "Q8_0")
    flags = "-t", 1, "-c", 64
    # A rank measures its own size, so its minimum can move by a step of 4 MiB from run to run.
    tight = *flags, *budget(plan(model, *flags, wrapper=ranks(2))["minimum_bytes"] + 6 * MIB)
    streaming = plan(model, *tight, wrapper=ranks(2))["ranks"]
    assert all(rank["streamed_bytes_per_token"] > 0 for rank in streaming)
    spread, _ = logits(model, PROMPT[:9], *tight, n=3, wrapper=ranks(2))
    assert spread.tobytes() == logits(model, PROMPT[:9], *flags, n=3)[0].tobytes()


LONG_TEXT = 760
LONG_RUN = (*prompt(LONG_TEXT), "-n", 4, "--temp", 0, "--ignore-eos", "-t", 1, "--json")


@pytest.fixture(scope="module")
def cache_heavy(tmp_path_factory):
    """A model, and the logits of LONG_RUN in one process with ample memory."""
    folder = tmp_path_factory.mktemp("cache_heavy")
    model = write_cache_heavy(folder / "model.gguf", layers=40)
    snug("run", model, *LONG_RUN, "--logits", folder / "logits")
    return model, (folder / "logits").read_bytes()


def cache_bytes(rank):
    return rank["layers"] * LONG_TEXT * LAYER_TOKEN_BYTES


def run_long_on_ranks(cache_heavy, folder, *flags_by_rank):
    model, expected = cache_heavy
    flags = "run", model, *LONG_RUN, "--logits", folder / "logits"
    result = launch(*([*flags, *own] for own in flags_by_rank))
    assert result.status == 0, result.stderr
    assert (folder / "logits").read_bytes() == expected
    for rank in result.json()["ranks"]:
        assert rank["measured_peak_bytes"] <= rank["budget_bytes"]
    return result.json()


@measures_memory
def test_each_rank_spills_a_cache_that_exceeds_its_budget(cache_heavy, tmp_path):
    report = run_long_on_ranks(cache_heavy, tmp_path, ("--mem", "56M"), ("--mem", "56M"))
    assert report["context"] == 4096
    assert all(cache_bytes(rank) > rank["budget_bytes"] for rank in report["ranks"])


@measures_memory
@pytest.mark.parametrize("diskless", [0, 1])
def test_a_rank_without_a_disk_takes_the_layers_whose_cache_it_holds(
    cache_heavy, tmp_path, diskless
):
    flags = [("-c", 768, "--mem", "64M")] * 2
    flags[diskless] += NO_SPILL
    shares = run_long_on_ranks(cache_heavy, tmp_path, *flags)["ranks"]
    assert cache_bytes(shares[diskless]) <= shares[diskless]["cache_bytes"]
    assert cache_bytes(shares[1 - diskless]) > shares[1 - diskless]["budget_bytes"]


def test_only_activations_cross_a_network(model_of, tmp_path):
    model = model_of("dense")
    with network(3, tmp_path) as hosts:
        assert_same_logits(model, [*hosts.launcher, "-n", 3])
        activations = (len(PROMPT) + 5) * 256 * 4
        assert activations < hosts.sent_bytes(2) < 1.5 * activations < model.stat().st_size / 6


@pytest.mark.parametrize("kind", ["dense", "qwen35"])
def test_speculation(kind, model_of):
    flags = "run", model_of(kind), "-p", "abc abc abc abc", "-n", 40, "--ignore-eos", "-t", 1
    flags += "-c", 256, "--temp", 0, "--json"
    spread = snug(*flags, "-md", model_of("dense", seed=1), wrapper=ranks(2)).json()
    assert spread["drafted_tokens"] > 0
    assert spread["tokens"] == snug(*flags).json()["tokens"]


def test_perplexity(model_of):
    flags = "perplexity", model_of("dense"), "-p", "a lamp " * 30, "-c", 64, "-t", 1, "--json"
    assert snug(*flags, wrapper=ranks(2)).json()["perplexity"] == snug(*flags).json()["perplexity"]


@pytest.mark.parametrize("kind", ["dense", "qwen35"])
def test_chat(kind, model_of, template):
    flags = "chat", model_of(kind), *template, "-n", 8, "-s", 1, "-c", 512, "-t", 1, "--json"
    alone, spread = (
        snug(*flags, stdin="Hello\nAnd then?\n", wrapper=wrapper).json()["answers"]
        for wrapper in ((), ranks(2))
    )
    assert len(alone) == 2 and spread == alone
    assert spread[1]["reused_tokens"] > 0


@pytest.mark.parametrize("kind", ["dense", "qwen35", "gemma3"])
def test_concurrent_requests(kind, model_of, template):
    """Shared prefixes, evictions and disconnects edit every rank's cache while passes overlap."""

    def ask(server, number):
        prompt = PROMPT[: 20 + number % 5 * 30] + token_ids(number % 7 + 1, seed=number)
        body = {"prompt": prompt, "max_tokens": 4 + number % 9, "ignore_eos": True}
        body |= {"seed": number, "logprobs": 1}
        if number % 4 == 0:
            with server.begin(TEXT, {**body, "max_tokens": 60, "stream": True}) as leaving:
                leaving.recv(1)
            # Long enough for a hybrid's second snapshot.
            opening = {"role": "system", "content": "a lamp " * 12}
            messages = [opening, {"role": "user", "content": f"Hi {number}"}]
            turn = {"messages": messages, "max_tokens": 3, "seed": 1, "logprobs": True}
            return server.post(CHAT, turn).json()["choices"]
        return server.post(TEXT, body).json()["choices"]

    def answers(wrapper):
        flags = "-c", 256, "-np", 4, "--cache-tokens", 768, "-t", 1, *template
        with serving(model_of(kind), *flags, wrapper=wrapper) as server:
            with ThreadPoolExecutor(6) as pool:
                return list(pool.map(lambda number: ask(server, number), range(24)))

    assert answers(ranks(3)) == answers(())
