"""Drives replies through their probe, with real vocabularies and with an awkward small one."""

import json
import random
import subprocess
from dataclasses import dataclass, field

from tokenizers import Tokenizer, decoders, models
from tokenizers import pre_tokenizers as pre

from support.program import HANG_SECONDS, probe
from support.vocabularies import write_folder

CONTENT, REASONING, CALL, ARGUMENTS = range(4)
END = "<|stop|>"
MARKERS = """
<think> </think> <tool_call> </tool_call> [TOOL_CALLS] [ARGS] [CALL_ID] [THINK] [/THINK]
<|python_tag|> <|channel|> <|message|> <|start|> <|end|> <|constrain|> <|call|> <|return|>
<|channel> <channel|> <|tool_call> <tool_call|> <|"|> <|tool_response> <|tool_call|> <|unrelated|>
""".split()
# Tokens that straddle markers, values, escapes and characters.
FRAGMENTS = [
    *[b'{"', b'":', b'": "', b'",', b'", "', b'"}', b'"}}', b'"]', b"}}", b"]}", b'},{"', b'":{"'],
    *[
        b"}}\n</",
        b">\n",
        b'>{"',
        b">\n\n",
        b"\n</",
        b"\n\n",
        b"</",
        b".<",
        b"<<",
        b"><",
        b"|>",
        b"<|",
    ],
    *[
        b"\n</parameter>",
        b"\n</parameter>\n<",
        b"\n</parameter>\n</function>",
        b"parameter=",
        b"</function>",
        b"function",
        b"name",
    ],
    *[
        b"think",
        b"tool_call",
        b'|"|>,',
        b"true",
        b"null",
        b"None",
        b"12",
        b"00",
        b"0.",
        b"e-",
        b"\\u",
    ],
    *[
        b"\\ud83d",
        b'\\"',
        b"\\n",
        b"\xf0\x9f",
        b"\x98\x80",
        b'\x80"',
        b"\xc3\xa9",
        b"    ",
        b" the",
    ],
    *[b'":{}}', b'}}, {"name": "', b'<|"|>}', b'<|"|>,'],
]


@dataclass
class Answer:
    status: int
    kept: int
    error: str = ""
    outcome: str = ""
    content: str = ""
    reasoning: str = ""
    calls: list = field(default_factory=list)
    pushes: list = field(default_factory=list, repr=False)
    figures: dict = field(default_factory=dict, repr=False)

    def parsed_calls(self):
        return [(name, load(arguments)) for name, arguments in self.calls]

    def message(self):
        assert self.outcome == "ended", self
        return self.reasoning, self.content, self.parsed_calls()


def load(text):
    """JSON without Python's extensions, whose strings are real Unicode."""

    def refuse(word):
        raise ValueError(word)

    loaded = json.loads(text, parse_constant=refuse)
    json.dumps(loaded, ensure_ascii=False).encode()
    return loaded


def gather(result):
    answer = Answer(result["status"], result["kept"], figures=result)
    answer.error = bytes.fromhex(result.pop("error", "")).decode()
    answer.outcome = result.get("outcome", "")
    for push in result.pop("pushes", []):
        # Decoding each part alone proves that none splits a character.
        answer.pushes.append([(kind, bytes.fromhex(text).decode()) for kind, text in push])
        for kind, text in answer.pushes[-1]:
            assert text
            if kind == CONTENT:
                answer.content += text
            elif kind == REASONING:
                answer.reasoning += text
            elif kind == CALL:
                answer.calls.append([text, ""])
            else:
                answer.calls[-1][1] += text
    return answer


class Replies:
    def __init__(self, path):
        self.child = subprocess.Popen(
            [probe("reply_probe"), path], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        described = json.loads(self.child.stdout.readline())
        self.end = described["end"]
        self.tokens = [bytes.fromhex(token) for token in described["tokens"]]
        self.ids = {token: i for i, token in enumerate(self.tokens) if i != self.end}
        closing = [b'"', b"}", b"]", b",", b":", b">", b"\n</parameter>", b"</function>"]
        closing += [b"\n</parameter>\n<", b"parameter=", b"\n</parameter>\n</function>"]
        closing += [b'<|"|>}', b'<|"|>,']
        closing += [marker.encode() for marker in MARKERS]
        self.favourites = [self.end, *(self.ids[text] for text in closing if text in self.ids)]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.child.communicate(timeout=HANG_SECONDS)
        assert self.child.returncode == 0

    def ask(self, body, template="", **job):
        print(json.dumps({"template": template, "body": body, **job}), file=self.child.stdin)
        self.child.stdin.flush()
        return gather(json.loads(self.child.stdout.readline()))

    def cut(self, text, seed=None):
        """The longest tokens, or random ones; seed 0 gives single bytes."""
        rng, data, ids = random.Random(seed), text.encode() if isinstance(text, str) else text, []
        while data:
            fits = [n for n in range(1, min(len(data), 20) + 1) if data[:n] in self.ids]
            length = fits[-1] if seed is None else 1 if seed == 0 else rng.choice(fits)
            ids.append(self.ids[data[:length]])
            data = data[length:]
        return ids

    def say(self, body, text, template="", seed=None, end=True, **job):
        return self.ask(body, template, tokens=self.cut(text, seed) + [self.end] * end, **job)

    def walk(self, body, seed, template="", start="", steps=400, **job):
        job |= {"seed": seed, "steps": steps, "favourites": self.favourites}
        return self.ask(body, template, tokens=self.cut(start), **job)


def byte_alphabet():
    """GPT-2's printable character for each byte."""
    shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in shown]
    return {byte: chr(byte) for byte in shown} | {b: chr(256 + i) for i, b in enumerate(hidden)}


def write_vocabulary(folder, texts=FRAGMENTS, special_markers=True):
    alphabet = byte_alphabet()
    texts = dict.fromkeys([*(bytes([byte]) for byte in range(256)), *texts])
    vocab = {"".join(alphabet[byte] for byte in text): i for i, text in enumerate(texts)}
    tokenizer = Tokenizer(models.BPE(vocab, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre.ByteLevel(False), decoders.ByteLevel()
    tokenizer.add_special_tokens([END])
    (tokenizer.add_special_tokens if special_markers else tokenizer.add_tokens)(MARKERS)
    config = {"eos_token_id": tokenizer.token_to_id(END)}
    return write_folder(folder, tokenizer_json=tokenizer, config_json=config)


def formatted(schema, **more):
    described = {"name": "answer", "schema": schema, **more}
    return {"response_format": {"type": "json_schema", "json_schema": described}}


def tool(name, parameters, **more):
    function = {"name": name, "description": "A tool.", "parameters": parameters, **more}
    return {"type": "function", "function": function}
