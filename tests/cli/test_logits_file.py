"""--logits replaces no file of a model, and only ever with the logits of a whole run."""

import json
import os
import signal
import stat
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support import synthetic
from support.chatting import signal_and_wait, wait_until
from support.cli import GREEDY, closed_pipe, start
from support.program import snug

FLAGS = ("--tokens", "1,5", "-n", 3, *GREEDY, "-t", 1, "--logits")
EXTRAS = {
    "merges.txt": b"a b\n",
    "chat_template.jinja": b"Hi {{ messages }}",
    "README.md": b"# A model",
    "activation/activation_0.pt": b"PK\3\4",
}


@pytest.fixture(scope="module")
def expected(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("logits") / "expected"
    snug("run", model, *FLAGS, path)
    return path.read_bytes()


@pytest.fixture
def checkpoint(tmp_path):
    folder = synthetic.write_folder(tmp_path / "checkpoint")
    (folder / "activation").mkdir()
    for name, content in EXTRAS.items():
        (folder / name).write_bytes(content)
    return folder


def files_of(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def assert_refused(model, target, *flags):
    before = target.read_bytes()
    assert "would overwrite" in snug("run", model, *flags, *FLAGS, target, status=2).stderr
    assert target.read_bytes() == before


@pytest.mark.parametrize("role", ["model", "draft"])
def test_no_file_of_a_checkpoint_by_any_name(model, checkpoint, tmp_path, role):
    main, *flags = (checkpoint,) if role == "model" else (model, "-md", checkpoint)
    for number, path in enumerate(files_of(checkpoint)):
        soft, hard = tmp_path / f"soft{number}", tmp_path / f"hard{number}"
        soft.symlink_to(path)
        hard.hardlink_to(path)
        for name in (path, soft, hard):
            assert_refused(main, name, *flags)


def test_no_file_of_another_model(model, checkpoint, tmp_path):
    other = synthetic.write_gguf(tmp_path / "other")
    assert_refused(model, other, "-md", other)
    (tmp_path / "weights").hardlink_to(next(checkpoint.glob("*.safetensors")))
    for path in [other, tmp_path / "weights", *files_of(checkpoint)]:
        assert_refused(model, path)


def test_no_blob_of_the_cache(model, checkpoint, tmp_path):
    (tmp_path / "blobs").mkdir()
    for number, path in enumerate(files_of(checkpoint)):
        blob = path.rename(tmp_path / "blobs" / f"{number:040x}")
        path.symlink_to(blob)
        assert_refused(checkpoint, path)
        assert_refused(model, blob)


def test_not_the_prompt_or_the_messages(model, tmp_path):
    path = tmp_path / "text"
    path.write_text("hello")
    snug("run", model, "-f", path, "--logits", path, status=2)
    with path.open("rb") as prompt:
        assert start("run", model, "--logits", path, stdin=prompt, stderr=None).wait() == 2
    with path.open("ab") as log:
        assert start("run", model, *FLAGS, path, stderr=log).wait() == 2
        assert start("run", model, *FLAGS, "-", stdout=log, stderr=log).wait() == 2
    assert path.read_text().startswith("hellosnug: standard error and --logits cannot share")


@pytest.mark.parametrize("start_bytes", [b"", b'{"', b"\x80\x02"])
def test_earlier_logits_are_replaced_wherever_they_lie(checkpoint, start_bytes):
    path = checkpoint / "logits.out"
    snug("run", checkpoint, *FLAGS, path)
    whole = path.read_bytes()
    path.write_bytes(start_bytes + np.float32([1, -np.inf, 0, 30]).tobytes()[len(start_bytes) :])
    for _ in range(2):
        snug("run", checkpoint, *FLAGS, path)
        assert path.read_bytes() == whole


def test_a_link_and_the_permissions_stay(model, expected, tmp_path):
    path, link = tmp_path / "logits", tmp_path / "link"
    link.symlink_to("logits")
    snug("run", model, *FLAGS, link)
    path.chmod(0o600)
    snug("run", model, *FLAGS, link)
    assert link.is_symlink() and path.read_bytes() == expected
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_an_open_descriptor_is_written_in_place(model, expected, tmp_path):
    with open(tmp_path / "logits", "w+b") as file:
        name = f"/dev/fd/{file.fileno()}"
        child = start("run", model, *FLAGS, name, pass_fds=[file.fileno()], stderr=None)
        assert child.wait() == 0 and file.read() == expected


def start_into_full_pipe(*arguments):
    """Returns once the run waits to print its first token."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    filled = os.write(writer, b" " * (1 << 20))
    os.set_blocking(writer, True)
    child = start(*arguments, stdout=writer)
    os.close(writer)
    assert filled < 1 << 20 and b"plan:" in child.stderr.readline()
    output = Path(f"/proc/{child.pid}/syscall")  # the call's number, then its descriptor
    wait_until(lambda: output.read_text().split()[1:2] == ["0x1"])
    return child, open(reader, "rb")


@pytest.mark.parametrize("name", ["logits", "link"])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGKILL])
def test_a_signal_leaves_the_earlier_logits(model, expected, tmp_path, number, name):
    (tmp_path / "logits").write_bytes(expected)
    (tmp_path / "link").symlink_to("logits")
    child, output = start_into_full_pipe("run", model, *FLAGS, tmp_path / name, "--json")
    with child, output:
        signal_and_wait(child, number)
        printed = output.read()
    assert (tmp_path / "logits").read_bytes() == expected
    assert sorted(os.listdir(tmp_path)) == ["link", "logits"]
    if number != signal.SIGKILL:
        assert child.returncode == 128 + number
        assert json.loads(printed)["finish_detail"] == "cancelled"


def test_the_logits_are_whole_though_the_text_has_no_reader(model, expected, tmp_path):
    with closed_pipe() as closed:
        child = start("run", model, *FLAGS, tmp_path / "logits", stdout=closed, stderr=None)
        assert child.wait() == 0
    assert (tmp_path / "logits").read_bytes() == expected


def test_a_run_without_an_end_stops_with_its_reader(model, expected, tmp_path):
    (tmp_path / "logits").write_bytes(expected)
    with closed_pipe() as closed:
        flags = ("--tokens", "1,5", *GREEDY, "--logits", tmp_path / "logits")
        with start("run", model, *flags, stdout=closed) as child:
            assert b"Say with -n" in child.stderr.read() and child.wait() == 1
    assert (tmp_path / "logits").read_bytes() == expected


def test_a_run_that_cannot_print_keeps_the_earlier_logits(model, expected, tmp_path):
    (tmp_path / "logits").write_bytes(expected)
    with open("/dev/full", "wb") as full:
        flags = (*FLAGS, tmp_path / "logits", "--json")
        assert start("run", model, *flags, stdout=full, stderr=subprocess.DEVNULL).wait() == 1
    assert (tmp_path / "logits").read_bytes() == expected
