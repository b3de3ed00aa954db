"""On random weights every token's loss differs, so scoring one token more or less would show."""

import re
import subprocess

import pytest
from support import synthetic
from support.program import snug


def test_figures_match_llama_perplexity(llama_cpp, tmp_path):
    model = synthetic.write_gguf(tmp_path / "model.gguf", mix="F32")
    text = tmp_path / "text.txt"
    # 159 tokens: the last newline would complete a fifth chunk, were it kept.
    text.write_text(("Some</s>text.\n" * 12)[:157] + "\n")
    flags = ["-m", model, "-f", text, "-c", "32"]
    theirs = subprocess.run(
        [llama_cpp("llama-perplexity"), *flags], capture_output=True, text=True, check=True
    )
    figures = re.search(r"PPL = ([\d.]+) \+/- ([\d.]+)", theirs.stdout + theirs.stderr)
    ours = snug("perplexity", *flags, "--json").json()
    assert ours["chunks"] == 4
    assert ours["perplexity"] == pytest.approx(float(figures[1]), rel=1e-3)
    assert ours["standard_error"] == pytest.approx(float(figures[2]), rel=2e-3)
