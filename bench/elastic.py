#!/usr/bin/env python3
"""Measures elastic memory from outside the process.

  bench/elastic.py short 8b.gguf --mem 4G --other old/snug    # the whole context against -c 1024
  bench/elastic.py disk 1b.gguf --mem 200M --depth 8192       # decoding against the disk's speed
  bench/elastic.py together 1b.gguf --cap-mib 600 --count 4   # several Snugs in one cgroup
  bench/elastic.py neighbour 1b.gguf --cap-mib 1000           # a program takes half of the cap

It needs NumPy, and the last two need root. Tokens are timed as their logits arrive in a pipe.
"""

import argparse
import hashlib
import json
import mmap
import os
import statistics
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cgroup
import numpy as np

MIB = 1 << 20
GREEDY = ["--temp", "0", "--ignore-eos", "--draft", "0"]
DISK_READ_BYTES = 4 * MIB
DISK_THREADS = 8
# Fills argv[1] MiB over argv[2] seconds, and holds them until its standard input ends.
NEIGHBOUR = """
import sys, time
size, held = int(sys.argv[1]), []
for _ in range(0, size, 4):
    held.append(b"x" * (4 << 20))
    time.sleep(float(sys.argv[2]) * 4 / size)
print(flush=True)
sys.stdin.read()
"""


def prompt(count: int) -> list[str]:
    return ["--tokens", ",".join(str(10 + i * 37 % 89) for i in range(count))]


def run_json(command: list[str]) -> dict[str, float]:
    done = subprocess.run([*command, "--json"], capture_output=True, text=True)
    if done.returncode != 0:
        raise SystemExit(f"{command[:3]} ended with status {done.returncode}: {done.stderr}")
    result: dict[str, float] = json.loads(done.stdout)
    return result


