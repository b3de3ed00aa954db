#!/usr/bin/env python3
"""Times Snug against builds of llama.cpp, in alternating runs, each peer at its best flags.

A machine's speed drifts, so each round gives one ratio to the fastest peer, and the table shows the
median and the range of those ratios. Examples:

  bench/compare.py model.gguf --peer ik=ik_llama.cpp/build/bin/llama-bench --svg chart.svg
  bench/compare.py model.gguf --peer ik=... --flags 'ik=-fa 1 -rtr 1' --work prompt,decode
  sudo bench/compare.py model.gguf --peer ik=... --cap 4G --cap 1G -n 8
"""

import argparse
import json
import math
import platform
import re
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

import chart
from engines import Engine, Flags, Peer, Row, RunError, Sample, Snug, Work, words

ROOT = Path(__file__).resolve().parents[1]
KINDS = ["prompt", "decode", "depth", "sequences", "start"]
SHORT_PROMPT = 16
NOISE = 1.03  # a change of flags must gain more than this


def named(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not name or "=" not in text:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, not '{text}'")
    return name, value


def size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([MG])(?:iB)?", text, re.IGNORECASE)
    if not match:
        raise argparse.ArgumentTypeError(f"expected a size such as 2.5G or 512M, not '{text}'")
    return int(float(match[1]) * (1 << 30 if match[2] in "Gg" else 1 << 20))


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a number above 0, not '{text}'")
    return int(text)


def listed(text: str) -> list[str]:
    return text.split(",")


def add_shared_arguments(parser: argparse.ArgumentParser) -> None:
    """The flags that survey.py takes too."""
    add = parser.add_argument
    add("--peer", action="append", type=named, default=[], help="NAME=PATH of a llama-bench")
    add("--snug", type=Path, default=ROOT / "build/snug", help="default: build/snug")
    add("--rounds", type=positive, default=5, help="default: 5")
    add("-t", "--threads", type=positive, help="default: the usable cores")
    add("-p", "--prompt", type=positive, default=512, help="prompt tokens (default: 512)")
    add("--no-limits", action="store_true", help="do not measure the machine's limits")
    add("--json", type=Path, help="store every sample here")
    add("--svg", type=Path, help="draw the chart here")


def check_programs(
    parser: argparse.ArgumentParser,
    arguments: argparse.Namespace,
    files: list[Path],
    taken: tuple[str, ...] = ("snug",),
) -> None:
    names = [*taken, *(name for name, _ in arguments.peer)]
    if len(set(names)) < len(names):
        parser.error("each peer needs a name of its own")
    for path in [arguments.snug, *files, *(Path(path) for _, path in arguments.peer)]:
        if not path.is_file():
            parser.error(f"{path} is not a file")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_shared_arguments(parser)
    add = parser.add_argument
    add("models", nargs="+", type=Path, help="GGUF files")
    add("--flags", action="append", type=named, default=[], help="NAME=FLAGS: skips the search")
    add("--work", help=f"some of {','.join(KINDS)} (default: all, or none with --cap)")
    add("--cap", action="append", type=size, default=[], help="decode under this memory cap")
    add("-n", "--new", type=positive, default=64, help="new tokens (default: 64)")
    add("-d", "--depth", type=positive, default=4096, help="default: 4096")
    add("-np", "--sequences", type=positive, default=8, help="default: 8")
    arguments = parser.parse_args()

    default_work = [] if arguments.cap else KINDS
    arguments.work = arguments.work.split(",") if arguments.work else default_work
    if unknown := set(arguments.work) - set(KINDS):
        parser.error(f"--work takes {','.join(KINDS)}, not {','.join(unknown)}")
    check_programs(parser, arguments, arguments.models)
    names = ["snug", *(name for name, _ in arguments.peer)]
    for name, text in arguments.flags:
        if name not in names or len(text.split()) % 2:
            parser.error(f"--flags takes snug or a peer's name, then flags with values: '{name}'")
    return arguments


def list_work(arguments: argparse.Namespace) -> list[Work]:
    prompt, new = arguments.prompt, arguments.new
    depth, sequences = arguments.depth, arguments.sequences
    everything = [
        Work("prompt", f"Prompt of {prompt}", prompt=prompt),
        Work("decode", "Decode", new=new),
        Work("depth", f"Decode at depth {depth}", new=new, depth=depth),
        Work("sequences", f"{sequences} sequences", 0, new, SHORT_PROMPT, sequences),
        Work("start", "Start to first token", prompt=SHORT_PROMPT),
    ]
    return [work for work in everything if work.kind in arguments.work] + [
        Work("capped", f"Decode under {cap / (1 << 30):g} GiB", new=new, cap_bytes=cap)
        for cap in arguments.cap
    ]


def best_flags(peer: Peer, model: Path, work: Work) -> Flags:
    """Changes one setting at a time, and keeps a change that gains more than a run's noise."""

    def rate(flags: Flags) -> float:
        try:
            return peer.measure(model, work, flags).rate
        except RunError:
            return 0

    choices = peer.choices(work)
    best = {flag: values[0] for flag, values in choices.items()}
    best_rate = rate(best)
    for flag, values in choices.items():
        for value in values[1:]:
            trial = best | {flag: value}
            if (trial_rate := rate(trial)) > NOISE * best_rate:
                best, best_rate = trial, trial_rate
    return best


def choose_flags(engine: Engine, model: Path, work: Work, given: dict[str, str]) -> Flags:
    if engine.name not in given:
        return best_flags(engine, model, work) if isinstance(engine, Peer) else {}
    parts = given[engine.name].split()
    flags = dict(zip(parts[::2], parts[1::2], strict=True))
    if work.kind == "start":
        flags.pop("-rtr", None)  # repacking would be most of the wait
    return flags


def spread(values: list[float]) -> dict[str, float]:
    return {"median": statistics.median(values), "low": min(values), "high": max(values)}


def compare(engines: list[Engine], model: Path, work: Work, arguments: argparse.Namespace) -> Row:
    flags = {e.name: choose_flags(e, model, work, dict(arguments.flags)) for e in engines}
    samples: dict[str, list[Sample]] = {engine.name: [] for engine in engines}
    outcomes: dict[str, Row] = {name: {"flags": " ".join(words(flags[name]))} for name in samples}
    warm_ups = 1 if work.kind == "start" else 0  # fills the page cache
    for round_index in range(-warm_ups, arguments.rounds):
        for engine in engines[:: -1 if round_index % 2 else 1]:
            if engine.name not in samples:
                continue
            try:
                sample = engine.measure(model, work, flags[engine.name])
                samples[engine.name] += [sample] if round_index >= 0 else []
            except RunError as failure:
                outcomes[engine.name]["error"] = str(failure)
                del samples[engine.name]

    for name, series in samples.items():
        outcomes[name]["disk_read_bytes"] = [sample.disk_bytes for sample in series]
    rates = {name: [sample.rate for sample in series] for name, series in samples.items()}
    return summarize(model, work, outcomes, rates)


def summarize(
    model: Path, work: Work, outcomes: dict[str, Row], rates: dict[str, list[float]]
) -> Row:
    """`rates` has a rate for each round from each engine that finished them all."""
    for name, series in rates.items():
        outcomes[name] |= spread(series) | {"samples": series}
    row: Row = {"model": model.stem, "work": work.label, "kind": work.kind, "engines": outcomes}
    ours = rates.pop("snug", None)
    if ours and rates:
        peer = max(rates, key=lambda name: statistics.median(rates[name]))
        ratios = [a / b for a, b in zip(ours, rates[peer], strict=True)]
        row["ratio"] = spread(ratios) | {"peer": peer}
    return row


def run(*command: object) -> bytes:
    done = subprocess.run([str(word) for word in command], capture_output=True)
    if done.returncode != 0:
        sys.exit(done.stderr.decode(errors="replace").strip())
    return done.stdout


def json_of(*command: object) -> Any:
    return json.loads(run(*command))


def layer_matrices(tensors: list[Row]) -> list[Row]:
    return [t for t in tensors if len(t["shape"]) > 1 and t["name"].startswith("blk.")]


def bytes_per_token(tensors: list[Row], share_of_experts: float = 1) -> float:
    sizes = {tensor["name"]: tensor["bytes"] for tensor in tensors}
    total: float = sizes.get("output.weight") or sizes["token_embd.weight"]
    for tensor in layer_matrices(tensors):
        total += tensor["bytes"] * (share_of_experts if len(tensor["shape"]) > 2 else 1)
    return total


def ceilings(tensors: list[Row], limits: Row) -> dict[str, float]:
    """Tokens a second if decoding only read the weights, and a prompt only multiplied by them."""
    layers = layer_matrices(tensors)
    if any(len(tensor["shape"]) > 2 for tensor in layers):
        return {}  # a token uses only some experts
    result = {"decode": limits["bytes_per_second"] / bytes_per_token(tensors)}
    if limits["int8_operations_per_second"]:
        seconds = 0.0
        for tensor in layers:
            unit = "f32" if tensor["type"].upper() in ("F32", "F16", "BF16") else "int8"
            seconds += 2 * math.prod(tensor["shape"]) / limits[f"{unit}_operations_per_second"]
        result["prompt"] = 1 / seconds
    return result


def print_row(row: Row) -> None:
    cells = [f"{row['work']:<24}"]
    cells += [f"{name} {chart.describe(row, name):<10}" for name in row["engines"]]
    if ratio := row.get("ratio"):
        cells.append(f"{ratio['median']:.2f}x ({ratio['low']:.2f} to {ratio['high']:.2f})")
    if "share_of_limit" in row:
        limit = "bandwidth" if row["kind"] == "decode" else "arithmetic"
        cells.append(f"{row['share_of_limit']:.0%} of the {limit} limit")
    print("  " + "  ".join(cells).rstrip())
    for name, outcome in row["engines"].items():
        if notes := [outcome[key] for key in ("flags", "error") if outcome.get(key)]:
            print(f"      {name}: {'; '.join(notes)}")
    sys.stdout.flush()


def raise_limits(limits: Row, snug: Path, threads: int) -> None:
    """Keeps the best rates seen, since a busy host can only make the machine look slower."""
    program = snug.with_name("limits")
    if not program.exists():
        sys.exit(f"{program} is missing: run make, or pass --no-limits")
    for name, rate in json_of(program, threads).items():
        limits[name] = rate and max(rate, limits.get(name, 0))


def print_limits(limits: Row) -> None:
    units = zip(limits.values(), ["GB/s", "f32 GFLOP/s", "int8 GOP/s"], strict=True)
    print("Limits:", ", ".join(f"{rate / 1e9:.0f} {unit}" for rate, unit in units if rate))


def processor_name() -> str:
    match = re.search(r"^model name\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return match[1] if match else platform.machine()


def store(results: Row, arguments: argparse.Namespace) -> None:
    """Called as rows arrive, so that an interrupted run keeps what it has."""
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1) + "\n")
    if arguments.svg:
        arguments.svg.write_text(chart.draw([results]), encoding="utf-8")


