"""A server under a seeded mix of requests, cancellations, neighbours and a failing disk.

SNUG_SOAK_SEEDS=1-50 runs those seeds on more models, and SNUG_SOAK_EVENTS sets their length. A seed
fixes the flags and the order of the events, but not how the server's passes fall between them.
"""

import contextlib
import http.client
import json
import math
import os
import platform
import random
import re
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest
from support.hungry import WRITERS
from support.memory import MIB, budget
from support.neighbours import SimulatedMachine, capped_machine, wait_until
from support.program import SANITIZED, SNUG
from support.serving import TEXT, has_data, least_budget, read_response, serving

FIRST_SEED, _, LAST_SEED = os.environ.get("SNUG_SOAK_SEEDS", "0").partition("-")
SEEDS = range(int(FIRST_SEED), int(LAST_SEED or FIRST_SEED) + 1)
EVENTS = int(os.environ.get("SNUG_SOAK_EVENTS", 36))
CASES = [("hybrid", "simulated"), ("large-experts", "simulated" if SANITIZED else "cgroup")]
if "SNUG_SOAK_SEEDS" in os.environ:
    CASES = [(kind, "simulated") for kind in WRITERS]
    CASES += [("large", "cgroup"), ("large-experts", "cgroup")]

CAP = 160 * MIB
CONTEXT, LONGEST_PROMPT = (320, 270) if SANITIZED else (640, 560)
CLIENTS = 6
# The addresses of ThreadSanitizer's shadow memory on x86-64.
SHADOW = range(0x0100_0000_0000, 0x5500_0000_0000)
# A jump of the clock must not look like a client that has stalled.
PATIENT = "-to", 86400

# The shim's files, and the kind of error that each can excuse. It takes two of the faults that
# pass by themselves to end a request.
DISK_FAULTS = {
    "FULL_DISK_FILE": ("disk", 2),
    "BAD_SPILL_WRITES_FILE": ("disk", 2),
    "BAD_SPILL_READS_FILE": ("disk", 2),
    "BAD_SPILL_READ_FILE": ("disk", 1),
}
ERRORS = {
    "disk": r"insufficient_storage: .*disk",
    "memory": r"(insufficient_memory|rate_limit_exceeded|server_error): .*memory",
}


def make_requests(rng):
    """Short and long prompts, of which some begin alike."""
    stems = [rng.choices(range(3, 256), k=LONGEST_PROMPT) for _ in range(2)]
    lengths = [LONGEST_PROMPT, *(rng.randrange(65, LONGEST_PROMPT) for _ in range(3))]
    prompts = [stems[i % 2][:length] + [3 + i] for i, length in enumerate(lengths)]
    prompts += [rng.choices(range(3, 256), k=rng.randrange(1, 70)) for _ in range(4)]
    exact = {"temperature": 1, "logprobs": 1, "ignore_eos": True}
    most_tokens = 8 if SANITIZED else 20
    return [
        {"prompt": prompt, "max_tokens": rng.randrange(2, most_tokens), "seed": i, **exact}
        for i, prompt in enumerate(prompts)
    ]


def choose_flags(rng, seed, model, folder):
    flags = "-t", 2, "-np", rng.choice([2, 3, 4]), "-b", rng.choice([48, 64, 128])
    flags += rng.choice([(), (), ("--draft", 3)])
    flags += "--spill", "none" if seed % 4 == 3 else folder
    is_large = model.name.startswith("large")
    if seed % 4 == 2:
        flags += "--prompt-cache", folder / "prompts"
    elif seed % 4 == 1 and not is_large:
        flags += "-md", model
    # The budgets of the large models would hold all of the KV cache.
    if is_large or "none" in flags:
        flags += ("-c", CONTEXT, "--cache-tokens", CONTEXT)
    return flags


