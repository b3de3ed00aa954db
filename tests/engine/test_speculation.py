"""Drafts change how many passes a text takes, and never the text or its logits."""

import dataclasses
import random

import pytest
from support import synthetic, tiny_families
from support.memory import (
    LAYER_TOKEN_BYTES,
    MIB,
    assert_promise_kept,
    budget,
    budget_between,
    measures_memory,
    plan,
    run,
    write_cache_heavy,
)
from support.memory import prompt as long_prompt
from support.program import snug

SHAPE = synthetic.Shape(layers=2, width=512, ffn=1024, vocabulary=4096)
# Large enough for the planner to choose a copy by itself.
LARGER = synthetic.Shape(layers=6, width=768, ffn=2048, heads=12, vocabulary=2048)
PROMPT = ("--tokens", "5,6,7,8,5,6,7")
PLAIN = ("--draft", 0)
SAMPLERS = [
    ("--temp", 0),
    ("--temp", 0, "--repeat-penalty", 1.3),
    ("--temp", 0.8),
    ("--temp", 0.3, "--top-k", 3, "--repeat-penalty", 0.9),
    ("--temp", 1.5, "--top-k", 0, "--top-p", 1, "--min-p", 0),
]


def always(guesses):
    """Without this the guesses depend on measured times, and a tiny model gains nothing."""
    return "--draft", guesses, "--draft-min", guesses


@pytest.fixture(scope="module")
def write(tmp_path_factory):
    def write(mix="Q4_K_M", seed=0, shape=SHAPE, **changes):
        path = tmp_path_factory.mktemp("speculation") / "model.gguf"
        return synthetic.write_gguf(path, dataclasses.replace(shape, **changes), mix, seed)

    return write


@pytest.fixture(scope="module")
def larger(write):
    return write("BF16", shape=LARGER)


def generate(model, *flags, n=48):
    return snug("run", model, *PROMPT, "-n", n, "--ignore-eos", "--json", *flags).json()


def streaming(model, *flags):
    """A budget that holds a 4-bit copy and little more."""
    ample = plan(model, "--drafter", "copy", *flags)
    return budget(ample["minimum_bytes"] + 1.2 * ample["draft_bytes"] + MIB)


