"""A model whose headers and tokenizer alone exceed the budget is refused inside that budget."""

import numpy as np
import pytest
from support import relu_models, synthetic
from support.memory import MIB, assert_promise_kept, budget, measures_memory, plan, run
from support.program import snug

pytestmark = measures_memory
SHORT_RUN = ("-p", "hello", "-n", 1)


@pytest.fixture(scope="module")
def wordy(tmp_path_factory):
    shape = synthetic.Shape(1, 64, 64, 2, 2, 600_000, 512)
    return synthetic.write_gguf(tmp_path_factory.mktemp("opening") / "wordy.gguf", shape, "Q4_0")


@pytest.mark.parametrize("size", [12, 16, 20, 24])
def test_a_refusal_stays_inside_the_budget(wordy, size):
    result = run(wordy, *SHORT_RUN, *budget(size * MIB), status=3)
    assert result.peak_bytes <= size * MIB
    assert "would work" in result.stderr


@pytest.mark.parametrize("size", range(22, 32, 2))
def test_what_the_model_has_left_bounds_a_draft_and_a_template(wordy, tmp_path, size):
    (tmp_path / "long.jinja").write_text("{{ messages[0].content }}{{ 1 + 2 }}" * 25_000)
    for command, *flags in [
        ("chat", "--chat-template-file", tmp_path / "long.jinja"),
        ("run", "-md", wordy, *SHORT_RUN),
    ]:
        result = snug(command, wordy, *flags, *budget(size * MIB), stdin="", status=3)
        assert result.peak_bytes <= size * MIB


@pytest.mark.parametrize("size", [36, 40, 44])
def test_too_many_ids_are_refused_inside_the_budget(wordy, tmp_path, size):
    (tmp_path / "text").write_text("word " * (size * MIB // 16 // 5))
    result = run(wordy, "-f", tmp_path / "text", *budget(size * MIB), status=3)
    assert result.peak_bytes <= size * MIB


def test_plan_states_a_need_that_is_enough(wordy):
    least = plan(wordy, *SHORT_RUN, *budget(12 * MIB), status=3)["minimum_bytes"]
    assert_promise_kept(run(wordy, *SHORT_RUN, *budget(least)))


def test_sparsify_is_refused_inside_the_budget(tmp_path):
    shape = relu_models.shape_of("llama", layers=1, width=64)
    table = np.ones((300_000, shape.width), np.float16)
    arrays = relu_models.tensors(shape) | {"token_embd.weight": table, "output.weight": table}
    source = relu_models.write(tmp_path / "source", "llama", arrays, shape, vocab_size=len(table))
    flags = ("-o", tmp_path / "out.gguf", "-p", relu_models.text(600), *budget(16 * MIB))
    assert snug("sparsify", source, *flags, status=3).peak_bytes <= 16 * MIB
