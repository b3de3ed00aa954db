"""A KV cache that outgrows memory, and requests that share the passes whatever their length."""

import contextlib
import random

import pytest
from support import synthetic
from support.memory import MIB, measures_memory
from support.serving import TEXT, has_data, least_budget, read_response, serving

CONTEXT = 1 << 17
ENDLESS = {"prompt": "a", "max_tokens": 32000, "ignore_eos": True}
# A token takes 32 KiB of KV cache, as in a model of 1B parameters, and little arithmetic.
HUNGRY = synthetic.Shape(layers=16, width=32, ffn=32, heads=4, kv_heads=4, head=128, context=2048)
HUNGRY_FLAGS = "-t", 2, "-np", 2, "-b", 64
PROMPT_TOKENS = 1200


@pytest.fixture(scope="module")
def hungry(tmp_path_factory):
    return synthetic.write_gguf(tmp_path_factory.mktemp("server") / "hungry.gguf", HUNGRY, "Q8_0")


@pytest.fixture
def spilling(hungry, tmp_path):
    """The least budget, and the flags that give it."""
    flags = *HUNGRY_FLAGS, "--spill", tmp_path
    budget = least_budget(hungry, *flags)
    return budget, (*flags, "--mem", f"{budget}B")


def request_of(tokens, seed=0):
    prompt = random.Random(seed).choices(range(3, 500), k=tokens)
    return {"prompt": prompt, "max_tokens": 4, "temperature": 0, "logprobs": 5, "ignore_eos": True}


@measures_memory
def test_a_cache_far_beyond_the_budget_changes_no_answer(hungry, spilling):
    budget, flags = spilling
    body = request_of(PROMPT_TOKENS)
    with serving(hungry, *HUNGRY_FLAGS) as ample:
        expected = ample.post(TEXT, body).json()["choices"]
        assert ample.state()["use"]["spill_written_bytes_total"] == 0
    with serving(hungry, *flags) as server:
        assert server.post(TEXT, body).json()["choices"] == expected
        use = server.state()["use"]
        assert use["spilled_bytes"] > max(2 * use["cache_bytes"], 24 * MIB)
        assert use["spill_read_bytes_total"] > use["spill_written_bytes_total"] > 0
        assert server.memory("VmHWM") <= budget


@measures_memory
@pytest.mark.parametrize("stream", [False, True])
def test_a_full_disk_ends_one_request(hungry, spilling, shim, tmp_path, stream):
    full = tmp_path / "full"
    full.touch()
    budget, flags = spilling
    with serving(hungry, *flags, env={**shim, "FULL_DISK_FILE": str(full)}) as server:
        expected = server.post(TEXT, request_of(20)).json()["choices"]
        refused = server.post(TEXT, {**request_of(PROMPT_TOKENS, 1), "stream": stream})
        assert (refused.status, refused.json()["error"]["code"]) == (507, "insufficient_storage")
        assert b"disk" in refused.body and str(tmp_path).encode() not in refused.body
        assert str(tmp_path) in server.wait_for_note("is full")
        assert server.get("/health").status == 200
        assert server.post(TEXT, request_of(20)).json()["choices"] == expected
        full.unlink()
        if not stream:
            assert server.post(TEXT, request_of(600, 1)).status == 200
            assert server.state()["use"]["spilled_bytes"] > 0
        assert server.memory("VmHWM") <= budget


@pytest.mark.parametrize("more", [{}, {"logprobs": 20}], ids=["text", "logprobs"])
def test_eight_clients_with_a_large_max_tokens_run_together(model, more):
    flags = "-c", 32768, "--cache-tokens", 32768, "-t", 1
    with serving(model, *flags) as server, contextlib.ExitStack() as stack:
        body = {**ENDLESS, **more, "stream": True}
        connections = [stack.enter_context(server.begin(TEXT, body)) for _ in range(8)]
        assert all(each.recv(12) == b"HTTP/1.1 200" for each in connections)
        use = server.wait_for(requests_running=8, requests_paused=0)
        assert use["requests_answered_total"] == use["requests_failed_total"] == 0


def test_a_short_prompt_behind_a_long_one_starts_within_two_passes(model):
    """The long prompt fills the context, so it takes 16 passes and ends with its first token. Each
    pass that the short one waits therefore adds one to the total."""

    def steps_for(*prompts):
        before = server.state()["use"]["steps_total"]
        body = {"prompt": prompts, "max_tokens": 40, "ignore_eos": True, "cache_prompt": False}
        assert server.post(TEXT, body).status == 200
        return server.state()["use"]["steps_total"] - before

    with serving(model, "-c", 1024, "-b", 64, "-t", 1, "--draft", 0) as server:
        assert steps_for([5] * 1024) >= 16
        assert 40 <= steps_for([5] * 1024, [6] * 10) <= steps_for([6] * 10) + 1


def test_a_short_request_is_answered_in_the_middle_of_a_long_prompt(model):
    with (
        serving(model, "-b", 64, "-t", 1) as server,
        server.begin(TEXT, {"prompt": [5] * (CONTEXT - 1)}) as long,
    ):
        server.wait_for(requests_running=1)
        with server.begin(TEXT, {**ENDLESS, "max_tokens": 2}) as short:
            assert read_response(short).status == 200
        assert not has_data(long)