@pytest.fixture(scope="module")
def swept(write, tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    families = [
        tiny_families.write(folder / f"{family}.gguf", family, layers=8)
        for family in ("gemma3", "gemma4", "qwen35", "gpt-oss")
    ]
    odd = write("F16", width=288, ffn=864, heads=9, kv_heads=3, tied=True)
    return [write("BF16"), write("Q8_0", vocabulary=24), odd, *families]


@pytest.mark.parametrize("seed", range(42))
def test_every_drafter_sampler_and_budget_gives_the_plain_logits(swept, tmp_path, seed):
    rng = random.Random(seed)
    model = swept[seed % len(swept)]
    kind = ("copy", "model", "suffix")[seed % 3]
    kind = "auto" if kind == "copy" and model.stem == "gpt-oss" else kind
    common = [*long_prompt(rng.choice([3, 61, 130]), seed), "-n", 80, "--ignore-eos", "--json"]
    common[1] = ",".join(str(int(token) % 24) for token in common[1].split(","))
    common += [*rng.choice(SAMPLERS), "--seed", seed, "-ctk", rng.choice(["f16", "q8_0"])]
    drafting = ["--drafter", kind, *always(rng.choice([1, 5, 30]))]
    drafting += ["-md", model] if kind == "model" else []
    if seed % 2 and kind == "copy":
        drafting += streaming(model, *common, *drafting)
    elif seed % 2:
        drafting += budget_between(model, 0.1, *common, *drafting)
    plain = snug("run", model, *common, *PLAIN, "--logits", tmp_path / "plain").json()
    drafted = assert_promise_kept(
        snug("run", model, *common, *drafting, "--logits", tmp_path / "drafted")
    )
    assert drafted["tokens"] == plain["tokens"]
    assert (tmp_path / "drafted").read_bytes() == (tmp_path / "plain").read_bytes()
    assert plain["drafted_tokens"] == 0
    assert drafted["drafted_tokens"] > 0
    assert drafted["accepted_tokens"] > 10 or kind not in ("copy", "model")


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_draft_samples_with_the_targets_own_noise(write, sampler):
    model = write()
    drafted = generate(model, *sampler, "--seed", 1, "-md", model, *always(1))
    assert drafted["accepted_tokens"] >= 0.9 * drafted["drafted_tokens"] > 15


@measures_memory
def test_a_pass_that_waits_for_the_disk_checks_a_tree(larger):
    flags = ("--temp", 0, "--repeat-penalty", 2, "--drafter", "copy", *always(24))
    tree = generate(larger, *flags, *streaming(larger, *flags), n=160)
    chain = generate(larger, *flags, n=160)
    assert tree["streamed_bytes_per_token"] > 0 == chain["streamed_bytes_per_token"]
    assert tree["tokens"] == chain["tokens"]
    assert tree["accepted_tokens"] > chain["accepted_tokens"]


def test_drafts_that_keep_missing_stop(write):
    flags = ("--temp", 0, "--repeat-penalty", 5, "--repeat-last-n", -1)
    result = generate(write(), *flags, "-md", write(seed=1), n=256)
    assert result["accepted_tokens"] <= 2
    assert result["drafted_tokens"] < 256 / 4


def test_a_repeating_text_is_guessed_by_default(tmp_path):
    # With so few words, phrases are bound to come back.
    model = synthetic.write_folder(tmp_path, dataclasses.replace(SHAPE, vocabulary=9))
    drafted, plain = (generate(model, "--temp", 0, *flags, n=200) for flags in ((), PLAIN))
    assert (drafted["drafter"], plain["drafter"]) == ("suffix", "none")
    assert drafted["accepted_tokens"] > 20
    assert drafted["tokens"] == plain["tokens"]


def test_drafts_stop_at_the_end_of_the_context(write):
    model = write()
    drafted = generate(model, "--temp", 0, "-c", 40, "-md", model, *always(64), n=100)
    assert drafted["tokens"] == generate(model, "--temp", 0, "-c", 40, *PLAIN, n=100)["tokens"]
    assert len(drafted["tokens"]) == 40 - 7


@pytest.mark.parametrize("vocabulary", [SHAPE.vocabulary - 400, SHAPE.vocabulary + 400])
def test_a_draft_model_may_pad_its_vocabulary_differently(write, vocabulary):
    model, flags = write(), ("--temp", 2, "--top-k", 0, "--min-p", 0, "--seed", 3)
    drafted = generate(model, *flags, "-md", write(vocabulary=vocabulary), *always(4), n=100)
    assert drafted["tokens"] == generate(model, *flags, *PLAIN, n=100)["tokens"]
    assert drafted["drafted_tokens"] > 0


def test_a_draft_model_is_held_at_8_bits(write):
    model = write("BF16")
    held = plan(model, "-md", model)["draft_bytes"]
    assert 0.5 < held / plan(model, *PLAIN)["weight_bytes"] < 0.6


@measures_memory
def test_the_planner_chooses_by_the_budget(larger, write):
    ample, plain = plan(larger), plan(larger, *PLAIN)
    assert ample["drafter"] == "copy"
    assert 0.27 < ample["draft_bytes"] / plain["weight_bytes"] < 0.3
    assert plan(larger, *streaming(larger))["drafter"] == "copy"
    assert plan(larger, "-n", 4)["drafter"] == "suffix", "so short an answer never repays a copy"
    least = plan(larger, *budget(plain["minimum_bytes"] + MIB))
    assert least["draft_bytes"] == 0
    suggested = least["draft_note"].split("--mem ")[1].split(",")[0]
    assert plan(larger, "--mem", suggested)["drafter"] == "copy"
    quantised = plan(write(shape=LARGER))
    assert quantised["drafter"] == "suffix"
    assert "-md" in quantised["draft_note"]
    assert "4-bit copy of the model" in snug("plan", larger).stdout


@measures_memory
@pytest.mark.parametrize("share", [0, 0.3, 1, 1.1])
def test_default_speculation_changes_no_limit_of_a_plan(larger, share):
    flags = budget_between(larger, share)
    default, plain = plan(larger, *flags), plan(larger, *flags, *PLAIN)
    for key in ("fits", "context", "minimum_bytes", "resident_bytes", "largest_context"):
        assert default[key] == plain[key]
    assert (default["streamed_bytes_per_token"] == 0) == (plain["streamed_bytes_per_token"] == 0)


@measures_memory
@pytest.mark.parametrize("spare", [0, 2, 6, 10, 16])
def test_a_hybrids_snapshot_pushes_no_weights_out(write, spare):
    model = write("Q8_0", shape=synthetic.Shape(8, 256, 512, 4, 2, 16, head=128, delta_heads=16))
    flags = budget(plan(model)["resident_bytes"] + spare * MIB)
    result = generate(model, "--temp", 0, *flags, n=60)
    assert result["disk_read_bytes"] == result["spill_written_bytes"] == 0


@measures_memory
def test_a_batch_without_room_for_guesses_gets_no_copy(larger):
    assert plan(larger, *streaming(larger), "-b", 1)["draft_bytes"] == 0


def test_a_cluster_speculates_only_where_that_costs_it_nothing(write):
    model = write(shape=synthetic.Shape(8, 256, 512, 4, 2, 4096, 8192, head=128, delta_heads=16))
    least = plan(model, "--ranks", "1G,1G", *PLAIN)["minimum_bytes"]
    assert plan(model, "--ranks", "1G,1G")["drafter"] == "suffix"
    for size, flags in ((least + MIB // 2, ()), (least + 8 * MIB, ("--spill", "none"))):
        default, plain = (
            plan(model, "--ranks", f"{size}B,{size}B", *flags, *more) for more in ((), PLAIN)
        )
        assert default["fits"] and default["context"] == plain["context"]


@measures_memory
def test_a_copy_saves_reads_and_is_made_after_the_first_token(larger):
    flags = ("--temp", 0, "--drafter", "copy", *always(16))
    tight = streaming(larger, *flags)
    drafted, plain = generate(larger, *flags, *tight), generate(larger, "--temp", 0, *PLAIN, *tight)
    assert drafted["disk_read_bytes"] < plain["disk_read_bytes"] / 2
    first = generate(larger, *flags, *tight, n=1)
    assert first["measured_peak_bytes"] < drafted["measured_peak_bytes"] - first["draft_bytes"] / 2


@measures_memory
def test_a_copy_gives_way_to_a_growing_cache(larger, tmp_path):
    flags = (*PROMPT, "-n", 400, "--repeat-penalty", 2)
    drafting = ("--drafter", "copy", *always(6))
    roomy = plan(larger, *flags, *drafting)
    tight = budget(roomy["peak_bytes"] - roomy["cache_bytes"] + MIB // 2)
    run(larger, *flags, *PLAIN, "--logits", tmp_path / "plain")
    drafted = run(larger, *flags, *drafting, *tight, "--logits", tmp_path / "drafted")
    assert assert_promise_kept(drafted)["accepted_tokens"] > 50
    assert (tmp_path / "drafted").read_bytes() == (tmp_path / "plain").read_bytes()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--drafter", "copy"), "8 bits or more"),
        (("--drafter", "model"), "-md"),
        (("--draft", 2, "--draft-min", 3), "at least 3"),
    ],
)
def test_a_drafter_that_cannot_work_is_refused(write, flags, cause):
    assert cause in snug("plan", write(), *flags, status=2).stderr


def test_bench_times_plain_passes_unless_asked(write):
    model, flags = write("BF16"), ("-p", 0, "-n", 24, "-r", 2, "--json")
    assert snug("bench", model, *flags).json()["drafter"] == "none"
    (test,) = snug("bench", model, *flags, "--drafter", "copy", *always(2)).json()["tests"]
    assert test["name"] == "tg24 drafted"
    assert test["accepted_tokens"] > 0


@measures_memory
def test_the_caches_of_a_model_and_its_draft_both_spill(tmp_path):
    layers, tokens = 12, 880
    model = write_cache_heavy(tmp_path / "model.gguf", layers)
    flags = (*long_prompt(tokens), "-n", 40)
    drafting = ("-md", model, *always(8))
    least = budget_between(model, 0, *flags, *drafting)
    run(model, *flags, *PLAIN, "--logits", tmp_path / "plain")
    drafted = run(model, *flags, *drafting, *least, "--logits", tmp_path / "drafted")
    report = assert_promise_kept(drafted)
    assert report["budget_bytes"] < layers * tokens * LAYER_TOKEN_BYTES, "neither cache fits"
    assert (tmp_path / "drafted").read_bytes() == (tmp_path / "plain").read_bytes()
    assert report["accepted_tokens"] == report["drafted_tokens"] > 20
