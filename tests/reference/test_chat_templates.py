"""Prompts against transformers' apply_chat_template: the text byte for byte, and the ids."""

import os
import re
from pathlib import Path

import pytest
from support import conversations as c
from support import vocabularies as v
from tokenizers import AddedToken
from transformers import PreTrainedTokenizerFast

MARKER = re.compile(r"<[|\uff5c/]?[a-zA-Z_\u2581\"]+[|\uff5c]?>|\[/?[A-Z_]+\]")


def expected(reference, request, **options):
    is_open = request.get("continue_final_message", False)
    return reference.apply_chat_template(
        request["messages"],
        tools=request.get("tools"),
        add_generation_prompt=request.get("add_generation_prompt", not is_open),
        continue_final_message=is_open,
        **request.get("chat_template_kwargs", {}),
        **options,
    )


def shows_results(text, request):
    results = [m["content"] for m in request["messages"] if m["role"] == "tool"]
    return all(re.sub(r".*\s|\W+$", "", result) in text for result in results)


def disagreements(folder, reference):
    for request in c.requests():
        ours = c.prompt(folder, c.as_openai(request))
        try:
            text = expected(reference, request, tokenize=False)
        except Exception:
            text = None
        if text is None or not shows_results(text, request):
            # The conversation is adapted.
            if "error" in ours or not shows_results(ours["text"], request):
                yield request, "not adapted", ours
        elif ours.get("text") != text:
            yield request, text, ours
        elif ours["tokens"] != expected(reference, request, return_dict=False):
            yield request, "other ids", ours


def write_model(folder, template, style):
    """Chat markers are added tokens: special or not, and found before or after normalising."""
    tokenizer = v.style(style)
    for number, marker in enumerate(sorted(set(MARKER.findall(template)) - {"<city>", "<b>"})):
        special = "think" not in marker and number % 2 == 0
        tokenizer.add_tokens([AddedToken(marker, special=special, normalized=number % 3 == 0)])
    tokens = {"bos_token": "<s>", "eos_token": "</s>"}
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template=template, **tokens
    ).save_pretrained(folder)
    return PreTrainedTokenizerFast.from_pretrained(folder)


def test_every_shared_template(shared_data, tmp_path):
    """SNUG_TEMPLATES names a folder of templates to try instead."""
    paths = sorted(
        Path(os.environ.get("SNUG_TEMPLATES", shared_data / "templates")).glob("*.jinja")
    )
    assert paths
    wrong = {}
    for number, path in enumerate(paths):
        style = ["qwen2", "llama-bpe", "llama2-metaspace", "llama2-legacy"][number % 4]
        reference = write_model(tmp_path / path.stem, path.read_text(), style)
        if found := next(disagreements(tmp_path / path.stem, reference), None):
            wrong[path.name] = found
    assert wrong == {}


@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"]
)
def test_a_real_model_s_own_template(name):
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

    try:
        folder = snapshot_download(name, allow_patterns=["*.json"], ignore_patterns=["*/*"])
    except (HfHubHTTPError, LocalEntryNotFoundError) as refusal:
        pytest.skip(f"{name} cannot be downloaded: {refusal}")
    assert (
        next(disagreements(folder, PreTrainedTokenizerFast.from_pretrained(folder)), None) is None
    )
