"""Tokenizers in GGUF files: llama.cpp's vectors, and the way there from a folder."""

import json
import unicodedata

import pytest
from sentencepiece import SentencePieceProcessor
from support import vocabularies as v
from tokenizers import decoders
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

TEXTS = v.random_texts(8, 400, v.SPECIALS)
GGUF = "tokenizer.ggml."


def test_shared_vectors(shared_data):
    inputs = sorted((shared_data / "vocab").glob("*.gguf.inp"))
    assert inputs
    for path in inputs:
        texts = path.read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
        lines = path.with_suffix(".out").read_text().splitlines()
        expected = [[int(token) for token in line.split()] for line in lines]
        assert v.encode(path.with_suffix(""), texts, v.NO_BOS | v.NO_SPECIAL) == expected, path.name
        assert v.decode(path.with_suffix(""), expected) == texts, path.name


def test_baichuan(shared_data):
    path = shared_data / "vocab" / "ggml-vocab-baichuan.gguf"
    question, controls = v.encode(path, ["\u4f60\u662f\u8c01", "\n\x01"], v.NO_BOS)
    assert question == [9875, 21797]
    assert controls[1:] == [5, 393 + 1]
    assert v.decode(path, [[195, 196]], show_special=True) == ["<reserved_102><reserved_103>"]


def test_phi3_tokens_swallow_spaces_and_end_the_text(shared_data):
    path = shared_data / "vocab" / "ggml-vocab-phi-3.gguf"
    spaced, tight = v.encode(path, ["<|end|> \n Hi", "<|end|>Hi"])
    assert spaced == tight and spaced[:2] == [1, 32007]
    assert {32000, 32007} <= set(v.describe(path)["ends"])


def test_gemma4(tmp_path):
    tokenizer = v.style("merges-across-spaces")
    tokenizer.normalizer = norm.Replace(" ", v.MARK)
    tokenizer.pre_tokenizer = pre.Split(" ", "merged_with_previous")
    tokenizer.decoder = decoders.Sequence([decoders.Replace(v.MARK, " "), decoders.ByteFallback()])
    folder = v.write_folder(tmp_path / "model", tokenizer_json=tokenizer)
    metadata, _ = v.export(folder, tokenizer.get_vocab_size())
    merges = [" ".join(pair) for pair in json.loads(tokenizer.to_str())["model"]["merges"]]
    gemma4 = metadata | {GGUF + "model": "gemma4", GGUF + "merges": merges}
    ollama = gemma4 | {"general.architecture": "gemma4", GGUF + "model": "llama"}
    ollama |= {GGUF + "pre": "gemma4", GGUF + "scores": [0.0] * tokenizer.get_vocab_size()}
    v.assert_encodes(folder, TEXTS, v.ids_of(tokenizer))
    for name, keys in {"exported": metadata, "gemma4": gemma4, "ollama": ollama}.items():
        path = v.write_gguf(tmp_path / f"{name}.gguf", keys)
        v.assert_encodes(path, TEXTS, v.ids_of(tokenizer))
        assert v.decode(path, v.encode(path, [" a\n\U0001f600"])) == [" a\n\U0001f600"]


def test_end_tokens_by_key_and_by_spelling(tmp_path):
    tokens = ["a", "b", "c", "d", "<|im_end|>", "</s>"]
    ids = {"eos_token_id": 1, "eot_token_id": 2, "eom_token_id": 3}
    metadata = {"model": "gpt2", "tokens": tokens, "merges": ["a b"], **ids}
    assert v.describe(v.write_gguf(tmp_path / "v.gguf", metadata))["ends"] == [1, 2, 3, 4]


@pytest.mark.parametrize("name", [*v.BYTE_STYLES, "llama2-legacy"])
def test_exported_tokenizer_gives_the_same_ids(tmp_path, name):
    tokenizer = v.style(name)
    folder = v.write_folder(tmp_path / "model", tokenizer_json=tokenizer)
    metadata, caveat = v.export(folder, tokenizer.get_vocab_size() + 5)
    assert metadata[GGUF + "pre"] == (name if name in v.BYTE_STYLES else "default")
    assert caveat == (name == "qwen2")
    v.assert_encodes(v.write_gguf(tmp_path / "v.gguf", metadata), TEXTS, v.ids_of(tokenizer))
    # Other converters, and Snug's earlier one, write only llama.cpp's keys.
    standard = {key: item for key, item in metadata.items() if ".snug." not in key}
    texts = [unicodedata.normalize("NFC", text) for text in TEXTS]
    if name == "falcon":
        texts = [text for text in texts if text.isascii()]
    v.assert_encodes(v.write_gguf(tmp_path / "old.gguf", standard), texts, v.ids_of(tokenizer))


def test_powerinfers_opt_splits_as_gpt2_without_saying_so(tmp_path):
    tokenizer = v.style("gpt-2")
    folder = v.write_folder(tmp_path / "model", tokenizer_json=tokenizer)
    metadata, _ = v.export(folder, tokenizer.get_vocab_size())
    del metadata[GGUF + "pre"]
    path = v.write_gguf(tmp_path / "v.gguf", metadata | {"general.architecture": "opt"})
    v.assert_encodes(path, TEXTS, v.ids_of(tokenizer))


@pytest.mark.parametrize("prefix", [True, False])
def test_exported_sentencepiece(tmp_path, prefix):
    model = v.train_sentencepiece(add_dummy_prefix=prefix)
    reference = SentencePieceProcessor(model_proto=model)
    templates = [{"name": "tools", "template": "T"}, {"name": "default", "template": "D"}]
    folder = v.write_folder(
        tmp_path / "model",
        tokenizer_model=model,
        tokenizer_config_json={"chat_template": templates},
        config_json={"eos_token_id": [2, 9]},
    )
    metadata, _ = v.export(folder, reference.vocab_size() + 2)
    assert metadata["tokenizer.chat_template"] == "D"
    assert metadata[GGUF + "token_type"][-2:] == [5, 5]
    path = v.write_gguf(tmp_path / "v.gguf", metadata)
    v.assert_encodes(path, TEXTS, lambda text: [1, *reference.encode(text)], v.NO_SPECIAL)
    assert v.describe(path)["ends"] == [2, 9]
    v.write_folder(folder, chat_template_jinja="J")
    assert v.export(folder, 10)[0]["tokenizer.chat_template"] == "J"


def test_export_refuses_what_gguf_cannot_name(tmp_path):
    unnamed = [
        {"tokenizer_json": v.train(v.byte_level(r"\p{L}{1,4}"))},
        {"tokenizer_json": v.train(pre.ByteLevel(add_prefix_space=True))},
        {"tokenizer_model": v.train_sentencepiece(remove_extra_whitespaces=True)},
    ]
    for index, files in enumerate(unnamed):
        folder = v.write_folder(tmp_path / str(index), **files)
        assert "GGUF has no name" in v.drive(folder, "export", 900, status=4)
