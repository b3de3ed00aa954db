"""No file or socket takes the place of a standard stream that was closed."""

import contextlib
import os
import subprocess
from pathlib import Path

import pytest
from support.chatting import saved, wait_until, write_chat_model
from support.cli import GREEDY, start
from support.program import snug

CLOSED = ["<&-", ">&-", "2>&-", "<&- >&-", "<&- 2>&-", ">&- 2>&-", "<&- >&- 2>&-"]


def closing(streams):
    return ["sh", "-c", f'exec "$@" {streams}', "sh"]


@pytest.mark.parametrize("command", ["run", "convert"])
def test_a_written_file_is_the_same(model, tmp_path, command):
    flags = ("-p", "hello", "-n", 4, *GREEDY, "--logits") if command == "run" else ()
    snug(command, model, *flags, tmp_path / "expected")
    for number, streams in enumerate(CLOSED):
        snug(command, model, *flags, tmp_path / str(number), wrapper=closing(streams))
        assert (tmp_path / str(number)).read_bytes() == (tmp_path / "expected").read_bytes()


def test_a_saved_chat_is_the_same(tmp_path):
    questions = ["a?", "b!"]
    lines = "\n".join([*questions, f"/save {tmp_path}/chat"])
    snug("chat", write_chat_model(tmp_path), "--temp", 0, stdin=lines, wrapper=closing("2>&-"))
    assert saved(tmp_path / "chat") == ["a?", "Sure thing", "b!", "Done"]


def test_a_chat_does_not_read_its_model_as_input(tmp_path):
    done = snug("chat", write_chat_model(tmp_path), wrapper=closing("<&-"), status=1)
    assert "cannot read standard input" in done.stderr


def test_output_that_is_lost_is_a_failure(model):
    done = snug("tokenize", model, "-p", "a", wrapper=closing(">&-"), status=1)
    assert "cannot write to standard output" in done.stderr


def test_a_server_keeps_its_files_and_sockets_off_them(model):
    def opened():
        with contextlib.suppress(FileNotFoundError):  # snug may have just closed it
            return {int(link.name): os.readlink(link) for link in descriptors.iterdir()}
        return {}

    streams = {"stderr": subprocess.DEVNULL, "preexec_fn": lambda: os.closerange(0, 3)}
    with start("serve", model, "--host", "127.0.0.1", "--port", 0, "-c", 64, **streams) as server:
        try:
            descriptors = Path(f"/proc/{server.pid}/fd")
            wait_until(lambda: any("socket" in name for name in opened().values()))
            assert [os.readlink(descriptors / str(number)) for number in range(3)] == ["/"] * 3
        finally:
            server.kill()
