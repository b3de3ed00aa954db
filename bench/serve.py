#!/usr/bin/env python3
"""Times `snug serve` from its clients' side: eight at once against one, and a second turn against
the first.

  bench/serve.py model.gguf -t 2

Other flags go to the server. It is given a plain chat template, so any model with a tokenizer does.
"""

import argparse
import json
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.request import Request, urlopen

from compare import ROOT, positive
from engines import PLAIN_DECODING, Flags, Rates, RunError, Snug, Work, random_tokens, words

sys.path.insert(0, str(ROOT / "tests"))
from support.serving import CHAT, TEXT, Server, serving  # noqa: E402

TEMPLATE = "{% for m in messages %}{{ m.role }}:\n{{ m.content }}\n{% endfor %}assistant:\n"
WORDS = "the of a to in sea lamp night keeper counted steps every boat storm came light".split()
CONTEXT = 4096
PROMPT_TOKENS = 8
ANSWER_TOKENS = 8


def total_rate(server: Server, clients: int, tokens: int, rng: random.Random) -> float:
    """From the first request to the last token, so prompts and HTTP count against it."""

    def stream(prompt: list[int]) -> int:
        body = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "stream": True}
        last = server.post(TEXT, {**body, "stream_options": {"include_usage": True}}).chunks()[-1]
        return int(last["usage"]["completion_tokens"])

    prompts = [rng.choices(range(3, 256), k=PROMPT_TOKENS) for _ in range(clients)]
    with ThreadPoolExecutor(clients) as pool:
        started = time.perf_counter()
        return sum(pool.map(stream, prompts)) / (time.perf_counter() - started)


class ServingSnug(Snug):
    """Does work whose `via` is serve through the server."""

    def launch_for(self, work: Work) -> Hashable:
        return work.via if work.via == "serve" else super().launch_for(work)

    def measure_together(self, model: Path, works: list[Work], flags: Flags) -> Rates:
        if works[0].via != "serve":
            return super().measure_together(model, works, flags)
        rng = random.Random()

        def rate(server: Server, work: Work) -> float:
            if work.new:
                return total_rate(server, work.sequences, work.new, rng)
            started = time.perf_counter()
            answer = server.post(TEXT, {"prompt": random_tokens(work.prompt), "max_tokens": 1})
            return int(answer.json()["usage"]["prompt_tokens"]) / (time.perf_counter() - started)

        sizes = ["-t", self.threads, "-np", max(work.sequences for work in works)]
        try:
            with serving(
                model, *sizes, *PLAIN_DECODING, *words(flags), program=self.program
            ) as server:
                total_rate(server, 1, 4, rng)  # touches the weights
                return {work: rate(server, work) for work in works}
        except (AssertionError, LookupError, OSError) as cause:
            raise RunError(f"the server failed ({cause!r})") from cause


def take_turn(server: Server, messages: list[Any], question: str) -> tuple[float, Any]:
    """Adds a question and its answer. Returns the seconds to its first text, and its usage."""
    messages.append({"role": "user", "content": question})
    body = {"messages": messages, "max_tokens": ANSWER_TOKENS, "ignore_eos": True, "stream": True}
    data = json.dumps({**body, "stream_options": {"include_usage": True}}).encode()
    started, waited, answer = time.perf_counter(), 0.0, ""
    with urlopen(Request(server.url + CHAT, data)) as response:
        for line in response:
            if line.startswith(b"data: {"):
                chunk = json.loads(line[6:])
                answer += "".join(each["delta"].get("content", "") for each in chunk["choices"])
                if answer and not waited:
                    waited = time.perf_counter() - started
    messages.append({"role": "assistant", "content": answer})
    return waited, chunk["usage"]


def text_of(server: Server, tokens: int, rng: random.Random) -> str:
    """About so many tokens. A prompt that is too long comes back with its count."""
    chosen = rng.choices(WORDS, k=2 * CONTEXT)
    counted = server.post(TEXT, {"prompt": " ".join(chosen)}).json()["error"]["prompt_tokens"]
    return " ".join(chosen[: len(chosen) * tokens // counted])


def time_clients(server: Server, arguments: argparse.Namespace, rng: random.Random) -> float:
    order = [1, arguments.clients]
    rng.shuffle(order)
    rates = {clients: total_rate(server, clients, arguments.tokens, rng) for clients in order}
    alone, together = rates[1], rates[arguments.clients]
    print(f"  1 client {alone:.1f} tokens/s, {arguments.clients} clients {together:.1f}")
    return together / alone


def time_turns(server: Server, arguments: argparse.Namespace, rng: random.Random) -> float:
    messages: list[Any] = []
    first, usage = take_turn(server, messages, text_of(server, arguments.conversation, rng))
    second, later = take_turn(server, messages, "And what came next?")
    new = later["prompt_tokens"] - later["prompt_tokens_details"]["cached_tokens"]
    print(f"  {usage['prompt_tokens']} tokens start in {first:.2f} s, {new} more in {second:.2f} s")
    return first / second


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    tests = {"clients": time_clients, "turns": time_turns}
    parser.add_argument("model")
    parser.add_argument("--only", choices=tests)
    parser.add_argument("--clients", type=positive, default=8, help="default: 8")
    parser.add_argument("--tokens", type=positive, default=64, help="for each client; default: 64")
    parser.add_argument("--conversation", type=positive, default=2000, help="default: 2000 tokens")
    parser.add_argument("--rounds", type=positive, default=3, help="default: 3")
    parser.add_argument("--snug", type=Path, default=ROOT / "build/snug")
    arguments, others = parser.parse_known_args()
    rng = random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        template = Path(folder) / "plain.jinja"
        template.write_text(TEMPLATE)
        flags = "-c", CONTEXT, "-np", arguments.clients, "--chat-template-file", template, *others
        with serving(arguments.model, *PLAIN_DECODING, *flags, program=arguments.snug) as server:
            total_rate(server, 1, 4, rng)  # touches the weights
            for name in [arguments.only] if arguments.only else tests:
                ratios = [tests[name](server, arguments, rng) for _ in range(arguments.rounds)]
                middle = statistics.median(ratios)
                print(f"{name}: {middle:.2f}x ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
