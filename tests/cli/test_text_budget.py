"""Work on a text stays within --mem, also when it ends in a refusal."""

import pytest
from support import relu_models
from support.chatting import write_chat_model
from support.memory import MIB, assert_promise_kept, budget, measures_memory
from support.program import snug

pytestmark = measures_memory

BUDGET = 32 * MIB
LONGEST = BUDGET // 16
UNITS = {"one word": "a", "words": "word ", "controls": "\1", "spaces": " "}


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("budget"))


def write_text(folder, unit, size=LONGEST):
    (folder / "text").write_text(unit * (size // len(unit)))
    return folder / "text"


@pytest.mark.parametrize("unit", UNITS.values(), ids=UNITS)
@pytest.mark.parametrize("command", ["run", "chat", "perplexity", "sparsify"])
def test_the_longest_text(chat_model, tmp_path, command, unit):
    text = write_text(tmp_path, unit)
    flags = {
        "run": (),
        "chat": ("-sysf", text),
        "perplexity": ("--chunks", 1, "-c", 8),
        "sparsify": ("-o", tmp_path / "out.gguf"),
    }[command]
    done = snug(command, chat_model, "-f", text, *budget(BUDGET), *flags, status=None)
    assert done.status in {"perplexity": (0, 3), "sparsify": (3, 4)}.get(command, (3,))
    assert done.peak_bytes <= BUDGET


@pytest.mark.parametrize("size", [100_000, 500_000])
def test_a_first_message_that_is_rendered(chat_model, tmp_path, size):
    text = write_text(tmp_path, "a", size)
    done = snug("chat", chat_model, "-f", text, *budget(BUDGET // 2), status=3)
    assert done.peak_bytes <= BUDGET // 2


def test_the_refusal_names_the_text_and_the_fix(chat_model, tmp_path):
    text = write_text(tmp_path, "a")
    said = snug("run", chat_model, "-f", text, *budget(BUDGET), status=3).stderr
    assert "a text of 2.00 MiB" in said and "raise --mem" in said


def test_a_long_ordinary_text_is_accepted_and_planned_for(tmp_path):
    model = relu_models.write(tmp_path / "model", "llama")
    (tmp_path / "text").write_bytes(
        (relu_models.text(2000).encode() * 500)[:LONGEST].rpartition(b" ")[0]
    )
    flags = ("-f", tmp_path / "text", "--chunks", 1, "-c", 8, "--json", *budget(BUDGET))
    assert_promise_kept(snug("perplexity", model, *flags))


def test_the_plan_covers_the_peak_of_tokenizing(chat_model, tmp_path):
    flags = ("-f", write_text(tmp_path, "a"), "--chunks", 1, "-c", 8, "--json", "--mem", "128M")
    assert_promise_kept(snug("perplexity", chat_model, *flags))


def test_a_text_may_have_more_ids_than_bytes(tmp_path):
    """Without a token for the mark of a space, each space is spelled in three bytes."""
    model = write_chat_model(tmp_path)
    model.write_bytes(model.read_bytes().replace("▁".encode(), b"___"))
    ids = snug("tokenize", model, "--json", "--no-bos", "-p", " " * 100).json()["tokens"]
    assert ids == [3 + byte for byte in "▁".encode()] * 101
