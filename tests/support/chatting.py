"""Helpers for the tests of `snug chat`: a model that answers on cue, and a terminal."""

import fcntl
import json
import os
import pty
import re
import select
import subprocess
import termios
import time
from pathlib import Path

from support.cluster import stat_of
from support.program import SNUG, snug
from support.reciter import END, write_reciter

PATIENCE_SECONDS = 120

# The last character of the last message tells the model what to say.
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] + ':' if m.role != 'assistant' }}{{ m.content }}"
    "{{ eos_token if m.role == 'assistant' }}{% endfor %}"
    "{{ '~' if enable_thinking is false }}{# <think></think> #}"
)
RECITALS = {
    "?": ["Sure", " thing", END],
    "!": ["<think>", "Hmm", "</think>", "Done", END],
    "~": ["Quick", END],
    "%": ["\x1b[31m", "red", END],
    "@": ["la", "la"],
}


def write_chat_model(folder):
    return write_reciter(folder / "reciter.gguf", RECITALS, TEMPLATE, context=65536)


def chat(model, lines, *flags, **options):
    return snug("chat", model, "--temp", 0, "-t", 1, *flags, stdin=lines, **options)


def saved(path):
    return [message["content"] for message in json.loads(path.read_text())["messages"]]


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def signal_and_wait(child, number):
    """Returns once the process has taken the signal."""
    child.send_signal(number)
    status = Path(f"/proc/{child.pid}/status")
    wait_until(lambda: child.poll() is not None or re.search(r"ShdPnd:\s0+\n", status.read_text()))


class Terminal:
    def __init__(self, model, *flags, wrapper=()):
        # libedit never frees its copies of the names of added functions.
        known_leaks = model.with_name("leaks")
        known_leaks.write_text("leak:wcsdup\n")
        variables = {"TERM": "xterm", "LC_ALL": "C", "NO_COLOR": ""}
        self.master, slave = pty.openpty()
        self.name = os.ttyname(slave)
        termios.tcsetwinsize(slave, (24, 100))
        self.child = subprocess.Popen(
            [*wrapper, SNUG, "chat", model, "--temp", "0", "-t", "1", *map(str, flags)],
            stdin=slave,
            stdout=slave,
            stderr=slave,
            env={**os.environ, **variables, "LSAN_OPTIONS": f"suppressions={known_leaks}"},
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        os.close(slave)
        self.unread = b""

    def close(self):
        self.child.kill()
        self.child.wait()
        os.close(self.master)

    def read_until(self, text):
        while text.encode() not in self.unread:
            assert select.select([self.master], [], [], PATIENCE_SECONDS)[0], self.unread
            self.unread += os.read(self.master, 65536)
        seen, _, self.unread = self.unread.partition(text.encode())
        return seen.decode()

    def press(self, keys):
        os.write(self.master, keys if isinstance(keys, bytes) else keys.encode())

    def sleeps(self):
        assert self.child.poll() is None, self.unread
        return stat_of(self.child.pid)[0] == "S"

    def type(self, keys):
        """Waits for the editor, since the terminal itself would edit keys that came earlier."""
        self.read_until("\x1b[?2004h")
        wait_until(lambda: self.sleeps() and not termios.tcgetattr(self.master)[3] & termios.ICANON)
        self.press(keys)

    def flow(self, action):
        """TCOOFF makes the next write wait, as a slow terminal does, and TCOON lets it go on."""
        slave = os.open(self.name, os.O_RDWR | os.O_NOCTTY)
        termios.tcflow(slave, action)
        os.close(slave)

    def reads_so_far(self):
        return Path(f"/proc/{self.child.pid}/io").read_text().splitlines()[0]
