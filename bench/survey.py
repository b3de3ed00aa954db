#!/usr/bin/env python3
"""Times every weight type, shape, number of sequences, cache type and command of Snug beside its
peers, on synthetic models, and lists the results with the worst first. Examples:

  bench/survey.py --peer ik=ik/build/bin/llama-bench --openvino venv/bin/python --json all.json
  bench/survey.py --peer ik=... --group types --type 'IQ*' --work decode
  bench/survey.py --peer ik=... --group shapes,sequences --shape 8b --shape 8b,layers=6,ffn=9216
"""

import argparse
import json
import os
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from pathlib import Path

import chart
import compare
import gguf
from compare import ROOT, json_of, listed, positive
from engines import Engine, OpenVino, Peer, Row, Work
from rounds import Rounds
from serve import PROMPT_TOKENS, ServingSnug

sys.path.insert(0, str(ROOT / "tests"))
from support import synthetic  # noqa: E402

USUAL_TYPE = "Q4_K_M"
TYPES = [USUAL_TYPE, *(kind.name for kind in synthetic.BLOCK_TYPES), "BF16", "F16", "F32"]
SHAPES = {
    "types": ["1b-4-layers"],
    "shapes": "narrow 1b 1.1b 8b-4-layers 70b-2-layers 30b-a3b-3-layers hybrid-8-layers".split(),
    "sequences": ["8b-4-layers"],
    "run": ["1b-4-layers"],
    "serve": ["1b-4-layers"],
    "depth": ["8b-2-layers"],
}
KINDS = ["prompt", "decode", "depth", "sequences"]
CACHES = ["f16", "q8_0", "q4_0"]
SEQUENCES = [1, 2, 4, 8, 16, 32, 64]
CLIENTS = [1, 8]
# Decoding is timed on enough layers that the weights come from memory, and not from a cache.
DECODING_SHAPES = [(4.0, "1b-4-layers"), (2.0, "1b-8-layers"), (0.0, "1b")]
# Decoding is on target at this share of the bandwidth, except for IQ1 to IQ3, which need a ratio.
BANDWIDTH_TARGET, GRID_TARGET = 0.92, 1.5
BANDWIDTH_SECONDS = 20


@dataclass(frozen=True)
class Model:
    shape: str  # a name for parse_shape, or the path of a file
    type: str = ""  # empty for a file


def parse_shape(text: str) -> synthetic.Shape:
    name, *changes = text.split(",")
    try:
        sizes = {key: positive(value) for key, value in map(compare.named, changes)}
        return replace(synthetic.SHAPES[name], **sizes)  # type: ignore[arg-type]
    except (KeyError, TypeError) as cause:
        known = ", ".join(synthetic.SHAPES)
        raise argparse.ArgumentTypeError(f"'{text}' is no shape. There are {known}") from cause


def checked_shape(text: str) -> str:
    parse_shape(text)
    return text


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    compare.add_shared_arguments(parser)
    add = parser.add_argument
    add("--openvino", type=Path, help="a Python that has openvino-genai")
    add("--group", type=listed, default=[*SHAPES], help=f"some of {','.join(SHAPES)}")
    add("--work", type=listed, default=KINDS, help=f"some of {','.join(KINDS)}")
    add("--type", type=listed, help=f"names or patterns (default: all, or else {USUAL_TYPE})")
    add("--shape", action="append", type=checked_shape, default=[], help="NAME[,FIELD=N...]")
    add("--model", action="append", type=Path, default=[], help="a file to time as a shape")
    add("--cache", type=listed, default=CACHES, help=f"some of {','.join(CACHES)}")
    add("--kernels", help="Snug's kernel set")
    add("--target", type=float, help="one target for every ratio")
    add("--deep-rounds", type=positive, default=1, help="for the group depth (default: 1)")
    add("-n", "--new", type=positive, default=32, help="new tokens (default: 32)")
    add("-d", "--depth", type=positive, default=16384, help="default: 16384")
    add("-np", "--sequences", type=lambda text: [*map(positive, listed(text))], default=SEQUENCES)
    add("--folder", type=Path, help="where to write the models (default: a temporary folder)")
    add("--keep", action="store_true", help="leave the models in --folder for the next run")
    add("--sort", choices=["target", "ratio"], default="target", help="default: target")
    add("--show", nargs="+", type=Path, help="only list these stored results")
    arguments = parser.parse_args()
    for flag, known in [("group", [*SHAPES]), ("work", KINDS), ("cache", CACHES)]:
        if unknown := set(getattr(arguments, flag)) - set(known):
            parser.error(f"--{flag} takes {','.join(known)}, not {','.join(unknown)}")
    if arguments.type:
        for pattern in arguments.type:
            if not any(fnmatch(name, pattern) for name in TYPES):
                parser.error(f"--type takes {','.join(TYPES)}, not {pattern}")
        arguments.type = [t for t in TYPES if any(fnmatch(t, p) for p in arguments.type)]
    if arguments.keep and not arguments.folder:
        parser.error("--keep needs --folder")
    others = [*arguments.model, *filter(None, [arguments.openvino])]
    if not arguments.show:
        compare.check_programs(parser, arguments, others, taken=("snug", "openvino"))
    return arguments


