"""Generates seeds, runs fuzz targets and reports on each: see docs/internals/development.md."""

import argparse
import hashlib
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fuzz import seeds_chat, seeds_checkpoints, seeds_tokenizers
from fuzz.bundles import compact
from support.program import ROOT

# The generator of each target's seeds, and the sources whose strings make its dictionary.
TARGETS = {
    "gguf": (seeds_checkpoints.gguf, "format/gguf/* model/**/*"),
    "safetensors": (seeds_checkpoints.safetensors, "format/**/* quant/types"),
    "zip": (seeds_checkpoints.zip_archive, "format/torch/* format/diagnosis"),
    "pickle": (seeds_checkpoints.pickle, "format/torch/*"),
    "config": (seeds_checkpoints.config, "model/**/* format/packed/*"),
    "tokenizer_json": (seeds_tokenizers.tokenizer_json, "tokenizer/**/*"),
    "sentencepiece": (seeds_tokenizers.sentencepiece, "tokenizer/load/*"),
    "gguf_vocabulary": (
        seeds_tokenizers.gguf_vocabulary,
        "tokenizer/load/gguf tokenizer/gguf/* tokenizer/pipeline/split* tokenizer/end*",
    ),
    "jinja": (seeds_chat.jinja, "jinja/**/*"),
    "schema": (seeds_chat.schema, "grammar/*"),
    "request": (seeds_chat.request, "server/dialects/* chat/**/*"),
    "reply": (seeds_chat.reply, "chat/reply chat/parser/*"),
}
JINJA_TAGS = ["{{ ", " }}", "{% ", " %}", "{%-", "-%}", "{% endif %}", "{% endfor %}"]
NUMBERS = [str(2**bits - less) for bits in (16, 31, 32, 63) for less in (0, 1)] + ["1e308"]


def dictionary(patterns):
    """Short strings, and the words of those that are lists of names."""
    words = set(NUMBERS + JINJA_TAGS * ("jinja" in patterns))
    for pattern in patterns.split():
        for path in (ROOT / "src").glob(f"{pattern}.c"):
            code = re.sub(r"#include.*|'\\?.'", "", path.read_text())
            for literal in re.findall(r'"((?:[^"\\\n]|\\.)*)"', code):
                if " " not in literal or ("_" in literal and "%" not in literal):
                    words.update(literal.split())
    plain = sorted(word for word in words if len(word) < 60 and "\\" not in word)
    return "".join(f'"{ascii(word.encode())[2:-1]}"\n' for word in plain if "'" not in word)


def write_files(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        (folder / name).write_bytes(data)


def prepare(build, names):
    with tempfile.TemporaryDirectory() as scratch:
        models = seeds_chat.models(Path(scratch))
    write_files(build / "models", {str(i): model for i, model in enumerate(models)})
    write_files(build, {"variables.json": compact(seeds_chat.TEMPLATE_VARIABLES)})
    for name in names:
        generate, patterns = TARGETS[name]
        with tempfile.TemporaryDirectory() as scratch:
            seeds = {hashlib.sha1(seed).hexdigest(): seed for seed in generate(Path(scratch))}
        write_files(build / "corpus" / name, seeds)
        write_files(build / "dictionaries", {name: dictionary(patterns).encode()})


def report_in(log):
    """What follows the last line of progress, without the sanitizer's dump of memory."""
    report = re.split(r"(?m)^#\d+\t.*\n", log)[-1]
    return re.sub(r"(?s)Shadow bytes.*?ABORTING\n", "", report)


def fuzz(build, name, flags):
    """Returns whether it ended without a finding."""
    log = build / f"{name}.log"
    command = [
        build / "fuzzer",
        f"--target={name}",
        f"-dict={build}/dictionaries/{name}",
        f"-artifact_prefix={build}/{name}-",
        *["-timeout=0", "-report_slow_units=3600", "-max_len=24000", "-print_funcs=0"],
        *flags,
        build / "corpus" / name,
    ]
    start = time.monotonic()
    with open(log, "w") as out:
        child = subprocess.Popen(command, stdout=out, stderr=out)
    _, child.returncode, usage = os.wait4(child.pid, 0)
    text = log.read_text(errors="replace")
    runs, edges = [("0", "0"), *re.findall(r"^#(\d+)\s+\w+\s+cov: (\d+)", text, re.MULTILINE)][-1]
    seconds = f"{time.monotonic() - start:5.0f} s {usage.ru_utime + usage.ru_stime:7.1f} s of CPU"
    finding = "" if child.returncode == 0 else f"  FINDING, in {log}:\n{report_in(text)}"
    print(f"{name:16} {seconds} {runs:>9} runs {edges:>6} edges{finding}", flush=True)
    return child.returncode == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="the folder that holds the fuzzer")
    parser.add_argument("targets", nargs="*", help=f"any of {', '.join(TARGETS)}; by default all")
    parser.add_argument("--seconds", type=int, default=60, help="for each target")
    parser.add_argument("--runs", type=int, help="instead, try this many inputs from a fixed seed")
    parser.add_argument("--jobs", type=int, default=1)
    given = parser.parse_args()
    names = given.targets or list(TARGETS)
    if unknown := set(names) - set(TARGETS):
        parser.error(f"there is no target {unknown.pop()}")
    prepare(given.build, names)
    flags = [f"-max_total_time={given.seconds}", "-entropic_scale_per_exec_time=1"]
    if given.runs is not None:
        flags = [f"-runs={given.runs}", "-seed=1"]
    with ThreadPoolExecutor(given.jobs) as pool:
        return not all(list(pool.map(lambda name: fuzz(given.build, name, flags), names)))


if __name__ == "__main__":
    sys.exit(main())
