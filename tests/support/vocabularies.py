"""Trains small tokenizers in the styles of real models, and drives ours through its probe."""

import functools
import io
import json
import random
import struct
import subprocess

import gguf
import sentencepiece
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, processors, trainers
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

from support.program import HANG_SECONDS, probe

NO_BOS, NO_SPECIAL = 1, 2
MARK = "\u2581"
SPECIALS = ["<unk>", "<s>", "</s>"]
WORDS = """
the quick brown fox Hello World HELLO camelCase I'm we'll HE'S don't 're x_y a.b
0 7 42 123 1234 1234567 3.14 ! ?! ... , ( ) [ ] | ` $ + = / // <s </ s> -> "
caf\xe9 cafe\u0301 \u0130 '\u017f \ufb01 \xb2 \xbd \u0663\u0664 \u216b \u03a3\u03c2
\u4f60\u597d \u4e16\u754c\u3002 \u304b\u306a\u30fc \ud55c\uad6d \u1100\u1161\u11a8
\u043f\u0440\u0438 \u0939\u093f\u0928\u094d \u0e44\u0e17\u0e22 \U0001f600 \u2026
"""
FRAGMENTS = [
    *WORDS.split(),
    *[" "] * 20,
    *["  ", "    ", "\n", "\n\n", "\r\n", "\t", " \n", "\xa0", "\u3000", "\u2028", "\x85"],
    *["\u180e", "\u200d", "\ufeff", "\x00", "\x1c", "\x7f", MARK, "a\u0323\u0307\u0323"],
]


def random_character(rng):
    code = rng.randrange(rng.choice([0x80, 0x500, 0x3400, 0x10000, 0x20000, 0x110000]))
    return "\ufffd" if 0xD800 <= code < 0xE000 else chr(code)


def random_texts(seed, count, extra=(), rare=0.15):
    rng = random.Random(seed)
    common = [*FRAGMENTS, *extra, *extra, *extra]
    return [
        "".join(
            random_character(rng) if rng.random() < rare else rng.choice(common)
            for _ in range(rng.choice([0, 1, 2, 5, 20, 60]))
        )
        for _ in range(count)
    ]


CORPUS = random_texts(0, 500, rare=0)
CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD = r"[^\r\n\p{L}\p{N}]?"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def gpt4(digits):
    return rf"{CONTRACTION}|{LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}"


def cased(suffix, digits):
    words = f"{LEAD}{UPPER}*{LOWER}+{suffix}|{LEAD}{UPPER}+{LOWER}*{suffix}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}"


def byte_level(*patterns):
    splits = [pre.Split(Regex(pattern), "isolated") for pattern in patterns]
    return pre.Sequence([*splits, pre.ByteLevel(add_prefix_space=False, use_regex=not patterns)])


def train(pre_tokenizer, normalizer=None, alphabet=True, **options):
    tokenizer = Tokenizer(models.BPE(**options))
    tokenizer.pre_tokenizer, tokenizer.normalizer = pre_tokenizer, normalizer
    trainer = trainers.BpeTrainer(
        vocab_size=900,
        special_tokens=SPECIALS,
        initial_alphabet=pre.ByteLevel.alphabet() if alphabet else [],
        show_progress=False,
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.decoder = decoders.ByteLevel() if alphabet else None
    return tokenizer


def with_bos(tokenizer):
    tokenizer.post_processor = processors.Sequence(
        [processors.ByteLevel(), processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])]
    )
    return tokenizer


