"""The drafting heads against transformers itself, over the whole vocabulary."""

import numpy as np
import pytest
import torch
from model.heads.generate import assistant_logits, generate
from support import heads, packing, tiny_golden

torch.set_num_threads(1)


@pytest.mark.parametrize("case", [*heads.MTP_CASES, *heads.ASSISTANT_CASES])
def test_a_head_and_its_golden_logits_match_transformers(case, tmp_path):
    truth = generate(case)
    stored = heads.golden_logits()[case]
    assert tiny_golden.distances(stored, tiny_golden.sample(truth)).max() < 0.0005
    is_mtp = case in heads.MTP_CASES
    model = heads.write_model(tmp_path / "model", case, heads.mtp_weights(case) if is_mtp else {})
    head = "-" if is_mtp else heads.write_assistant(tmp_path / "assistant", case)
    assert tiny_golden.distances(heads.head_logits(model, head), truth).max() < 0.003


def test_centroids_only_leave_logits_out(tmp_path):
    """transformers gives the tokens that the centroids do not pick a logit below all others."""
    config = heads.assistant_config("gemma4")
    config |= {
        "use_ordered_embeddings": True,
        "num_centroids": 16,
        "centroid_intermediate_top_k": 4,
    }
    weights = heads.assistant_weights(config)
    weights |= heads.seeded({"masked_embedding.centroids.weight": (16, heads.ASSISTANT_WIDTH)})
    weights["masked_embedding.token_ordering"] = np.random.default_rng(0).permutation(320)
    assistant = packing.write_folder(tmp_path / "assistant", config, weights)
    with torch.no_grad():
        truth = np.array(list(assistant_logits("gemma4", tmp_path, assistant)))
    picked = truth > truth.min(axis=1, keepdims=True)
    assert (picked.sum(axis=1) == 80).all()
    ours = heads.head_logits(tmp_path / "model", assistant)
    assert tiny_golden.distances(ours * picked, truth * picked).max() < 0.003
