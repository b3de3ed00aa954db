#!/usr/bin/env python3
"""Compares the speed of a run's first tokens with that of its later ones, in a new cgroup.

  bench/warm_up.py 30b-a3b.gguf --cap-gib 8 build/snug other/snug

Each run starts with the model out of the page cache, and the programs take turns. Tokens are timed
from outside, as their logits arrive in a pipe. Needs root.
"""

import argparse
import os
import subprocess
import tempfile
import time
from pathlib import Path

import cgroup

FIRST_TOKENS = 48
LATER_TOKENS = 96
PROMPT = "1,2,3,4"


def arrivals(command: list[str], pipe: Path) -> list[tuple[float, int]]:
    """The seconds since the start and the bytes so far, at each read from the pipe of logits."""
    started, total, seen = time.monotonic(), 0, []
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    os.set_blocking(reader, True)
    # The program inherits a writing end, so the pipe ends exactly when the program does.
    with pipe.open("wb") as writer:
        process = subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, pass_fds=[writer.fileno()]
        )
    while chunk := os.read(reader, 1 << 20):
        total += len(chunk)
        seen.append((time.monotonic() - started, total))
    os.close(reader)
    message = process.communicate()[1].decode()
    if process.returncode != 0:
        raise SystemExit(f"{' '.join(command)} ended with status {process.returncode}: {message}")
    return seen


def token_times(program: str, model: Path, cap_gib: float) -> list[float]:
    count = 1 + FIRST_TOKENS + LATER_TOKENS
    cap_bytes = int(cap_gib * 2**30)
    cgroup.drop_page_cache(model)
    with tempfile.TemporaryDirectory() as folder, cgroup.memory_cap(cap_bytes) as entering:
        pipe = Path(folder) / "logits"
        os.mkfifo(pipe)
        flags = f"--tokens {PROMPT} -n {count} -c 1024 --temp 0 --ignore-eos --mem {cap_bytes}B"
        command = [*entering, program, "run", str(model), *flags.split(), "--logits", str(pipe)]
        command += ["--draft", "0"]
        seen = arrivals(command, pipe)
    token_bytes = seen[-1][1] // count
    return [next(at for at, total in seen if total > i * token_bytes) for i in range(count)]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("programs", nargs="+")
    parser.add_argument("--cap-gib", type=float, required=True, help="also the budget")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--pause", type=float, default=40, help="seconds before each run")
    arguments = parser.parse_args()
    print("| Program | First token, s | First 48, tokens/s | Next 96, tokens/s | Ratio |")
    print("|---|---|---|---|---|")
    for program in arguments.programs * arguments.rounds:
        # Until a virtual machine's host takes the last run's pages back, they are faster to touch.
        time.sleep(arguments.pause)
        times = token_times(program, arguments.model, arguments.cap_gib)
        first = FIRST_TOKENS / (times[FIRST_TOKENS] - times[0])
        later = LATER_TOKENS / (times[-1] - times[FIRST_TOKENS])
        cells = f"{times[0]:.1f} | {first:.2f} | {later:.2f} | {first / later:.0%}"
        print(f"| {program} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
