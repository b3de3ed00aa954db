"""On a quantised file we stay as close to the f32 model as llama.cpp does."""

import subprocess

import numpy as np
import pytest
import torch
from support.program import probe, snug
from support.published import PUBLISHED, SLOW, perplexity_flags, quantize
from transformers import AutoModelForCausalLM

GPT2, SMOL = PUBLISHED
CHUNKS = 4
# This is the smallest batch that uses the prefill kernels.
PROMPT_STEP = 12
# Q8_0 always runs: its weights are so exact that an error of the kernels shows most.


def llama_cpp_rows(llama_cpp, model, folder):
    """llama-perplexity's chunks, and its log-probabilities for their second halves."""
    stored = folder / "logits.bin"
    # Under 32 tokens, llama.cpp uses its int8 kernels, as a native build does, and not BLAS.
    flags = [*perplexity_flags(folder), "--chunks", str(CHUNKS), "-ub", "16", "-t", "1"]
    command = [llama_cpp("llama-perplexity"), "-m", model, *flags, "--kl-divergence-base", stored]
    subprocess.run([*command, "--no-warmup"], capture_output=True, check=True)
    context, vocabulary, chunks = (int(n) for n in np.fromfile(stored, "<i4", 3, offset=8))
    tokens = np.fromfile(stored, "<i4", chunks * context, offset=20).reshape(chunks, context)
    row = [("scale", "<f4"), ("least", "<f4"), ("steps", "<u2", vocabulary + vocabulary % 2)]
    rows = np.fromfile(stored, row, offset=20 + tokens.nbytes).reshape(chunks, -1)
    steps = rows["steps"][..., :vocabulary]
    return tokens, torch.from_numpy(rows["least"][..., None] + rows["scale"][..., None] * steps)


def our_rows(model, tokens, first, step, vocabulary):
    def chunk(ids):
        command = [probe("text_logits"), model, first, step, *ids[:-1]]
        done = subprocess.run([str(word) for word in command], capture_output=True, check=True)
        return np.frombuffer(done.stdout, "<f4").reshape(-1, vocabulary)

    return torch.from_numpy(np.stack([chunk(ids) for ids in tokens])).log_softmax(-1)


def divergence(truth, other):
    """Over tokens within e^-12 of the likeliest, since llama.cpp stores none below e^-16."""
    kept = truth > truth.amax(-1, keepdim=True) - 12
    # This form has no negative terms, so leaving some out biases neither side.
    terms = truth.exp() * (truth - other - 1) + other.exp()
    return float((terms * kept).sum(-1).mean())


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
        truth = reference(torch.from_numpy(tokens).long()).logits[:, first - 1 : -1].log_softmax(-1)

    decoded = our_rows(model, tokens, first, 1, truth.shape[-1])
    prompted = torch.empty_like(decoded)
    for start in range(PROMPT_STEP):
        rows = our_rows(model, tokens, first + start, PROMPT_STEP, truth.shape[-1])
        prompted[:, start::PROMPT_STEP] = rows
    limit = divergence(truth, theirs)
    for path, ours in [("decoding", decoded), ("prompts", prompted)]:
        print(
            f"{name} {mix}, {path}: {divergence(truth, ours):.5f} against llama.cpp's {limit:.5f}"
        )
        assert divergence(truth, ours) <= 1.1 * limit