def ask(server, body):
    """The tokens that arrived, each with its logprob, and the error that followed them or None."""
    with server.begin(TEXT, body) as connection:
        try:
            text = read_response(connection).body.decode()
        except http.client.IncompleteRead as cut:  # how an error follows a long wait
            text = cut.partial.decode()
            assert "error" in json.loads(text)
    events = re.findall(r"^data: (\{.*)$", text, re.MULTILINE) or [text]
    tokens = []
    for event in map(json.loads, events):
        if "error" in event:
            return tokens, "{code}: {message}".format(**event["error"])
        if logprobs := event["choices"][0]["logprobs"]:
            tokens += zip(logprobs["tokens"], logprobs["token_logprobs"], strict=True)
    return tokens, None


@dataclass
class Fault:
    kind: str
    strength: int
    began: float
    ended: float = math.inf


class Soak:
    def __init__(self, server, requests, expected):
        self.server, self.requests, self.expected = server, requests, expected
        self.faults, self.present, self.outcomes = [], {}, Counter()

    def toggle(self, name, kind, strength, cause):
        """Begins or ends a fault, which lasts while the context manager `cause` is entered."""
        if name in self.present:
            self.present.pop(name).close()
            return
        self.faults.append(fault := Fault(kind, strength, time.monotonic()))
        stack = self.present[name] = contextlib.ExitStack()
        stack.callback(lambda: setattr(fault, "ended", time.monotonic()))
        stack.enter_context(cause)

    def heal(self):
        while self.present:
            self.present.popitem()[1].close()

    def check(self, index, changes):
        """A request has its undisturbed answer, or else the error of a fault that it has met."""
        began = time.monotonic()
        tokens, error = ask(self.server, self.requests[index] | changes)
        assert tokens == self.expected[index][: len(tokens) if error else None]
        kind = error and next((kind for kind in ERRORS if re.match(ERRORS[kind], error)), error)
        met = [fault for fault in self.faults if fault.kind == kind and fault.ended > began]
        assert error is None or sum(fault.strength for fault in met) >= 2, error
        self.outcomes[kind or "answered"] += 1

    def cancel(self, index, seconds):
        body = self.requests[index] | {"stream": True, "max_tokens": 40}
        with self.server.begin(TEXT, body) as connection:
            has_data(connection, seconds)


@contextlib.contextmanager
def existing(path):
    path.touch()
    yield
    path.unlink(missing_ok=True)


def run_events(soak, rng, folder, clock, neighbour):
    clients, pending = ThreadPoolExecutor(CLIENTS), []
    kinds = ["request"] * 6 + ["cancel", "disk", "disk", "neighbour", "neighbour", "time"]
    try:
        for number in range(EVENTS):
            if number % len(kinds) == 0:
                rng.shuffle(kinds)
            event, index = kinds[number % len(kinds)], rng.randrange(len(soak.requests))
            if event == "request":
                changes = {"stream": rng.random() < 0.5, "cache_prompt": rng.random() < 0.8}
                changes["user"] = "x" * rng.choice([1, 1, 1, 40_000])  # that takes a loan
                pending.append(clients.submit(soak.check, index, changes))
            elif event == "cancel":
                pending.append(clients.submit(soak.cancel, index, rng.uniform(0, 0.2)))
            elif event == "disk":
                failing = [name for name in DISK_FAULTS if name in soak.present]
                name = rng.choice(failing * 4 + list(DISK_FAULTS))
                soak.toggle(name, *DISK_FAULTS[name], existing(folder / name))
            elif event == "neighbour":
                soak.toggle("neighbour", "memory", 2, neighbour())
            else:
                clock.advance(rng.choice([3, 6, 31]))
            time.sleep(rng.uniform(0, 0.03))
            if len(pending) == CLIENTS:
                pending.pop(0).result()
    finally:
        soak.heal()
        clients.shutdown(wait=False)
    for request in pending:
        request.result()


