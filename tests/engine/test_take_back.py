"""A hybrid's recurrent state goes back to the last accepted guess by replay."""

import subprocess

import pytest
from support import synthetic
from support.memory import assert_promise_kept, budget_between, plan, prompt, run
from support.program import HANG_SECONDS, probe, snug

SHAPE = synthetic.Shape(layers=5, head=128, delta_heads=3)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return synthetic.write_gguf(tmp_path_factory.mktemp("hybrid") / "a.gguf", SHAPE, "F16")


def count_losses(model, event):
    command = [probe("take_back"), model, event]
    result = subprocess.run(command, capture_output=True, text=True, timeout=HANG_SECONDS)
    assert result.returncode == 0, result.stderr
    return int(result.stdout)


@pytest.mark.parametrize("event", ["none", "shared", "spilled", "shed"])
def test_sequences_end_at_their_last_accepted_token(hybrid, event):
    assert count_losses(hybrid, event) == 0


def test_a_sequence_with_no_state_in_memory_goes_back_to_its_snapshot(hybrid):
    assert count_losses(hybrid, "evicted") > 0


@pytest.mark.parametrize("share", [0, 1])
def test_partly_accepted_drafts_change_no_logit(hybrid, tmp_path, share):
    draft = tmp_path / "draft.gguf"
    snug("convert", hybrid, draft, "--type", "Q4_0")
    flags = (*prompt(70), "-n", 100, "-c", 256)
    drafting = (*flags, "-md", draft, "--draft", 6, "--draft-min", 3)
    run(hybrid, *flags, "--draft", 0, "--logits", tmp_path / "plain")
    memory = budget_between(hybrid, share, *drafting)
    report = assert_promise_kept(run(hybrid, *drafting, *memory, "--logits", tmp_path / "drafted"))
    assert 0 < report["accepted_tokens"] < report["drafted_tokens"]
    assert (tmp_path / "plain").read_bytes() == (tmp_path / "drafted").read_bytes()


def test_the_kept_inputs_are_planned_for_each_guess(hybrid):
    def scratch(guesses):
        return plan(hybrid, "-c", 256, "-b", 64, "--draft", guesses)["scratch_bytes"]

    row_bytes = 4 * 4 * 3 * SHAPE.delta_heads * synthetic.DELTA_HEAD_SIZE
    assert 8 * row_bytes < scratch(8) - scratch(0) < 16 * row_bytes
