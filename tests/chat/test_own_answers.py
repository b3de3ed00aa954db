"""Whatever Snug answers, it accepts as history."""

import json
import random

import pytest
from support import histories as h
from support.conversations import prompt, say
from support.reciter import END, write_reciter
from support.replies import Replies, tool, write_vocabulary
from support.serving import serving

TOOLS = [
    tool("first", {"type": "object", "properties": {"p": {"type": "string"}, "q": {}}}),
    tool("second", {"type": "object", "properties": {}}),
]
QUESTION = say("user", "Go.")
ARGUMENTS = {"p": 'word3z "\xe9\U0001f600\n', "q": [-1.5e-7, {"k": False}, None]}


@pytest.fixture(scope="module")
def speaker(tmp_path_factory):
    folder = write_vocabulary(tmp_path_factory.mktemp("model"))
    with Replies(folder) as replies:
        yield folder, replies


def as_message(answer, number):
    """As the server writes it."""
    message = say("assistant", answer.content or (None if answer.calls else ""))
    if answer.reasoning:
        message["reasoning_content"] = answer.reasoning
    for index, (name, arguments) in enumerate(answer.calls):
        function = {"name": name, "arguments": arguments}
        call = {"id": f"{number:06}{index:03}", "type": "function", "function": function}
        message.setdefault("tool_calls", []).append(call)
    return message


def written_by_model(source, body, opening):
    """The template's own spelling of answers with reasoning, content and calls."""
    calls = [("first", ARGUMENTS), ("second", {})]
    calls = [
        {"id": "a1B2c3D4e", "type": "function", "function": {"name": name, "arguments": arguments}}
        for name, arguments in calls
    ]
    plain = say("assistant", "word2z", reasoning_content="word1z")
    for more in ({}, {"tool_calls": calls}, {"tool_calls": calls[:1], "content": None}):
        whole = h.unadapted(source, body | {"messages": [QUESTION, plain | more]}) or ""
        shared = next(
            (i for i, (a, b) in enumerate(zip(opening, whole, strict=False)) if a != b),
            len(opening),
        )
        yield whole[shared:]


def answers(replies, source, body, opening, rng):
    """What the reply parser makes of those, cut anywhere, and of tokens that its mask allows."""
    texts = [
        *written_by_model(source, body, opening),
        "<|channel|>analysis<|message|>word1z<|end|><|start|>assistant<|channel|>commentary"
        "<|message|>word2z<|end|><|start|>assistant to=functions.first<|channel|>commentary"
        '<|message|>{"p": "word3z"}',
    ]
    for text in texts:
        data = text.encode()
        for end in {0, len(data), *rng.sample(range(len(data)), min(len(data), 12))}:
            yield replies.say(body, data[:end], source, end=False)
    for choice in ("auto", "required") if "tools" in body else (None,):
        for seed in range(6):
            steps = rng.choice([3, 20, 100]) if seed else 2000  # long enough to reach a call
            yield replies.walk(body | {"tool_choice": choice}, seed, source, steps=steps)


@pytest.mark.parametrize("path", h.TEMPLATES, ids=lambda path: path.stem)
def test_an_answer_is_accepted_as_history(speaker, path):
    (folder, replies), source, rng = speaker, path.read_text(), random.Random(path.stem)
    takes_tools = replies.say({"tools": TOOLS}, "", source).status == 0
    body = {"tools": TOOLS} if takes_tools else {}
    opening = h.unadapted(source, body | {"messages": [QUESTION]}) or ""
    found = list(answers(replies, source, body, opening, rng))
    assert not takes_tools or any(answer.calls for answer in found)
    messages = {json.dumps(as_message(answer, 1)) for answer in found}
    history = [QUESTION]
    for message in map(json.loads, sorted(messages)):
        results = [
            say("tool", "word4z", tool_call_id=c["id"]) for c in message.get("tool_calls", [])
        ]
        sequel = rng.choice([results, [*results, QUESTION], [QUESTION]]) or [QUESTION]
        request = body | {"messages": [QUESTION, message, *sequel]}
        report = prompt(folder, request, path)
        assert "error" not in report, (request, report)
        if "think>" not in (message["content"] or ""):
            assert h.wanted_words(request, path.name) <= h.words(report["text"]), request
        history += [message, *sequel]
    assert "error" not in prompt(folder, body | {"messages": history}, path)


RECITALS = {
    "Qwen3.5-4B": {
        "\n": ["Hm.", "</think>", "Look.", "<tool_call>\n<function=first>\n<parameter=p>\n", "/sr"]
        + ["v", "\n</parameter>\n</function>\n</tool_call>", END]
    },
    "openai-gpt-oss-120b": {
        "t": ["<|channel|>analysis<|message|>Hm.", "<|end|><|start|>assistant<|channel|>commentary"]
        + ["<|message|>Look.<|end|><|start|>assistant<|channel|>commentary", " to=functions.first"]
        + ['<|message|>{"p":"/sr', 'v"}', END]
    },
}


@pytest.mark.parametrize("name", RECITALS)
def test_the_server_takes_back_an_answer_that_max_tokens_cut(shared_data, tmp_path, name):
    template = (shared_data / "templates" / f"{name}.jinja").read_text()
    model = write_reciter(tmp_path / "m.gguf", RECITALS[name], template, context=4096)
    with serving(model, "-c", 4096, "-t", 1) as server:
        chat, seen = server.client().chat.completions, set()
        options = {"model": "m", "tools": TOOLS, "temperature": 0}
        for limit in range(1, 9):
            answer = (
                chat.create(messages=[QUESTION], max_tokens=limit, **options).choices[0].message
            )
            calls = answer.tool_calls or []
            seen |= {(answer.content, call.function.arguments[-3:]) for call in calls}
            results = [say("tool", "a b", tool_call_id=call.id) for call in calls]
            chat.create(messages=[QUESTION, answer, *results, QUESTION], max_tokens=1, **options)
    assert {("Look.", "/sr"), ("Look.", 'v"}')} <= seen
