"""On the CPU, a token's logits depend on its prefix alone, however it came to be evaluated."""

import json
import random
from dataclasses import replace

import pytest
from support import powerinfer, synthetic, tiny_families
from support.jobs import Session
from support.program import SANITIZED, logits

SHAPE = synthetic.Shape(context=1024)
EXPERTS = replace(SHAPE, ffn=256, experts=4, experts_used=2)
HYBRID = replace(SHAPE, layers=4, delta_heads=2)


def relu(folder, kind):
    synthetic.write_folder(folder, SHAPE, kind)
    (folder / "config.json").write_text(
        json.dumps(synthetic.config(SHAPE) | {"hidden_act": "relu"})
    )
    return folder


WRITERS = {
    "dense": lambda folder, kind: synthetic.write_gguf(folder / "m.gguf", SHAPE, kind),
    "experts": lambda folder, kind: synthetic.write_gguf(folder / "m.gguf", EXPERTS, kind),
    "hybrid": lambda folder, kind: synthetic.write_gguf(folder / "m.gguf", HYBRID, kind),
    "window": lambda folder, kind: tiny_families.write(folder / "m.gguf", "gpt-oss", kind, 2),
    "relu": relu,
    "predictors": lambda folder, kind: powerinfer.write(folder / "m.gguf", "llama", kind),
}
CASES = [
    ("dense", "Q4_K_M", "f16"),
    ("experts", "BF16", "q8_0"),
    ("hybrid", "Q4_0", "q4_0"),
    ("relu", "F16", "f16"),
]
if not SANITIZED:
    CASES += [
        ("dense", "Q8_0", "q8_0"),
        ("dense", "IQ2_XS", "q4_0"),
        ("dense", "F32", "f16"),
        ("dense", "F16", "f16"),
        ("experts", "Q4_K_M", "f16"),
        ("hybrid", "F16", "f16"),
        ("window", "F16", "f16"),
        ("relu", "F32", "q4_0"),
        ("predictors", "Q4_0", "q8_0"),
        ("predictors", "F16", "f16"),
    ]


@pytest.fixture(scope="module", params=CASES, ids="-".join)
def case(request, tmp_path_factory):
    """A model, and a type for its KV cache."""
    family, kind, cache_type = request.param
    return WRITERS[family](tmp_path_factory.mktemp(family), kind), cache_type


def text(seed, count):
    return random.Random(seed).choices(range(3, 200), k=count)


def test_decoding_gives_the_bits_of_a_prefill_in_any_batches(case):
    model, cache_type = case
    flags = "-t", 1, "-ctk", cache_type, "-ctv", cache_type
    prompt = text(1, 3)
    decoded, new = logits(model, prompt, *flags, n=140)
    for count, batch in [(1, 512), (10, 512), (70, 1), (70, 5), (139, 17), (139, 512)]:
        prefilled = logits(model, prompt + new[:count], *flags, "-b", batch)[0]
        assert prefilled[0].tobytes() == decoded[count].tobytes(), (count, batch)


def test_attention_over_several_segments_gives_the_same_bits(case):
    model, cache_type = case
    flags = "-t", 1, "-ctk", cache_type, "-ctv", cache_type, "-c", 1024
    prompt = text(1, 500)
    decoded, new = logits(model, prompt, *flags, n=30)
    assert logits(model, prompt + new[:-1], *flags, "-t", 3)[0].tobytes() == decoded[-1].tobytes()


def test_neighbours_and_reused_answers_change_no_bit(case):
    model, cache_type = case
    prompts = [text(seed, count) for seed, count in enumerate([5, 100, 1, 70])]
    with Session(model, len(prompts), cache_type=cache_type) as session:
        # Each prompt is prefilled in the passes that decode the earlier ones.
        for name, prompt in enumerate(prompts):
            assert session.start(name, prompt, 40)
            session.step()
        session.finish()
        together = [session.end(name) for name in range(len(prompts))]
        answered = prompts[1] + together[1]["tokens"]
        warm = session.generate(answered + text(9, 3))
    assert warm["reused"] == len(answered) - 1
    with Session(model, cache_type=cache_type) as alone:
        assert warm["digest"] == alone.cold(answered + text(9, 3))["digest"]
        for prompt, result in zip(prompts, together, strict=True):
            assert result["digest"] == alone.cold(prompt, 40)["digest"]
