"""Clients that wait long keep their connections, and clients that stall keep nobody out."""

import contextlib
import http.client
import json
import os
import resource
import shutil
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.memory import measures_memory
from support.program import snug
from support.serving import PATIENCE_SECONDS, TEXT, encode_request, has_data, read_response, serving

LONG = 1 << 17
ONE_SLOT = "-c", LONG, "-t", 1, "-np", 1, "--timeout", 86400
ENDLESS = {"prompt": "a", "max_tokens": -1, "ignore_eos": True}
SHORT = {"prompt": "a", "max_tokens": 2, "ignore_eos": True}
COMMENT = b": keep-alive\n\n"


def pass_time(server, clock, seconds):
    clock.advance(seconds)
    assert server.get("/health").status == 200


def begin_response(connection):
    assert has_data(connection, PATIENCE_SECONDS)
    response = http.client.HTTPResponse(connection)
    response.begin()
    assert response.status == 200
    return response


def test_a_queued_stream_gets_comments_and_then_its_answer(model, clock):
    with serving(model, *ONE_SLOT, env=clock.env) as server, server.begin(TEXT, ENDLESS) as first:
        server.wait_for(requests_running=1)
        with server.begin(TEXT, {**SHORT, "stream": True}) as queued:
            server.wait_for(requests_waiting=1)
            pass_time(server, clock, 15)
            response = begin_response(queued)
            assert response.read(len(COMMENT)) == COMMENT
            pass_time(server, clock, 9)  # the server's own timer does the rest
            assert response.read(len(COMMENT)) == COMMENT
            first.close()
            assert response.read().endswith(b"data: [DONE]\n\n")


@pytest.mark.parametrize("silence", ["one long pass", "text held back"])
def test_a_running_stream_that_has_nothing_to_say_gets_comments(model, clock, silence):
    if silence == "one long pass":
        body, flags = {"prompt": [5] * (LONG - 9)}, ("-b", 4096, "--kernels", "scalar")
    else:
        body, flags = {**ENDLESS, "logit_bias": {"1": 100}}, ()  # a token without text
    with (
        serving(model, *ONE_SLOT, *flags, env=clock.env) as server,
        server.begin(TEXT, {**body, "stream": True}) as waiting,
    ):
        server.wait_for(requests_running=1)
        pass_time(server, clock, 15)
        with begin_response(waiting) as response:
            assert response.read(len(COMMENT)) == COMMENT
            pass_time(server, clock, 15)
            assert response.read(len(COMMENT)) == COMMENT


@pytest.mark.parametrize("stream", [False, True])
def test_openais_client_reads_an_answer_that_was_kept_alive(model, template, clock, stream):
    def ask():
        messages = [{"role": "user", "content": "a"}]
        answer = server.client().chat.completions.create(
            model="any", messages=messages, max_tokens=8, temperature=0, stream=stream
        )
        if stream:
            return "".join(chunk.choices[0].delta.content or "" for chunk in answer)
        return answer.choices[0].message.content

    with (
        serving(model, *ONE_SLOT, *template, env=clock.env) as server,
        ThreadPoolExecutor() as pool,
    ):
        with server.begin(TEXT, ENDLESS):
            server.wait_for(requests_running=1)
            late = pool.submit(ask)
            server.wait_for(requests_waiting=1)
            for _ in range(3):
                pass_time(server, clock, 290)
        assert late.result() == ask()


@pytest.mark.parametrize("fails", [False, True])
def test_a_whole_answer_holds_back_its_status_until_node_would_hang_up(
    model, clock, tmp_path, fails
):
    path = shutil.copy(model, tmp_path)
    with (
        serving(path, *ONE_SLOT, env=clock.env, status=4 if fails else 0) as server,
        server.begin(TEXT, ENDLESS) as first,
    ):
        server.wait_for(requests_running=1)
        with server.begin(TEXT, SHORT) as queued:
            server.wait_for(requests_waiting=1)
            pass_time(server, clock, 100)
            assert not has_data(queued)
            pass_time(server, clock, 190)
            response = begin_response(queued)
            if fails:
                os.truncate(path, 100)
                with pytest.raises(http.client.IncompleteRead) as broken:
                    response.read()
                assert json.loads(broken.value.partial)["error"]["code"] == "model_unavailable"
                server.wait_for_note("waiting for a model")
            else:
                first.close()
                assert json.loads(response.read())["usage"]["completion_tokens"] == 2


