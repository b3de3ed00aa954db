#!/usr/bin/env python3
"""Times decoding with and without drafts, on an edit and on a story, in alternating runs.

  bench/speculation.py HuggingFaceTB/SmolLM2-135M-Instruct --mem 64M

The model must take ChatML. Other flags, such as -md, go to the runs with drafts.
"""

import argparse
import statistics
from pathlib import Path
from typing import Any

from compare import ROOT, json_of, positive

CODE = """def summarise(orders):
    total = 0
    by_customer = {}
    for order in orders:
        amount = order["price"] * order["quantity"]
        total += amount
        name = order["customer"]
        by_customer[name] = by_customer.get(name, 0) + amount
    best = max(by_customer, key=by_customer.get)
    average = total / len(orders)
    return {"total": total, "average": average, "best": best}
"""
# Without this lead, a small model copies the code and leaves out the edit.
EDIT_START = "```python\ndef summarise(orders):\n    revenue = 0"
# A question, the start of its answer, and how to sample. Few guesses can hit in the story.
TASKS = {
    "edit": (f"Rename total to revenue:\n```python\n{CODE}```", EDIT_START, ["--temp", "0"]),
    "story": ("Tell a story about a lighthouse.", "", ["--temp", "1", "--repeat-penalty", "1.1"]),
}


def generate(arguments: argparse.Namespace, task: str, seed: int, flags: list[str]) -> Any:
    question, start, sampling = TASKS[task]
    prompt = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n{start}"
    common = ["--mem", arguments.mem, "-c", 512, "-n", 128, "--seed", seed, "--json", *sampling]
    return json_of(arguments.snug, "run", arguments.model, "-p", prompt, *common, *flags)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("model")
    parser.add_argument("--mem", required=True, help="small enough that the model is streamed")
    parser.add_argument("--draft", default="16", help="default: 16")
    parser.add_argument("--rounds", type=positive, default=5, help="default: 5")
    parser.add_argument("--snug", type=Path, default=ROOT / "build/snug")
    arguments, others = parser.parse_known_args()
    for task in TASKS:
        ratios = []
        for seed in range(arguments.rounds):
            ways = [("plain", []), ("drafts", ["--draft", arguments.draft, *others])]
            runs = {
                way: generate(arguments, task, seed, flags)
                for way, flags in ways[:: -1 if seed % 2 else 1]
            }
            plain, drafts = runs["plain"], runs["drafts"]
            if plain["tokens"] != drafts["tokens"]:
                raise SystemExit(f"{task}: drafts changed the text")
            rates = plain["tokens_per_second"], drafts["tokens_per_second"]
            ratios.append(rates[1] / rates[0])
            print(
                f"  {rates[0]:.1f} to {rates[1]:.1f} tokens/s,",
                f"{drafts['accepted_tokens']} of {drafts['drafted_tokens']} guesses right",
                f"in {len(plain['tokens'])} tokens",
            )
        print(f"{task}: {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