def main() -> int:
    arguments = parse_arguments()
    snug = arguments.snug.absolute()
    threads = arguments.threads or json_of(snug, "devices", "--json")["threads"]
    engines: list[Engine] = [Snug("snug", snug, threads)]
    engines += [Peer(name, Path(path).absolute(), threads) for name, path in arguments.peer]
    limits: Row = {}
    if not arguments.no_limits:
        raise_limits(limits, snug, threads)
    rows: list[Row] = []
    results = {"processor": processor_name(), "threads": threads, "limits": limits, "rows": rows}
    for model in arguments.models:
        print(f"{model.name}, {threads} threads, median of {arguments.rounds}", flush=True)
        tensors = json_of(snug, "inspect", model, "--tensors", "--json")["tensors"]
        for work in list_work(arguments):
            row = compare(engines, model, work, arguments)
            if limits and work.kind in ("prompt", "decode"):
                raise_limits(limits, snug, threads)
            ceiling = ceilings(tensors, limits) if limits else {}
            if work.kind in ceiling and "median" in row["engines"]["snug"]:
                row["share_of_limit"] = row["engines"]["snug"]["median"] / ceiling[work.kind]
            print_row(row)
            rows.append(row)
            store(results, arguments)
    if limits:
        print_limits(limits)
    return int(any("error" in row["engines"]["snug"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
