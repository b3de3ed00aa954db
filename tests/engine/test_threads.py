"""Short runs of everything that has threads. `make test-threads` builds them with ThreadSanitizer,
which turns a race into a wrong exit status. The weights are f32, which is the least work a byte."""

import dataclasses
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import synthetic
from support.memory import budget_between, plan
from support.program import logits, snug
from support.serving import CHAT, TEXT, serving

DENSE = synthetic.Shape(layers=6, width=256, ffn=1024, vocabulary=288)
MIXTURE = dataclasses.replace(DENSE, layers=2, ffn=128, experts=32, experts_used=4)
TINY = synthetic.Shape(layers=1, width=64, ffn=64, heads=2, kv_heads=1, vocabulary=288)
TOKENS = [5, 80, 13, 200]


@pytest.mark.parametrize("shape", [DENSE, MIXTURE], ids=["weights", "experts"])
def test_streaming(tmp_path, shape):
    model = synthetic.write_gguf(tmp_path / "model.gguf", shape, "F32")
    flags = ("-t", 3, "-c", 32, "-b", 4)
    flags += budget_between(model, 0.1, *flags)
    assert plan(model, *flags)["streamed_bytes_per_token"] > 0
    expected, _ = logits(model, TOKENS, "-t", 2, n=4)
    assert logits(model, TOKENS, *flags, n=4)[0].tobytes() == expected.tobytes()


def test_converting(tmp_path):
    folder = synthetic.write_folder(tmp_path / "model", synthetic.TINY, "F32")
    for threads in (1, 3):
        snug("convert", folder, "-o", tmp_path / f"{threads}.gguf", "--type", "Q8_0", "-t", threads)
    assert (tmp_path / "1.gguf").read_bytes() == (tmp_path / "3.gguf").read_bytes()


def visit(server, number):
    """Every kind of client at once: whole and streamed, watching, wrong, and hanging up."""
    usual = {"max_tokens": 8, "seed": number, "ignore_eos": True, "stream": number % 4 < 2}
    chat = {"messages": [{"role": "user", "content": "Hi"}], **usual}
    server.begin(TEXT, {"prompt": "a", **usual, "max_tokens": 100}).close()
    with server.begin(CHAT, chat | {"max_tokens": 100, "stream": True}) as leaving:
        leaving.recv(1)
    assert server.post(CHAT, chat | {"logprobs": True, "top_logprobs": 2}).status == 200
    assert server.post(CHAT, chat | {"response_format": {"type": "json_object"}}).status == 200
    assert server.post(TEXT, {"prompt": [1, 2], "temperature": -1}).status == 400
    assert all(server.get(path).status == 200 for path in ("/health", "/plan", "/metrics"))


def test_serving(tmp_path):
    model = synthetic.write_gguf(tmp_path / "model.gguf", TINY, "F32")
    template = tmp_path / "chat.jinja"
    template.write_text("{% for message in messages %}{{ message.content }}{% endfor %}")
    flags = "-t", 2, "-c", 128, "-np", 3, "--chat-template-file", template
    with serving(model, *flags) as server, ThreadPoolExecutor(5) as clients:
        list(clients.map(lambda number: visit(server, number), range(10)))
        visits = clients.map(lambda number: visit(server, number), range(5))
        os.utime(model)
        list(visits)
        assert server.wait_for(requests_running=0, requests_waiting=0)["requests_failed_total"] == 0
