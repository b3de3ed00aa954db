"""Speculative decoding in the server changes no answer, and tells no key about another."""

import random
import re
import string
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import synthetic
from support.reciter import END, spelled_in_bytes, write_reciter
from support.replies import formatted, tool
from support.schemas import integer, strict, text
from support.serving import CHAT, TEXT, bearer, serving

SHAPES = {
    "dense": synthetic.Shape(layers=2, width=256, ffn=512, context=2048),
    "hybrid": synthetic.Shape(layers=4, width=256, ffn=512, context=2048, head=128, delta_heads=2),
}
GUESSING = ("--draft-min", 4)
RECORD = strict(
    QUANTITY_ORDERED=integer(minimum=0, maximum=99),
    SHIPPING_METHOD=text(enum=["OVERNIGHT_COURIER", "REGISTERED_POST"]),
    REMARK=text(maxLength=6),
)
CONSTRAINTS = {
    "schema": formatted(RECORD),
    "tools": {
        "tools": [tool("PLACE_ORDER", RECORD, strict=True), tool("CANCEL_ORDER", RECORD)],
        "tool_choice": {"type": "function", "function": {"name": "PLACE_ORDER"}},
    },
}


@pytest.fixture(scope="module", params=SHAPES)
def weights(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("speculation") / "model.gguf"
    return synthetic.write_gguf(path, SHAPES[request.param], "Q8_0")


@pytest.fixture(scope="module")
def plain(weights, template):
    with serving(weights, "-t", 1, "--draft", 0, *template) as server:
        yield server


def guesses_of(server, key=""):
    """How many tokens the server has guessed so far, and how many of those were right."""
    metrics = server.get("/metrics", bearer(key)).body.decode()
    names = ("draft_tokens_total", "accepted_draft_tokens_total")
    return tuple(int(re.search(rf"^snug_{name} (\d+)", metrics, re.M)[1]) for name in names)


def choices_of(server, route, body):
    """With their logprobs, and without the random ids of calls."""
    response = server.post(route, body)
    assert response.status == 200, response.body
    choices = response.json()["choices"]
    for choice in choices:
        for call in choice.get("message", {}).get("tool_calls") or []:
            del call["id"]
    return choices


@pytest.mark.parametrize("name", CONSTRAINTS)
def test_forced_tokens_are_accepted_guesses_and_change_nothing(weights, template, plain, name):
    with serving(weights, "-t", 1, *GUESSING, *template) as server:
        for seed, temperature in enumerate([0, 0.8, 1.5]):
            body = {"messages": [{"role": "user", "content": f"Order {seed}"}], "max_tokens": 200}
            body |= {"temperature": temperature, "seed": seed, "cache_prompt": False}
            body |= {"logprobs": True, "top_logprobs": 3, **CONSTRAINTS[name]}
            # Random weights might otherwise reason for ever.
            body["chat_template_kwargs"] = {"cue": "</think>"}
            before = guesses_of(server)[1]
            assert choices_of(server, CHAT, body) == choices_of(plain, CHAT, body)
            assert guesses_of(server)[1] - before >= len("QUANTITY_ORDERED")


def make_requests(count):
    for seed in range(count):
        rng = random.Random(seed)
        body = {"prompt": rng.choices(range(3, 500), k=rng.randint(2, 90)), "logprobs": 2}
        body |= {"max_tokens": rng.randint(40, 120), "ignore_eos": True, "seed": seed}
        body |= {"temperature": seed % 2 * 0.8, "repeat_penalty": 1 + seed % 3 * 0.2}
        # So few tokens are bound to repeat, which gives suffix matches something to find.
        yield body | {"logit_bias": {str(token): 30 for token in rng.sample(range(300, 500), 4)}}


@pytest.mark.parametrize("has_draft_model", [False, True])
def test_concurrent_requests_get_the_answers_of_plain_decoding(weights, plain, has_draft_model):
    bodies = list(make_requests(12))
    expected = [choices_of(plain, TEXT, body) for body in bodies]
    flags = ("-t", 1, "-np", 4, *GUESSING, *(("-md", weights) if has_draft_model else ()))
    with serving(weights, *flags) as server, ThreadPoolExecutor(len(bodies)) as pool:
        assert list(pool.map(lambda body: choices_of(server, TEXT, body), bodies)) == expected
        assert guesses_of(server)[1] > 0


def test_earlier_answers_are_guessed_from_only_under_their_own_key(tmp_path):
    answer = string.ascii_letters
    model = write_reciter(tmp_path / "a.gguf", {"1": [*spelled_in_bytes(answer), END]})

    def count_guesses(key, prompt, **more):
        before = guesses_of(server, key)
        body = {"prompt": f"{prompt}1", "temperature": 0, "max_tokens": 99, **more}
        assert server.post(TEXT, body, bearer(key)).json()["choices"][0]["text"] == answer
        return [now - then for now, then in zip(guesses_of(server, key), before, strict=True)]

    with serving(model, "-t", 1, *GUESSING, "--api-key", "ann,bob,eve") as server:
        assert count_guesses("ann", "2") == [0, 0]
        assert count_guesses("ann", "3")[1] > len(answer) / 2
        assert count_guesses("bob", "4") == [0, 0]
        assert count_guesses("bob", "5")[1] > len(answer) / 2
        # A request that keeps out of the prefix cache neither reads nor leaves an answer.
        assert count_guesses("ann", "6", cache_prompt=False) == [0, 0]
        assert count_guesses("eve", "7", cache_prompt=False) == [0, 0]
        assert count_guesses("eve", "8") == [0, 0]
