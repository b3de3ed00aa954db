"""The queue, clients that disconnect or read slowly, and shutting down."""

import contextlib
import signal
import time
from pathlib import Path

import pytest
from support.serving import TEXT, encode_request, has_data, read_response, serving

LONG = 1 << 17
ENDLESS = {"prompt": "a", "max_tokens": -1, "ignore_eos": True}
SHORT = {"prompt": "a", "max_tokens": 2}
VERBOSE = {**ENDLESS, "max_tokens": 600, "logprobs": 20}


@pytest.fixture(scope="module")
def narrow(model):
    with serving(model, "-c", LONG, "-t", 1, "-np", 1, "--queue", 2) as server:
        yield server


def test_requests_wait_in_order_and_then_get_429(narrow):
    with contextlib.ExitStack() as stack:
        connections = []
        for waiting, body in enumerate([ENDLESS, {**ENDLESS, "stream": True}, SHORT]):
            connections.append(stack.enter_context(narrow.begin(TEXT, body)))
            narrow.wait_for(requests_running=1, requests_waiting=waiting)
        refused = narrow.post(TEXT, SHORT)
        assert refused.status == 429 and int(refused.headers["Retry-After"]) >= 1
        assert refused.json()["error"]["type"] == "rate_limit_error"
        first, second, third = connections
        first.close()
        assert second.recv(12) == b"HTTP/1.1 200" and not has_data(third)
        second.close()
        assert read_response(third).status == 200


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompt", ["a", [5] * (LONG - 1)], ids=["decoding", "mid-prompt"])
def test_a_disconnect_frees_its_slot_or_its_place(narrow, prompt, stream):
    before = narrow.wait_for(requests_running=0)
    body = {**ENDLESS, "prompt": prompt, "stream": stream}
    with narrow.begin(TEXT, body):
        narrow.wait_for(requests_running=1)
        with narrow.begin(TEXT, body):
            narrow.wait_for(requests_waiting=1)
        narrow.wait_for(requests_running=1, requests_waiting=0)
    after = narrow.wait_for(requests_running=0, cache_reserved_tokens=0)
    assert after["requests_abandoned_total"] == before["requests_abandoned_total"] + 2
    assert after["generated_tokens_total"] < before["generated_tokens_total"] + LONG // 2


def test_a_request_waits_for_pages_and_is_not_overtaken(model):
    """A cache that cannot spill must have room for a request's prompt."""
    flags = "-c", LONG, "--cache-tokens", LONG, "--spill", "none", "-b", 64, "-t", 1
    most, other = ({**ENDLESS, "prompt": [token] * (LONG * 3 // 4)} for token in (5, 6))
    with serving(model, *flags) as server:
        with server.begin(TEXT, most) as first:
            server.wait_for(requests_running=1)
            assert server.post(TEXT, SHORT).status == 200
            with server.begin(TEXT, other):
                server.wait_for(requests_waiting=1)
                with server.begin(TEXT, SHORT) as small:
                    server.wait_for(requests_running=1, requests_waiting=2)
                    assert not has_data(small, 0.1)
                    first.close()
                    assert read_response(small).status == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_slow_reader_holds_no_slot_and_loses_nothing(narrow, stream):
    body = {**VERBOSE, "stream": stream}
    with narrow.begin(TEXT, body, receive_bytes=4096) as slow:
        assert has_data(slow, 60)
        assert narrow.post(TEXT, SHORT).status == 200
        response = read_response(slow)
    parts = response.chunks() if stream else [response.json()]
    scores = [part["choices"][0]["logprobs"] for part in parts]
    assert sum(len(each["tokens"]) for each in scores if each) == 600


def test_status_does_not_wait_for_a_pass(model):
    """A pass takes under a second, and a client on a busy machine may miss one."""

    def answers_inside_a_pass(token):
        before = server.state()["use"]["generated_tokens_total"]
        with server.begin(TEXT, {"prompt": [token] * 2048}) as asking:
            while not (server.state()["use"]["requests_running"] or has_data(asking, 0.005)):
                pass
            assert server.get("/health").status == 200
            metrics = server.get("/metrics").body
            assert read_response(asking).status == 200
        return b"snug_generated_tokens_total %d\n" % before in metrics

    with serving(model, "-c", 2048, "-b", 2048, "-t", 1, "--kernels", "scalar") as server:
        assert any(map(answers_inside_a_pass, range(5, 10)))


def test_clients_that_stall_are_cut_off_but_not_those_that_wait(model):
    with (
        serving(model, "-c", LONG, "-t", 1, "--timeout", 1) as server,
        server.begin(TEXT, ENDLESS) as waiting,
        server.begin(TEXT, {**VERBOSE, "stream": True}, receive_bytes=4096),
        server.connect() as idle,
        server.connect() as headers,
        server.connect() as body,
    ):
        headers.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\nX: ")
        body.sendall(encode_request("POST", TEXT, headers={"Content-Length": 9999}))
        for _ in range(600):
            dripping = [each for each in (headers, body) if not has_data(each)]
            if not dripping:
                break
            for each in dripping:
                each.send(b" ")
            time.sleep(0.1)
        assert not dripping and idle.recv(1) == b""
        server.wait_for(requests_timed_out_total=2, requests_running=1)
        assert not has_data(waiting)


def test_an_idle_connection_gives_way_when_all_are_taken(model):
    with (
        serving(model, "-c", 64, "--max-connections", 2, "--timeout", 3600) as server,
        server.connect() as oldest,
        server.connect(),
    ):
        assert server.state()["use"]["connections"] == 2
        assert oldest.recv(1) == b""


def test_an_idle_server_wakes_only_to_follow_the_machine(model):
    """It does so twice a second, so it soon passes a fifth of a second without running at all."""

    def switches():
        statuses = Path(f"/proc/{server.process.pid}/task").glob("*/status")
        lines = [line for status in statuses for line in status.read_text().splitlines()]
        return [line for line in lines if "ctxt_switches" in line or line.startswith("State")]

    def sleeps_for_a_while():
        before = switches()
        time.sleep(0.2)
        return switches() == before and not any("running" in line for line in before)

    with serving(model, "-c", 64, "-t", 2) as server, server.begin(TEXT, SHORT) as kept:
        assert read_response(kept).status == 200
        assert any(sleeps_for_a_while() for _ in range(50))


def test_sigterm_finishes_what_was_taken_and_takes_no_more(model):
    with (
        serving(model, "-c", LONG, "-t", 1, "-np", 1) as server,
        server.connect() as idle,
        server.begin(TEXT, {**ENDLESS, "stream": True}) as running,
    ):
        server.wait_for(requests_running=1)
        with server.begin(TEXT, {**SHORT, "stream": True}) as queued:
            server.wait_for(requests_waiting=1)
            server.process.send_signal(signal.SIGTERM)
            assert idle.recv(1) == b""
            with pytest.raises(ConnectionRefusedError):
                server.connect()
            for _ in range(20):
                assert running.recv(65536)
            running.close()
            assert read_response(queued).chunks()
        assert server.process.wait(60) == 0