def stall(stack, server, count, data):
    for _ in range(count):
        stack.enter_context(server.connect()).sendall(data)


@pytest.mark.parametrize("sent", [0, 1, 20_000])
def test_stalled_uploads_give_way(model, sent):
    """Nothing times out in this test's lifetime."""
    data = encode_request("POST", TEXT, b" " * sent, {"Content-Length": 500_000})
    with serving(model, *ONE_SLOT) as server, contextlib.ExitStack() as stack:
        running = stack.enter_context(server.begin(TEXT, ENDLESS))
        stall(stack, server, 3 * server.state()["limits"]["connections"], data)
        with server.connect() as asking:
            asking.sendall(encode_request("GET", "/health"))
            assert has_data(asking, 30) and read_response(asking).status == 200
        assert not has_data(running)


@measures_memory
def test_stalled_uploads_give_up_their_memory(model, clock):
    with serving(model, *ONE_SLOT, env=clock.env) as server, contextlib.ExitStack() as stack:
        body = json.dumps(SHORT).encode().ljust(server.state()["limits"]["body_bytes"])
        before = server.state()["use"]["server_bytes"]
        stall(stack, server, 3, encode_request("POST", TEXT, body)[:-1])
        deadline = time.monotonic() + PATIENCE_SECONDS
        while server.state()["use"]["server_bytes"] < before + 3 * len(body):
            assert time.monotonic() < deadline
        pass_time(server, clock, 2)
        assert server.post(TEXT, body).status == 200


def test_readers_that_stall_give_way(model, clock):
    verbose = {**ENDLESS, "max_tokens": 600, "logprobs": 20}
    with (
        serving(model, *ONE_SLOT, "--max-connections", 1, env=clock.env) as server,
        server.begin(TEXT, verbose, receive_bytes=4096) as slow,
    ):
        assert has_data(slow, 60)
        with server.connect() as asking:
            asking.sendall(encode_request("GET", "/health"))
            for _ in range(100):
                clock.advance(6)
                with contextlib.suppress(OSError):  # it may have been cut already
                    slow.send(b" ")
                if has_data(asking, 0.2):
                    break
            assert has_data(asking) and read_response(asking).status == 200


def test_every_way_to_end_frees_the_connection(server):
    stream = encode_request("POST", TEXT, {**SHORT, "stream": True})
    with server.connect() as old, server.connect() as cut_short, server.connect() as half_closed:
        old.sendall(stream.replace(b"HTTP/1.1", b"HTTP/1.0"))
        assert read_response(old).chunks()
        cut_short.sendall(stream[:-1])
        cut_short.shutdown(socket.SHUT_WR)
        half_closed.sendall(encode_request("GET", "/health"))
        half_closed.shutdown(socket.SHUT_WR)
        assert read_response(half_closed).status == 200
        assert has_data(cut_short, 30) and has_data(half_closed, 30)
        server.wait_for(connections=1)


def limit_descriptors(soft, hard):
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_it_answers_with_more_descriptors_open_than_select_takes(model):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if hard < 2048:
        pytest.skip("the hard limit on open files is too low")

    def leak_descriptors():
        limit_descriptors(1110, hard)
        for descriptor in range(3, 1100):
            os.dup2(0, descriptor)

    with serving(model, "-c", 64, close_fds=False, preexec_fn=leak_descriptors) as server:
        assert server.get("/health").status == 200
        assert server.post(TEXT, {**SHORT, "stream": True}).chunks()
        assert "ulimit" not in server.notes


def test_a_low_limit_on_descriptors_shortens_the_queue_and_blocks_nothing(model):
    with (
        serving(model, *ONE_SLOT, preexec_fn=lambda: limit_descriptors(24, 24)) as server,
        contextlib.ExitStack() as stack,
    ):
        assert "ulimit -n leaves room" in server.notes
        stall(stack, server, 40, encode_request("POST", TEXT, ENDLESS))
        assert server.get("/health").status == 200
        assert server.post(TEXT, SHORT).status == 429
    refused = snug("serve", model, "--port", 0, wrapper=["prlimit", "--nofile=10"], status=1)
    assert "ulimit -n" in refused.stderr
