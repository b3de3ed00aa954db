#!/usr/bin/env python3
"""Times `snug run` against its own plain decoding, or against peers, in alternating runs.

  bench/speculation.py HuggingFaceTB/SmolLM2-1.7B-Instruct --mem 1500M --plain-tokens 16
  bench/speculation.py big.gguf -md small.gguf --peer 'ik=llama-server -md small.gguf'

The model must take ChatML. Other flags, such as -md, go to Snug's runs that speculate. A
peer is a llama-server with its flags. With several, each prompt counts against the fastest.
"""

import argparse
import json
import shlex
import socket
import statistics
import subprocess
import time
from functools import partial
from pathlib import Path
from typing import Any
from urllib.request import Request, urlopen

from compare import ROOT, json_of, named, positive


def chat_prompt(task: dict[str, Any]) -> str:
    return f"<|im_start|>user\n{task['question']}<|im_end|>\n<|im_start|>assistant\n"


def generate(arguments: argparse.Namespace, task: dict[str, Any], seed: int, *flags: object) -> Any:
    budget = ["--mem", arguments.mem] if arguments.mem else []
    common = ["-p", chat_prompt(task), "--temp", task["temperature"], "--seed", seed, "--json"]
    return json_of(arguments.snug, "run", arguments.model, *common, *budget, *flags)


def ask_peer(arguments: argparse.Namespace, task: dict[str, Any], seed: int, command: str) -> Any:
    """Each run has a new server, as each of Snug's has a new process."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    body = {"prompt": chat_prompt(task), "temperature": task["temperature"], "seed": seed}
    body["n_predict"] = arguments.tokens
    request = Request(f"http://127.0.0.1:{port}/completion", json.dumps(body).encode())
    words = [*shlex.split(command), "-m", arguments.model, "-c", "2048", "--port", str(port)]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                try:
                    timings = json.load(urlopen(request))["timings"]
                    return {"tokens_per_second": timings["predicted_per_second"]}
                except OSError:
                    time.sleep(0.2)
            raise SystemExit(f"{command} has ended with status {server.returncode}")
        finally:
            server.kill()


def speedup(
    arguments: argparse.Namespace, task: dict[str, Any], turn: int, flags: list[str]
) -> float:
    seed, plain_tokens = arguments.seed + turn, arguments.plain_tokens or arguments.tokens
    ways = {name: partial(ask_peer, arguments, task, seed, line) for name, line in arguments.peer}
    ways = ways or {
        "plain": partial(generate, arguments, task, seed, "--draft", 0, "-n", plain_tokens)
    }
    ways["drafts"] = partial(generate, arguments, task, seed, *flags, "-n", arguments.tokens)
    runs = {way: ways[way]() for way in list(ways)[:: -1 if turn % 2 else 1]}
    drafts = runs.pop("drafts")
    if "plain" in runs and runs["plain"]["tokens"] != drafts["tokens"][:plain_tokens]:
        raise SystemExit(f"{task['kind']}: speculation changed the text")
    if drafts["measured_peak_bytes"] > drafts["planned_peak_bytes"]:
        raise SystemExit(f"{task['kind']}: the peak exceeded the plan")
    ratio: float = drafts["tokens_per_second"] / max(
        run["tokens_per_second"] for run in runs.values()
    )
    print(
        f"  {task['kind']:8} at {task['temperature']:<4}{ratio:6.2f}x:",
        *(f"{way} {run['tokens_per_second']:.1f}," for way, run in runs.items()),
        f"Snug {drafts['tokens_per_second']:.1f} tokens/s,",
        f"{drafts['accepted_tokens']} of {drafts['drafted_tokens']} guesses right",
        f"in {len(drafts['tokens'])} tokens ({drafts['drafter']})",
        flush=True,
    )
    return ratio


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("model")
    parser.add_argument("--mem")
    parser.add_argument("--prompts", type=Path, default=ROOT / "bench/prompts/tuning.json")
    parser.add_argument("--peer", type=named, action="append", default=[], metavar="NAME=COMMAND")
    parser.add_argument("--only", help="one kind of prompt")
    parser.add_argument("--tokens", type=positive, default=256, help="default: 256")
    parser.add_argument("--plain-tokens", type=positive, help="fewer, for a slow plain run")
    parser.add_argument("--rounds", type=positive, default=1, help="default: 1")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--snug", type=Path, default=ROOT / "build/snug")
    arguments, others = parser.parse_known_args()
    tasks = json.loads(arguments.prompts.read_text())
    tasks = [task for task in tasks if arguments.only in (None, task["kind"])]
    ratios = [
        statistics.median(
            speedup(arguments, task, index + turn * (len(tasks) + 1), others)
            for turn in range(arguments.rounds)
        )
        for index, task in enumerate(tasks)
    ]
    for kind in dict.fromkeys(task["kind"] for task in tasks):
        own = [ratio for ratio, task in zip(ratios, tasks, strict=True) if task["kind"] == kind]
        print(f"{kind}: {statistics.geometric_mean(own):.2f}x")
    print(f"geometric mean: {statistics.geometric_mean(ratios):.2f}x, least {min(ratios):.2f}x")


if __name__ == "__main__":
    main()
