"""The flags, figures and notices of elastic memory."""

import json
import re
import subprocess
import sys

import cgroup
import pytest
from support import synthetic
from support.chatting import TEMPLATE, Terminal, chat, saved
from support.devices import card, write_record
from support.memory import (
    MIB,
    assert_promise_kept,
    budget,
    budget_between,
    capped,
    measures_memory,
    plan,
    prompt,
    run,
    token_ids,
)
from support.program import snug
from support.reciter import END, write_reciter

CONTEXT = 2048
TOKEN_BYTES = 8 << 10
NEIGHBOUR = "import sys; held = b'x' * (int(sys.argv[1]) << 20); input()"


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Its KV cache, of TOKEN_BYTES a token, soon outweighs its weights."""
    shape = synthetic.Shape(8, 256, 256, 4, 4, 512, CONTEXT)
    return synthetic.write_gguf(tmp_path_factory.mktemp("wide") / "wide.gguf", shape, "Q8_0")


@pytest.fixture(scope="module")
def tight(wide):
    return budget_between(wide, 1)


def test_the_plan_shows_three_depths(wide, tight, tmp_path):
    flags = (*tight, "--spill", tmp_path / "new")
    planned = plan(wide, *flags)
    empty, middling, full = planned["depths"]
    assert [empty["tokens"], middling["tokens"], full["tokens"]] == [0, CONTEXT // 4, CONTEXT]
    assert empty["streamed_bytes_per_token"] == empty["spilled_bytes"] == 0
    assert empty["expected_tokens_per_second"] == planned["expected_tokens_per_second"]
    assert full["expected_tokens_per_second"] > 0
    assert 0 < full["spilled_bytes"] and full["cache_bytes"] < CONTEXT * TOKEN_BYTES
    assert planned["spill_folder"] == str(tmp_path / "new")
    text = snug("plan", wide, *flags).stdout
    assert re.search(rf"^ full +{CONTEXT}( +[\d.]+ \w*B){{3}} +[\d.]+ ", text, re.MULTILINE)
    assert re.search(rf"Spill +to {tmp_path}/new: [\d.]+ MiB of KV cache", text)
    assert not any(tmp_path.iterdir())


def test_weights_give_way_before_the_cache_spills(large_model):
    empty, middling, full = plan(large_model, "--mem", "1500M")["depths"]
    assert empty["weight_bytes"] > middling["weight_bytes"] > full["weight_bytes"]
    assert empty["streamed_bytes_per_token"] == 0 < middling["streamed_bytes_per_token"]
    assert middling["spilled_bytes"] == 0 < full["spilled_bytes"]


def test_a_plan_with_a_device_names_its_fixed_context(large_model, tmp_path):
    record = write_record(tmp_path / "record.json", [card(2048 * MIB)])
    flags = ("--mem", "2G", "--device-record", record)
    context = plan(large_model, *flags)["context"]
    assert f"fixed, at a context of {context} tokens" in snug("plan", large_model, *flags).stdout


def test_attention_slows_a_context_that_stays_in_memory(wide):
    depths = plan(wide)["depths"]
    assert all(depth["streamed_bytes_per_token"] == depth["spilled_bytes"] == 0 for depth in depths)
    empty, middling, full = (depth["expected_tokens_per_second"] for depth in depths)
    assert empty > middling > full


def test_without_spilling_the_context_is_what_fits(wide, tight):
    planned = plan(wide, *tight, "--spill", "none")
    assert planned["spill_folder"] is None and planned["context"] < CONTEXT
    assert planned["depths"][-1]["spilled_bytes"] == 0
    assert re.search(r"Spill +none", snug("plan", wide, *tight, "--spill", "none").stdout)


def test_run_reports_what_it_spilled(wide, tight, tmp_path):
    result = run(wide, *tight, *prompt(1900), "-n", 2, "--spill", tmp_path)
    report = assert_promise_kept(result)
    assert report["spill_written_bytes"] > 0 and report["spill_read_bytes"] > 0
    assert "a full context reads" in result.stderr
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("typed", ["~/kept", "kept"])
def test_the_prompt_cache_takes_a_path_as_a_shell_would(model, tmp_path, monkeypatch, typed):
    monkeypatch.chdir(tmp_path if typed == "kept" else "/")
    flags = (*prompt(200), "-n", 2, f"--prompt-cache={typed}", "--prompt-cache-size", "64M")
    home = {"HOME": tmp_path if typed != "kept" else "/nowhere"}
    first, second = (run(model, *flags, env=home).json() for _ in range(2))
    assert first["cached_tokens"] == 0 and 128 <= second["cached_tokens"] < 200
    assert first["tokens"] == second["tokens"]
    assert any((tmp_path / "kept").iterdir())


def test_token_ids_on_standard_input(model):
    ids = token_ids(20)
    report = run(model, "--tokens", "-", "-n", 1, stdin=json.dumps(ids) + "\n").json()
    assert report["prompt_token_ids"] == ids
    for wrong in ["", "1,2\0,3", "1,x"]:
        assert "ids such as" in run(model, "--tokens", "-", stdin=wrong, status=2).stderr


def test_a_chat_holds_no_more_for_a_long_context_than_a_run(large_model, tmp_path):
    (tmp_path / "t.jinja").write_text(TEMPLATE)

    def cost_of_context(*flags):
        short, long = (plan(large_model, "--mem", "512M", *flags, "-c", c) for c in (1024, 131072))
        return long["overhead_bytes"] - long["loan_bytes"] - short["overhead_bytes"]

    as_chat = ("--for", "chat", "--chat-template-file", tmp_path / "t.jinja")
    assert cost_of_context(*as_chat) < cost_of_context() + 2 * MIB


@measures_memory
def test_a_long_message_fits_the_least_budget(tmp_path):
    runs = {"#": ["-" * 2**power for power in range(8)] + [END], "?": ["Sure", END]}
    model = write_reciter(tmp_path / "runs.gguf", runs, TEMPLATE, context=32768)
    least = plan(model, "--for", "chat", "-t", 1)["minimum_bytes"]
    lines = "short?\n" + "-" * 120_000 + "?\n/clear\nshort?\n"
    report = assert_promise_kept(chat(model, lines, *budget(least), "--json"))
    assert [answer["text"] for answer in report["answers"]] == ["Sure"] * 3


def test_an_answer_longer_than_its_buffer(tmp_path):
    word = "é€" * 50
    model = write_reciter(tmp_path / "long.gguf", {"@": [word, word]}, TEMPLATE, context=16384)
    done = chat(model, f"@\n/save {tmp_path}/kept\n", "-n", 600, "--json").json()
    assert done["answers"][0]["text"] == word * 600 == saved(tmp_path / "kept")[1]


@measures_memory
def test_a_waiting_chat_gives_way_and_keeps_what_was_typed(tmp_path):
    (tmp_path / "t.jinja").write_text(TEMPLATE)
    shape = synthetic.Shape(4, 1024, 4096, 8, 2, 512, 256)
    model = synthetic.write_gguf(tmp_path / "model.gguf", shape, "Q8_0")
    cgroup.drop_page_cache(model)
    with capped(192 * MIB) as wrapper:
        flags = ("--chat-template-file", tmp_path / "t.jinja", "-n", 1)
        terminal = Terminal(model, *flags, wrapper=wrapper)
        try:
            terminal.type("half a ")
            terminal.read_until("half a ")
            command = [*wrapper, sys.executable, "-c", NEIGHBOUR, "128"]
            with subprocess.Popen(command, stdin=subprocess.PIPE) as other:
                try:
                    terminal.read_until("\r\x1b[Jsnug: memory is short")
                    terminal.read_until("> half a ")
                finally:
                    other.kill()
            terminal.press("question\r")
            terminal.type(f"/save {tmp_path}/kept\r")
            terminal.read_until("saved")
        finally:
            terminal.close()
    assert saved(tmp_path / "kept")[0] == "half a question"
