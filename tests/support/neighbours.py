"""Other programs that take memory from Snug: real ones in a cgroup, and simulated ones."""

import contextlib
import subprocess
import time

import cgroup
import pytest

from support.memory import GIB, MIB, capped_group
from support.program import SANITIZED, probe
from support.serving import PATIENCE_SECONDS

SLOW_STEP_SECONDS = 0.004
# A neighbour that waits for room leaves this much of the cap free.
SPARE_BYTES = 3 * MIB


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.002)


class CappedMachine:
    """A cgroup. Commands with `wrapper` run in it."""

    def __init__(self, group, cap):
        self.group, self.cap, self.wrapper, self.env = group, cap, cgroup.entering(group), {}

    def has_room(self):
        """Whether the kernel could give out the spare bytes and a step, and kill nobody."""
        usage = next(
            path
            for name in ("memory.current", "memory.usage_in_bytes")
            if (path := self.group / name).exists()
        )
        stat = dict(map(str.split, (self.group / "memory.stat").read_text().splitlines()))
        held = int(usage.read_text()) - int(stat["active_file"]) - int(stat["inactive_file"])
        return held + MIB + SPARE_BYTES <= self.cap

    @contextlib.contextmanager
    def neighbour(self, size, pace):
        """Holds `size` bytes, taken "at once", "slowly", or "as room is made".

        The last is for weights that Snug itself must free. A small cap's cushion lasts only a few
        milliseconds, and a busy machine may not run Snug's threads that soon.
        """
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        with subprocess.Popen([*self.wrapper, probe("neighbour")], **pipes) as process:
            for step in [size] if pace == "at once" else [MIB] * (size // MIB):
                if pace == "slowly":
                    time.sleep(SLOW_STEP_SECONDS)
                elif pace == "as room is made":
                    wait_until(self.has_room, "there is room for the neighbour")
                process.stdin.write(b"%d\n" % step)
                assert process.stdout.readline() == b"\n", "the neighbour was killed"
            yield
        assert process.returncode == 0, "the neighbour was killed"


@contextlib.contextmanager
def capped_machine(cap, *models):
    if SANITIZED:
        pytest.skip("a sanitizer's own memory would count against the cgroup's limit")
    for model in models:
        cgroup.drop_page_cache(model)
    with capped_group(cap) as group:
        yield CappedMachine(group, cap)


class SimulatedMachine:
    """The memory that a process with `env` and the shim sees. Exceeding it kills nobody."""

    wrapper = ()

    def __init__(self, path):
        self.path, self.env = path, {"MEMINFO_FILE": str(path)}
        self.leave(4 * GIB)

    def leave(self, size):
        draft = self.path.with_suffix(".new")
        draft.write_text(f"MemTotal: {size // 1024} kB\nMemAvailable: {size // 1024} kB\n")
        draft.replace(self.path)

    @contextlib.contextmanager
    def leaving_only(self, size):
        self.leave(size)
        yield
        self.leave(4 * GIB)