def bytes_outside_shadow(process):
    smaps = Path(f"/proc/{process.pid}/smaps").read_text()
    mappings = re.findall(r"^(\w+)-.*?^Rss: +(\d+)", smaps, re.MULTILINE | re.DOTALL)
    return 1024 * sum(int(size) for start, size in mappings if int(start, 16) not in SHADOW)


@contextlib.contextmanager
def kept_within(server, size):
    """Checks the peak. Under ThreadSanitizer, whose shadow is several times the program's memory,
    that is the most that samples find outside the shadow. AddressSanitizer keeps freed memory, so
    under it the peak goes unchecked."""
    if not SANITIZED or b"__tsan_init" not in SNUG.read_bytes() or platform.machine() != "x86_64":
        yield
        assert SANITIZED or server.memory("VmHWM") <= size
        return
    done = threading.Event()

    def sample():
        peak = 0
        while not done.wait(0.02):
            peak = max(peak, bytes_outside_shadow(server.process))
        return peak

    with ThreadPoolExecutor(1) as pool:
        peak = pool.submit(sample)
        try:
            yield
        finally:
            done.set()
    assert 0 < peak.result() <= size
    print(f"peak outside the shadow: {peak.result() / MIB:.1f} MiB")


@contextlib.contextmanager
def machine_with_neighbours(rng, place, kind, model, floor, folder):
    """Yields a machine, and a function that makes a neighbour for it."""
    if place == "simulated":
        machine = SimulatedMachine(folder / "meminfo")
        yield machine, lambda: machine.leaving_only(int(floor * rng.uniform(0.8, 2.2)))
        return
    paces = ["as room is made"] if "experts" in kind else ["at once", "slowly"]
    with capped_machine(CAP, model) as machine:
        yield machine, lambda: machine.neighbour(CAP // rng.choice([2, 2, 3]), rng.choice(paces))


def print_notes(server):
    """Pytest shows them after a failure. Unread, they would fill their pipe and stop the server."""
    with open(os.dup(server.process.stderr.fileno())) as notes:
        for note in notes:
            print(note, end="")


@pytest.mark.parametrize(("kind", "place"), CASES)
@pytest.mark.parametrize("seed", SEEDS)
def test_soak(hungry, clock, tmp_path, seed, kind, place):
    rng = random.Random(f"{seed} {kind} {place}")
    model, requests = hungry(kind), make_requests(rng)
    flags = *choose_flags(rng, seed, model, tmp_path), *PATIENT
    floor = least_budget(model, *flags) + (8 * MIB if SANITIZED else 0)
    size = 120 * MIB if kind.startswith("large") else floor + rng.choice([0, 3, 8]) * MIB
    with machine_with_neighbours(rng, place, kind, model, floor, tmp_path) as (machine, neighbour):
        with serving(model, "-c", CONTEXT, "-t", 2) as calm:
            expected = [ask(calm, request)[0] for request in requests]
        assert list(map(len, expected)) == [request["max_tokens"] for request in requests]

        env = clock.env | machine.env | {name: str(tmp_path / name) for name in DISK_FAULTS}
        with (
            serving(model, *flags, *budget(size), wrapper=machine.wrapper, env=env) as server,
            kept_within(server, size),
        ):
            threading.Thread(target=print_notes, args=[server]).start()
            soak = Soak(server, requests, expected)
            run_events(soak, rng, tmp_path, clock, neighbour)
            server.wait_for(requests_running=0, requests_waiting=0)
            if place == "simulated":  # proves that the server sees these neighbours
                with machine.leaving_only(floor // 2):
                    wait_until(lambda: server.state()["use"]["shrinks_total"], "it shrinks")
                clock.advance(31)
            for index in range(len(requests)):
                soak.check(index, {})
            use = server.wait_for(requests_running=0, requests_paused=0, cache_reserved_tokens=0)
            assert server.get("/health").status == 200
            assert (use["spill_written_bytes_total"] > 0) == ("none" not in flags)
            print(*flags, *budget(size), dict(soak.outcomes))
