"""On a quantised file we stay as close to the f32 model as llama.cpp does."""

import subprocess

import pytest
import quality
import torch
from support.program import probe, snug
from support.published import PUBLISHED, SLOW, perplexity_flags, quantize
from transformers import AutoModelForCausalLM

GPT2, SMOL = PUBLISHED
CHUNKS = 4
# Q8_0 always runs: its weights are so exact that an error of the kernels shows most.


def llama_cpp_rows(llama_cpp, model, folder):
    """llama-perplexity's chunks, and its log-probabilities for their second halves."""
    stored = folder / "logits.bin"
    # Under 32 tokens, llama.cpp uses its int8 kernels, as a native build does, and not BLAS.
    flags = [*perplexity_flags(folder), "--chunks", str(CHUNKS), "-ub", "16", "-t", "1"]
    command = [llama_cpp("llama-perplexity"), "-m", model, *flags, "--kl-divergence-base", stored]
    subprocess.run([*command, "--no-warmup"], capture_output=True, check=True)
    return quality.read_stored_logits(stored)


@pytest.mark.parametrize(
    ("name", "mix"),
    [
        (SMOL, "Q8_0"),
        pytest.param(SMOL, "Q4_0", marks=SLOW),
        pytest.param(GPT2, "Q4_K_M", marks=SLOW),
    ],
)
def test_divergence_from_f32_is_no_worse_than_llama_cpps(
    name, mix, real_model, llama_cpp, tmp_path
):
    folder = real_model(name)
    snug("convert", folder, tmp_path / "source.gguf", "--type", "F32")
    model = quantize(llama_cpp, tmp_path / "source.gguf", mix)
    (tmp_path / "source.gguf").unlink()
    tokens, theirs = llama_cpp_rows(llama_cpp, model, tmp_path)
    first = tokens.shape[1] // 2 + 1
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    with torch.no_grad():
        rows = reference(torch.from_numpy(tokens).long()).logits[:, first - 1 : -1].log_softmax(-1)
    truth = quality.Truth(rows.numpy())

    limit = truth.divergences(theirs).mean()
    for path, step in [("decoding", 1), ("prompts", 0)]:
        ours = truth.divergences(
            quality.snug_rows(probe("text_logits"), model, tokens, step)
        ).mean()
        print(f"{name} {mix}, {path}: {ours:.5f} against llama.cpp's {limit:.5f}")
        assert ours <= 1.1 * limit
