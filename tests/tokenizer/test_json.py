"""tokenizer.json and vocab.json, against the `tokenizers` package."""

import json
import random

import pytest
from support import vocabularies as v
from tokenizers import AddedToken, Regex, Tokenizer, models, processors
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

TEXTS = v.random_texts(1, 400, [*v.SPECIALS, "<|end|>"])
BEHAVIORS = ["removed", "isolated", "merged_with_previous", "merged_with_next", "contiguous"]


def assert_same(folder, tokenizer, texts=TEXTS):
    v.assert_encodes(v.write_folder(folder, tokenizer_json=tokenizer), texts, v.ids_of(tokenizer))


@pytest.mark.parametrize("name", v.STYLES)
def test_style_encodes_and_decodes(tmp_path, name):
    tokenizer = v.style(name)
    assert_same(tmp_path, tokenizer)
    sequences = [tokenizer.encode(text).ids for text in TEXTS]
    for show in (False, True):
        expected = tokenizer.decode_batch(sequences, skip_special_tokens=not show)
        assert v.decode(tmp_path, sequences, show) == expected
    tokenizer.encode_special_tokens = True
    plain = v.ids_of(tokenizer, add_special_tokens=False)
    v.assert_encodes(tmp_path, TEXTS, plain, v.NO_BOS | v.NO_SPECIAL)


@pytest.mark.parametrize("behavior", BEHAVIORS)
@pytest.mark.parametrize("invert", [False, True])
@pytest.mark.parametrize("pattern", [" ", r"\p{N}|[!.]", r"\s*"])
def test_split(tmp_path, behavior, invert, pattern):
    wanted = pattern if pattern == " " else Regex(pattern)
    assert_same(tmp_path, v.showing_cuts(pre.Split(wanted, behavior, invert)), TEXTS[:150])


@pytest.mark.parametrize(
    "pattern",
    [
        *[r"\w+", r"\W+", r"[^\w\s]+", r"\b", r"\d{1,3}(?=(?:\d{3})*\b)", r"(?=(\d{3})+(?!\d))"],
        *[r"\s+$", r"^.", r"(?m:a.)", r"\h+", r"\v", r"\p{Han}+", r"\p{^L}", r"[]a[bc]]+"],
        *[r"\u00e9|\x{4f60}", r"\p{N}{1,3}+", r"\p{L}{,2}", r"\p{L}++|{", r"(?:\p{L}\p{M}*)+"],
    ],
)
def test_oniguruma_syntax(tmp_path, pattern):
    assert_same(tmp_path, v.showing_cuts(pre.Split(Regex(pattern), "isolated")))


PRE_TOKENIZERS = {
    "whitespace": pre.Whitespace(),
    "whitespace-split": pre.WhitespaceSplit(),
    "digits": pre.Digits(),
    "prefix-space": pre.ByteLevel(add_prefix_space=True),
    **{f"punctuation-{behavior}": pre.Punctuation(behavior) for behavior in BEHAVIORS},
    **{f"metaspace-{s}": pre.Metaspace(prepend_scheme=s) for s in ("always", "first", "never")},
}
NORMALIZERS = {
    **{name: getattr(norm, name)() for name in ("NFC", "NFD", "NFKC", "NFKD", "Lowercase")},
    "strip": norm.Strip(),
    "strip-right": norm.Strip(left=False),
    "replace": norm.Sequence([norm.Replace(Regex(" {2,}"), "_"), norm.Replace("e", "")]),
}


@pytest.mark.parametrize("name", PRE_TOKENIZERS)
def test_pre_tokenizer(tmp_path, name):
    assert_same(tmp_path, v.showing_cuts(PRE_TOKENIZERS[name]))


@pytest.mark.parametrize("name", NORMALIZERS)
def test_normalizer(tmp_path, name):
    marks = [chr(code) for code in [*range(0x300, 0x330), 0x1100, 0x1161, 0x11A7, 0x11A8, 0xAC00]]
    texts = TEXTS + v.random_texts(2, 200, marks)
    assert_same(tmp_path, v.showing_cuts(normalizer=NORMALIZERS[name]), texts)


