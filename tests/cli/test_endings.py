"""Ctrl-C, a closed pipe and a full disk, in every command."""

import json
import os
import resource
import signal
import subprocess
import time
from pathlib import Path

import pytest
from support import synthetic
from support.cli import GREEDY, closed_pipe, commands, start
from support.serving import TEXT, serving

PATIENCE_SECONDS = 120
TOKENS = ",".join(["5"] * 16)
# Flags for a short run of each command.
BRIEF = {
    "run": ("-p", "hello", "-n", 4, *GREEDY),
    "chat": ("-p", "hello", "-n", 4, "-st", "--temp", 0, "--chat-template-file", "plain.jinja"),
    "plan": (),
    "inspect": ("--tensors",),
    "devices": (),
    "tokenize": ("-p", "hello"),
    "perplexity": ("--tokens", TOKENS, "-c", 8),
    "bench": ("-p", 4, "-n", 2, "-r", 1),
    "pull": (),
    "convert": ("new.gguf", "--json"),
    "--help": (),
}
# On the `endless` model, each of these commands spends hours in a single step.
LONG = {
    "run": ("-f", "long.txt"),
    "chat": ("-p", "a" * 60000, "--chat-template-file", "plain.jinja"),
    "perplexity": ("-f", "long.txt"),
    "bench": ("-p", 65536, "-n", 0, "-r", 1),
}


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("plain.jinja").write_text("{{ messages[-1].content }}")
    Path("long.txt").write_text("a" * 65534)


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    shape = synthetic.Shape(2, 1024, 8192, 32, 1, 512, 65536)
    path = tmp_path_factory.mktemp("endless") / "a.gguf"
    return synthetic.write_gguf(path, shape, "Q8_0", hollow=True)


def finish(child):
    try:
        out, said = child.communicate(timeout=PATIENCE_SECONDS)
    finally:
        child.kill()
    return child.returncode, out, said.decode()


def run_into(output, command, model, *flags):
    Path("new.gguf").unlink(missing_ok=True)
    operand = () if command in ("devices", "--help") else (model,)
    status, _, said = finish(start(command, *operand, *BRIEF[command], *flags, stdout=output))
    return status, said


def test_every_command_is_covered():
    """serve needs a signal and sparsify a sparse model, so those two are tested elsewhere."""
    assert set(commands()) - {"serve", "sparsify"} == set(BRIEF) - {"--help"}


@pytest.mark.parametrize("command", BRIEF)
def test_a_closed_pipe_is_no_failure(model, command):
    with closed_pipe() as closed:
        for flags in [(), ("--json",)]:
            status, said = run_into(closed, command, model, *flags)
            assert status == 0 and "pipe" not in said.replace(str(Path.cwd()), "")


@pytest.mark.parametrize("flags", [(), ("--json",)], ids=["text", "json"])
def test_a_server_outlives_a_closed_pipe(model, flags):
    with closed_pipe() as closed, serving(model, "-c", 64, *flags, stdout=closed) as server:
        assert server.post(TEXT, {"prompt": "a", "max_tokens": 1}).status == 200
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(PATIENCE_SECONDS) == 0
        assert "pipe" not in server.process.stderr.read()


@pytest.mark.parametrize("command", BRIEF)
def test_a_full_disk_is_a_failure(model, command):
    with open("/dev/full", "wb") as full:
        for flags in [(), ("--json",)]:
            status, said = run_into(full, command, model, *flags)
            assert status == 1
            assert said.endswith("cannot write to standard output: No space left on device\n")


@pytest.mark.parametrize(
    "arguments",
    [("convert", "new.gguf"), ("run", "-p", "hello", "-n", 8, *GREEDY, "--logits", "new.f32")],
)
def test_a_file_that_cannot_be_finished_is_removed(model, arguments):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    before = set(os.listdir())
    child = start(arguments[0], model, *arguments[1:], stdout=subprocess.PIPE, preexec_fn=limit)
    status, _, said = finish(child)
    assert status == 1 and "new." in said.splitlines()[-1]
    assert set(os.listdir()) == before


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def process_fields(child):
    return Path(f"/proc/{child.pid}/stat").read_text().rsplit(")", 1)[1].split()


def cpu_ticks(child):
    return sum(map(int, process_fields(child)[11:13]))


def assert_interrupted(child):
    child.send_signal(signal.SIGINT)
    status, out, _ = finish(child)
    assert status == 128 + signal.SIGINT
    assert json.loads(out)["error"]["message"] == "interrupted"


@pytest.mark.parametrize("command", LONG)
def test_ctrl_c_in_a_long_step(endless, command):
    flags = ("-c", 65536, "-b", 16, "-t", 1, "--kernels", "scalar", "--json")
    child = start(command, endless, *LONG[command], *flags, stdout=subprocess.PIPE)
    assert any(b"plan:" in line for line in child.stderr)
    begun = cpu_ticks(child)
    wait_until(lambda: cpu_ticks(child) > begun + 30)
    assert_interrupted(child)


@pytest.mark.parametrize("command", ["run", "tokenize", "perplexity"])
def test_ctrl_c_while_waiting_for_the_text(model, command):
    reader, writer = os.pipe()
    with open(reader, "rb") as silent, open(writer, "wb") as typing:
        child = start(command, model, "--json", stdin=silent, stdout=subprocess.PIPE)
        typing.write(b"a" * 100_000)  # exceeds the pipe, so snug has begun to read
        typing.flush()
        wait_until(lambda: process_fields(child)[0] == "S")
        assert_interrupted(child)


def test_a_signal_ends_tokenize_while_its_reader_stalls(model):
    child = start("tokenize", model, "-f", "long.txt", stdout=subprocess.PIPE)
    try:
        child.stdout.read(1)
        child.send_signal(signal.SIGTERM)
        assert child.wait(PATIENCE_SECONDS) in (-signal.SIGTERM, 128 + signal.SIGTERM)
    finally:
        child.kill()
        child.communicate()
