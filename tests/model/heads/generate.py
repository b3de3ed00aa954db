"""Writes golden.json: what transformers makes of the drafting heads of support/heads.py.

Run it from tests/, with PyTorch and transformers: python -m model.heads.generate

transformers loads the same folders that Snug does, so the tensors' names are checked too.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from support import heads, tiny_golden
from support.heads import GUESSES, PROMPT_LENGTH, TOKENS
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

LENGTHS = range(PROMPT_LENGTH, len(TOKENS), GUESSES)


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").eval()


def mtp_logits(case, folder):
    """Each step runs the head's layer over the whole text, so no cache is involved."""
    model = load(heads.write_model(folder, case, heads.mtp_weights(case)))
    model.config.num_mtp_layers, model.config.mtp_layer_types = 1, ["full_attention"]
    # MtpModel copies the class of its norms from the last layer, which must not be recurrent.
    layers = model.model.layers
    model.model.layers = torch.nn.ModuleList(each for each in layers if hasattr(each, "self_attn"))
    head = MtpModel.from_pretrained(model).eval()
    model.model.layers = layers
    tokens = torch.tensor([TOKENS])
    for length in LENGTHS:
        hidden = model.model(tokens[:, :length], use_cache=False).last_hidden_state
        for end in range(length + 1, length + 1 + GUESSES):
            positions = torch.arange(1, end)[None]
            guessed = head.forward_layer(
                0, hidden, positions.expand(4, 1, -1), None, input_ids=tokens[:, 1:end]
            )[:, -1:]
            hidden = torch.cat([hidden, guessed], 1)
            yield head.shared_head(guessed)[0, 0].numpy()


def assistant_logits(case, folder, assistant_folder=None):
    model = load(heads.write_model(folder / "model", case))
    assistant = load(assistant_folder or heads.write_assistant(folder / "assistant", case))
    tokens = torch.tensor([TOKENS])
    for length in LENGTHS:
        result = model.model(tokens[:, :length], use_cache=False, return_shared_kv_states=True)
        hidden, shared = result.last_hidden_state[:, -1:], dict(result.shared_kv_states)
        # transformers shows the assistant whatever its cache still holds, up to a token more than
        # the window. Snug shows it what the model would see, as llama.cpp does.
        seen = model.config.sliding_window - 1
        shared["sliding_attention"] = [part[:, :, -seen:] for part in shared["sliding_attention"]]
        for position in range(length, length + GUESSES):
            embedding = model.get_input_embeddings()(tokens[:, position : position + 1])
            step = assistant(
                inputs_embeds=torch.cat([embedding, hidden], -1),
                position_ids=torch.tensor([[length]]),
                shared_kv_states=shared,
            )
            hidden = step.last_hidden_state
            yield step.logits[0, 0].numpy()


@torch.no_grad()
def generate(case):
    with tempfile.TemporaryDirectory() as folder:
        rows = mtp_logits if case in heads.MTP_CASES else assistant_logits
        return np.array(list(rows(case, Path(folder))))


if __name__ == "__main__":
    lines = []
    for case in (*heads.MTP_CASES, *heads.ASSISTANT_CASES):
        rows = np.float64(tiny_golden.sample(generate(case))).round(4).tolist()
        lines.append(f"{json.dumps(case)}: {json.dumps(rows)}")
    heads.GOLDEN_FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