@pytest.mark.parametrize("name", ["gpt-2", "llama2-legacy", "llama2-metaspace"])
def test_added_tokens(tmp_path, name):
    tokenizer = v.style(name)
    added = [
        AddedToken("<l>", lstrip=True, normalized=False),
        AddedToken("<r>", rstrip=True, normalized=False),
        AddedToken("<r>>", lstrip=True, rstrip=True, normalized=True),
        AddedToken("fox", single_word=True, normalized=False),
        AddedToken("Hello World", normalized=True),
        AddedToken("\u4e16", single_word=True, normalized=True),
    ]
    tokenizer.add_tokens(added)
    assert_same(tmp_path, tokenizer, v.random_texts(3, 600, [t.content for t in added] + ["<s>"]))


@pytest.mark.parametrize(
    "options", [{}, {"unk_token": "<unk>"}, {"unk_token": "<unk>", "fuse_unk": True}]
)
def test_unknown_characters(tmp_path, options):
    assert_same(tmp_path, v.train(pre.Whitespace(), alphabet=False, **options))


@pytest.mark.parametrize(
    "processor",
    [
        processors.TemplateProcessing("<s> <s> $A </s>", None, [("<s>", 1), ("</s>", 2)]),
        processors.RobertaProcessing(("</s>", 2), ("<s>", 1)),
    ],
)
def test_post_processor(tmp_path, processor):
    tokenizer = v.style("gpt-2")
    tokenizer.post_processor = processor
    assert_same(tmp_path, tokenizer, TEXTS[:20])


def test_ignore_merges_takes_a_token_that_no_merge_makes(tmp_path):
    for ignore, expected in ((True, [2]), (False, [0, 1])):
        tokenizer = Tokenizer(models.BPE({"a": 0, "b": 1, "ab": 2}, [], ignore_merges=ignore))
        assert v.encode(v.write_folder(tmp_path, tokenizer_json=tokenizer), ["ab"]) == [expected]


def test_older_spellings_and_other_key_order(tmp_path):
    document = json.loads(v.style_json("llama2-metaspace"))
    document["pre_tokenizer"] = {
        "type": "Metaspace",
        "replacement": v.MARK,
        "add_prefix_space": True,
    }
    document["model"]["merges"] = [" ".join(pair) for pair in document["model"]["merges"]]
    reference = v.ids_of(Tokenizer.from_str(json.dumps(document)))
    del document["model"]["type"]
    text = "\ufeff" + json.dumps(document, sort_keys=True, indent=1).replace("\n", "\r\n")
    v.assert_encodes(v.write_folder(tmp_path, tokenizer_json=text), TEXTS, reference)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["gpt-2", "qwen2"])
def test_vocab_and_merges(tmp_path, name, encoding):
    tokenizer = v.style(name)
    tokenizer.model.save(str(tmp_path))
    merges = (tmp_path / "merges.txt").read_text(encoding="utf-8").replace("\n", " \r\n") + " "
    names = {"bos_token": {"content": "</s>"}, "eos_token": "</s>", "unk_token": "<unk>"}
    v.write_folder(
        tmp_path,
        merges_txt=merges.encode(encoding),
        config_json={"model_type": "opt" if name == "gpt-2" else name},
        tokenizer_config_json={"add_bos_token": True},
        special_tokens_map_json=names | {"additional_special_tokens": ["<s>"]},
    )
    v.assert_encodes(tmp_path, TEXTS, lambda text: [2, *tokenizer.encode(text).ids])


def test_broken_utf8_is_read_and_written_as_replacement_characters(tmp_path):
    tokenizer = v.style("gpt-2")
    v.write_folder(tmp_path, tokenizer_json=tokenizer)
    rng = random.Random(4)
    edges = b"\x00a \x80\x8f\x90\x9f\xa0\xbf\xc0\xc2\xe0\xe2\xed\xf0\xf4\xf5\xff"
    texts = [bytes(rng.choices(edges, k=rng.randrange(12))) for _ in range(2000)]
    v.assert_encodes(tmp_path, texts, lambda b: tokenizer.encode(b.decode(errors="replace")).ids)
    sequences = [rng.choices(range(tokenizer.get_vocab_size() + 9), k=20) for _ in range(500)]
    assert v.decode(tmp_path, sequences) == tokenizer.decode_batch(sequences)


@pytest.mark.parametrize("name", ["qwen2", "llama2-legacy", "merges-across-spaces"])
def test_long_words(tmp_path, name):
    dense = "".join(v.random_texts(5, 300)).replace(" ", "")
    letters = "".join(random.Random(6).choices(["the", "fox", "e", "ll"], k=5000))
    assert_same(tmp_path, v.style(name), [dense, letters, " " * 5001, "l" * 5001])
