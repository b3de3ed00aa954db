"""How to time work on Snug, on a build of llama.cpp or one of its forks, and on OpenVINO."""

import json
import os
import random
import re
import resource
import signal
import subprocess
import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import cgroup

Flags = dict[str, str]
Row = dict[str, Any]
# ik_llama.cpp reads experts ahead on this many threads. Here 0 turns that off.
PREFETCH = "--prefetch-experts-threads"
DEFERRING = {("--defer-experts", "1"): ["--defer-experts"], ("--defer-experts", "0"): []}
# Random weights repeat themselves, so guesses would be right far more often than on real text.
PLAIN_DECODING = ["--draft", "0"]


class RunError(Exception):
    """The program failed, was killed or cannot do this work."""


@dataclass(frozen=True)
class Work:
    """`kind` is prompt, decode, depth, sequences, start or capped."""

    kind: str
    label: str
    prompt: int = 0
    new: int = 0
    depth: int = 0
    sequences: int = 1
    cap_bytes: int = 0
    cache: str = "f16"
    via: str = "bench"  # or run, or serve: the command of Snug that does it
    repetitions: int = 1  # of which the last one counts

    @property
    def context(self) -> int:
        """The tokens that it starts with."""
        return self.depth + self.prompt

    @property
    def cache_flags(self) -> list[str]:
        return ["-ctk", self.cache, "-ctv", self.cache] if self.cache != "f16" else []


Rates = dict[Work, float]


@dataclass(frozen=True)
class Sample:
    rate: float  # tokens a second; for `start`, starts a second
    disk_bytes: int


class Engine:
    def __init__(self, name: str, program: Path, threads: int) -> None:
        self.name, self.program, self.threads = name, program, threads

    def command(self, model: Path, work: Work, flags: Flags) -> list[object]:
        raise NotImplementedError

    def read_rate(self, output: str, work: Work) -> float:
        raise NotImplementedError

    def measure(self, model: Path, work: Work, flags: Flags) -> Sample:
        command = self.command(model.absolute(), work, flags)
        if work.cap_bytes:
            cgroup.drop_page_cache(model)
        with cgroup.memory_cap(work.cap_bytes) as prefix:
            blocks = blocks_read()
            started = time.perf_counter()
            done = launch([*prefix, *command])
            seconds = time.perf_counter() - started
        disk_bytes = 512 * (blocks_read() - blocks)
        if work.kind == "start":
            return Sample(1 / seconds, disk_bytes)
        with reading_speeds():
            return Sample(self.read_rate(done.stdout + done.stderr, work), disk_bytes)

    def can_do(self, work: Work) -> bool:
        return True

    def launch_for(self, work: Work) -> Hashable:
        """Equal for the pieces of work that one process can time."""
        return work

    def measure_together(self, model: Path, works: list[Work], flags: Flags) -> Rates:
        """Times work that shares a launch."""
        return {work: self.measure(model, work, flags).rate for work in works}

    def release(self) -> None:
        """Called when a model's rounds are over."""


def launch(command: list[object], stdin: str = "") -> subprocess.CompletedProcess[str]:
    with TemporaryDirectory() as folder:
        done = subprocess.run(
            [str(word) for word in command],
            cwd=folder,  # some peers leave a log there
            input=stdin,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
    if done.returncode == -signal.SIGKILL:
        raise RunError("killed")
    if done.returncode != 0:
        last_line = done.stderr.strip().rpartition("\n")[2]
        raise RunError(f"exit status {done.returncode}: {last_line}")
    return done


@contextmanager
def reading_speeds() -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError) as cause:
        raise RunError(f"no speed in its output ({cause})") from cause


def merge(works: list[Work]) -> Work:
    """A prompt and decoding, as one piece of work."""
    prompt, new = max(work.prompt for work in works), max(work.new for work in works)
    return replace(works[0], prompt=prompt, new=new)


def first_json(output: str, start: str) -> Any:
    return json.JSONDecoder().raw_decode(output, output.index(start))[0]


def random_tokens(count: int) -> list[int]:
    return random.choices(range(3, 256), k=count)


def blocks_read() -> int:
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_inblock


def prefetches(flags: Flags) -> bool:
    return flags.get(PREFETCH, "0") != "0"


def spell(flags: Flags, switches: dict[tuple[str, str], list[str]]) -> list[str]:
    return [word for pair in flags.items() for word in switches.get(pair, pair)]


def words(flags: Flags) -> list[str]:
    return spell(flags, DEFERRING)


