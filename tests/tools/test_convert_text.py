"""A converted file tokenizes, stops and chats as its source does."""

import json

import numpy as np
import pytest
from support import synthetic
from support import vocabularies as v
from support.program import logits, snug
from tokenizers import AddedToken
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

ADDED = ["<|end|>", "<left>", "word", "<norm>", "<|im_end|>", "[PAD950]"]
TEXTS = v.random_texts(21, 300, [*v.SPECIALS, *ADDED])


def write_model(tmp_path, rows=1200, **files):
    shape = synthetic.Shape(layers=1, width=64, ffn=64, vocabulary=rows)
    return v.write_folder(synthetic.write_folder(tmp_path / "model", shape, "F32"), **files)


def converted(folder):
    snug("convert", folder, folder.parent / "out.gguf", "--type", "F32")
    return folder.parent / "out.gguf"


def assert_same_tokenizer(folder):
    out = converted(folder)
    for flags in (v.NO_SPECIAL, 0):
        ids = v.encode(folder, TEXTS, flags)
        assert v.encode(out, TEXTS, flags) == ids
    for show_special in (False, True):
        assert v.decode(out, ids, show_special) == v.decode(folder, ids, show_special)
    ours, theirs = v.describe(out), v.describe(folder)
    assert (ours["bos"], ours["ends"]) == (theirs["bos"], theirs["ends"])


def test_nfc_comes_along(tmp_path):
    reference = v.style("qwen2")
    out = converted(write_model(tmp_path, tokenizer_json=reference))
    for text in ("caf\xe9", "cafe\u0301"):
        tokens = snug("tokenize", out, "-p", text, "--json").json()["tokens"]
        assert tokens == reference.encode("caf\xe9").ids


@pytest.mark.parametrize("name", v.STYLES)
def test_every_style_with_every_kind_of_added_token(tmp_path, name):
    tokenizer = v.style(name)
    tokenizer.add_special_tokens([AddedToken("<|end|>", rstrip=True)])
    tokenizer.add_tokens(
        [
            AddedToken("<left>", lstrip=True, normalized=False),
            AddedToken("word", single_word=True),
            AddedToken("<norm>", normalized=True),
            AddedToken("<|im_end|>", normalized=False),
        ]
    )
    assert_same_tokenizer(write_model(tmp_path, tokenizer_json=tokenizer))


def test_steps_and_options_that_no_name_implies(tmp_path):
    tokenizer = v.train(v.byte_level(v.cased(v.CONTRACTION + "?", r"\p{N}{1,3}")))
    tokenizer.normalizer = norm.Sequence([norm.Replace("\u200d", ""), norm.Replace("fox", "7")])
    tokenizer.pre_tokenizer = pre.Sequence([pre.Split("uic", "removed"), tokenizer.pre_tokenizer])
    document = json.loads(tokenizer.to_str())
    document["model"] |= {"ignore_merges": True, "merges": document["model"]["merges"][:100]}
    assert_same_tokenizer(write_model(tmp_path, tokenizer_json=document))


@pytest.mark.parametrize("legacy", [True, False])
def test_sentencepiece(tmp_path, legacy):
    model = v.train_sentencepiece(user_defined_symbols=["word", "\n\n"])
    config = {"legacy": legacy, "added_tokens_decoder": {"700": {"content": "<left>"}}}
    assert_same_tokenizer(
        write_model(tmp_path, tokenizer_model=model, tokenizer_config_json=config)
    )


def test_tokens_without_a_row(tmp_path):
    tokenizer = v.style("gpt-2")
    rows = tokenizer.get_vocab_size()
    tokenizer.add_special_tokens(["<left>"])
    assert_same_tokenizer(write_model(tmp_path, rows, tokenizer_json=tokenizer))


def test_a_normalisation_table_is_refused(tmp_path):
    (tmp_path / "rules.tsv").write_text("2460\t31\n")
    options = {"normalization_rule_tsv": str(tmp_path / "rules.tsv")}
    folder = write_model(tmp_path, tokenizer_model=v.train_sentencepiece(**options))
    done = snug("convert", folder, tmp_path / "out.gguf", status=4)
    assert "normalisation table" in done.stderr


@pytest.mark.parametrize("files", [{}, {"tokenizer_json": v.style("gpt-2")}], ids=["ids", "text"])
def test_every_end_token_comes_along(tmp_path, files):
    folder = write_model(
        tmp_path, generation_config_json={"eos_token_id": [9, 8, 7, 6, 5]}, **files
    )
    assert v.describe(converted(folder))["ends"] == [9, 8, 7, 6, 5, 2]


@pytest.mark.parametrize("files", [{}, {"tokenizer_json": v.style("gpt-2")}], ids=["ids", "text"])
def test_a_long_list_of_suppressed_tokens(tmp_path, files):
    folder = write_model(tmp_path, **files)
    order = np.argsort(logits(folder, [3])[0][0]).tolist()
    v.write_folder(folder, generation_config_json={"suppress_tokens": order[100:]})
    assert logits(converted(folder), [3])[1] == logits(folder, [3])[1] == [order[99]]


def rendered(model):
    request = model.parent / "request.json"
    request.write_text(json.dumps({"messages": [{"role": "user", "content": "Hello"}]}))
    return snug("tokenize", model, "--chat", request, "--json").json()


def test_a_template_sees_the_same_tokens(tmp_path):
    names = ["bos", "eos", "unk", "sep", "turn"]
    config = {"bos_token": None, "eos_token": "</s>", "unk_token": {"content": "<unk>"}}
    config |= {"sep_token": "<s>", "extra_special_tokens": {"turn_token": "</s>"}}
    config["chat_template"] = "".join(f"{{{{ {name}_token }}}}|" for name in names)
    folder = write_model(tmp_path, tokenizer_json=v.style("gpt-2"), tokenizer_config_json=config)
    assert rendered(folder)["text"] == "|</s>|<unk>|<s>|</s>|"
    assert rendered(converted(folder)) == rendered(folder)


def test_role_ids_come_along(tmp_path):
    roles = {"user_token_id": 0, "assistant_token_id": 1}
    folder = write_model(tmp_path, tokenizer_json=v.style("gpt-2"), generation_config_json=roles)
    assert rendered(converted(folder)) == rendered(folder)


def exported(tmp_path):
    return v.export(v.write_folder(tmp_path / "model", tokenizer_json=v.style("qwen2")), 900)[0]


def test_a_changed_pre_tokenizer_ends_our_rules(tmp_path):
    keys = exported(tmp_path) | {"tokenizer.ggml.pre": "gpt-2"}
    standard = {key: item for key, item in keys.items() if ".snug." not in key}
    edited, plain = v.write_gguf(tmp_path / "a.gguf", keys), tmp_path / "b.gguf"
    assert v.encode(edited, TEXTS) == v.encode(v.write_gguf(plain, standard), TEXTS)


@pytest.mark.parametrize(
    ("key", "item", "cause"),
    [
        ("step.1.kind", "stem", '"stem" is not supported'),
        ("step.1.kind", "split", "step 1 has no pattern"),
        ("step.1.kind", "added_tokens", "added tokens again"),
        ("step.2.kind", "lowercase", "are missing"),
        ("step.3.regex", "(", "the pattern"),
        ("added_tokens", [900 << 8], "names no token"),
    ],
)
def test_damaged_rules(tmp_path, key, item, cause):
    keys = exported(tmp_path) | {f"tokenizer.snug.{key}": item}
    assert cause in v.refusal(v.write_gguf(tmp_path / "v.gguf", keys))
