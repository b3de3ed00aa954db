"""tokenizer.model against the `sentencepiece` package, and the files that go with it."""

import pytest
from sentencepiece import SentencePieceProcessor
from support import vocabularies as v

PIECES = ["<br>", "<b", "\n\n", "\ufb01x", v.MARK * 3]
TEXTS = v.random_texts(7, 500, [*PIECES, "<s>"])
VARIANTS = {
    "llama": {},
    "no-prefix": {"add_dummy_prefix": False},
    "squeezed": {"remove_extra_whitespaces": True},
    "no-fallback": {"byte_fallback": False},
    "across-spaces": {"split_by_whitespace": False},
    "user-defined": {"user_defined_symbols": PIECES},
    "nfkc": {
        "normalization_rule_name": "nmt_nfkc",
        "remove_extra_whitespaces": True,
        "user_defined_symbols": PIECES,
    },
}


@pytest.fixture(scope="module")
def llama():
    return v.train_sentencepiece()


@pytest.mark.parametrize("name", VARIANTS)
def test_encodes_and_decodes(tmp_path, name):
    model = v.train_sentencepiece(**VARIANTS[name])
    reference = SentencePieceProcessor(model_proto=model)
    v.write_folder(tmp_path, tokenizer_model=model)
    v.assert_encodes(tmp_path, TEXTS, lambda text: [1, *reference.encode(text)], v.NO_SPECIAL)
    sequences = [ids for ids in reference.encode(TEXTS) if 0 not in ids]
    if not VARIANTS[name].get("remove_extra_whitespaces"):
        assert v.decode(tmp_path, sequences) == reference.decode(sequences)


@pytest.mark.parametrize(
    ("config", "spaced"),
    [
        ({}, True),
        ({"legacy": False}, False),
        ({"tokenizer_class": "LlamaTokenizer"}, False),
        ({"tokenizer_class": "LlamaTokenizer", "legacy": True}, True),
    ],
)
def test_legacy_puts_a_space_after_special_tokens(tmp_path, llama, config, spaced):
    reference = SentencePieceProcessor(model_proto=llama)
    v.write_folder(tmp_path, tokenizer_model=llama, tokenizer_config_json=config)
    [ids] = v.encode(tmp_path, ["the</s>fox"])
    expected = f"<s>{v.MARK}the</s>{v.MARK if spaced else ''}fox"
    assert "".join(map(reference.id_to_piece, ids)) == expected


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"tokenizer_config_json": {"add_bos_token": False, "add_eos_token": True}}, [2]),
        ({"config_json": {"model_type": "baichuan"}}, []),
        ({"tokenizer_config_json": {"bos_token": "</s>"}}, [2]),
    ],
)
def test_tokens_around_a_text(tmp_path, llama, files, expected):
    assert v.encode(v.write_folder(tmp_path, tokenizer_model=llama, **files), [""]) == [expected]


def test_added_tokens_in_either_file(tmp_path, llama):
    end = {"content": "<|im_end|>", "special": True, "rstrip": True}
    newer = {"added_tokens_decoder": {"900": end, "901": {"content": "<x>"}}, "eos_token": end}
    older = {
        "added_tokens_json": {"<|im_end|>": 900, "<x>": 901},
        "special_tokens_map_json": {"eos_token": "<|im_end|>"},
    }
    for name, files in {"newer": {"tokenizer_config_json": newer}, "older": older}.items():
        folder = v.write_folder(tmp_path / name, tokenizer_model=llama, **files)
        assert v.encode(folder, ["<x><|im_end|>"]) == [[1, 901, 900]]
        [plain] = v.encode(folder, ["<x><|im_end|>"], v.NO_SPECIAL)
        assert 901 in plain and 900 not in plain
        assert v.decode(folder, [[901, 900, 899]]) == ["<x>"]
        assert v.describe(folder)["ends"] == [900]
    assert v.encode(tmp_path / "newer", ["<|im_end|> \n<x>"]) == [[1, 900, 901]]


def test_decapoda_ids_give_way_to_the_tokenizer(tmp_path, llama):
    wrong = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": -1}
    empty = {"bos_token": "", "eos_token": "", "unk_token": "", "tokenizer_class": "LLaMATokenizer"}
    v.write_folder(
        tmp_path,
        tokenizer_model=llama,
        config_json=wrong,
        generation_config_json=wrong,
        tokenizer_config_json=empty,
        special_tokens_map_json={},
    )
    found = v.describe(tmp_path)
    assert (found["bos"], found["ends"], v.encode(tmp_path, [""])) == (1, [2], [[1]])


def test_every_declared_end_counts(tmp_path, llama):
    configs = {
        "config_json": {"bos_token_id": 4, "eos_token_id": 5},
        "generation_config_json": {"eos_token_id": [6, 5, 7]},
    }
    found = v.describe(v.write_folder(tmp_path, **configs))
    assert (found["size"], found["bos"], sorted(found["ends"])) == (0, 4, [5, 6, 7])
    found = v.describe(v.write_folder(tmp_path, tokenizer_model=llama))
    assert (found["bos"], sorted(found["ends"])) == (1, [2, 5, 6, 7])
