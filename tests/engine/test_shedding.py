"""Weights that are not mapped are freed in the middle of a pass, when memory runs out."""

import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import packing
from support.cli import GREEDY, start
from support.memory import MIB, budget_between, prompt, token_ids
from support.neighbours import SimulatedMachine, wait_until
from support.program import logits

PIPE_BYTES = 64 * 1024


def anonymous_bytes(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(r"RssAnon:\s*(\d+)", status)[1]) * 1024


@pytest.mark.parametrize(("kind", "share"), [("expert slots", 0.5), ("repacked rows", 0.8)])
def test_a_pass_that_loses_its_weights_gives_the_same_logits(hungry, shim, tmp_path, kind, share):
    if kind == "expert slots":
        model, count = hungry("large-experts"), 72
    else:
        model, count = packing.write_gpt2(tmp_path / "model", layers=3), 12
    flags = "-t", 2, "-c", 128, "-b", 32
    expected = logits(model, token_ids(20), *flags, n=count)[0].tobytes()
    # The run cannot get to its last passes before the test has read from the pipe.
    assert len(expected) > 1.25 * PIPE_BYTES
    os.mkfifo(pipe := tmp_path / "logits")
    machine, stall = SimulatedMachine(tmp_path / "meminfo"), tmp_path / "stall"
    env = {**os.environ, **shim, **machine.env, "STALLED_READS_FILE": str(stall)}
    flags += *budget_between(model, share, *flags), *prompt(20), "-n", count, "--logits", pipe
    with (
        start("run", model, *GREEDY, *flags, env=env, stdout=subprocess.DEVNULL) as process,
        open(pipe, "rb", buffering=0) as rows,
        ThreadPoolExecutor(1) as pool,
    ):
        try:
            first = rows.read(1)
            stall.touch()
            rest = pool.submit(rows.readall)
            wait_until(lambda: stall.stat().st_size > 0, "a pass waits for the disk")
            before = anonymous_bytes(process)
            machine.leave(16 * MIB)
            wait_until(lambda: anonymous_bytes(process) < before - 8 * MIB, "the weights are gone")
        finally:
            stall.unlink(missing_ok=True)
        assert first + rest.result() == expected
        assert b"Snug shrinks" in process.stderr.read()
    assert process.returncode == 0
