#!/usr/bin/env python3
"""Times a round of guesses by a model's drafting head and their check, in plain steps.

  python tests/support/synthetic.py hybrid-27b Q4_K_M 27b.gguf
  bench/head_round.py 27b.gguf

Every round has the same number of guesses, so random weights will do. A draft reads the part of
the output matrix that the text has used, and --spread is the part that the prompt covers.
"""

import argparse
import statistics
from pathlib import Path

from compare import ROOT, json_of, positive

BLOCKS = 64


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--guesses", type=positive, default=3, help="default: 3")
    parser.add_argument("--spread", type=float, default=0.4, help="default: 0.4")
    parser.add_argument("-n", type=positive, default=16, help="tokens in each run; default: 16")
    parser.add_argument("--rounds", type=positive, default=3, help="default: 3")
    parser.add_argument("--snug", type=Path, default=ROOT / "build/snug")
    arguments = parser.parse_args()
    vocabulary = json_of(arguments.snug, "inspect", arguments.model, "--json")["vocabulary"]
    blocks = range(round(arguments.spread * BLOCKS))
    prompt = ",".join(str(vocabulary * (2 * block + 1) // (2 * BLOCKS)) for block in blocks)
    guesses = arguments.guesses
    common = ["--tokens", prompt, "-c", 512, "-n", arguments.n, "--temp", 0, "--ignore-eos"]
    ways = [
        ("plain", ["--draft", 0]),
        ("head", ["--drafter", "head", "--draft", guesses, "--draft-min", guesses]),
    ]
    ratios = []
    for turn in range(arguments.rounds):
        runs = {
            way: json_of(arguments.snug, "run", arguments.model, "--json", *common, *flags)
            for way, flags in ways[:: -1 if turn % 2 else 1]
        }
        plain, head = runs["plain"], runs["head"]
        if plain["tokens"] != head["tokens"]:
            raise SystemExit("drafts changed the text")
        steps = len(plain["tokens"]) - 1
        # The last rounds of a run have fewer guesses, so they count as that part of a round.
        rounds = head["drafted_tokens"] / guesses
        bare_steps = steps - head["accepted_tokens"] - rounds
        step_seconds = 1 / plain["tokens_per_second"]
        round_seconds = (steps / head["tokens_per_second"] - bare_steps * step_seconds) / rounds
        ratios.append(round_seconds / step_seconds)
        print(f"  a step takes {step_seconds * 1e3:.0f} ms, a round {round_seconds * 1e3:.0f} ms")
    print(f"{statistics.median(ratios):.2f} steps ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
