"""Tokenizers against transformers and llama.cpp, and over all of Unicode against `tokenizers`."""

import json
import shutil
import subprocess

import pytest
from support import vocabularies as v
from tokenizers import Regex
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre
from transformers import PreTrainedTokenizerFast

MODELS = {"openai-community/gpt2": "gpt-2", "HuggingFaceTB/SmolLM2-135M-Instruct": "smollm"}
TEXTS = v.random_texts(11, 3000, ["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
# llama.cpp knows an older Unicode, and does not fold the long s.
PROSE = "".join(v.random_texts(12, 300, rare=0)).replace("\0", "").replace("\u017f", "s")


def llama_tokenize(llama_cpp, path, text):
    flags = ["--stdin", "--ids", "--no-escape", "--log-disable"]
    command = [llama_cpp("llama-tokenize"), "-m", path, *flags]
    done = subprocess.run(command, input=text.encode(), capture_output=True, check=True)
    return json.loads(done.stdout)


def as_published(folder):
    """AutoTokenizer would swap SmolLM2's pre-tokenizer for that of its class, GPT-2's."""
    return PreTrainedTokenizerFast.from_pretrained(folder)


def write_loadable(path, metadata):
    sizes = ["context_length", "embedding_length", "block_count", "attention.head_count"]
    return v.write_gguf(path, metadata | {f"llama.{name}": 1 for name in sizes})


@pytest.mark.parametrize("name", MODELS)
def test_real_folder(real_model, tmp_path, name):
    folder = real_model(name)
    reference = as_published(folder)
    v.assert_encodes(folder, TEXTS, reference.encode)
    sequences = [reference.encode(text) for text in TEXTS]
    expected = reference.backend_tokenizer.decode_batch(sequences, skip_special_tokens=False)
    assert v.decode(folder, sequences, show_special=True) == expected
    assert v.describe(folder)["ends"] == [
        json.loads((folder / "config.json").read_text())["eos_token_id"]
    ]
    if name.endswith("gpt2"):
        for older in ("vocab.json", "merges.txt"):
            shutil.copy(folder / older, tmp_path)
        v.assert_encodes(tmp_path, TEXTS, reference.encode)


@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_reads_an_exported_tokenizer(real_model, llama_cpp, tmp_path, name):
    reference = as_published(real_model(name))
    metadata, caveat = v.export(real_model(name), len(reference) + 3)
    assert (metadata["tokenizer.ggml.pre"], caveat) == (MODELS[name], False)
    assert metadata.get("tokenizer.chat_template") == reference.chat_template
    path = write_loadable(tmp_path / "v.gguf", metadata)
    text = PROSE + "<|im_end|> <|endoftext|>x"
    assert llama_tokenize(llama_cpp, path, text) == reference.encode(text)
    v.assert_encodes(path, TEXTS, reference.encode)


@pytest.fixture(scope="module")
def unsplit_metadata(tmp_path_factory):
    """Its merges cross every border between words, so that each cut shows in the ids."""
    folder = v.write_folder(tmp_path_factory.mktemp("unsplit"), tokenizer_json=v.style("gpt-2"))
    document = json.loads(v.style_json("gpt-2"))
    document["model"] = json.loads(v.train(pre.ByteLevel(False, use_regex=False)).to_str())["model"]
    return v.export(v.write_folder(folder, tokenizer_json=document), 900)[0]


PRE_NAMES = """default gpt-2 mpt olmo llama3 falcon3 dbrx qwen2 deepseek-r1-qwen qwen35 smollm
starcoder refact command-r tekken gpt-4o bloom poro-chat viking deepseek-llm deepseek-coder
deepseek-v3 bailingmoe seed-coder"""


@pytest.mark.parametrize("name", PRE_NAMES.split())
def test_named_pre_tokenizer(llama_cpp, tmp_path, unsplit_metadata, name):
    path = write_loadable(tmp_path / "v.gguf", unsplit_metadata | {"tokenizer.ggml.pre": name})
    text = PROSE
    if name in ("tekken", "gpt-4o"):  # llama.cpp knows letter case only in ASCII
        text = text.encode("ascii", "ignore").decode()
    if name in ("deepseek-llm", "deepseek-coder"):  # and takes wide spaces out of their ranges
        text = text.replace("\u3000", "").replace("\u2028", "")
    assert v.encode(path, [text]) == [llama_tokenize(llama_cpp, path, text)]


@pytest.mark.parametrize("name", ["llama-spm", "phi-3", "baichuan", "falcon", "gpt-2"])
def test_shared_vocabulary(llama_cpp, shared_data, name):
    path = shared_data / "vocab" / f"ggml-vocab-{name}.gguf"
    text = PROSE + "<s> a</s>b<|end|> c <|endoftext|> d>>TITLE<<"
    assert v.encode(path, [text]) == [llama_tokenize(llama_cpp, path, text)]


def split_at(pattern):
    return {"pre_tokenizer": pre.Split(Regex(pattern), "removed")}


EVERY_CHARACTER = {
    "letters": split_at(r"\p{L}"),
    "cases": split_at(r"[\p{Lu}\p{Lt}\p{Lm}\p{M}]"),
    "numbers-and-symbols": split_at(r"[\p{N}\p{S}]"),
    "others": split_at(r"[\p{P}\p{Ll}\d]|\s"),
    "word": split_at(r"\w"),
    "folding": split_at("(?i:s|t|r|e|v|m|l|d)"),
    "whitespace": {"pre_tokenizer": pre.Whitespace()},
    "digits-and-punctuation": {
        "pre_tokenizer": pre.Sequence([pre.Punctuation("removed"), pre.Digits(True)])
    },
    "nfc": {"normalizer": norm.NFC()},
    "nfkd-lowercase": {"normalizer": norm.Sequence([norm.NFKD(), norm.Lowercase()])},
}


@pytest.mark.parametrize("name", EVERY_CHARACTER)
def test_every_character_of_the_planes_in_use(tmp_path, name):
    codes = [*range(0xD800), *range(0xE000, 0x34000), *range(0xE0000, 0xE0200)]
    texts = ["".join(map(chr, codes[at : at + 256])) for at in range(0, len(codes), 256)]
    tokenizer = v.showing_cuts(**EVERY_CHARACTER[name])
    v.assert_encodes(v.write_folder(tmp_path, tokenizer_json=tokenizer), texts, v.ids_of(tokenizer))