def as_switches(flags: Flags) -> list[str]:
    """llama.cpp's other programs have switches where llama-bench has settings."""
    switches = {("-rtr", "1"): ["-rtr"], ("-rtr", "0"): [], ("--repack", "0"): ["--no-repack"]}
    switches |= {("-mmp", "0"): ["--no-mmap"], ("-mmp", "1"): [], ("--repack", "1"): []}
    switches |= {("-muge", "1"): ["-muge"], ("-muge", "0"): []}
    return spell(flags, switches | DEFERRING)


class Snug(Engine):
    def command(self, model: Path, work: Work, flags: Flags) -> list[object]:
        common = [model, "-t", self.threads, "--json", *work.cache_flags, *words(flags)]
        if work.kind == "start":
            tokens = ",".join(map(str, range(1, work.prompt + 1)))
            return [self.program, "run", *common, "--tokens", tokens, "-n", 1]
        sizes = ["-p", work.prompt, "-n", work.new, "-d", work.depth, "-np", work.sequences]
        return [self.program, "bench", *common, *sizes, "-r", work.repetitions]

    def read_rate(self, output: str, work: Work) -> float:
        result = first_json(output, "{")
        if work.via == "run":
            return float(result["tokens_per_second" if work.new else "prompt_tokens_per_second"])
        return float(result["tests"][-1 if work.new else 0]["samples"][-1])

    def launch_for(self, work: Work) -> Hashable:
        if work.via == "run":
            return work.via, work.cache, work.context
        return "bench" if work.kind in ("prompt", "decode") else work

    def measure_together(self, model: Path, works: list[Work], flags: Flags) -> Rates:
        whole, tokens = merge(works), ""
        command = self.command(model.absolute(), whole, flags)
        if whole.via == "run":
            tokens = ",".join(map(str, random_tokens(works[0].context)))
            command = [self.program, "run", model.absolute(), "-t", self.threads, "--json"]
            command += PLAIN_DECODING
            command += ["--tokens", "-", "-n", whole.new + 1, "--ignore-eos"]
            command += [*whole.cache_flags, *words(flags)]
        output = launch(command, tokens).stdout
        with reading_speeds():
            return {work: self.read_rate(output, work) for work in works}


