"""Predicted Outputs, through the official client."""

import string

import pytest
from support.reciter import END, spelled_in_bytes, write_reciter
from support.serving import CHAT, TEXT, serving

# Nothing in it repeats, so only a prediction can tell what comes next.
ANSWER = string.ascii_letters
CONTEXT = 256
ASKED = {"model": "any", "temperature": 0, "extra_body": {"cache_prompt": False}}
MESSAGES = [{"role": "user", "content": "Go."}]


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    path = tmp_path_factory.mktemp("predictions") / "a.gguf"
    template = "{{ messages[0].content }}1"
    return write_reciter(path, {"1": [*spelled_in_bytes(ANSWER), END]}, template, CONTEXT)


@pytest.fixture(scope="module")
def guessing(reciter):
    with serving(reciter, "-t", 1, "--draft-min", 4) as server:
        yield server


def predicted(content):
    return {"type": "content", "content": content}


def counts_of(usage):
    details = usage.completion_tokens_details
    return details.accepted_prediction_tokens, details.rejected_prediction_tokens


def ask(server, content, **more):
    with server.client() as client:
        answer = client.chat.completions.create(
            messages=MESSAGES, prediction=predicted(content), **ASKED, **more
        )
    assert all(choice.message.content == ANSWER for choice in answer.choices)
    return counts_of(answer.usage)


def test_a_right_prediction_is_accepted(guessing):
    accepted, rejected = ask(guessing, ANSWER)
    assert accepted > len(ANSWER) / 2 and rejected < 8


def test_text_parts_are_joined(guessing):
    parts = [{"type": "text", "text": text} for text in (ANSWER[:3], "", ANSWER[3:])]
    assert ask(guessing, parts)[0] > len(ANSWER) / 2


def test_a_prediction_is_picked_up_again_after_an_edit(guessing):
    accepted, rejected = ask(guessing, ANSWER[:10] + "?!?!?!" + ANSWER[14:])
    assert accepted > len(ANSWER) / 2 and rejected > 0


@pytest.mark.parametrize("content", ["", [], "0123456789", "</s><s>", "\0😀"])
def test_a_useless_prediction_does_no_harm(guessing, content):
    assert ask(guessing, content)[0] == 0


def test_counts_are_summed_over_choices(guessing):
    assert ask(guessing, ANSWER, n=3)[0] > len(ANSWER)


def test_a_stream_reports_the_counts(guessing):
    with guessing.client() as client:
        *chunks, last = client.chat.completions.create(
            messages=MESSAGES,
            prediction=predicted(ANSWER),
            stream=True,
            stream_options={"include_usage": True},
            **ASKED,
        )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == ANSWER
    assert counts_of(last.usage)[0] > len(ANSWER) / 2


def test_completions_take_a_prediction_too(guessing):
    body = {"prompt": "1", "max_tokens": 99, "temperature": 0, "cache_prompt": False}
    answer = guessing.post(TEXT, {**body, "prediction": predicted(ANSWER)}).json()
    assert answer["choices"][0]["text"] == ANSWER
    details = answer["usage"]["completion_tokens_details"]
    assert details["accepted_prediction_tokens"] > len(ANSWER) / 2


def test_a_prediction_is_cut_to_the_context_and_freed(guessing):
    before = guessing.wait_for(connections=1)["server_bytes"]
    assert ask(guessing, ANSWER + "😀" * 60_000)[0] > len(ANSWER) / 2
    assert ask(guessing, "0" * CONTEXT + ANSWER)[0] == 0
    # A request that is refused later on has had its prediction tokenized.
    assert guessing.post(CHAT, {"messages": [], "prediction": predicted(ANSWER)}).status == 400
    assert guessing.wait_for(connections=1)["server_bytes"] == before


def test_without_speculation_a_prediction_is_ignored(reciter):
    with serving(reciter, "-t", 1, "--draft", 0) as server:
        assert ask(server, ANSWER) == (0, 0)
