"""A hybrid's later turns evaluate what is new, though templates rewrite the earlier answers."""

import json
import os

import pytest
from support import tiny_families
from support.program import snug
from support.serving import CHAT, serving

MARKERS = ["<|im_start|>", "<|im_end|>", "<think>", "</think>", "<tool_call>", "</tool_call>"]
# Like Qwen3.5's, it shows reasoning only since the user's last message.
SHORT_TEMPLATE = """\
{% for m in messages %}<|im_start|>{{ m.role }}
{% if m.role == 'assistant' and 'user' not in messages[loop.index:]|map(attribute='role')|list %}
<think>
{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}<|im_end|>
{% endfor %}<|im_start|>assistant
<think>
{{ '</think>' if enable_thinking is false }}"""
# A line feed and the start of the reasoning may merge with what follows them.
UNSETTLED_TOKENS = 5
SYSTEM = "You answer in few words, and you never make anything up. " * 3
QUESTIONS = ["What is the tallest tree on earth?", "And the oldest?", "Where does it grow?"]


@pytest.fixture(scope="module", params=["short", "Qwen3.5-4B"])
def hybrid(request, tmp_path_factory):
    """The model and its flags."""
    folder = tmp_path_factory.mktemp("hybrid")
    template = folder / "short.jinja"
    template.write_text(SHORT_TEMPLATE)
    if request.param != "short":
        template = request.getfixturevalue("shared_data") / "templates" / f"{request.param}.jinja"
    model = tiny_families.write(folder / "a.gguf", "qwen35", layers=2, context=768, markers=MARKERS)
    return model, "--chat-template-file", template


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def prompt_of(hybrid, messages, folder, **more):
    (folder / "request.json").write_text(json.dumps({"messages": messages, **more}))
    return snug("tokenize", *hybrid, "--chat", folder / "request.json", "--json").json()["tokens"]


def shared_length(*prompts):
    return len(os.path.commonprefix(prompts))


@pytest.mark.parametrize(("thinking", "draft"), [("on", 0), ("off", 4)])
def test_in_the_terminal(hybrid, thinking, draft, tmp_path):
    def answers(*lines):
        flags = ["--temp", 0, "-n", 20, "-t", 1, "--draft", draft, "--json"]
        text = "\n".join([f"/think {thinking}", *lines])
        return snug("chat", *hybrid, "-sys", SYSTEM, *flags, stdin=text).json()["answers"]

    saved = tmp_path / "talk.json"
    first, second = answers(QUESTIONS[0], f"/save {saved}", QUESTIONS[1])
    (cold,) = answers(f"/load {saved}", QUESTIONS[1])
    messages = json.loads(saved.read_text())["messages"]
    effort = {"reasoning_effort": "none"} if thinking == "off" else {}
    before = prompt_of(hybrid, messages[:-1], tmp_path, **effort)
    after = prompt_of(hybrid, [*messages, said("user", QUESTIONS[1])], tmp_path, **effort)
    assert (first["prompt_tokens"], second["prompt_tokens"]) == (len(before), len(after))
    assert len(before) > shared_length(before, after) > 200
    assert second["reused_tokens"] >= shared_length(before, after) - 1
    assert second["reasoning" if thinking == "on" else "text"]
    assert cold == second | {"reused_tokens": 0}


def ask(server, messages, **more):
    """The tokens that were reused, and the answer with its probabilities."""
    request = {"messages": messages, "max_tokens": 12, "temperature": 0, "ignore_eos": True}
    response = server.post(CHAT, request | {"logprobs": True, "top_logprobs": 3} | more).json()
    return response["usage"]["prompt_tokens_details"]["cached_tokens"], response["choices"][0]


@pytest.mark.parametrize("slots", [1, 4])
def test_in_the_server(hybrid, slots, tmp_path):
    opening = [said("system", SYSTEM)]
    first = [*opening, said("user", QUESTIONS[0])]
    second = [
        *first,
        said("assistant", "A redwood.", reasoning_content="Hmm"),
        said("user", QUESTIONS[1]),
    ]
    looked_up = [
        *second,
        said("assistant", "", reasoning_content="Look"),
        said("tool", "4,850 years"),
    ]
    third = [*looked_up, said("assistant", "A pine."), said("user", QUESTIONS[2])]
    other = [*opening, said("user", "Quite another matter, if I may?")]
    requests = [other, first, second, looked_up, third]
    with serving(*hybrid, "-np", slots, "-t", 1) as server:
        reused, answers = zip(*(ask(server, messages) for messages in requests), strict=True)
    with serving(*hybrid, "-np", 1, "-t", 1) as server:
        for messages, answer in zip(requests[1:], answers[1:], strict=True):
            assert ask(server, messages, cache_prompt=False) == (0, answer)

    prompts = [prompt_of(hybrid, messages, tmp_path) for messages in requests]
    shared = [shared_length(*pair) for pair in zip(prompts, prompts[1:], strict=False)]
    assert reused[1] > len(SYSTEM)
    assert reused[2] >= shared[1] - 1 and reused[3] >= shared[2] - UNSETTLED_TOKENS
    # The call's reasoning is gone from the third question's prompt, so that goes back a turn.
    assert reused[2] <= reused[4] <= shared[3]