def spread(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def short(arguments: argparse.Namespace) -> None:
    flags = ["run", arguments.model, "--mem", arguments.mem, *prompt(32), "-n", "32", *GREEDY]

    def speed(command: list[str]) -> float:
        # A virtual machine hands freed memory back to its host, which stalls the next run.
        time.sleep(arguments.pause)
        return run_json(command)["tokens_per_second"]

    ratios = []
    for _ in range(arguments.rounds):
        other = speed([arguments.other, *flags, "-c", "1024"])
        ours = speed([arguments.snug, *flags])
        print(f"{ours:.2f} against {other:.2f} tokens/s", flush=True)
        ratios.append(ours / other)
    print(f"Ratio: {spread(ratios)}")


def disk_speed(path: Path, total_bytes: int, sums: bool) -> float:
    """Bytes a second of large direct reads, of which several are in flight.

    A virtual disk may be much slower at filling memory that the reader has just looked at.
    """
    blocks = path.stat().st_size // DISK_READ_BYTES
    count = total_bytes // DISK_READ_BYTES
    file = os.open(path, os.O_RDONLY | os.O_DIRECT)

    def read_share(first: int) -> None:
        buffer = mmap.mmap(-1, DISK_READ_BYTES, flags=mmap.MAP_PRIVATE)
        buffer.madvise(mmap.MADV_HUGEPAGE)
        for i in range(first, count, DISK_THREADS):
            os.preadv(file, [buffer], i % blocks * DISK_READ_BYTES)
            if sums:
                np.frombuffer(buffer, np.uint64).sum()

    started = time.monotonic()
    with ThreadPoolExecutor(DISK_THREADS) as threads:
        list(threads.map(read_share, range(DISK_THREADS)))
    os.close(file)
    return count * DISK_READ_BYTES / (time.monotonic() - started)


class Stream:
    """A run whose logits are hashed and timed as they arrive."""

    def __init__(self, arguments: argparse.Namespace, before: list[str], flags: list[str]) -> None:
        inspected = run_json([arguments.snug, "inspect", arguments.model])
        self.row_bytes = 4 * int(inspected["vocabulary"])
        command = [
            *before,
            arguments.snug,
            "run",
            arguments.model,
            *flags,
            *GREEDY,
            "--logits",
            "-",
        ]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        self.times: list[float] = []
        self.digests: list[bytes] = []
        self.read_bytes: list[int] = []
        self.reader = threading.Thread(target=self.read)
        self.reader.start()

    def read(self) -> None:
        assert self.process.stdout is not None
        while row := self.process.stdout.read(self.row_bytes):
            self.times.append(time.monotonic())
            self.digests.append(hashlib.sha256(row).digest())
            lines = Path(f"/proc/{self.process.pid}/io").read_text().splitlines()
            self.read_bytes.append(int(dict(line.split(": ") for line in lines)["read_bytes"]))

    def speed_since(self, moment: float) -> float:
        times = [at for at in self.times if at >= moment]
        return (len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else 0.0

    def speed_over(self, seconds: float) -> float:
        time.sleep(seconds)
        return self.speed_since(time.monotonic() - seconds)

    def finish(self) -> str:
        self.reader.join()
        return self.process.communicate()[1].decode()


def disk(arguments: argparse.Namespace) -> None:
    flags = ["--mem", arguments.mem, *prompt(arguments.depth), "-n", "17", *arguments.flags.split()]
    ratios = []
    for _ in range(arguments.rounds):
        stream = Stream(arguments, [], flags)
        stream.finish()
        each = (stream.read_bytes[-2] - stream.read_bytes[0]) / (len(stream.times) - 2)
        ours = stream.speed_since(0) * each
        used, bare = (disk_speed(Path(arguments.model), int(each) * 8, s) for s in (True, False))
        speeds = ", ".join(f"{speed / 1e9:.2f}" for speed in (ours, used, bare))
        print(f"{each / MIB:.0f} MiB a token. Snug, summed and bare: {speeds} GB/s", flush=True)
        ratios.append((ours / used, ours / bare))
    print(f"Share of the speed of reads that are summed: {spread([pair[0] for pair in ratios])}")
    print(f"Share of the speed of bare reads: {spread([pair[1] for pair in ratios])}")


def together(arguments: argparse.Namespace) -> None:
    flags = [*prompt(arguments.depth), "-n", "8"]
    alone = Stream(arguments, [], flags)
    alone.finish()
    finished = 0
    for _ in range(arguments.rounds):
        cgroup.drop_page_cache(Path(arguments.model))
        with cgroup.memory_cap(arguments.cap_mib * MIB) as entering:
            streams = [Stream(arguments, entering, flags) for _ in range(arguments.count)]
            messages = [stream.finish() for stream in streams]
        good = [s.process.returncode == 0 and s.digests == alone.digests for s in streams]
        finished += all(good)
        for stream, message, is_good in zip(streams, messages, good, strict=True):
            if not is_good:
                print(f"Status {stream.process.returncode}: {message}", flush=True)
    print(f"All finished, with the logits of a run alone: {finished} of {arguments.rounds} times")


def neighbour(arguments: argparse.Namespace) -> None:
    flags = [*prompt(arguments.depth), "-n", "-1"]
    cgroup.drop_page_cache(Path(arguments.model))
    with cgroup.memory_cap(arguments.cap_mib * MIB) as entering:
        stream = Stream(arguments, entering, flags)
        while not stream.times and stream.process.poll() is None:
            time.sleep(0.1)
        before = stream.speed_over(arguments.seconds)
        command = [sys.executable, "-c", NEIGHBOUR, str(arguments.cap_mib // 2), arguments.ramp]
        other = subprocess.Popen(
            [*entering, *command], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert other.stdout is not None
        other.stdout.readline()
        beside = stream.speed_over(arguments.seconds)
        other.communicate()
        left, after = time.monotonic(), 0.0
        while after < 0.9 * before and time.monotonic() - left < 60:
            after = stream.speed_over(4)
        waited = time.monotonic() - left
        lived = stream.process.poll() is None and other.returncode == 0
        stream.process.terminate()
        print(*(line for line in stream.finish().splitlines() if "snug:" in line), sep="\n")
    print(f"Both lived: {lived}. Tokens/s before {before:.2f}, beside it {beside:.2f}")
    print(f"{waited:.0f} s after it left: {after:.2f}, which is {after / before:.0%}", flush=True)
    alone = Stream(arguments, [], [*flags, "-n", str(len(stream.digests) - 1)])
    alone.finish()
    print(
        f"The {len(alone.digests)} rows of logits are equal: {stream.digests[:-1] == alone.digests}"
    )


def main() -> None:
    works = {work.__name__: work for work in (short, disk, together, neighbour)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("work", choices=works)
    parser.add_argument("model")
    parser.add_argument("--snug", default="build/snug")
    parser.add_argument("--other", help="the program to compare with")
    parser.add_argument("--mem", default="4G")
    parser.add_argument("--flags", default="", help="more flags for the work 'disk'")
    parser.add_argument("--depth", type=int, default=32, help="tokens of the prompt")
    parser.add_argument("--cap-mib", type=int, default=1024)
    parser.add_argument("--count", type=int, default=2, help="Snugs that start together")
    parser.add_argument("--ramp", default="0", help="seconds over which the neighbour grows")
    parser.add_argument("--seconds", type=float, default=8, help="over which a speed is taken")
    parser.add_argument("--pause", type=float, default=25, help="seconds before a run of 'short'")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    works[arguments.work](arguments)


if __name__ == "__main__":
    main()
