#!/usr/bin/env python3
"""Times decoding of a PowerInfer file against PowerInfer's CPU build and against a dense run.

The dense run is Snug on an ordinary GGUF of the same shape and type. Runs alternate, and each round
gives one ratio. The capped rounds give both of Snug's runs memory for half of the PowerInfer file.

  python tests/support/powerinfer.py 7b Q4_0 sparse/7b.powerinfer.gguf
  python tests/support/synthetic.py 7b Q4_0 dense.gguf
  bench/sparse.py sparse/7b.powerinfer.gguf dense.gguf --powerinfer PowerInfer/build/bin/main
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).resolve().parents[1]
PROMPT = "Once upon a time"
CONTEXT = 256

Timer = Callable[[], float]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("sparse", type=Path, help="a PowerInfer file, with activation/ beside it")
    add("dense", type=Path, help="an ordinary GGUF of the same shape")
    add("--powerinfer", type=Path, help="its program `main`, built for the CPU")
    add("--snug", type=Path, default=ROOT / "build/snug", help="default: build/snug")
    add("--work", choices=["resident", "capped", "both"], default="both")
    add("--rounds", type=int, default=3, help="default: 3")
    add("-n", "--new", type=int, default=32, help="new tokens (default: 32)")
    add("-t", "--threads", type=int, default=len(os.sched_getaffinity(0)))
    return parser.parse_args()


def generate(
    program: Path, model: Path, arguments: argparse.Namespace, *flags: object
) -> subprocess.CompletedProcess[str]:
    """Both programs sample, since a greedy text that loops would keep the same neurons firing."""
    words = [program.absolute(), "-m", model.absolute(), "-p", PROMPT, "-n", arguments.new]
    words += ["-t", arguments.threads, "-c", CONTEXT, "--temp", 2, "--seed", 1, "--ignore-eos"]
    with TemporaryDirectory() as folder:  # PowerInfer leaves a log there
        done = subprocess.run(
            [str(word) for word in (*words[:1], *flags, *words[1:])],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
    if done.returncode != 0:
        sys.exit(f"{program} failed on {model}: {done.stderr.strip()[-400:]}")
    return done


def time_snug(model: Path, arguments: argparse.Namespace, *flags: object) -> float:
    done = generate(
        arguments.snug, model, arguments, "run", "--json", "--device", "none", "--draft", 0, *flags
    )
    report = json.loads(done.stdout)
    if report["measured_peak_bytes"] > report["budget_bytes"]:
        sys.exit(f"the run of {model} passed its budget")
    return float(report["tokens_per_second"])


def time_powerinfer(arguments: argparse.Namespace) -> float:
    log = generate(arguments.powerinfer, arguments.sparse, arguments).stderr
    found = re.search(r"  eval time =[^(]*\( *([\d.]+) ms per token", log)
    if not found:
        sys.exit(f"{arguments.powerinfer} printed no eval time")
    return 1000 / float(found[1])


def compare(title: str, timers: dict[str, Timer], rounds: int) -> None:
    """The first timer is the one that the others are held against."""
    rates: dict[str, list[float]] = {name: [] for name in timers}
    for turn in range(rounds):
        for name in list(timers)[:: -1 if turn % 2 else 1]:
            rates[name].append(timers[name]())
    ours = next(iter(rates.values()))
    print(f"\n| {title} | Tokens/s | Sparse over this (range) |\n|---|---|---|")
    for name, theirs in rates.items():
        ratios = [one / other for one, other in zip(ours, theirs, strict=True)]
        ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
        shown = "" if theirs is ours else ratio
        print(f"| {name} | {statistics.median(theirs):.2f} | {shown} |", flush=True)


def main() -> None:
    arguments = parse_arguments()
    sparse = partial(time_snug, arguments.sparse, arguments)
    dense = partial(time_snug, arguments.dense, arguments)
    if arguments.work != "capped":
        timers: dict[str, Timer] = {"Snug, sparse": sparse, "Snug, dense": dense}
        timers["Snug, --no-predictors"] = partial(sparse, "--no-predictors")
        if arguments.powerinfer:
            timers["PowerInfer"] = partial(time_powerinfer, arguments)
        compare("All in memory", timers, arguments.rounds)
    if arguments.work != "resident":
        half = f"{arguments.sparse.stat().st_size >> 21}M"
        timers = {
            "Snug, sparse": partial(sparse, "--mem", half),
            "Snug, dense": partial(dense, "--mem", half),
        }
        compare(f"--mem {half}", timers, arguments.rounds)


if __name__ == "__main__":
    main()
