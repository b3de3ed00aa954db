"""A drafting head saves passes, stays within the plan, and never changes a logit."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
from support import heads, synthetic, tiny_families
from support.jobs import Session
from support.memory import (
    assert_promise_kept,
    budget,
    budget_between,
    measures_memory,
    plan,
    prompt,
    run,
    token_ids,
)
from support.program import logits, snug

CASES = ["qwen3.5", "qwen3.5-ends-recurrent", "qwen3.5-moe", "gemma4", "gemma4-e2b"]
HEAD = ("--drafter", "head", "--draft", 4, "--draft-min", 4)
PLAIN = ("--draft", 0)
LARGE = synthetic.Shape(16, 512, 2048, 4, 2, 40960, 2048, head=128, delta_heads=4, mtp=True)


@pytest.fixture(scope="module", params=CASES)
def model(request, tmp_path_factory):
    return heads.write_guessable(tmp_path_factory.mktemp("head") / "model", request.param)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return synthetic.write_gguf(tmp_path_factory.mktemp("large") / "model.gguf", LARGE, "Q4_0")


def generate(model, *flags, n=60):
    """The temperature keeps the text from repeating, so matches in it guess nothing."""
    sampling = ("--temp", 1, "--top-k", 0, "--top-p", 1, "--min-p", 0, "--seed", 1, "--ignore-eos")
    return snug("run", model, *prompt(50), "-n", n, *sampling, "--json", *flags)


def test_logits_are_those_of_plain_decoding(model):
    plain, _ = logits(model, token_ids(100), *PLAIN, n=100)
    for flags in [HEAD, (*HEAD, "-b", 7), ("--drafter", "head", "--draft-min", 24)]:
        assert np.array_equal(plain, logits(model, token_ids(100), *flags, n=100)[0])


def test_most_guesses_of_a_good_head_are_accepted(model):
    drafted = generate(model, *HEAD).json()
    assert drafted["tokens"] == generate(model, *PLAIN).json()["tokens"]
    assert 20 < drafted["accepted_tokens"] < drafted["drafted_tokens"]
    assert generate(model, "--drafter", "suffix").json()["accepted_tokens"] < 3


def test_drafts_stop_at_the_end_of_the_context(model):
    drafted = generate(model, *HEAD, "-c", 64).json()
    assert drafted["tokens"] == generate(model, *PLAIN, "-c", 64).json()["tokens"]


def test_a_head_drafts_from_a_stored_prompt(model, tmp_path):
    flags = (*HEAD, *prompt(200), "--prompt-cache", tmp_path)
    first, second = (generate(model, *flags).json() for _ in range(2))
    assert second["cached_tokens"] >= 128
    assert second["tokens"] == first["tokens"]
    assert second["accepted_tokens"] > 20


def test_jobs_draft_together_and_from_shared_prefixes(model):
    stem = token_ids(150)
    prompts = [stem, stem[:128] + token_ids(9, 1), token_ids(61, 2), stem + token_ids(3, 3)]
    with Session(model, drafter="none") as session:
        alone = [session.generate(each, 40, 1)["digest"] for each in prompts]
    with Session(model, sequences=4, draft=12, drafter="head") as session:
        session.generate(stem, 1)
        for name, each in enumerate(prompts):
            assert session.start(name, each, 40, 1)
        session.finish()
        results = [session.end(name) for name in range(len(prompts))]
    assert [result["digest"] for result in results] == alone
    assert results[3]["reused"] > 0
    assert all(result["accepted"] > 4 for result in results)


def test_a_head_is_chosen_by_itself_and_shares_the_models_matrices(large):
    plain, drafting = plan(large, *PLAIN), plan(large)
    assert (plain["drafter"], drafting["drafter"]) == ("none", "head")
    tensors = snug("inspect", large, "--json", "--tensors").json()["tensors"]
    own = sum(each["bytes"] for each in tensors if each["name"].startswith("blk.16."))
    assert own <= drafting["weight_bytes"] - plain["weight_bytes"] < own * 1.05
    assert drafting["draft_bytes"] == pytest.approx(own, rel=0.05)
    assert "the drafting head in" in snug("plan", large).stdout


@measures_memory
@pytest.mark.parametrize("share", [0.6, 1.3])
def test_the_peak_stays_within_the_plan(large, share):
    flags = (*prompt(100), "-n", 24, "-c", 256)
    limit = budget_between(large, share, *flags, *PLAIN)
    drafted = assert_promise_kept(run(large, *flags, *limit, *HEAD))
    assert drafted["drafted_tokens"] > 60
    assert drafted["tokens"] == run(large, *flags, *PLAIN).json()["tokens"]


@measures_memory
def test_a_head_reads_its_experts_on_demand(tmp_path):
    model = tiny_families.write(tmp_path / "model.gguf", "qwen35moe", experts=32, mtp=True)
    flags = (*prompt(30), "-n", 24, "-c", 128)
    drafted = assert_promise_kept(run(model, *flags, *budget_between(model, 0.4, *flags), *HEAD))
    assert drafted["expert_misses"] > 0 and drafted["drafted_tokens"] > 60
    assert drafted["tokens"] == run(model, *flags, *PLAIN).json()["tokens"]


def test_ranks_go_without_the_head(large):
    planned = plan(large, "--ranks", "1G,1G")
    assert planned["drafter"] == "suffix"
    assert "only in one process on the CPU" in planned["draft_note"]


@measures_memory
def test_a_small_budget_goes_without_the_head(large):
    flags = (*prompt(20), "-n", 20, "-c", 128)
    limit = budget(plan(large, *flags, "--drafter", "suffix")["minimum_bytes"] + (2 << 20))
    assert plan(large, *flags, *limit)["drafter"] != "head"
    assert_promise_kept(run(large, *flags, *limit))
    assert "no room for the MTP head" in run(large, *flags, *limit, *HEAD, status=3).stderr


@measures_memory
def test_a_head_drafts_while_the_kv_cache_spills(tmp_path):
    shape = dataclasses.replace(LARGE, layers=8, width=64, ffn=64, kv_heads=16, heads=16)
    shape = dataclasses.replace(shape, vocabulary=288, delta_heads=1, context=4096)
    model = synthetic.write_gguf(tmp_path / "model.gguf", shape, "Q8_0")
    flags = (*prompt(2500), "-n", 12, "-c", 2600, "-b", 64)
    limit = budget(plan(model, *flags, *HEAD)["resident_bytes"] - (28 << 20))
    drafted = assert_promise_kept(run(model, *flags, *limit, *HEAD))
    assert drafted["spill_read_bytes"] > 0
    assert drafted["drafted_tokens"] > 20
    assert drafted["tokens"] == run(model, *flags, *PLAIN).json()["tokens"]


def test_a_head_that_md_names(tmp_path):
    model = heads.write_guessable(tmp_path / "model", "gemma4")
    head = shutil.move(tmp_path / "model-assistant", tmp_path / "elsewhere")
    assert plan(model)["drafter"] != "head"
    assert plan(model, "-md", head)["drafter"] == "head"
    drafted = generate(model, "-md", head, "--draft-min", 4).json()
    assert drafted["accepted_tokens"] > 30
    assert drafted["tokens"] == generate(model, *PLAIN).json()["tokens"]
    assert "is no model, but the assistant of one" in snug("run", head, "-p", "a", status=4).stderr
    assert "has no drafting head" in snug("plan", model, *HEAD, status=2).stderr


def cut_off(path, weights):
    heads.write_mtp_gguf(path, "qwen3.5", weights)
    path.write_bytes(path.read_bytes()[:-5000])


def incomplete(path, weights):
    del weights["mtp.fc.weight"]
    heads.write_mtp_gguf(path, "qwen3.5", weights)


def too_narrow(path, weights):
    heads.write_mtp_gguf(path, "qwen3.5", weights | {"mtp.norm.weight": np.ones(64, np.float32)})


def of_another_family(path, _):
    heads.write_assistant_gguf(path, "gemma4")


@pytest.mark.parametrize(
    ("write", "words"),
    [
        (cut_off, "cut off"),
        (incomplete, "blk.4.nextn.eh_proj.weight is missing"),
        (too_narrow, "has shape [64]"),
        (of_another_family, "another family"),
    ],
)
def test_a_bad_head_is_an_error_only_if_it_was_named(write, words, tmp_path):
    model = heads.write_model(tmp_path, "qwen3.5")
    plain = generate(model, n=8).json()["tokens"]
    write(tmp_path / "mtp-model.gguf", heads.mtp_weights("qwen3.5"))
    found = generate(model, n=8)
    assert found.json()["tokens"] == plain
    assert "runs without its drafting head" in found.stderr and words in found.stderr
    assert words in snug("plan", model, "-md", tmp_path / "mtp-model.gguf", status=4).stderr


@pytest.mark.parametrize(
    ("outer", "inner", "words"),
    [
        ({"backbone_hidden_size": 64}, {}, "is for a hidden size of 64"),
        ({}, {"vocab_size": 300}, "and 300 tokens"),
        ({}, {"global_head_dim": 64}, "does not fit this model's KV cache"),
        ({}, {"num_attention_heads": 3, "num_key_value_heads": 1}, "does not fit"),
        ({}, {"num_hidden_layers": 0}, "num_hidden_layers"),
    ],
)
def test_an_assistant_of_another_model_is_refused(outer, inner, words, tmp_path):
    model = heads.write_model(tmp_path / "model", "gemma4")
    head = heads.write_assistant(tmp_path / "head", "gemma4")
    config = heads.assistant_config("gemma4") | outer
    config["text_config"] |= inner
    (head / "config.json").write_text(json.dumps(config))
    assert words in snug("plan", model, "-md", head, status=4).stderr


@pytest.mark.parametrize("value", [np.nan, 1e30])
def test_a_head_with_wild_weights_only_guesses_badly(value, tmp_path):
    weights = heads.mtp_weights("qwen3.5")
    weights["mtp.layers.0.self_attn.v_proj.weight"][0] = value
    model = heads.write_model(tmp_path, "qwen3.5", weights)
    assert generate(model, *HEAD).json()["tokens"] == generate(model, *PLAIN).json()["tokens"]
