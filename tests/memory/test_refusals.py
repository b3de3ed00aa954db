"""What a refusal says, and that its advice runs."""

import re

import gguf
import pytest
from support import synthetic
from support.memory import (
    GIB,
    MIB,
    NO_SPILL,
    assert_promise_kept,
    budget,
    faulty_disk,
    measures_memory,
    plan,
    prompt,
    run,
    ulimit,
)


def refuse_and_follow(model, *flags, **options):
    """Runs each suggestion of a refusal. Returns the message, and each suggestion's flag names."""
    message = run(model, *flags, status=3, **options).json()["error"]["message"]
    if "Without --mem" in message:
        flags = flags[: flags.index("--mem")]
    followed = []
    for suggestion in filter(None, message.partition("This would work: ")[2].split("; or ")):
        words = re.sub(r" \(.*\)", "", suggestion).split()
        report = assert_promise_kept(run(model, *flags, *words, **options))
        assert "keeps them all" not in suggestion or report["streamed_bytes_per_token"] == 0
        followed.append(" ".join(words[::2]))
    return message, followed


@measures_memory
@pytest.mark.parametrize(
    ("flags", "short", "expected"),
    [
        ((), MIB // 8, "-c"),
        ((), MIB, "-ctk -ctv"),
        (("-c", 8192, *NO_SPILL), 20 * MIB, "-ctk -ctv"),
        (("-c", 8192, *NO_SPILL), 45 * MIB, "-ctk -ctv"),
        (("-c", 512, "-b", 512), 4 * MIB, "-b"),
        (("-t", 32), 3 * MIB, "-t"),
    ],
)
def test_every_suggestion_runs(model, flags, short, expected):
    flags = (*flags, *prompt(6), "-n", 2)
    least = plan(model, *flags)["minimum_bytes"]
    message, followed = refuse_and_follow(model, *flags, *budget(least - short))
    assert f"needs at least {least / MIB:.1f} MiB" in message
    assert f"budget is {(least - short) / MIB:.1f} MiB" in message
    assert followed[:2] == ["--mem", "--mem"] and expected in followed


@measures_memory
@pytest.mark.parametrize("flags", [(), ("--mem", "20M"), ("--mem", "1M"), ("--mem", "8G")], ids=str)
def test_no_suggestion_needs_more_than_the_machine_has(large_model, flags):
    flags = (*prompt(3), "-n", 1, "-c", 8192, *NO_SPILL, *flags)
    message, followed = refuse_and_follow(large_model, *flags, wrapper=ulimit("-v", 128 * MIB))
    assert "ulimit -v" in message and followed


@measures_memory
def test_a_limit_that_no_flag_fits_is_named(model):
    message, followed = refuse_and_follow(model, *prompt(3), wrapper=ulimit("-v", 19 * MIB))
    assert "ulimit -v" in message and not followed


@measures_memory
def test_a_refusal_reads_no_weight(model):
    no_weights = faulty_disk("reads-from", gguf.GGUFReader(model).data_offset)
    least = plan(model)["minimum_bytes"]
    run(model, *prompt(3), *budget(least - MIB), wrapper=no_weights, status=3)
    run(model, *prompt(3), *budget(least), wrapper=no_weights, status=1)


def test_a_prompt_longer_than_the_context_is_refused_with_both_counts(model):
    message, followed = refuse_and_follow(model, *prompt(41), "-c", 40, "-n", 2)
    assert "41 tokens" in message and "holds 40" in message and followed == ["-c"]


@measures_memory
def test_a_long_prompt_may_need_memory_as_well_as_context(model):
    flags = ("-c", 64, *prompt(400), "-n", 2)
    least = budget(plan(model, "-c", 64)["minimum_bytes"])
    assert refuse_and_follow(model, *flags, *least)[1] == ["-c --mem"]


def test_a_prompt_past_the_trained_context(tmp_path, models):
    rotary = synthetic.write_gguf(tmp_path / "m.gguf")
    message, followed = refuse_and_follow(rotary, *prompt(600), "-n", 2)
    assert "600 tokens" in message and "holds 512" in message and followed == ["-c"]
    message, followed = refuse_and_follow(models("gpt2"), *prompt(1025))
    assert "1025 tokens" in message and "holds 1024" in message and not followed


@pytest.mark.parametrize(("given", "new"), [(30, 10), (39, 1), (40, 1)])
def test_generation_stops_at_a_full_context_and_says_so(model, given, new):
    report = run(model, *prompt(given), "-c", 40, "-n", 100).json()
    assert len(report["tokens"]) == new and report["finish_detail"] == "context_full"


def test_absurd_sizes_are_refused_without_overflow(large_model):
    flags = ("-c", 1 << 26, "-b", 65536, "-np", 256)
    assert plan(large_model, *flags, *NO_SPILL, status=3)["minimum_bytes"] > (1 << 19) * GIB
    # The sequences' token ids alone take this much.
    assert plan(large_model, *flags, "--mem", "64G", status=3)["minimum_bytes"] > 64 * GIB