class Peer(Engine):
    """`program` is llama-bench. Several sequences need llama-batched-bench beside it, and a cap
    that leaves no room for repacked weights needs llama-completion, if llama-bench is too old to
    have --repack. Only llama-cli can make ik_llama.cpp prefetch experts."""

    def __init__(self, name: str, program: Path, threads: int) -> None:
        super().__init__(name, program, threads)
        usage = subprocess.run([program, "--help"], capture_output=True, text=True).stdout
        self.known_flags = set(re.findall(r"(?<!\S)--?[a-z][\w-]*", usage))
        self.can_skip_repacking = "--repack" in self.known_flags
        self.completion = program.with_name("llama-completion")
        if self.completion.exists():
            self.known_flags.add("--repack")
        self.cli = program.with_name("llama-cli")
        if "--defer-experts" in self.known_flags and self.cli.exists():
            self.known_flags.add(PREFETCH)

    def choices(self, work: Work) -> dict[str, list[str]]:
        """The settings worth trying, each with its likeliest best value first."""
        copying_is_free = work.kind not in ("start", "capped")
        repacking = ["1", "0"] if copying_is_free else ["0", "1"]
        settings = {
            "-fa": ["1", "0"],
            "-rtr": ["1", "0"] if copying_is_free else ["0"],
            "--repack": repacking if self.can_skip_repacking or work.kind == "capped" else [],
            "-mmp": ["1", "0"],
            "-lm": ["mmap", "none"],
            "--defer-experts": ["0", "1"] if work.kind == "capped" else [],
            PREFETCH: ["0", "8", "16"] if work.kind == "capped" else [],
            "-ub": {"prompt": ["512", "256", "128"], "capped": ["32", "512"]}.get(work.kind, []),
        }
        return {
            flag: values for flag, values in settings.items() if values and flag in self.known_flags
        }

    def command(self, model: Path, work: Work, flags: Flags) -> list[object]:
        common = ["-m", model, "-t", self.threads, *work.cache_flags]
        if is_batched(work):
            return self.batched_command(model, [work], flags)
        if flags.get("--repack") == "0" and not self.can_skip_repacking:
            return self.unrepacked_command(work, flags) + common
        if prefetches(flags):
            return self.prefetching_command(work, flags) + common
        elsewhere = [PREFETCH] if self.can_skip_repacking else [PREFETCH, "--repack"]
        flags = {flag: value for flag, value in flags.items() if flag not in elsewhere}
        sizes: list[object] = ["-p", work.prompt, "-n", work.new]
        if work.depth and "-d" in self.known_flags:
            sizes += ["-d", work.depth]
        elif work.depth:
            sizes = ["-p", 0, "-n", 0, "-gp", f"{work.depth},{work.new}"]
        if work.kind == "start":
            sizes += ["--no-warmup"] if "--no-warmup" in self.known_flags else ["-w", 0]
        return [self.program, *common, *sizes, "-r", work.repetitions, "-o", "json", *words(flags)]

    def batched_command(self, model: Path, works: list[Work], flags: Flags) -> list[object]:
        program = self.program.with_name("llama-batched-bench")
        if not program.exists():
            raise RunError(f"{program} is missing")
        depth, new = works[0].context, merge(works).new or 1
        counts = sorted({work.sequences for work in works})
        context = counts[-1] * (depth + new + 256)
        sizes = ["-npp", depth, "-ntg", new, "-npl", ",".join(map(str, counts)), "-c", context]
        common = ["-m", model, "-t", self.threads, *works[0].cache_flags]
        return [program, *sizes, *as_switches(flags), *common]

    def unrepacked_command(self, work: Work, flags: Flags) -> list[object]:
        """Here the prompt's pass is the warm-up."""
        sizes = ["-p", "a", "-n", work.new + 1, "-c", work.new + 64]
        plain = ["--ignore-eos", "-no-cnv", "--no-warmup", "-fit", "off"]
        return [self.completion, *sizes, *plain, *as_switches(flags)]

    def prefetching_command(self, work: Work, flags: Flags) -> list[object]:
        """The temperature stands in for llama-bench's random tokens."""
        sizes = ["-p", "a", "-n", work.new + 1, "-c", work.new + 64]
        plain = ["--ignore-eos", "--no-warmup", "--temp", 100, "--prefetch-experts"]
        return [self.cli, *sizes, *plain, *as_switches(flags)]

    def read_rate(self, output: str, work: Work) -> float:
        logged = re.search(r"(?: runs +|  eval time =[^(]*)\( *([\d.]+) ms per token", output)
        if logged and work.kind == "capped":
            return 1000 / float(logged[1])
        if not is_batched(work):
            test = first_json(output, "[\n")[-1 if work.new else 0]
            return float(test["samples_ts"][-1] if work.repetitions > 1 else test["avg_ts"])
        lines = [line for line in output.splitlines() if line.startswith("|")]
        head, *rows = ([cell.strip() for cell in line.split("|")] for line in lines)
        row = {row[head.index("B")]: row for row in rows}[str(work.sequences)]
        return float(row[head.index("S_TG t/s" if work.new else "S_PP t/s")])

    def launch_for(self, work: Work) -> Hashable:
        if work.via == "run":
            return work.via, work.cache, work.context
        return (work.depth, work.new) if is_batched(work) else work.via

    def measure_together(self, model: Path, works: list[Work], flags: Flags) -> Rates:
        if is_batched(works[0]):
            command = self.batched_command(model.absolute(), works, flags)
        else:
            command = self.command(model.absolute(), merge(works), flags)

        def read_rates(done: subprocess.CompletedProcess[str]) -> Rates:
            with reading_speeds():
                return {work: self.read_rate(done.stdout + done.stderr, work) for work in works}

        # llama-batched-bench exits without waiting for its logging thread, and may lose its table.
        for _ in range(2):
            done = launch(command)
            with suppress(RunError):
                return read_rates(done)
        return read_rates(launch(command))


def is_batched(work: Work) -> bool:
    """llama-batched-bench also gives a prompt's rate and then decoding's from one prefill."""
    return work.kind == "sequences" or work.via == "run"


class OpenVino(Engine):
    """`program` is a Python that has openvino-genai. Loading a model takes it far longer than the
    work, so one process waits between the rounds."""

    process: subprocess.Popen[str] | None = None

    def can_do(self, work: Work) -> bool:
        return work.via == "bench" and work.kind in ("prompt", "decode")

    def measure(self, model: Path, work: Work, flags: Flags) -> Sample:
        if self.process is None:
            driver = Path(__file__).resolve().with_name("openvino_bench.py")
            self.process = subprocess.Popen(
                [self.program, driver, model, str(self.threads)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                errors="replace",
            )
        assert self.process.stdin and self.process.stdout
        with suppress(BrokenPipeError):
            os.write(
                self.process.stdin.fileno(), f"{work.kind} {work.prompt or work.new}\n".encode()
            )
        complaint = "it cannot run this model"
        for line in self.process.stdout:
            with suppress(ValueError):
                return Sample(float(line), 0)
            complaint = line.strip() or complaint
        raise RunError(complaint)

    def release(self) -> None:
        if self.process:
            self.process.communicate()
            self.process = None
