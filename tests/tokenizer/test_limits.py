"""Damaged and unsupported tokenizers, huge texts and little memory."""

import json
import random

import pytest
from support import vocabularies as v
from support.program import SANITIZED

MEGABYTE = 1 << 20


def split(pattern):
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}


def changed(folder, change):
    document = json.loads(v.style_json("gpt-2"))
    for key, item in change.items():
        document[key] = document[key] | item if key == "model" else item
    return v.write_folder(folder, tokenizer_json=document)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model": {"type": "Unigram", "vocab": [["a", 0.0]]}}, "Unigram"),
        ({"model": {"type": "WordPiece"}}, "WordPiece"),
        ({"model": {"vocab": {}}}, "no BPE model"),
        ({"model": {"merges": None}}, "no BPE model"),
        ({"model": {"vocab": {"a": -1}}}, "id -1"),
        ({"model": {"vocab": {"a": 1 << 40}}}, "outside 0 to"),
        ({"model": {"vocab": {"a": "1"}}}, "not an integer"),
        ({"model": {"vocab": {"a": 1, "b": 1}}}, "like another"),
        ({"model": {"vocab": {"a" * 5000: 1}}}, "5000 bytes"),
        ({"model": {"merges": [["zq", "zq"]]}}, '"zq"'),
        ({"model": {"merges": [7]}}, "merge 1"),
        ({"model": {"dropout": 0.1}}, "dropout"),
        ({"model": {"end_of_word_suffix": "</w>"}}, "end_of_word_suffix"),
        ({"normalizer": {"type": "Precompiled"}}, "Precompiled"),
        ({"normalizer": {"type": "Sequence", "normalizers": [{"type": "NFC"}] * 99}}, "steps"),
        ({"pre_tokenizer": {"type": "UnicodeScripts"}}, "UnicodeScripts"),
        ({"pre_tokenizer": split("(")}, "parenthesis"),
        ({"pre_tokenizer": split(r"[\p{L}&&a]")}, "&&"),
        ({"pre_tokenizer": split("a") | {"behavior": "Sideways"}}, "Sideways"),
        ({"post_processor": {"type": "TemplateProcessing", "single": []}}, "exactly once"),
        ({"decoder": {"type": "CTC"}}, "CTC"),
        ({"added_tokens": [{"id": 5}]}, "no content"),
    ],
)
def test_json_refusal_names_the_file_and_cause(tmp_path, change, cause):
    message = v.refusal(changed(tmp_path, change))
    assert cause in message and "tokenizer.json" in message


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model": "t5"}, '"t5"'),
        ({"pre": "next-year"}, '"next-year"'),
        ({"tokens": [1, 2]}, "not a string"),
        ({"merges": "a b"}, "merges is missing"),
        ({"token_type": [1]}, "token_type has 1 items"),
        ({"token_type": [1, 1, 77]}, "token 2"),
        ({"model": "llama", "scores": [0.0, float("nan"), 0.0]}, "not a number"),
    ],
)
def test_gguf_refusal(tmp_path, change, cause):
    metadata = {"model": "gpt2", "tokens": ["a", "b", "ab"], "merges": ["a b"]} | change
    assert cause in v.refusal(v.write_gguf(tmp_path / "v.gguf", metadata))


