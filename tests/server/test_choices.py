"""Requests for several answers: `n`, and lists of prompts."""

import pytest
from openai.types import Completion
from support.serving import CHAT, TEXT, serving

HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]


def test_each_choice_is_what_a_request_of_its_own_gets(server):
    # Scores make events that are longer than one write, so choices must not cut into each other.
    body = {"max_tokens": 30, "logprobs": 20, "ignore_eos": True}
    prompts = ["abc", [1, 40, 300], "de", "f"]
    alone = [
        server.post(TEXT, {**body, "prompt": prompt, "seed": 7 + more}).json()
        for prompt in prompts
        for more in range(3)
    ]
    expected = [{**each["choices"][0], "index": index} for index, each in enumerate(alone)]
    body |= {"prompt": prompts, "n": 3, "seed": 7}
    together = server.post(TEXT, body).json()
    Completion.model_validate(together, strict=True)
    assert together["choices"] == expected
    assert len({each["text"] for each in expected}) == 12

    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = server.post(TEXT, {**body, **streaming}).chunks()
    assert len({each["id"] for each in chunks}) == 1
    for whole in expected:
        parts = [
            one for each in chunks for one in each["choices"] if one["index"] == whole["index"]
        ]
        assert "".join(part["text"] for part in parts) == whole["text"]
        assert [part["finish_reason"] for part in parts][-2:] == [None, "length"]
    for usage in together["usage"], last["usage"]:
        assert usage["completion_tokens"] == 12 * 30
        assert usage["prompt_tokens"] == sum(each["usage"]["prompt_tokens"] for each in alone[::3])


@pytest.mark.parametrize("stream", [False, True])
def test_every_choice_has_its_own_calls(scripted, stream):
    chat = scripted.client().chat.completions
    asked = {"model": "any", "messages": HELLO, "tools": TOOLS, "n": 3}
    asked["extra_body"] = {"chat_template_kwargs": {"cue": "3"}}
    if stream:
        with chat.stream(**asked) as events:
            choices = events.get_final_completion().choices
    else:
        choices = chat.create(**asked).choices
    assert [(each.index, each.finish_reason) for each in choices] == [
        (index, "tool_calls") for index in range(3)
    ]
    calls = [call for each in choices for call in each.message.tool_calls]
    cities = ['{"city": "Oslo"}', '{"city": "Lima"}']
    assert [call.function.arguments for call in calls] == cities * 3
    assert len({call.id for call in calls}) == 6


def test_a_request_takes_all_of_its_places_or_none(model, template):
    endless = {"prompt": "a", "max_tokens": -1, "ignore_eos": True, "stream": True}
    with serving(model, "-c", 1 << 16, "-t", 1, "-np", 2, "--queue", 2, *template) as server:
        assert server.post(CHAT, {"messages": HELLO, "n": 5}).json()["error"]["param"] == "n"
        assert server.post(TEXT, {"prompt": ["a", [512]]}).status == 400
        with server.begin(TEXT, {**endless, "n": 3}):
            server.wait_for(requests_running=2, requests_waiting=1)
            assert server.post(TEXT, {"prompt": ["a", "b"]}).status == 429
        use = server.wait_for(requests_running=0, requests_waiting=0)
        assert (use["requests_abandoned_total"], use["cache_reserved_tokens"]) == (3, 0)


def test_choices_that_cannot_be_held_together_are_refused_and_do_not_hang(model):
    body = {"prompt": "a", "n": 32, "max_tokens": 1500, "logprobs": 20, "ignore_eos": True}
    flags = "-c", 2048, "-t", 1, "-np", 2, "--queue", 30, "--max-body", "1K"
    with serving(model, *flags) as server:
        refusal = server.post(TEXT, body)
        assert (refusal.status, refusal.json()["error"]["param"]) == (413, "n")
        server.wait_for(requests_running=0, requests_waiting=0)
        assert len(server.post(TEXT, {**body, "max_tokens": 2}).json()["choices"]) == 32


def test_choices_share_their_stops_and_biases_until_the_last_one_ends(model):
    """With one slot, each choice starts after the one before it has ended."""
    unused = [f"{index:02}".ljust(1024, "y") for index in range(63)]
    body = {"prompt": "a", "n": 32, "logit_bias": {str(3 + ord("x")): 100}}
    with serving(model, "-c", 64, "-t", 1, "-np", 1, "--queue", 31) as server:
        before = server.state()["use"]["server_bytes"]
        choices = server.post(TEXT, {**body, "stop": [*unused, "xxx"]}).json()["choices"]
        assert [(each["text"], each["finish_reason"]) for each in choices] == [("", "stop")] * 32
        assert server.wait_for(connections=1)["server_bytes"] == before


def test_a_wrong_prompt_among_several_leaves_no_memory_behind(server):
    before = server.wait_for(connections=1)["server_bytes"]
    for last in [512], "a" * 600, 5:
        body = {"prompt": ["a", [5, 6], last], "n": 2, "stop": "x", "logit_bias": {"5": 1}}
        assert server.post(TEXT, body).status == 400
    assert server.wait_for(connections=1)["server_bytes"] == before
