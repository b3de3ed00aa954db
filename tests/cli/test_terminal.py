"""`snug chat`, from a pipe and in a terminal."""

import json
import signal
import subprocess
import termios

import pytest
from support.chatting import (
    TEMPLATE,
    Terminal,
    chat,
    saved,
    signal_and_wait,
    wait_until,
    write_chat_model,
)
from support.program import SANITIZED, SNUG, snug


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("chat"))


def test_a_pipe_gets_only_the_answers(model):
    done = chat(model, "\ufeffa?\r\n\nb!\n/think off\nc?", "-c", 256)
    assert done.stdout == "Sure thing\nDone\nQuick\n"
    assert "Hmm" in done.stderr and "of 256 tokens" in done.stderr
    assert chat(model, "b!\n", "-p", "a?", "-st").stdout == "Sure thing\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("opening", ["", "\n"])
def test_a_pipe_in_any_encoding_and_a_quoted_path(model, tmp_path, encoding, opening):
    lines = f'{opening}a😀?\r\n/save "{tmp_path}/a é.json"\r\n'.encode(encoding)
    subprocess.run([SNUG, "chat", model, "--temp", "0", "-c", "256"], input=lines, check=True)
    assert saved(tmp_path / "a é.json") == ["a😀?", "Sure thing"]


def test_half_of_a_surrogate_pair_in_a_saved_chat(model, tmp_path):
    turn = [{"role": "user", "content": "\ud83dé"}, {"role": "assistant", "content": "b"}]
    (tmp_path / "old").write_text(json.dumps({"messages": turn}))
    chat(model, f"/load '{tmp_path}/old'\n/save {tmp_path}/new\n", "-c", 256)
    assert saved(tmp_path / "new") == ["\ufffdé", "b"]


def test_a_template_in_utf32_is_refused(model, tmp_path):
    (tmp_path / "t.jinja").write_text(TEMPLATE, "utf-32")
    done = chat(model, "a?", "--chat-template-file", tmp_path / "t.jinja", status=2)
    assert "UTF-32. Save it as UTF-8" in done.stderr


def test_a_file_or_a_single_turn_s_pipe_is_one_message(model, tmp_path):
    assert chat(model, "a?\n/clear\nb!\n", "-st").stdout == "Done\n"
    assert "empty" in chat(model, "", "-st", status=2).stderr
    (tmp_path / "first").write_text("a?\nb!\n")
    chat(model, f"c?\n/save {tmp_path}/chat\n", "-f", tmp_path / "first")
    assert saved(tmp_path / "chat") == ["a?\nb!", "Done", "c?", "Sure thing"]


def test_a_turn_evaluates_only_what_is_new(model):
    first, second = chat(model, "a" * 100 + "?\nb?\n", "--json").json()["answers"]
    assert (first["text"], first["finish_reason"]) == ("Sure thing", "stop")
    assert second["reused_tokens"] >= first["prompt_tokens"] > 100


def test_saving_and_loading(model, tmp_path):
    path = tmp_path / "a b.json"
    lines = f'one\\\ntwo!\n"""\n/é\n\n"q"?"""\nx?\n/undo\n/retry\n/save {path}\n'
    chat(model, lines, "-sys", "Be brief")
    assert saved(path) == ["Be brief", "one\ntwo!", "Done", '/é\n\n"q"?', "Sure thing"]
    before = json.loads(path.read_text())
    assert (before["version"], before["messages"][2]["reasoning_content"]) == (1, "Hmm")
    path.write_bytes(path.read_text().encode("utf-16"))
    chat(model, f"/load {path}\nc?\n/save {tmp_path}/next\n/clear\n/save {tmp_path}/empty\n")
    assert json.loads((tmp_path / "next").read_text())["messages"][:5] == before["messages"]
    assert saved(tmp_path / "empty") == ["Be brief"]
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize(
    ("command", "content", "message"),
    [
        ("/load", '{"version": 2, "messages": []}', "update Snug"),
        ("/load", '{"messages": [', "not valid JSON"),
        ("/load", '{"messages": [{"role": "assistant", "content": ""}]}', "take turns"),
        ("/load", '{"messages": [{"role": "user", "content": [[]]}]}', "more than text"),
        ("/save", "A document", "not a saved conversation"),
        ("/nonsense", "", "no command /nonsense"),
    ],
)
def test_mistakes(model, tmp_path, command, content, message):
    (tmp_path / "file").write_text(content)
    assert message in chat(model, f"{command} {tmp_path}/file\n", status=2).stderr
    assert (tmp_path / "file").read_text() == content


def test_a_full_context_drops_the_oldest_turns_and_says_so(model, tmp_path):
    questions = [f"question number {number}?" for number in range(1, 6)]
    lines = "\n".join([*questions, f"/save {tmp_path}/kept"])
    done = chat(model, lines, "-c", 160, "-sys", "Stay")
    assert done.stdout == "Sure thing\n" * 5
    assert 'drops turns 1 to 2, the last of them: "question number 2?"' in done.stderr
    assert saved(tmp_path / "kept")[1::2] == questions
    assert "raise -c" in chat(model, "a" * 200, "-c", 160, status=3).stderr
    assert "context is full" in chat(model, "@", "-c", 160).stderr
    assert "far too long" in chat(model, "a" * 99999, "-c", 160, status=3).stderr


