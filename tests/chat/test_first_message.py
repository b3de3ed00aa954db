"""`snug chat` sizes its context to the text of its flags, and `plan --for chat` shows that."""

import pytest
from support import synthetic
from support.chatting import TEMPLATE, chat, write_chat_model
from support.memory import MIB, assert_promise_kept, budget, plan
from support.program import SANITIZED, snug
from support.reciter import END, write_reciter

TEXT = "a" * 1500 + "?"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("first"))


@pytest.fixture(scope="module")
def streamed(tmp_path_factory):
    """Its weights do not fit, and the trained context is on offer all the same."""
    folder = tmp_path_factory.mktemp("streamed")
    (folder / "t.jinja").write_text(TEMPLATE)
    shape = synthetic.Shape(1, 256, 256, 2, 1, 65536, 8192)
    path = synthetic.write_gguf(folder / "a.gguf", shape, "F16")
    return path, "--chat-template-file", folder / "t.jinja"


@pytest.mark.parametrize("source", ["-p", "-f", "pipe", "-sys", "-sysf"])
def test_the_context_holds_the_first_prompt(streamed, tmp_path, source):
    (tmp_path / "text").write_text(TEXT)
    given, lines = {
        "-p": (("-p", TEXT), ""),
        "-f": (("-f", tmp_path / "text"), ""),
        "pipe": (("-st",), TEXT),
        "-sys": (("-sys", TEXT), "b" * 200),
        "-sysf": (("-sysf", tmp_path / "text"), "b" * 200),
    }[source]
    model, *template = streamed
    flags = (*template, *budget((56 if SANITIZED else 40) * MIB), "-n", 2, "-t", 1)
    assert plan(model, "--for", "chat", *flags)["context"] == 8192
    planned = plan(model, "--for", "chat", *flags, *given, stdin=lines)
    done = assert_promise_kept(snug("chat", model, *flags, *given, "--json", stdin=lines))
    assert done["answers"][0]["prompt_tokens"] > len(TEXT)
    assert done["context"] == planned["context"]
    assert SANITIZED or done["planned_peak_bytes"] == planned["peak_bytes"]


def test_plan_and_chat_agree_on_what_fits(model):
    needed = chat(model, "", "-p", TEXT, "--json").json()["answers"][0]["prompt_tokens"]
    for context, status in [(160, 3), (needed, 3), (needed + 1, 0)]:
        flags = ("-p", TEXT, "-c", context)
        assert plan(model, "--for", "chat", *flags, status=status)["fits"] == (status == 0)
        chat(model, "", *flags, status=status)


def test_the_least_budget_of_the_plan_is_enough(model):
    least = plan(model, "--for", "chat", "-p", TEXT, "-t", 1)["minimum_bytes"]
    flags = ("-p", TEXT, *budget(least + (4 * MIB if SANITIZED else 0)), "--json")
    assert assert_promise_kept(chat(model, "", *flags))["answers"][0]["new_tokens"] > 0


def test_a_first_message_of_very_long_tokens(tmp_path):
    runs = {"#": ["-" * 2**power for power in range(9)] + [END], "?": ["Sure", END]}
    model = write_reciter(tmp_path / "runs.gguf", runs, TEMPLATE, context=1024)
    (tmp_path / "text").write_text("-" * 200_000 + "?")
    done = assert_promise_kept(chat(model, "", "-f", tmp_path / "text", "--json"))
    assert done["answers"][0]["text"] == "Sure"
