"""Wrong requests and wrong command lines."""

import openai
import pytest
from support import synthetic
from support.program import snug
from support.serving import CHAT, TEXT, encode_request, read_response, serving

GOOD = {
    CHAT: {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1},
    TEXT: {"prompt": "a", "max_tokens": 1},
}


def error_of(response, status):
    assert response.status == status, response.body
    error = response.json()["error"]
    assert {"message", "type", "param", "code"} <= error.keys()
    return error


WRONG_PARAMETERS = [
    (CHAT, "n", 0),
    (CHAT, "n", 33),
    (CHAT, "mirostat", 2),
    (CHAT, "service_tier", "flex"),
    (CHAT, "store", True),
    (CHAT, "audio", {"voice": "alloy"}),
    (CHAT, "modalities", ["text", "audio"]),
    (CHAT, "functions", [{"name": "f"}]),
    (CHAT, "prompt", "a"),
    (CHAT, "max_tokens", 0),
    (CHAT, "max_completion_tokens", 1.5),
    (CHAT, "temperature", -1),
    (CHAT, "temperature", "hot"),
    (CHAT, "top_p", float("nan")),
    (CHAT, "top_logprobs", 2),
    (CHAT, "stream", "yes"),
    (CHAT, "stream_options", {"continuous_usage_stats": True}),
    (CHAT, "seed", 2**64),
    (CHAT, "stop", [1]),
    (CHAT, "stop", ["a"] * 65),
    (CHAT, "stop", "a\0b"),
    (CHAT, "logit_bias", {"512": 1}),
    (CHAT, "logit_bias", {"-0": 1}),
    (CHAT, "logit_bias", {"5": 101}),
    (CHAT, "prediction", "text"),
    (CHAT, "prediction", {"content": "a"}),
    (CHAT, "prediction", {"type": "content"}),
    (CHAT, "prediction", {"type": "content", "content": 1}),
    (CHAT, "prediction", {"type": "content", "content": ["a"]}),
    (CHAT, "prediction", {"type": "content", "content": [{"type": "image_url", "text": "a"}]}),
    (TEXT, "prediction", {"type": "content", "content": [{"type": "text", "text": None}]}),
    (TEXT, "prediction", {"type": "file", "content": "a"}),
    (TEXT, "echo", True),
    (TEXT, "best_of", 2),
    (TEXT, "suffix", "end"),
    (TEXT, "logprobs", 21),
    (TEXT, "response_format", {"type": "json_object"}),
    (TEXT, "prompt", None),
    (TEXT, "prompt", []),
    (TEXT, "prompt", [512]),
    (TEXT, "prompt", [1, "a"]),
    (TEXT, "prompt", ["a", 5]),
    (TEXT, "prompt", ["a"] * 33),
]


def test_a_wrong_parameter_is_refused_by_name(server):
    for path, name, given in WRONG_PARAMETERS:
        error = error_of(server.post(path, {**GOOD[path], name: given}), 400)
        assert error["param"] == name and name in error["message"]


def test_a_body_that_is_no_request_is_refused(server):
    deep = b'{"metadata":' + b"[" * 100_000
    for body in b"", b"{", b"[]", b"null", b'{"a":"\xff"}', b"{} {}", b"\xff\xfe{", deep:
        assert error_of(server.post(CHAT, body), 400)["code"] == "invalid_json"
    for messages in None, [], "hi", [{"content": "a"}]:
        assert "message" in error_of(server.post(CHAT, {"messages": messages}), 400)["message"]


def test_a_prompt_one_token_too_long_gets_both_counts(server):
    def chat(letters, **more):
        messages = [{"role": "user", "content": "a" * letters}]
        return server.post(CHAT, {"messages": messages, "max_tokens": 1, **more})

    fitting = 513 - chat(1).json()["usage"]["prompt_tokens"]
    assert chat(fitting).json()["usage"]["prompt_tokens"] == 512
    assert server.post(TEXT, {"prompt": [5] * 512}).status == 200
    for response in (
        chat(fitting + 1),
        chat(fitting + 1, stream=True),
        server.post(TEXT, {"prompt": [5] * 513}),
        server.post(TEXT, {"prompt": "a" * 511}),
    ):
        error = error_of(response, 400)
        assert error["code"] == "context_length_exceeded"
        assert "513" in error["message"] and "512" in error["message"]
    assert error_of(chat(100_000), 400)["prompt_tokens"] > 100_000


def test_an_answer_ends_with_the_context(server):
    answer = server.post(
        TEXT, {"prompt": [5] * 500, "max_tokens": 10**9, "ignore_eos": True}
    ).json()
    assert (answer["choices"][0]["finish_reason"], answer["usage"]["total_tokens"]) == (
        "length",
        512,
    )


def test_a_body_past_the_limit_is_refused_however_it_comes(server):
    limit = server.state()["limits"]["body_bytes"]
    body = b'{"prompt":"a"}'.ljust(limit)
    assert server.post(TEXT, body).status == 200
    assert str(limit) in error_of(server.post(TEXT, body + b" "), 413)["message"]
    chunks = b"%x\r\n%s \r\n0\r\n\r\n" % (limit + 1, body)
    error_of(
        server.post(TEXT, chunks, {"Content-Length": None, "Transfer-Encoding": "chunked"}), 413
    )
    for headers in (
        {"Content-Length": 1 << 40},
        {"Content-Length": limit + 1, "Expect": "100-continue"},
    ):
        error_of(server.post(TEXT, b"", headers), 413)


def test_wrong_paths_methods_and_types(server):
    listed = error_of(server.get("/v1/embeddings"), 404)["message"].split(" has ")[1].split(", ")
    assert {CHAT, TEXT, "/v1/models", "/health", "/v1/health", "/metrics", "/plan"} <= set(listed)
    error_of(server.get("/v1/models/other"), 404)
    error_of(server.get("/%ff%22%0a"), 404)
    error_of(server.post("/health", b"{}"), 405)
    assert server.get(CHAT).headers["Allow"] == "POST"
    for path in "/", "/index.html", "/v1/models/tiny.gguf":
        assert server.post(path, b"{}").headers["Allow"] == "GET, HEAD"
    error_of(server.post("/v1/completions/more", GOOD[TEXT]), 404)
    error_of(server.post(TEXT, GOOD[TEXT], {"Content-Encoding": "gzip"}), 415)
    with server.connect() as connection:
        connection.sendall(encode_request("GET", "/health", headers={"Cookie": "a" * 37_000}))
        assert read_response(connection).status == 431


def test_without_a_template_only_completions_answer(model):
    with serving(model, "-c", 64, "--alias", "org/name") as server:
        assert "--chat-template-file" in error_of(server.post(CHAT, GOOD[CHAT]), 400)["message"]
        assert server.post(TEXT, {**GOOD[TEXT], "model": "org/name"}).json()["model"] == "org/name"
        assert server.client().models.retrieve("org/name").id == "org/name"
        with pytest.raises(openai.NotFoundError):
            server.client().chat.completions.create(model="other", **GOOD[CHAT])


def test_a_server_that_cannot_work_does_not_start(server, model, tmp_path):
    assert "--port" in snug("serve", model, "--port", server.port, status=1).stderr
    for flags in (
        ("--api-key", " "),
        ("--api-key-file", tmp_path / "absent"),
        ("--cors-origins", "app.example"),
        ("--alias", ""),
    ):
        assert flags[0] in snug("serve", model, "--port", 0, *flags, status=2).stderr
    folder = synthetic.write_folder(tmp_path / "folder")
    assert "tokenizer" in snug("serve", folder, "--port", 0, status=4).stderr
