"""The published models that tests run, and their perplexity here and in llama.cpp."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from support.program import probe, snug

GPT2 = "openai-community/gpt2"
PUBLISHED = [GPT2, "HuggingFaceTB/SmolLM2-135M-Instruct"]
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SLOW = pytest.mark.skipif("SNUG_SLOW_TESTS" not in os.environ, reason="set SNUG_SLOW_TESTS=1")
# A text that every Debian system has, and that never changes.
LONG_TEXT = Path("/usr/share/common-licenses/GPL-3")


def quantize(llama_cpp, source, mix):
    out = source.with_name(f"theirs-{mix}.gguf")
    subprocess.run([llama_cpp("llama-quantize"), source, out, mix], capture_output=True, check=True)
    return out


def perplexity_flags(folder):
    """Flags that both programs take."""
    if not LONG_TEXT.exists():
        pytest.skip(f"{LONG_TEXT} is absent")
    text = folder / "text.txt"
    text.write_text(" ".join(LONG_TEXT.read_text().split()[:1000]))
    return ["-f", text, "-c", "128"]


def perplexity(model, flags):
    return snug("perplexity", model, *flags, "--json").json()["perplexity"]


def llama_estimate(llama_cpp, model, flags):
    """The perplexity and its standard error. One thread, as more spin waiting for a busy core."""
    command = [llama_cpp("llama-perplexity"), "-m", model, *flags, "-t", "1", "--no-warmup"]
    # It exits without waiting for its logging thread, so a busy machine can lose the last line.
    lingering = os.environ | {"LD_PRELOAD": str(probe("liblinger.so"))}
    for _ in range(5):
        report = subprocess.run(command, capture_output=True, check=True, text=True, env=lingering)
        if figures := re.search(r"PPL = ([\d.]+) \+/- ([\d.]+)", report.stdout + report.stderr):
            return float(figures[1]), float(figures[2])
    pytest.fail(f"llama-perplexity printed no estimate:\n{report.stderr[-2000:]}")


def llama_perplexity(llama_cpp, model, flags):
    return llama_estimate(llama_cpp, model, flags)[0]