def llama2(pre_tokenizer=None, split_in_training=True):
    trained = train(pre.Metaspace(split=split_in_training), alphabet=False)
    model = json.loads(trained.to_str())["model"]
    vocab = model["vocab"] | {f"<0x{b:02X}>": len(model["vocab"]) + b for b in range(256)}
    merges = [tuple(merge) for merge in model["merges"]]
    options = {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True}
    tokenizer = Tokenizer(models.BPE(vocab, merges, **options))
    tokenizer.add_special_tokens(SPECIALS)
    tokenizer.pre_tokenizer = pre_tokenizer
    if pre_tokenizer is None:
        tokenizer.normalizer = norm.Sequence([norm.Prepend(MARK), norm.Replace(" ", MARK)])
    fuse = [decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence([decoders.Replace(MARK, " "), *fuse])
    return with_bos(tokenizer)


def phi3():
    tokenizer = llama2()
    tokenizer.add_special_tokens([AddedToken("<|end|>", rstrip=True, normalized=False)])
    return tokenizer


def falcon():
    digits = [pre.Digits(), pre.Split(Regex("[0-9][0-9][0-9]"), "isolated")]
    return train(pre.Sequence([pre.Punctuation("contiguous"), pre.ByteLevel(False), *digits]))


DEEPSEEK_V3 = [
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{SPACES}",
]
# Byte-level styles have the name that GGUF gives them.
BYTE_STYLES = {
    "gpt-2": lambda: train(byte_level()),
    "llama-bpe": lambda: with_bos(train(byte_level(gpt4(r"\p{N}{1,3}")), ignore_merges=True)),
    "dbrx": lambda: train(byte_level(gpt4(r"\p{N}{1,3}"))),
    "qwen2": lambda: train(byte_level(gpt4(r"\p{N}")), norm.NFC()),
    "smollm": lambda: train(pre.Sequence([pre.Digits(True), pre.ByteLevel(False)])),
    "falcon": falcon,
    "bloom": lambda: train(
        byte_level(" ?[^(\\s|[.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c])]+")
    ),
    "tekken": lambda: train(byte_level(cased("", r"\p{N}")), ignore_merges=True),
    "gpt-4o": lambda: train(byte_level(cased(CONTRACTION + "?", r"\p{N}{1,3}"))),
    "deepseek-v3": lambda: train(byte_level(*DEEPSEEK_V3)),
}
STYLES = BYTE_STYLES | {
    "llama2-legacy": llama2,
    "llama2-metaspace": lambda: llama2(pre.Metaspace(prepend_scheme="first", split=False)),
    "merges-across-spaces": lambda: llama2(split_in_training=False),
    "phi3": phi3,
}


@functools.cache
def style_json(name):
    return STYLES[name]().to_str()


def style(name):
    return Tokenizer.from_str(style_json(name))


def showing_cuts(pre_tokenizer=None, normalizer=None):
    """Spells text in bytes, with a space before each word, so that ids show every step's work."""
    vocab = {symbol: i for i, symbol in enumerate(sorted(pre.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocab | {MARK: 256}, []))
    cuts = [pre.ByteLevel(False, use_regex=False), pre.Metaspace(split=False)]
    tokenizer.pre_tokenizer = pre.Sequence([pre_tokenizer, *cuts] if pre_tokenizer else cuts)
    tokenizer.normalizer = normalizer
    tokenizer.add_special_tokens(SPECIALS)
    return tokenizer


def write_folder(folder, **files):
    """Writes tokenizer_json=... as tokenizer.json, and so on."""
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        if isinstance(content, Tokenizer):
            content = content.to_str()
        if isinstance(content, dict):
            content = json.dumps(content)
        data = content.encode() if isinstance(content, str) else content
        (folder / ".".join(name.rsplit("_", 1))).write_bytes(data)
    return folder


def train_sentencepiece(**options):
    """A tokenizer.model like Llama's, unless `options` say otherwise."""
    llama = {
        "model_type": "bpe",
        "vocab_size": 700,
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "allow_whitespace_only_pieces": True,
        "hard_vocab_limit": False,
    }
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS), model_writer=model, minloglevel=2, **(llama | options)
    )
    return model.getvalue()


def write_gguf(path, metadata):
    """Keys without a dot are under tokenizer.ggml. Lone integers are u32, as llama.cpp wants."""
    writer = gguf.GGUFWriter(path, "llama")
    adders = {str: writer.add_string, bool: writer.add_bool, int: writer.add_uint32}
    for key, item in metadata.items():
        add = adders.get(type(item), writer.add_array)
        add(key if "." in key else f"tokenizer.ggml.{key}", item)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def drive(path, action, number=0, records=(), status=0):
    given = b"".join(struct.pack("<I", len(record)) + record for record in records)
    command = [probe("tokenizer_probe"), path, action, str(number)]
    done = subprocess.run(command, input=given, capture_output=True, timeout=HANG_SECONDS)
    allowed = status if isinstance(status, tuple) else (status,)
    assert done.returncode in allowed, f"status {done.returncode}: {done.stderr}"
    return (done.stderr if done.returncode else done.stdout).decode()


def encode_with_peak(path, texts, flags=0):
    records = [text.encode() if isinstance(text, str) else text for text in texts]
    *ids, peak = map(json.loads, drive(path, "encode", flags, records).splitlines())
    return ids, peak


def encode(path, texts, flags=0):
    return encode_with_peak(path, texts, flags)[0]


def decode(path, sequences, show_special=False):
    """Decodes strictly token by token, so a split character raises an error."""
    records = [struct.pack(f"<{len(ids)}i", *ids) for ids in sequences]
    lines = drive(path, "decode", int(show_special), records).splitlines()
    return ["".join(bytes.fromhex(part).decode() for part in line.split()) for line in lines]


def describe(path):
    return json.loads(drive(path, "describe"))


def refusal(path):
    return drive(path, "describe", status=4)


def export(path, rows):
    """The GGUF metadata, and whether it comes with a caveat."""

    def unhex(item):
        if isinstance(item, list):
            return [unhex(member) for member in item]
        return bytes.fromhex(item).decode() if isinstance(item, str) else item

    metadata = {key: unhex(item) for key, item in json.loads(drive(path, "export", rows)).items()}
    caveat = metadata.pop("caveat")
    return metadata, caveat


def assert_encodes(path, texts, reference, flags=0):
    pairs = zip(texts, encode(path, texts, flags), strict=True)
    wrong = [(text, ids) for text, ids in pairs if ids != reference(text)]
    if wrong:
        text, ids = min(wrong, key=lambda pair: len(pair[0]))
        assert ids == reference(text), f"{len(wrong)} differ, such as {ascii(text[:300])}"


def ids_of(tokenizer, **options):
    return lambda text: tokenizer.encode(text, **options).ids
