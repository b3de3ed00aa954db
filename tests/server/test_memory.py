"""The server stays inside its budget, whatever its clients do and for however long."""

import json
import os
import random
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

from support import synthetic
from support.memory import MIB, measures_memory
from support.program import SANITIZED
from support.serving import CHAT, TEXT, encode_request, least_budget, read_response, serving

CLIENTS, REQUESTS = 32, 600 if SANITIZED else 2000
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}, "s": {"type": "string"}}}
EXTRAS = [
    {},
    {"n": 2},
    {"stop": ["w1", "\n"], "logit_bias": {"70": 5}},
    {"logprobs": True, "top_logprobs": 20},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}}},
    {"tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]},
]


def good_request(rng):
    text = rng.choice(["", "A shared start. " * 4]) + rng.randbytes(rng.randrange(1, 30)).hex()
    body = {"max_tokens": rng.randrange(1, 24), "stream": rng.random() < 0.5}
    if rng.random() < 0.3:
        return TEXT, {**body, "prompt": text}
    return CHAT, {**body, "messages": [{"role": "user", "content": text}], **rng.choice(EXTRAS)}


def check_answer(response, body):
    assert response.status == 200, response.body
    last = response.chunks()[-1] if body["stream"] else response.json()
    assert last["choices"][0]["finish_reason"]


def ask(server, rng):
    path, body = good_request(rng)
    check_answer(server.post(path, body), body)


def read_slowly(server, rng):
    body = {"prompt": "a", "max_tokens": 150, "logprobs": 20, "stream": rng.random() < 0.5}
    with server.begin(TEXT, body, receive_bytes=4096) as connection:
        time.sleep(rng.uniform(0, 0.3))
        check_answer(read_response(connection), body)


def leave(server, rng):
    path, body = good_request(rng)
    data = encode_request("POST", path, {**body, "max_tokens": 100})
    sent = rng.choice([rng.randrange(len(data)), len(data), len(data)])
    with server.connect() as connection:
        connection.sendall(data[:sent])
        if sent == len(data) and body["stream"] and rng.random() < 0.5:
            connection.recv(1)


def send_malformed(server, rng):
    path, body = good_request(rng)
    data = json.dumps(body).encode()
    wrong = rng.choice([data[: rng.randrange(len(data))], rng.randbytes(300), b"[" * 5000])
    assert server.post(path, wrong).status == 400


def send_large(server, rng):
    size = rng.randrange(20_000, 300_000)
    filling = rng.choice(["a" * size, "a " * (size // 2), [[]] * (size // 4)])
    path, body = rng.choice(
        [(TEXT, {"prompt": filling}), (CHAT, {"messages": [{"role": "user", "content": filling}]})]
    )
    assert server.post(path, body).status in (400, 413, 429)


def soak(server, seeds):
    def act(seed):
        rng = random.Random(seed)
        kinds = {ask: 66, read_slowly: 3, leave: 15, send_malformed: 13, send_large: 3}
        rng.choices(list(kinds), kinds.values())[0](server, rng)

    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(act, seeds))
    return server.wait_for(requests_running=0, requests_waiting=0, connections=1)


def test_two_thousand_mixed_requests_stay_inside_the_budget(model, template):
    # Each client may ask for two answers at once, and each takes a place in the queue.
    flags = "-c", 512, "-t", 1, "-np", 8, "--queue", 2 * CLIENTS, *template
    budget = least_budget(model, *flags) + (8 * MIB if SANITIZED else 0)
    with serving(model, "--mem", f"{budget}B", *flags) as server:
        early = soak(server, range(REQUESTS // 4))
        resident = server.memory("VmRSS")
        late = soak(server, range(REQUESTS // 4, REQUESTS))
        assert late["server_bytes"] == early["server_bytes"]
        assert late["requests_failed_total"] == late["cache_reserved_tokens"] == 0
        if not SANITIZED:
            assert server.memory("VmHWM") <= server.state()["plan"]["peak_bytes"] <= budget
            assert server.memory("VmRSS") <= resident + MIB // 2


@measures_memory
def test_slots_give_way_to_a_small_budget(model, template, server):
    flags = "-c", 512, "-t", 1, *template
    budget = least_budget(model, *flags)
    with serving(model, "--mem", f"{budget}B", *flags) as small:
        assert small.state()["plan"]["sequences"] < server.state()["plan"]["sequences"] == 8
        ask(small, random.Random(0))
        assert small.memory("VmHWM") <= budget <= 32 * MIB


@measures_memory
def test_uploads_that_never_end_stay_inside_the_plan(model, template):
    with serving(model, "-c", 512, "-t", 1, *template) as server:
        limits = server.state()["limits"]
        data = encode_request("POST", TEXT, b" " * limits["body_bytes"], {"Cookie": "a" * 16_000})
        connections = [server.connect() for _ in range(limits["connections"] - 2)]
        for connection in connections:
            connection.sendall(data[:-1])
        ask(server, random.Random(0))
        for connection in connections:
            with connection:
                connection.sendall(b" ")
                assert read_response(connection).status in (400, 429)
        assert server.memory("VmHWM") <= server.state()["plan"]["peak_bytes"]


@measures_memory
def test_loading_again_stays_inside_the_least_budget(template, tmp_path):
    """The weights are streamed. The second file has one more layer, and needs no more memory."""
    shapes = (synthetic.Shape(layers=layers, width=512, ffn=2048) for layers in (3, 4))
    path, other = (
        synthetic.write_gguf(tmp_path / f"{shape.layers}.gguf", shape, "Q8_0") for shape in shapes
    )
    flags = "-c", 256, "-t", 2, *template
    budget = least_budget(other, *flags)
    with serving(path, "--mem", f"{budget}B", *flags) as server:
        assert server.state()["plan"]["streamed_bytes_per_token"] > 0
        for change in lambda: os.utime(path), lambda: shutil.copyfile(other, path):
            ask(server, random.Random(0))
            change()
        # On a stalling disk the copy outlasts the server's wait, and requests get 503 for a while.
        deadline = time.monotonic() + 60
        while server.get("/health").status != 200:
            assert time.monotonic() < deadline
            time.sleep(0.05)
        ask(server, random.Random(0))
        assert server.memory("VmHWM") <= budget