def test_other_refusals(tmp_path):
    model = v.train_sentencepiece()
    cases = [
        ({"tokenizer_model": v.train_sentencepiece(model_type="unigram")}, "Unigram"),
        ({"tokenizer_model": model[: len(model) // 2]}, "cut off"),
        ({"tokenizer_model": b""}, "cut off"),
        ({"tokenizer_model": "IQ== 0\nIg== 1\nIw== 2\n"}, "tiktoken"),
        ({"tokenizer_model": "version https://git-lfs.github.com/spec/v1\n"}, "git lfs pull"),
        ({"tokenizer_json": v.style_json("gpt-2")[:9000]}, "tokenizer.json"),
        ({"vocab_json": {"a": 0}}, "merges.txt: it is missing"),
        ({"config_json": {"eos_token_id": "2"}}, "eos_token_id"),
    ]
    for index, (files, cause) in enumerate(cases):
        assert cause in v.refusal(v.write_folder(tmp_path / str(index), **files))


def test_backtracking_pattern_is_stopped(tmp_path):
    folder = changed(tmp_path, {"pre_tokenizer": split("(a|aa)+$|.")})
    for text in (b"a" * 80 + b"b", (b"a" * 24 + b"b") * 40000):
        assert "backtracks" in v.drive(folder, "encode", 0, [text], status=4)


def test_steps_that_multiply_a_text_are_stopped(tmp_path):
    longer = {"type": "Replace", "pattern": {"String": "a"}, "content": "a" * 9}
    spelled = {"type": "ByteLevel", "add_prefix_space": True, "use_regex": False}
    for change in [
        {"normalizer": {"type": "Sequence", "normalizers": [longer] * 20}},
        {"pre_tokenizer": {"type": "Sequence", "pretokenizers": [split("."), spelled] * 9}},
    ]:
        assert "64 times" in v.drive(changed(tmp_path, change), "encode", 0, [b"aa"], status=4)


def test_the_longest_real_growth_is_allowed(tmp_path):
    tokenizer = v.showing_cuts(normalizer=v.norm.NFKD())
    v.write_folder(tmp_path, tokenizer_json=tokenizer)
    v.assert_encodes(tmp_path, ["\ufdfa" * 2000], v.ids_of(tokenizer))


def test_a_huge_replacement_in_a_normalisation_table(tmp_path):
    rules = tmp_path / "rules.tsv"
    rules.write_text("40\t" + " ".join(["61"] * 300) + "\n")
    model = v.train_sentencepiece(normalization_rule_name="", normalization_rule_tsv=str(rules))
    assert "table is damaged" in v.refusal(v.write_folder(tmp_path, tokenizer_model=model))


def damage_json(node, rng):
    """Replaces one value somewhere in a document."""
    key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
    if isinstance(node[key], dict | list) and node[key] and rng.random() < 0.8:
        damage_json(node[key], rng)
    else:
        node[key] = rng.choice([None, True, -1, 3, 1e30, "", "\0", "\\", "[", [], {}, [[]], [1, 2]])


def test_random_damage_is_refused_or_harmless(tmp_path):
    rng = random.Random(9)
    model = v.train_sentencepiece(normalization_rule_name="nmt_nfkc")
    texts = [text.encode() for text in v.random_texts(9, 30, v.SPECIALS)]
    for _ in range(60):
        document = json.loads(v.style_json(rng.choice(["llama-bpe", "phi3", "falcon"])))
        damage_json(document, rng)
        flipped = bytearray(model)
        for _ in range(rng.choice([1, 300])):
            flipped[rng.randrange(rng.choice([0, 20000]), len(model))] = rng.randrange(256)
        for name, content in {"tokenizer_json": document, "tokenizer_model": flipped}.items():
            folder = v.write_folder(tmp_path / name, **{name: content})
            assert v.drive(folder, "encode", 0, texts, status=(0, 4))


def test_running_out_of_memory_anywhere_leaks_nothing(tmp_path):
    as_json = v.write_folder(tmp_path / "json", tokenizer_json=v.style("qwen2"))
    pieces = v.write_folder(tmp_path / "pieces", tokenizer_model=v.train_sentencepiece())
    as_gguf = v.write_gguf(tmp_path / "v.gguf", v.export(as_json, 900)[0])
    for path in (as_json, pieces, as_gguf):
        assert int(v.drive(path, "starve", 512)) > 10


@pytest.mark.skipif(SANITIZED, reason="the ledger allocates differently under sanitizers")
@pytest.mark.parametrize("name", ["qwen2", "tekken", "falcon", "phi3"])
def test_a_megabyte_of_one_thing_takes_little_memory(tmp_path, name):
    """Quadratic time would also run into the probe's time limit."""
    v.write_folder(tmp_path, tokenizer_json=v.style(name))
    for unit in ("the", "A", " ", "1", "</s>", "\u0307\u0323"):
        text = unit * (MEGABYTE // len(unit.encode())) + "x"
        lines = v.drive(tmp_path, "encode", 0, [text.encode()]).splitlines()
        assert int(lines[1]) < 30 * MEGABYTE, repr(unit)
    _, peak = v.encode_with_peak(tmp_path, ["the quick brown fox " * (MEGABYTE // 20)])
    assert peak < 5 * MEGABYTE
