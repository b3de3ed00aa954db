"""A rank's share of the layers goes to its device like any model."""

from support.cluster import needs_mpi, ranks
from support.devices import ON_GGML, PROMPT, distances, needs_module
from support.memory import plan
from support.program import logits

pytestmark = [needs_mpi, needs_module]
FLAGS = ("-t", 1, "-c", 256)


def test_a_rank_without_the_output_matrix_puts_its_last_ffn_on_the_device(model):
    last, first = plan(model, *FLAGS, *ON_GGML, wrapper=ranks(2))["ranks"]
    assert first["device_layers"] == last["device_layers"] == 3
    # Both hosts keep only the norms.
    assert first["weight_bytes"] == last["weight_bytes"]


def test_ranks_on_devices_give_the_logits_of_the_cpu(model):
    ours, _ = logits(model, PROMPT, *FLAGS, *ON_GGML, wrapper=ranks(2))
    truth, _ = logits(model, PROMPT, *FLAGS, "--device", "none")
    assert 0 < distances(ours, truth).max() < 0.01