def work_of(group: str, arguments: argparse.Namespace) -> Iterator[Work]:
    prompt, new = arguments.prompt, arguments.new
    if group in ("types", "shapes", "sequences"):
        yield Work("prompt", f"Prompt of {prompt}", prompt=prompt)
    if group in ("types", "shapes"):
        yield Work("decode", "Decode", new=new)
    if group == "sequences":
        for count in arguments.sequences:
            label = f"{count} sequence{'s' * (count > 1)}"
            yield Work("sequences", label, 0, -(-new // 4), 2, count)
    if group in ("run", "depth"):
        size = arguments.depth if group == "depth" else prompt
        for cache in arguments.cache:
            how = {"cache": cache, "via": "run"}
            yield Work("prompt", f"run: prompt of {size}, {cache}", prompt=size, **how)
            yield Work("depth", f"run: decode at {size}, {cache}", new=new, depth=size, **how)
    if group == "serve":
        yield Work("prompt", f"serve: prompt of {prompt}", prompt=prompt, via="serve")
        for count in CLIENTS:
            label = f"serve: {count} client{'s' * (count > 1)}"
            yield Work("sequences", label, 0, 4 * new, PROMPT_TOKENS, count, via="serve")


def models_of(group: str, work: Work, arguments: argparse.Namespace) -> list[Model]:
    types = arguments.type or (TYPES if group == "types" else [USUAL_TYPE])
    if arguments.shape or arguments.model:
        files = [Model(str(path)) for path in arguments.model if group != "types"]
        return [Model(shape, name) for shape in arguments.shape for name in types] + files
    if group == "types" and work.kind == "decode":
        return [Model(decoding_shape(name), name) for name in types]
    if group != "types" and "types" in arguments.group:  # --type then only narrows that sweep
        types = [name for name in types if name == USUAL_TYPE]
    return [Model(shape, name) for shape in SHAPES[group] for name in types]


def decoding_shape(name: str) -> str:
    values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name.replace("_K_M", "_K")]]
    return next(shape for bits, shape in DECODING_SHAPES if 8 * size / values >= bits)


def list_cases(arguments: argparse.Namespace) -> dict[tuple[Model, int], list[Work]]:
    """The work for each model and number of rounds, the deep work last."""
    cases: dict[tuple[Model, int], dict[Work, None]] = defaultdict(dict)
    for group in [group for group in SHAPES if group in arguments.group]:
        rounds = arguments.deep_rounds if group == "depth" else arguments.rounds
        for work in work_of(group, arguments):
            for model in models_of(group, work, arguments) if work.kind in arguments.work else []:
                cases[model, rounds][work] = None
    return {case: [*works] for case, works in cases.items()}


@contextmanager
def file_of(model: Model, folder: Path, keep: bool) -> Iterator[Path]:
    if not model.type:
        yield Path(model.shape)
        return
    # llama-bench takes a comma to separate two models.
    path = folder / f"{model.shape}-{model.type}.gguf".replace(",", "-")
    is_new = not path.exists()
    if is_new:
        unfinished = path.with_suffix(".unfinished")
        synthetic.write_gguf(unfinished, parse_shape(model.shape), model.type)
        with unfinished.open("rb") as written:  # Writing back later would slow the timed runs.
            os.fsync(written.fileno())
        unfinished.rename(path)
    try:
        yield path
    finally:
        if is_new and not keep:
            path.unlink()


def target_of(work: Work, model: Model, description: Row) -> float:
    """The ratio to the fastest peer that Snug aims for."""
    commonest = max(description["types"], key=lambda entry: entry["tensors"] * entry["bytes"])
    name = model.type or commonest["type"].replace("Q4_K", USUAL_TYPE)
    if max(work.prompt, work.depth) >= 16384:
        return 2.0 if work.kind == "prompt" else 1.5
    if work.kind == "prompt" and name == USUAL_TYPE:
        return (
            2.0 if description["architecture"] == "llama" and description["width"] < 4096 else 1.8
        )
    if work.kind == "prompt":
        return 1.8 if name in ("Q4_0", "Q8_0") else 1.5
    if work.sequences >= 8:
        return 1.8
    return GRID_TARGET if name.startswith(("IQ1", "IQ2", "IQ3")) else 1.15


class Bandwidth:
    def __init__(self, snug: Path, threads: int) -> None:
        self.snug, self.threads = snug, threads
        self.rate, self.measured_at = 0.0, -float("inf")

    def now(self) -> float:
        if time.monotonic() - self.measured_at > BANDWIDTH_SECONDS:
            limits: Row = {}
            compare.raise_limits(limits, self.snug, self.threads)
            self.rate, self.measured_at = limits["bytes_per_second"], time.monotonic()
        return self.rate


def share_of_experts(path: Path, description: Row) -> float:
    if not any(len(tensor["shape"]) > 2 for tensor in description["tensors"]):
        return 1
    fields = {name.partition(".")[2]: field for name, field in gguf.GGUFReader(path).fields.items()}
    return float(fields["expert_used_count"].contents() / fields["expert_count"].contents())


