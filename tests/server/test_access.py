"""Who may ask. Every request goes to the test's own server; only its headers name other places."""

import re

import openai
import pytest
from support.program import snug
from support.serving import TEXT, bearer, serving

BODY = {"prompt": "a", "max_tokens": 1}
APP = "https://app.example"


def test_the_default_is_loopback(server):
    assert "listening on http://127.0.0.1:" in server.notes


def test_only_known_host_names_are_answered(server):
    for host in "localhost", f"LocalHost:{server.port}", "127.0.0.1:1", "[::1]:80", "[::1]":
        assert server.get("/health", {"Host": host}).status == 200
    for host in "other.example", "localhost.example", "127.0.0.1.example:80", "[a.example]", "":
        assert server.get("/", {"Host": host}).status == 403
        assert server.post(TEXT, BODY, {"Host": host}).json()["error"]["code"] == "host_not_allowed"


def test_other_sites_start_no_work(server):
    before = server.state()["use"]["generated_tokens_total"]
    for headers, status in (
        ({"Origin": APP}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://localhost:3000"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Content-Type": "text/plain"}, 415),
    ):
        response = server.post(TEXT, BODY, headers)
        assert response.status == status and "Access-Control-Allow-Origin" not in response.headers
    assert server.send("OPTIONS", TEXT, headers={"Origin": APP}).status == 403
    assert server.state()["use"]["generated_tokens_total"] == before
    assert server.post(TEXT, BODY, {"Origin": "http://localhost"}).status == 200
    assert (
        server.post(TEXT, BODY, {"Content-Type": "application/x-www-form-urlencoded"}).status == 200
    )
    assert server.get("/", {"Sec-Fetch-Site": "cross-site"}).status == 200


def test_origins_and_names_can_be_allowed(model):
    flags = "--cors-origins", f"http://a.example, {APP}/", "--allowed-hosts", "llm.example"
    with serving(model, "-c", 64, "--api-key", "k", *flags) as server:
        asking = {"Origin": APP, "Access-Control-Request-Headers": "authorization"}
        granted = server.send("OPTIONS", TEXT, headers=asking)
        assert (granted.status, granted.headers["Access-Control-Allow-Headers"]) == (
            204,
            "authorization",
        )
        response = server.post(
            TEXT, BODY, {"Origin": APP, "Host": "llm.example:443", **bearer("k")}
        )
        assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (200, APP)
        assert server.post(TEXT, BODY, {"Origin": f"{APP}.example", **bearer("k")}).status == 403


def test_a_key_guards_all_but_health_and_the_page(model):
    with serving(model, "-c", 64, env={"SNUG_API_KEY": "first,second"}) as server:
        for path in "/v1/models", "/v1/models/tiny.gguf", "/plan", "/metrics":
            assert server.get(path).status == 401
            assert server.get(path, bearer("second")).status == 200
        assert server.get("/health").status == server.get("/").status == 200
        for key in "", "firs", "firstt", "first,second", "FIRST":
            assert server.post(TEXT, BODY, bearer(key)).status == 401
        with pytest.raises(openai.AuthenticationError):
            server.client("wrong").models.list()
        assert server.client("first").models.list().data


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_key_files_as_editors_save_them(model, tmp_path, encoding):
    path = tmp_path / "keys.txt"
    path.write_bytes("a,b\r\n\r\n# old\r\n  last ".encode(encoding))
    with serving(model, "-c", 64, "--api-key-file", path) as server:
        statuses = [
            server.get("/plan", bearer(key)).status for key in ("a,b", "last", "a", "# old")
        ]
        assert statuses == [200, 200, 401, 401]


def test_a_comment_after_a_key_is_no_part_of_it(model, tmp_path):
    path = tmp_path / "keys.txt"
    path.write_text("first # Ann's\nsecond\t#Bo # left\nthi#rd\n  # fourth\n")
    with serving(model, "-c", 64, "--api-key-file", path) as server:
        for key in "first", "second", "thi#rd":
            assert server.get("/plan", bearer(key)).status == 200
        for key in "first # Ann's", "Ann's", "thi", "fourth", "":
            assert server.get("/plan", bearer(key)).status == 401


def test_beyond_loopback_the_server_makes_a_key(model):
    keys = set()
    for _ in range(2):
        with serving(model, "-c", 64, "--host", "0.0.0.0") as server:
            assert server.post(TEXT, BODY).status == server.get("/metrics").status == 401
            keys.add(key := re.search(r"API key: (\w{32})\n", server.notes)[1])
            assert server.post(TEXT, BODY, bearer(key)).status == 200
            assert server.get("/").status == server.get("/health").status == 200
    assert len(keys) == 2
    with serving(model, "-c", 64, "--host", "0.0.0.0", "--api-key", "own") as server:
        assert "API key" not in server.notes
        assert server.post(TEXT, BODY, bearer("own")).status == 200


def test_keys_go_off_only_in_so_many_words(model, tmp_path):
    flags = "-c", 64, "--host", "0.0.0.0"
    with serving(model, *flags, "--no-api-key", env={"SNUG_API_KEY": "unused"}) as server:
        assert server.post(TEXT, BODY).status == 200 and "keys are off" in server.notes
    empty, keys = tmp_path / "empty.txt", tmp_path / "keys.txt"
    empty.write_text(" # none yet\n")
    keys.write_text("k")
    for wrong in (
        ("--api-key", ""),
        ("--api-key-file", empty),
        ("--api-key-file", "/dev/null"),
        ("--api-key", "k", "--no-api-key"),
        ("--api-key-file", keys, "--no-api-key"),
    ):
        assert wrong[0] in snug("serve", model, "--port", 0, *flags, *wrong, status=2).stderr
    refused = snug("serve", model, "--port", 0, *flags, env={"SNUG_API_KEY": ""}, status=2)
    assert "SNUG_API_KEY" in refused.stderr
