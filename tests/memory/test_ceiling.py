"""Peak resident memory, measured from outside, against the plan and the budget."""

import json
import random
import subprocess

import pytest
from support import memory, synthetic
from support.memory import (
    GIB,
    KINDS,
    MIB,
    NO_SPILL,
    assert_promise_kept,
    budget,
    budget_between,
    measures_memory,
    plan,
    prompt,
    run,
)
from support.program import probe, snug

pytestmark = measures_memory
CACHE_TYPES = ["f16", "q8_0", "q4_0"]


def assert_plan_is_tight(result):
    planned = assert_promise_kept(result)["planned_peak_bytes"]
    assert planned <= 1.02 * result.peak_bytes + 16 * MIB


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("kind", KINDS)
def test_sweep_with_the_context_filled(models, kind, seed):
    rng = random.Random(f"{kind} {seed}")
    context = rng.choice([17, 64, 200, 333, 640])
    flags = ["-c", context, "-t", rng.choice([1, 2, 3, 8, 32]), *prompt(context - 4, seed)]
    flags += ["-ctk", rng.choice(CACHE_TYPES), "-ctv", rng.choice(CACHE_TYPES)]
    flags += rng.choice([[], ["-b", 7], ["-b", 48], ["-b", 512]])
    share = [0, rng.random() / 2, rng.random(), 0.999, 1, 3][seed]
    result = run(models(kind), *flags, *budget_between(models(kind), share, *flags))
    assert result.json()["finish_detail"] == "context_full"
    read = result.json()["disk_read_bytes"] + result.json()["spill_read_bytes"]
    assert (read > 0) == (share < 1)
    assert_plan_is_tight(result)


@pytest.mark.parametrize("size", ["96M", "1G"])
def test_the_plan_is_tight_where_every_part_is_large(tmp_path, size):
    shape = synthetic.Shape(6, 1024, 4096, 8, 8, 32000, 1024)
    model = synthetic.write_gguf(tmp_path / "m.gguf", shape, "Q4_0", hollow=True)
    assert_plan_is_tight(run(model, "-b", 1024, "--mem", size, *prompt(1022)))


@pytest.mark.parametrize("kind", KINDS)
def test_the_minimum_runs_and_less_is_refused(models, kind):
    least = plan(models(kind))["minimum_bytes"]
    assert_promise_kept(run(models(kind), *prompt(40), "-n", 3, *budget(least)))
    for less in (1, MIB):
        assert run(models(kind), *prompt(40), *budget(least - less), status=3).peak_bytes < least


def test_the_cache_is_touched_only_as_the_context_grows(large_model):
    result = run(large_model, "-c", 32768, *prompt(4), "-n", 2)
    described = plan(large_model, "-c", 32768)
    assert described["cache_bytes"] >= GIB
    assert result.peak_bytes < described["peak_bytes"] - 0.99 * described["cache_bytes"]


def test_bf16_is_not_widened(tmp_path):
    # With a tied head, no table stays on disk to make up for the scratch of a wide layer.
    shape = synthetic.Shape(2, 1024, 12288, 8, 4, 8000, 576, tied=True)
    folder = synthetic.write_folder(tmp_path, shape)
    size = (folder / "model.safetensors").stat().st_size
    result = run(folder, *prompt(570))
    assert size > 128 * MIB and result.json()["streamed_bytes_per_token"] == 0
    assert result.peak_bytes <= size + plan(folder)["cache_bytes"] + 64 * MIB


def test_a_million_positions_cost_only_what_the_prompt_uses(tmp_path):
    shape = synthetic.Shape(1, 64, 64, 1, 1, 512, 1 << 20)
    model = synthetic.write_gguf(tmp_path / "long.gguf", shape)
    peaks = {}
    for count in (3000, 30000):
        result = run(model, "-n", 2, stdin="a" * count, wrapper=memory.ulimit("-v", GIB))
        assert assert_promise_kept(result)["prompt_tokens"] >= count
        peaks[count] = result.peak_bytes
    cached_bytes_per_token = 2 * shape.width * 2
    assert peaks[30000] - peaks[3000] <= 27000 * (cached_bytes_per_token + 64) + MIB


@pytest.mark.parametrize(
    ("flags", "contexts"), [((), [1 << 20]), (NO_SPILL, range(32768, 65536))], ids=["spill", "none"]
)
def test_a_million_positions_whose_cache_would_not_fit(tmp_path, flags, contexts):
    shape = synthetic.Shape(8, 512, 512, 8, 8, 512, 1 << 20)
    model = synthetic.write_gguf(tmp_path / "long.gguf", shape, "Q8_0")
    result = run(model, *prompt(20), "-n", 2, *flags, wrapper=memory.ulimit("-v", GIB))
    report = assert_promise_kept(result)
    assert report["context"] in contexts and report["streamed_bytes_per_token"] == 0


def write_large_tokenizer(folder, words):
    """Byte-level BPE over pairs and fours of letters, and of a real one's size."""
    letters = [chr(code) for code in range(33, 127)]
    merges = [[a, b] for a in letters for b in letters]
    pairs = ["".join(merge) for merge in merges]
    merges += [[pairs[i % len(pairs)], pairs[i // len(pairs)]] for i in range(words - 9000)]
    tokens = [*letters, "Ġ", *("".join(merge) for merge in merges)]
    level = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
    bpe = {"type": "BPE", "vocab": {token: i for i, token in enumerate(tokens)}, "merges": merges}
    document = {"pre_tokenizer": level, "decoder": level, "model": bpe}
    (folder / "tokenizer.json").write_text(json.dumps(document, indent=4))


@pytest.mark.parametrize("text", ["word after word " * 1000, "x" * 20000], ids=["words", "one"])
def test_a_large_tokenizer_and_a_long_prompt_in_a_small_budget(tmp_path, text):
    synthetic.write_folder(tmp_path, synthetic.Shape(1, 64, 64, 1, 1, 256000, 32768))
    write_large_tokenizer(tmp_path, 256000)
    assert (tmp_path / "tokenizer.json").stat().st_size > 24 * MIB
    least = plan(tmp_path, "-p", text)["minimum_bytes"]
    assert least < 48 * MIB
    report = assert_promise_kept(run(tmp_path, "-p", text, "-n", 2, *budget(least)))
    assert report["prompt_tokens"] > 5000


@pytest.mark.parametrize("share", [0, 1])
def test_speculation_is_in_the_plan(models, share):
    flags = ("-md", models("safetensors"), "-c", 128, *prompt(110))
    assert_plan_is_tight(
        run(models("gguf"), *flags, *budget_between(models("gguf"), share, *flags))
    )


@pytest.mark.parametrize("size", ["24M", "1G"])
def test_the_other_commands_keep_the_promise(model, size):
    flags = (model, "--mem", size, "--json")
    assert_plan_is_tight(snug("bench", *flags, "-np", 4, "-p", 64, "-n", 4, "-r", 1))
    assert_plan_is_tight(snug("perplexity", *flags, "-c", 128, "-p", "a" * 300))


@pytest.mark.parametrize(("size", "cache_type"), [(20 * MIB, "q8_0"), (GIB, "f16")])
@pytest.mark.parametrize("kind", KINDS)
def test_a_loaded_session_allocates_nothing(models, kind, size, cache_type):
    command = [probe("allocations"), models(kind), str(size), cache_type]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode == memory.FILTERS_UNAVAILABLE:
        pytest.skip("this system cannot filter system calls")
    assert done.returncode == 0, done.stderr
    counts = json.loads(done.stdout)
    assert counts["streamed"] == (size < GIB)
    assert counts["loading"] > 0 and counts["running"] == 0