def add_scaling(works: list[Work], rows: list[Row]) -> None:
    """Compares each pass over several rows with Snug's own pass over one, and with its prefill."""
    rates = {
        work: row["engines"]["snug"]["median"]
        for work, row in zip(works, rows, strict=True)
        if work.via == "bench" and "median" in row["engines"]["snug"]
    }
    for work, row in zip(works, rows, strict=True):
        for other, rate in rates.items() if work in rates and work.sequences > 1 else []:
            if other.kind == "prompt":
                row["share_of_prompt"] = rates[work] / rate
            elif other.kind == "sequences" and other.sequences == 1:
                row["times_one_row"] = work.sequences * rate / rates[work]


def attainment(row: Row) -> float:
    """1 is on target. Decoding that runs at the memory's speed can do no better."""
    if "ratio" not in row:
        return float("inf") if "median" in row["engines"]["snug"] else 0
    by_bandwidth = (
        row.get("share_of_limit", 0) / BANDWIDTH_TARGET if row["target"] < GRID_TARGET else 0
    )
    return float(max(row["ratio"]["median"] / row["target"], by_bandwidth))


def describe(row: Row) -> str:
    cells = [f"{row['model']:<25} {row['work']:<27} {chart.describe(row, 'snug'):>9}"]
    if ratio := row.get("ratio"):
        peer = f"{ratio['peer']} {chart.describe(row, ratio['peer'])}"
        cells.append(f"{ratio['median']:.2f}x ({ratio['low']:.2f} to {ratio['high']:.2f})")
        cells.append(f"{attainment(row):4.0%} of {row['target']:<4g}  {peer:<19}")
    figures = {
        "share_of_limit": "{:.0%} of bandwidth",
        "times_one_row": "{:.2f}x one row's time",
        "share_of_prompt": "{:.0%} of a prompt's rate",
    }
    cells += [text.format(row[key]) for key, text in figures.items() if key in row]
    if failed := [name for name, notes in row.get("skipped", {}).items() if "error" in notes]:
        cells.append(f"(not run by {', '.join(failed)})")
    return "  ".join([*cells, row["engines"]["snug"].get("error", "")]).rstrip()


def print_sorted(rows: list[Row], order: str) -> None:
    def ratio(row: Row) -> float:
        return float(row["ratio"]["median"]) if "ratio" in row else attainment(row)

    print("Worst first: Snug's speed, its ratio to the fastest peer, and the share of its target")
    for row in sorted(rows, key=attainment if order == "target" else ratio):
        print(describe(row))


def survey(arguments: argparse.Namespace, folder: Path) -> list[Row]:
    snug = arguments.snug.absolute()
    threads = arguments.threads or json_of(snug, "devices", "--json")["threads"]
    engines: list[Engine] = [ServingSnug("snug", snug, threads)]
    engines += [Peer(name, Path(path).absolute(), threads) for name, path in arguments.peer]
    if arguments.openvino:
        engines.append(OpenVino("openvino", arguments.openvino.absolute(), threads))
    rounds = Rounds(engines, {"--kernels": arguments.kernels} if arguments.kernels else {})
    bandwidth = Bandwidth(snug, threads)
    results: Row = {"processor": compare.processor_name(), "threads": threads, "rows": []}
    cases, started = list_cases(arguments), time.monotonic()
    for index, ((model, count), works) in enumerate(cases.items()):
        with file_of(model, folder, arguments.keep) as path:
            description = json_of(snug, "inspect", path, "--tensors", "--json")
            experts = share_of_experts(path, description) if description["format"] == "gguf" else 0
            if 0 < experts < 1:  # A short warm-up touches few of the experts.
                works = [replace(work, repetitions=2) for work in works]
            reads = experts and not arguments.no_limits and any(w.kind == "decode" for w in works)
            before = bandwidth.now() if reads else 0
            rows = rounds.run(path, description["architecture"], works, count)
        limit = max(before, bandwidth.now()) if reads else 0
        add_scaling(works, rows)
        print(f"[{index + 1}/{len(cases)} at {time.monotonic() - started:.0f} s]")
        for work, row in zip(works, rows, strict=True):
            row["target"] = arguments.target or target_of(work, model, description)
            if limit and work.kind == "decode" and "median" in row["engines"]["snug"]:
                read = compare.bytes_per_token(description["tensors"], experts)
                row["bytes_per_second"] = limit
                row["share_of_limit"] = row["engines"]["snug"]["median"] * read / limit
            print(describe(row), flush=True)
        results["rows"] += rows
        compare.store(results, arguments)
    return list(results["rows"])


def main() -> int:
    arguments = parse_arguments()
    if arguments.show:
        rows = [row for path in arguments.show for row in json.loads(path.read_bytes())["rows"]]
    else:
        with tempfile.TemporaryDirectory() as temporary:
            folder = arguments.folder or Path(temporary)
            folder.mkdir(parents=True, exist_ok=True)
            rows = survey(arguments, folder)
        print()
    print_sorted(rows, arguments.sort)
    return int(any("error" in row["engines"]["snug"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
