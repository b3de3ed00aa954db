"""Long requests borrow their memory from the model, and give it back."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.memory import MIB, measures_memory
from support.serving import CHAT, TEXT, least_budget, serving

CONTEXT = 1 << 17
SHORT = {"prompt": "a", "max_tokens": 2}
FLOOR = "-t", 1, "-np", 2


def in_words(count):
    """Text of `count` tokens or a few more, since each letter is one."""
    rng = random.Random(0)
    return "".join(rng.choice("abcdefg\n") for _ in range(count))


# Each is read whole, and only then found to be a little longer than the context.
WHOLE_CONTEXTS = {
    "ids": (TEXT, {"prompt": [511] * (CONTEXT + 1)}),
    "text": (TEXT, {"prompt": in_words(CONTEXT)}),
    "escaped text": (TEXT, {"prompt": "\1" * CONTEXT}),
    "one message": (CHAT, {"messages": [{"role": "user", "content": in_words(CONTEXT)}]}),
    "many messages": (CHAT, {"messages": [{"role": "user", "content": "a" * 8}] * (CONTEXT // 16)}),
}


@pytest.fixture(scope="module")
def tight(model, template):
    """A server with the least budget that offers the whole context."""
    flags = *FLOOR, *template
    budget = least_budget(model, *flags)
    with serving(model, *flags, "--mem", f"{budget}B") as server:
        assert server.state()["plan"]["context"] == CONTEXT
        yield server
        assert server.memory("VmHWM") <= budget


def test_the_server_holds_nothing_for_the_length_of_its_context(model, server):
    with serving(model, "-t", 1) as long:
        plan = long.state()["plan"]
        assert plan["context"] == CONTEXT
        assert plan["server_bytes"] == server.state()["plan"]["server_bytes"] < 16 * MIB


def test_only_a_long_request_borrows_and_it_repays(model, template, clock):
    chat = {"messages": [{"role": "user", "content": in_words(2000)}], "max_tokens": 32000}
    with serving(model, "-t", 1, *template, env=clock.env) as server:
        assert server.post(CHAT, {**chat, "stop": "w"}).status == 200
        assert server.state()["use"]["loan_bytes"] == 0
        assert server.post(TEXT, json.dumps(SHORT).encode().ljust(2 * MIB)).status == 200
        assert server.state()["use"]["loan_bytes"] >= 4 * MIB
        clock.advance(3)
        server.wait_for(loan_bytes=0)


@measures_memory
@pytest.mark.parametrize("kind", WHOLE_CONTEXTS)
def test_the_least_budget_reads_a_request_of_the_whole_context(tight, kind):
    error = tight.post(*WHOLE_CONTEXTS[kind]).json()["error"]
    assert error["code"] == "context_length_exceeded", error
    assert CONTEXT < error["prompt_tokens"] < CONTEXT * 1.1


@measures_memory
def test_requests_that_all_need_the_loan_get_an_answer_or_429(tight):
    def status_of(request):
        return tight.post(*request).status

    long = list(WHOLE_CONTEXTS.values())
    with ThreadPoolExecutor(20) as pool:
        statuses = list(pool.map(status_of, [*long, *[(TEXT, SHORT)] * len(long)] * 2))
    for group in range(0, len(statuses), 2 * len(long)):
        assert set(statuses[group : group + len(long)]) <= {400, 429}
        assert statuses[group + len(long) : group + 2 * len(long)] == [200] * len(long)
    assert 400 in statuses


@measures_memory
def test_a_request_for_which_no_loan_can_be_had_gets_a_clear_error(model):
    flags = *FLOOR, "-c", 512, "--max-body", "64M"
    budget = least_budget(model, *flags)
    with serving(model, *flags, "--mem", f"{budget}B") as server:
        for body in b" " * (32 * MIB), {"prompt": [5] * 500_000}:
            refused = server.post(TEXT, body)
            assert (refused.status, refused.json()["error"]["code"]) == (503, "insufficient_memory")
            assert "--mem" in server.wait_for_note("503 insufficient_memory")
        assert server.post(TEXT, SHORT).status == 200
        assert server.memory("VmHWM") <= budget


@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_grows_while_it_is_read(model, stream):
    body = {"prompt": "a", "max_tokens": 1600, "ignore_eos": True, "seed": 1}
    with serving(model, "-t", 1) as server:
        plain = server.post(TEXT, body).json()["choices"][0]["text"]
        response = server.post(TEXT, {**body, "logprobs": 20, "stream": stream})
    choices = [each["choices"][0] for each in (response.chunks() if stream else [response.json()])]
    assert "".join(each["text"] for each in choices) == plain
    assert sum(len(each["logprobs"]["tokens"]) for each in choices if each["logprobs"]) == 1600