def test_plan_shows_the_plan_that_chat_keeps(model):
    flags = ["--mem", "64M", "-c", 2048, "-t", 1, "--json"]
    plan = snug("plan", model, "--for", "chat", *flags).json()
    done = snug("chat", model, "--temp", 0, *flags, stdin=("a" * 300 + "?\n") * 12)
    assert done.json()["planned_peak_bytes"] == plan["peak_bytes"]
    assert SANITIZED or done.peak_bytes <= plan["peak_bytes"]
    assert plan["peak_bytes"] > snug("plan", model, *flags).json()["peak_bytes"]
    assert snug("plan", model, "--for", "serve", "-np", 3, *flags).json()["sequences"] == 3


@pytest.fixture
def terminal(model):
    opened = Terminal(model)
    yield opened
    opened.close()


def test_editing_history_and_pasting(terminal, tmp_path):
    terminal.type("bx\x7f?\x1b[Dé\x01a\r")
    terminal.type("\x1b[A\x01c\r")
    terminal.type("\x1b[200~one\r\ttwo\x1b[201~?\r")
    terminal.read_until("Sure thing")
    terminal.type(f"/save {tmp_path}/chat\r")
    terminal.type("\x04")
    assert terminal.child.wait() == 0
    assert saved(tmp_path / "chat")[::2] == ["abé?", "cabé?", "one\n\ttwo?"]


def test_a_retry_that_fails_keeps_the_old_answer(terminal, tmp_path):
    messages = [{"role": "user", "content": "a" * 70000}, {"role": "assistant", "content": "Old"}]
    (tmp_path / "long").write_text(json.dumps({"messages": messages}))
    terminal.type(f"/load {tmp_path}/long\r")
    terminal.type("/retry\r")
    terminal.read_until("raise -c")
    terminal.type(f"/save {tmp_path}/kept\r")
    terminal.read_until("saved")
    assert saved(tmp_path / "kept") == ["a" * 70000, "Old"]


def test_another_chat_is_replaced_only_when_asked_twice(model, terminal, tmp_path):
    path = tmp_path / "chat"

    def save(outcome):
        terminal.type(f"/save {path}\r")
        terminal.read_until(outcome)
        return saved(path)[::2]

    chat(model, f"a?\n/save {path}\n")
    terminal.type("b?\r")
    assert save("holds another conversation") == ["a?"]
    terminal.type(f"/load {path}\r")
    terminal.type("c?\r")
    assert save("saved 2 turns") == save("saved 2 turns") == ["a?", "c?"]
    chat(model, f"elsewhere?\n/save {path}\n")
    assert save("holds another conversation") == ["elsewhere?"]
    assert save("saved 2 turns") == ["a?", "c?"]
    terminal.type("/clear\r")
    assert save("holds another conversation") == ["a?", "c?"]


def test_ctrl_c_stops_only_the_answer(terminal):
    for _ in range(2):
        terminal.type("@\r")
        terminal.read_until("lalala")
        terminal.press("\x03")
        terminal.read_until(" tokens; read")
    terminal.type("half a line\x03")
    terminal.read_until("Ctrl-D")
    terminal.type("/wrong\r")
    terminal.type("!\r")
    assert "\x1b[2mHmm\x1b[0m" in terminal.read_until("Done")
    terminal.type("%\r")
    assert terminal.read_until("red").endswith("\\x1b[31m")
    terminal.type("/exit\r")
    assert terminal.child.wait() == 0


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_while_the_answer_waits_for_the_terminal(terminal, tmp_path, presses):
    terminal.type("@\r")
    terminal.read_until("lalala")
    terminal.flow(termios.TCOOFF)
    wait_until(terminal.sleeps)
    for _ in range(presses):
        signal_and_wait(terminal.child, signal.SIGINT)
    terminal.flow(termios.TCOON)
    terminal.read_until(" tokens; read")
    terminal.type(f"/save {tmp_path}/chat\r")
    terminal.type("/exit\r")
    assert terminal.child.wait() == 0
    assert saved(tmp_path / "chat")[1].startswith("lalala")


def test_ctrl_c_between_two_reads_of_the_editor(terminal, tmp_path):
    """The editor is held in the write that echoes a key."""
    terminal.type("")
    terminal.flow(termios.TCOOFF)
    before = terminal.reads_so_far()
    terminal.press("x")
    wait_until(lambda: terminal.reads_so_far() != before and terminal.sleeps())
    signal_and_wait(terminal.child, signal.SIGINT)
    terminal.flow(termios.TCOON)
    terminal.read_until("Ctrl-D or /exit")
    terminal.type("a?\r")
    terminal.type(f"/save {tmp_path}/chat\r")
    terminal.read_until("saved")
    assert saved(tmp_path / "chat") == ["a?", "Sure thing"]


def test_ctrl_c_does_not_cancel_sigterm(terminal):
    terminal.type("@\r")
    terminal.read_until("lalala")
    terminal.flow(termios.TCOOFF)
    wait_until(terminal.sleeps)
    signal_and_wait(terminal.child, signal.SIGTERM)
    signal_and_wait(terminal.child, signal.SIGINT)
    terminal.flow(termios.TCOON)
    with pytest.raises(OSError):  # how a terminal says that its other end has closed
        terminal.read_until("\x1b[?2004h")
    assert terminal.child.wait() in (128 + signal.SIGTERM, -signal.SIGINT)


def test_keys_that_are_not_utf8_are_refused_unless_deleted(terminal, tmp_path):
    terminal.type(b"caf\xe9?\r")
    terminal.read_until("line 1 has the byte 0xe9 at column 4")
    terminal.type(b"caf\xe9?\x7f\x7fe?\r")
    terminal.type(f"/save {tmp_path}/chat\r")
    terminal.read_until("saved")
    assert saved(tmp_path / "chat") == ["cafe?", "Sure thing"]
