#!/usr/bin/env python3
"""Times decoding with and without speculation, in alternating runs of `snug run`.

  bench/speculation.py HuggingFaceTB/SmolLM2-1.7B-Instruct --mem 1500M --plain-tokens 16

The model must take ChatML. Other flags, such as -md, go to the runs that speculate.
"""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

from compare import ROOT, json_of, positive


def chat_prompt(task: dict[str, Any]) -> str:
    return f"<|im_start|>user\n{task['question']}<|im_end|>\n<|im_start|>assistant\n"


def generate(arguments: argparse.Namespace, task: dict[str, Any], seed: int, *flags: object) -> Any:
    budget = ["--mem", arguments.mem] if arguments.mem else []
    common = ["-p", chat_prompt(task), "--temp", task["temperature"], "--seed", seed, "--json"]
    return json_of(arguments.snug, "run", arguments.model, *common, *budget, *flags)


def speedup(
    arguments: argparse.Namespace, task: dict[str, Any], turn: int, flags: list[str]
) -> float:
    ways = {
        "plain": ["--draft", 0, "-n", arguments.plain_tokens or arguments.tokens],
        "drafts": [*flags, "-n", arguments.tokens],
    }
    order = list(ways)[:: -1 if turn % 2 else 1]
    runs = {way: generate(arguments, task, arguments.seed + turn, *ways[way]) for way in order}
    plain, drafts = runs["plain"], runs["drafts"]
    if plain["tokens"] != drafts["tokens"][: len(plain["tokens"])]:
        raise SystemExit(f"{task['kind']}: speculation changed the text")
    if drafts["measured_peak_bytes"] > drafts["planned_peak_bytes"]:
        raise SystemExit(f"{task['kind']}: the peak exceeded the plan")
    ratio: float = drafts["tokens_per_second"] / plain["tokens_per_second"]
    print(
        f"  {task['kind']:8} at {task['temperature']:<4}{ratio:6.2f}x:",
        f"{plain['tokens_per_second']:5.1f} to {drafts['tokens_per_second']:5.1f} tokens/s,",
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
