"""The server with speculative decoding, with a recurrent model, on IPv6, and with its log."""

import http.client
import re
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import synthetic
from support.program import snug
from support.serving import CHAT, TEXT, serving

HYBRID = synthetic.Shape(layers=4, width=64, ffn=64, heads=2, kv_heads=1, delta_heads=1)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return synthetic.write_gguf(tmp_path_factory.mktemp("server") / "hybrid.gguf", HYBRID, "Q8_0")


def converse(server, seed):
    """Two turns. The biases keep the answers to a few letters, so that drafts often hit."""
    letters = {str(3 + ord(letter)): 100 for letter in "ab"}
    body = {"max_tokens": 24, "seed": seed, "logit_bias": letters}
    messages = [{"role": "user", "content": f"{'A shared start. ' * 5}{seed}"}]
    for _ in range(2):
        answer = server.post(CHAT, {**body, "messages": messages}).json()
        messages += [answer["choices"][0]["message"], {"role": "user", "content": "And then?"}]
    return messages, answer["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("kind", ["model", "hybrid"])
@pytest.mark.parametrize("speculation", ["--draft", "-md"])
def test_speculation_and_batching_change_no_conversation(request, template, kind, speculation):
    path = request.getfixturevalue(kind)
    flags = "-c", 512, "-t", 1, *template
    with serving(path, "-np", 1, *flags) as plain:
        expected, cached = zip(*(converse(plain, seed) for seed in range(6)), strict=True)
    assert min(cached) > 80
    drafting = speculation, 4 if speculation == "--draft" else path
    with serving(path, "-np", 3, *drafting, *flags) as server, ThreadPoolExecutor(6) as pool:
        assert converse(server, 0)[0] == expected[0]
        server.post(TEXT, {"prompt": "a", "temperature": 0})  # a draft model knows of no biases
        assert server.state()["use"]["accepted_draft_tokens_total"] > 0
        assert tuple(pool.map(lambda seed: converse(server, seed)[0], range(6))) == expected


def test_it_listens_on_ipv6_loopback(model):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    with serving(model, "-c", 64, "-t", 1, "--host", "::1") as server:
        assert f"http://[::1]:{server.port}" in server.notes and "warning" not in server.notes
        connection = http.client.HTTPConnection("::1", server.port)
        origin = {"Origin": f"http://[::1]:{server.port}"}
        connection.request("POST", TEXT, '{"prompt": "a", "max_tokens": 1}', origin)
        assert connection.getresponse().status == 200
        connection.close()


def test_the_log_has_counts_and_nothing_that_a_client_wrote(model):
    body = {"prompt": [1, 5, 6], "max_tokens": 4, "ignore_eos": True}
    with serving(model, "-c", 1 << 16, "-t", 1, "--log-requests") as server:

        def logged():
            return re.sub(r"^snug: |, after [\d.]+ s|\n", "", server.process.stderr.readline())

        server.get("/health")
        name = server.post(TEXT, body).headers["X-Request-Id"]
        assert logged() == f"{TEXT}: 200, 3 prompt tokens (0 cached) and 4 new, id {name}"
        server.post(TEXT, {**body, "secret": 1})
        assert logged() == f"{TEXT}: 400 unsupported_parameter"
        server.get("/secret")
        assert logged() == "an unknown path: 404 unknown_url"
        with server.begin(TEXT, {**body, "max_tokens": -1}):
            server.wait_for(requests_running=1)
        assert logged().startswith(f"{TEXT}: the connection closed, id ")


def test_the_plan_says_how_the_slots_share_the_cache(model):
    def cache_line(tokens):
        flags = "--for", "serve", "-c", 4096, "-np", 8, "--cache-tokens", tokens, "--spill", "none"
        return re.search(r"= cache .*", snug("plan", model, *flags).stdout)[0]

    assert "4096 tokens shared by 8" in cache_line(4096) and " x " not in cache_line(4096)
    assert "8192 tokens shared by 8, each up to 4096 tokens" in cache_line(8192)
    assert "8 x 4096 tokens" in cache_line(8 * 4096)


def test_the_server_and_the_plan_command_report_the_same_figures(model):
    flags = "-c", 512, "-t", 1, "-np", 2, "--mem", "200M"
    planned = snug("plan", model, "--for", "serve", *flags, "--json").json()
    with serving(model, *flags) as server:
        served = server.state()["plan"]
    assert served.keys() - planned.keys() == {"server_bytes", "cache_tokens", "ranks"}
    # These two include the memory that each process happened to hold when it planned.
    for key in (served.keys() & planned.keys()) - {"overhead_bytes", "peak_bytes"}:
        assert served[key] == planned[key], key
