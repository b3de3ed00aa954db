"""Seeds for tokenizer files, with only a few tokens so that most changes hit the structure."""

import json

from fuzz.bundles import bundle
from support import vocabularies as v
from tokenizer.test_json import NORMALIZERS, PRE_TOKENIZERS
from tokenizers import Tokenizer, models

TOKENS = [*v.SPECIALS, "a", "b", "ab", "abab", v.MARK, v.MARK + "a", "\u0120", "<0x0A>", "e"]
VOCABULARY = {token: i for i, token in enumerate(TOKENS)}
MERGES = ["a b", "ab ab", v.MARK + " a"]
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.content }}</s>{% endfor %}"
ADDED = {"content": "<x>", "special": True, "lstrip": True, "normalized": True, "single_word": True}
SETTINGS = {
    "tokenizer_config.json": {
        "added_tokens_decoder": {"12": ADDED},
        "add_bos_token": True,
        "bos_token": "<s>",
        "eos_token": {"content": "</s>"},
        "chat_template": [{"name": name, "template": TEMPLATE} for name in ("default", "tool_use")],
    },
    "special_tokens_map.json": {"pad_token": "<unk>", "additional_special_tokens": ["ab"]},
    "added_tokens.json": {"<y>": 13},
    "generation_config.json": {"eos_token_id": [2, 4], "user_token_id": 3, "assistant_token_id": 4},
}


def shrunk(tokenizer):
    described = json.loads(tokenizer.to_str())
    described["model"] |= {"vocab": VOCABULARY, "merges": [pair.split() for pair in MERGES]}
    return described


def tokenizer_json(_):
    for name in v.STYLES:
        yield bundle({"tokenizer.json": shrunk(v.style(name)), "chat_template.jinja": TEMPLATE})
    for step, steps in ("pre_tokenizer", PRE_TOKENIZERS), ("normalizer", NORMALIZERS):
        for chosen in steps.values():
            tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
            setattr(tokenizer, step, chosen)
            yield bundle({"tokenizer.json": shrunk(tokenizer)})
    yield bundle(SETTINGS | {"tokenizer.json": shrunk(v.style("llama2-legacy"))})
    old = {"vocab.json": VOCABULARY, "merges.txt": "\r\n".join(["#version: 0.2", *MERGES])}
    yield bundle(old | SETTINGS)
    yield bundle(old | {"chat_template.json": {"chat_template": TEMPLATE}})


def sentencepiece(folder):
    rules = folder / "rules.tsv"
    rules.write_text("FB01\t66 69\n65 301\tE9\nA\t20\nD\t\n")
    small = {"vocab_size": 120, "character_coverage": 0.98, "byte_fallback": False}
    for options in [
        {},
        {"vocab_size": 400, "byte_fallback": True},
        {"user_defined_symbols": ["ab", "\n\n"], "add_dummy_prefix": False},
        {"normalization_rule_tsv": str(rules), "remove_extra_whitespaces": True},
    ]:
        model = v.train_sentencepiece(**(small | options))
        yield bundle({"tokenizer.model": model})
        yield bundle({"tokenizer.model": model} | SETTINGS)


OWN_RULES = {
    "for_model": "gpt2",
    "for_pre": "qwen2",
    "byte_level": True,
    "step.1.kind": "normal_form",
    "step.1.form": "NFC",
    "step.2.kind": "sentencepiece",
    "step.3.kind": "added_tokens",
    "step.4.kind": "split",
    "step.4.regex": r"\s+",
    "step.5.kind": "replace",
    "step.5.class": "digit",
    "step.5.text": "a",
    "added_tokens": [1 << 8 | 1, 5 << 8 | 18],
    "extra_tokens": ["<image>"],
    "named_tokens": ["eos_token", "</s>"],
}


def gguf_vocabulary(folder):
    common = {
        "tokens": TOKENS,
        "token_type": [2, 3, 3, 1, 1, 4, 1, 1, 1, 5, 6, 1],
        "bos_token_id": 1,
        "eos_token_id": 2,
        "eot_token_id": 5,
        "add_eos_token": True,
        "tokenizer.chat_template": TEMPLATE,
    }
    for own in [
        {"model": "llama", "scores": [-1.0 * i for i in range(len(TOKENS))]},
        {"model": "llama", "tokens": [*TOKENS, *map(str, range(1100))], "token_type": [1] * 1112},
        {"model": "gemma4", "merges": MERGES, "add_space_prefix": False},
        {"model": "gpt2", "merges": MERGES, "pre": "qwen2", "eos_token_ids": [2, 5]}
        | {f"tokenizer.snug.{key}": item for key, item in OWN_RULES.items()},
        *({"model": "gpt2", "merges": MERGES, "pre": name} for name in v.BYTE_STYLES),
    ]:
        yield bundle({"v.gguf": v.write_gguf(folder / "v.gguf", common | own).read_bytes()})
