"""Downloads and range reads against a mock hub that misbehaves."""

import fcntl
import json
import os
import pwd
import random
import shutil
import signal
import ssl
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import synthetic
from support.cli import start
from support.mock_hub import MockHub, blob_name, files_under
from support.program import SANITIZED, SNUG, snug
from support.serving import refusing

NAME = "model.safetensors"
WEIGHTS = random.Random(1).randbytes(3_000_000)
FILES = {"config.json": b"{}", "tokenizer.json": b"[]", "added_tokens.json": b"", NAME: WEIGHTS}
BLOB = f"models--org--m/blobs/{blob_name(NAME, WEIGHTS)}"
TOKEN = "hf_madeUpForThisTest"


@pytest.fixture
def hub(user):
    user.hub.publish("org/m", FILES)
    return user.hub


def spoil(hub, when, times=None, **changes):
    """Changes the replies that `when` picks, or the first few of them."""
    spoiled = []

    def tamper(request, reply):
        if when(request) and len(spoiled) != times:
            spoiled.append(request)
            vars(reply).update(changes, headers=reply.headers | changes.get("headers", {}))

    hub.tamper = tamper
    return spoiled


def weights(request):
    return request.at_store


def download(request):
    """Whether a request is for the weights themselves, and not only for their headers."""
    return weights(request) and request.range.endswith(f"-{len(WEIGHTS) - 1}")


def description(request):
    return request.method == "HEAD" and request.path.endswith(NAME)


def listing(request):
    return request.path.startswith("/api/")


def leave_partial(user, content):
    path = user.cache / f"{BLOB}.incomplete"
    path.parent.mkdir(parents=True)
    path.write_bytes(content)


@pytest.mark.parametrize("redirects", [True, False])
def test_the_cache_has_the_standard_layout(user, hub, redirects):
    hub.redirects = redirects
    snapshot = user.pull("org/m")
    home = user.cache / "models--org--m"
    assert snapshot == home / "snapshots" / (home / "refs/main").read_text()
    assert files_under(snapshot) == FILES
    assert files_under(home / "blobs") == {blob_name(*file): file[1] for file in FILES.items()}
    assert str((snapshot / NAME).readlink()) == f"../../blobs/{blob_name(NAME, WEIGHTS)}"


@pytest.mark.parametrize(
    ("env", "place"),
    [
        ({"XDG_CACHE_HOME": "x"}, "x/huggingface/hub"),
        ({"XDG_CACHE_HOME": "x", "HF_HOME": "~/h"}, "h/hub"),
        ({"HF_HOME": "h", "HF_HUB_CACHE": "c"}, "c"),
    ],
)
def test_the_cache_can_move(user, hub, env, place):
    user.pull("org/m", **env)
    assert (user.home / place / BLOB).read_bytes() == WEIGHTS


def test_the_cache_is_found_without_home(user):
    """Offline, so that nothing is written there."""
    message = user.refusal("org/absent", 1, HOME=None, HF_HUB_OFFLINE="1")
    assert f"{pwd.getpwuid(os.getuid()).pw_dir}/.cache/huggingface/hub/models--org" in message


def test_only_pull_looks_for_a_newer_revision(user, hub):
    old = user.pull("org/m")
    hub.publish("org/m", FILES | {"config.json": b"{ }"})
    hub.requests.clear()
    assert [user.find("org/m", need) for need in ("weights", "headers", "tokenizer")] == [old] * 3
    assert user.pull("org/m", HF_HUB_OFFLINE="true") == old
    shutil.rmtree(user.cache / "models--org--m/.snug")
    assert user.find("org/m") == old
    assert not hub.requests
    new = user.pull("org/m")
    assert files_under(new)["config.json"] == b"{ }" and user.find("org/m") == new
    assert hub.sent_bytes(NAME) == 0


def test_a_failed_update_leaves_the_old_revision_in_use(user, hub):
    old = user.pull("org/m")
    hub.publish("org/m", FILES | {NAME: b"newer"})
    spoil(hub, weights, status=404)
    assert "HTTP 404" in user.refusal("org/m", 4)
    assert user.find("org/m") == old


def test_offline_without_the_model(user, hub):
    assert "HF_HUB_OFFLINE" in user.refusal("org/m", 1, HF_HUB_OFFLINE="1")
    assert not hub.requests


def test_without_a_network_the_cache_still_serves(user, hub):
    snapshot = user.pull("org/m")
    (snapshot / "tokenizer.json").unlink()
    hub.front.shutdown()
    hub.front.server_close()
    with refusing(hub.front.server_port):
        assert user.find("org/m") == snapshot
        assert "check the network" in user.refusal("org/m", 1)


def replace_link(path, make):
    path.unlink()
    make(path)


DAMAGE = {
    "reversed": lambda path: path.write_bytes(path.read_bytes()[::-1]),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:1]),
    "dangling": lambda path: path.resolve().unlink(),
    "another blob": lambda path: replace_link(path, lambda p: p.symlink_to("tokenizer.json")),
    "no link": lambda path: replace_link(path, lambda p: p.write_bytes(FILES[p.name][::-1])),
}


@pytest.mark.parametrize("name", [NAME, "config.json"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_pull_repairs_the_cache(user, hub, name, damage):
    DAMAGE[damage](user.pull("org/m") / name)
    hub.requests.clear()
    assert files_under(user.pull("org/m")) == FILES
    assert not any(hub.sent_bytes(other) for other in FILES if other != name)


def test_a_new_revision_does_not_inherit_damage(user, hub):
    DAMAGE["reversed"](user.pull("org/m") / NAME)
    hub.publish("org/m", FILES)
    assert files_under(user.pull("org/m")) == FILES


def test_a_damaged_file_stays_until_it_is_replaced(user, hub):
    path = user.pull("org/m") / NAME
    DAMAGE["reversed"](path)
    spoil(hub, download, status=404)
    user.refusal("org/m", 4)
    assert path.read_bytes() == WEIGHTS[::-1]


def test_pull_reports_damage_when_it_is_offline(user, hub):
    DAMAGE["reversed"](user.pull("org/m") / NAME)
    assert f"{NAME} is damaged" in user.refusal("org/m", 1, HF_HUB_OFFLINE="1")


def test_dropped_connections_resume(user, hub):
    spoiled = spoil(hub, download, cut_after=450_000)
    assert files_under(user.pull("org/m")) == FILES
    assert len(spoiled) == 7 and sum(request.sent_bytes for request in spoiled) == len(WEIGHTS)


def test_a_stalled_connection_is_replaced(user, hub):
    over = threading.Event()
    spoil(hub, download, 1, cut_after=0, hold=over)
    assert files_under(user.pull("org/m", HF_HUB_DOWNLOAD_TIMEOUT="1")) == FILES
    over.set()


@pytest.mark.parametrize("fault", [{"status": 503}, {"status": 429}, {"cut_after": 20}])
def test_the_listing_is_tried_again(user, hub, fault):
    spoil(hub, listing, 1, **fault)
    assert files_under(user.pull("org/m")) == FILES


def test_retries_are_bounded(user, hub):
    spoiled = spoil(hub, weights, status=500)
    assert "500" in user.refusal("org/m", 1)
    assert len(spoiled) == 5


@pytest.mark.parametrize(
    ("when", "headers"),
    [
        (listing, {"RateLimit": '"api";r=0;t=1'}),
        (description, {"RateLimit": '"day"; r=70; t=80000, "resolvers"; r=0; t=1'}),
        (download, {"Retry-After": 2}),
    ],
)
def test_a_rate_limit_is_waited_out(user, hub, when, headers):
    asked = []

    def limit(request, reply):
        if when(request):
            asked.append(time.monotonic())
            if len(asked) == 1:
                vars(reply).update(status=429, headers=headers, body=b"")

    hub.tamper = limit
    assert files_under(user.pull("org/m")) == FILES
    assert asked[1] - asked[0] >= 2


@pytest.mark.parametrize(("status", "remaining"), [(429, 7), (503, 0)])
def test_a_rate_limit_that_is_not_the_cause_is_not_waited_for(user, hub, status, remaining):
    spoil(hub, listing, 1, status=status, headers={"RateLimit": f'"api";r={remaining};t=86400'})
    assert files_under(user.pull("org/m")) == FILES


def test_a_wait_of_hours_is_refused_at_once(user, hub):
    spoiled = spoil(hub, listing, status=429, headers={"RateLimit": '"api";r=0;t=7199'})
    assert "try again in 120 minutes, or set HF_TOKEN" in user.refusal("org/m", 1)
    assert len(spoiled) == 1


@pytest.mark.parametrize(("command", "when"), [("pull", listing), ("plan", weights)])
def test_ctrl_c_ends_the_wait_for_a_rate_limit(user, hub, command, when):
    spoiled = spoil(hub, when, status=429, headers={"RateLimit": '"api";r=0;t=299'})
    with start(command, "org/m") as child:
        while not spoiled and child.poll() is None:
            time.sleep(0.01)
        child.send_signal(signal.SIGINT)
        assert child.wait(60) == 128 + signal.SIGINT
    assert len(spoiled) == 1


@pytest.mark.parametrize("ranges", [True, False])
def test_a_large_file_comes_in_bounded_ranges_or_else_at_once(user, hub, ranges):
    large = WEIGHTS * 12
    hub.publish("org/m", FILES | {NAME: large})
    hub.ranges, hub.largest_body = ranges, 32 << 20 if ranges else None
    assert (user.pull("org/m") / NAME).read_bytes() == large
    assert len(list(filter(weights, hub.requests))) == (3 if ranges else 2)  # one for the headers


def test_a_cancelled_download_resumes(user, hub):
    assert "cancelled" in user.locate("weights", "org/m", status=1, SNUG_CANCEL_AFTER="500000")
    kept = (user.cache / f"{BLOB}.incomplete").stat().st_size
    assert files_under(user.find("org/m")) == FILES
    assert hub.requests[-1].range == f"bytes={kept}-{len(WEIGHTS) - 1}"


def test_a_download_that_fills_the_disk_resumes(user, hub):
    said = snug("pull", "org/m", wrapper=("prlimit", "--fsize=1000000"), status=1).stderr
    assert "File too large" in said and not (user.cache / BLOB).exists()
    assert files_under(user.pull("org/m")) == FILES
    assert hub.requests[-1].range == f"bytes=1000000-{len(WEIGHTS) - 1}"


def test_ctrl_c_ends_a_wait_for_the_hub(user, hub):
    asked, ended = threading.Event(), threading.Event()
    hub.tamper = lambda request, _: weights(request) and (asked.set(), ended.wait(120))
    with start("pull", "org/m", env=os.environ | {"HF_HUB_DOWNLOAD_TIMEOUT": "600"}) as child:
        assert asked.wait(60)
        child.send_signal(signal.SIGINT)
        assert child.wait(60) == 128 + signal.SIGINT
    ended.set()
    assert files_under(user.pull("org/m")) == FILES


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize(
    "left",
    [WEIGHTS[:1000], b"damaged", WEIGHTS, WEIGHTS + b"!"],
    ids=["part", "bad", "all", "long"],
)
def test_whatever_an_earlier_run_left(user, hub, left, ranges):
    hub.ranges = ranges
    leave_partial(user, left)
    assert files_under(user.pull("org/m")) == FILES
    assert not list(user.cache.rglob("*.incomplete"))


@pytest.mark.parametrize(
    ("when", "changes", "words"),
    [
        (weights, {"body": WEIGHTS[::-1]}, "sha256 hash"),
        (lambda r: "moved" in r.path and "config" in r.path, {"body": b"[]"}, "sha1 hash"),
        (weights, {"body": WEIGHTS + b"!"}, "size of 3000000 bytes"),
        (weights, {"body": WEIGHTS + b"!", "headers": {"Content-Length": None}}, "size of"),
        (weights, {"status": 206, "headers": {"Content-Range": "bytes 5-9/3000000"}}, "range"),
        (description, {"headers": {"X-Linked-Etag": '"../../../escaped"'}}, "no valid size"),
        (description, {"headers": {"X-Linked-Size": 2**64 - 2}}, "no valid size"),
        (listing, {"body": b'{"sha": "../../../escaped", "siblings": []}'}, "HF_ENDPOINT"),
        (listing, {"body": b"<html>Sign in</html>"}, "sign in"),
        (listing, {"body": b" " * (13 << 20)}, "over 12"),
        (listing, {"status": 302, "headers": {"Location": "main"}}, "redirects"),
        (listing, {"status": 302, "headers": {"Location": "file:///absent"}}, "not https"),
    ],
)
def test_wrong_answers_never_enter_the_cache(user, hub, when, changes, words):
    spoil(hub, when, **changes)
    assert words in user.refusal("org/m", 1)
    assert not (user.cache / BLOB).exists() and not list(user.home.rglob("*escaped*"))
    hub.tamper = lambda request, reply: None
    assert files_under(user.find("org/m")) == FILES


def test_the_disk_must_have_room(user, hub):
    sizes = {"X-Linked-Size": 2**49, "Content-Range": f"bytes 0-16383/{2**49}"}
    spoil(hub, lambda request: request.path.endswith(NAME), headers=sizes)
    assert "of disk space" in user.refusal("org/m", 1)


@pytest.mark.parametrize(
    "name", ["../../../x.gguf", "HOME/x.gguf", "a/../../x.gguf", "\x1b[0m.gguf"]
)
def test_hostile_file_names(user, hub, name):
    name = name.replace("HOME", str(user.home))
    hub.publish("org/g", {name: b"!"})
    index = json.dumps({"weight_map": {"w": name}}).encode()
    hub.publish("org/s", {"config.json": b"{}", f"{NAME}.index.json": index, name: b"!"})
    assert "\x1b" not in user.refusal("org/g", 4) + user.refusal("org/s", 4)
    assert not list(user.home.rglob("*.gguf"))


def test_two_pulls_download_once(user, hub):
    spoiled = spoil(hub, download, cut_after=1_000_000)
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(user.pull, ["org/m"] * 2)
    assert first == second and files_under(first) == FILES
    assert sum(request.sent_bytes for request in spoiled) == len(WEIGHTS)


def test_the_lock_of_huggingface_hub_is_honoured(user, hub):
    leave_partial(user, WEIGHTS[:1000])
    lock = user.cache / ".locks" / f"{BLOB.replace('blobs/', '')}.lock"
    lock.parent.mkdir(parents=True)
    with lock.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        (user.cache / f"{BLOB}.incomplete").write_bytes(WEIGHTS)
        assert "cancelled" in user.locate("weights", "org/m", status=1, SNUG_CANCEL_AFTER="3000000")
    assert not any(map(weights, hub.requests))


@pytest.mark.parametrize("umask", ["000", "022", "077"])
def test_the_group_of_a_shared_cache_can_take_the_locks(user, hub, umask):
    snug("pull", "org/m", wrapper=("sh", "-c", f'umask {umask}; exec "$@"', "sh"))
    assert {lock.stat().st_mode & 0o777 for lock in user.cache.rglob("*.lock")} == {0o664}


def test_an_unwritable_cache(user, hub):
    (user.home / "file").touch()
    assert "set HF_HOME" in user.refusal("org/m", 1, HF_HOME="file/below")


@pytest.mark.parametrize("in_file", [True, False])
def test_the_token_goes_to_the_hub_alone(user, hub, in_file):
    hub.token = TOKEN
    user.cache.mkdir(parents=True)
    (user.cache.parent / "token").write_text(f"\ufeff{TOKEN}\r\n" if in_file else "hf_stale")
    assert files_under(user.pull("org/m", HF_TOKEN=None if in_file else TOKEN)) == FILES
    sent = {(request.at_store, request.authorization) for request in hub.requests}
    assert sent == {(False, f"Bearer {TOKEN}"), (True, None)}


def test_a_public_model_needs_no_valid_token(user, hub):
    hub.expired_token = TOKEN
    assert files_under(user.pull("org/m", HF_TOKEN=TOKEN)) == FILES
    assert sum(bool(request.authorization) for request in hub.requests) == 1


def test_an_expired_token_is_named_where_one_is_needed(user, hub):
    hub.expired_token, hub.token = TOKEN, "hf_another"
    assert "has expired" in user.refusal("org/m", 1, HF_TOKEN=TOKEN)
    assert "has expired" in user.refusal("org/private", 4, HF_TOKEN=TOKEN)


def test_gated_models(user, hub):
    hub.token = "hf_another"
    message = user.refusal("org/m", 1)
    assert "accept its terms at https://huggingface.co/org/m and set HF_TOKEN" in message
    message = user.refusal("org/m", 1, HF_TOKEN=TOKEN)
    assert "HTTP 403" in message and TOKEN not in message
    assert TOKEN not in user.refusal("org/m", 2, HF_TOKEN=f"{TOKEN}\nX-Other: 1")


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is needed to make a certificate")
def test_certificates_are_checked_and_https_is_kept(user):
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem"
    make += " -out own.pem -subj /CN=mock -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(make.split(), check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("own.pem", "key.pem")
    secure = MockHub(tls)
    secure.publish("org/m", FILES)
    endpoint = {"HF_ENDPOINT": secure.front.address}
    assert "CURL_CA_BUNDLE" in user.refusal("org/m", 1, **endpoint)
    assert "not https" in user.refusal("org/m", 1, CURL_CA_BUNDLE="own.pem", **endpoint)
    secure.redirects = False
    assert files_under(user.pull("org/m", SSL_CERT_FILE="own.pem", **endpoint)) == FILES
    secure.close()


def test_range_reads_give_the_file(user, hub):
    spoil(hub, weights, 1, cut_after=100)
    rng = random.Random(2)
    ranges = [(start, 50_000) for start in range(0, 2_500_000, 50_000)] + [(7, len(WEIGHTS) - 7)]
    ranges += [(rng.randrange(2_900_000), rng.randrange(100_000)) for _ in range(20)]
    read = user.locate("headers", "org/m", NAME, *[f"{start}:{size}" for start, size in ranges])
    assert read == b"".join(WEIGHTS[start : start + size] for start, size in ranges)
    assert len(list(filter(weights, hub.requests))) < 40 and not (user.cache / BLOB).exists()


def test_a_server_without_ranges_is_refused(user, hub):
    hub.ranges = False
    assert "ignores range requests" in user.locate("headers", "org/m", NAME, "0:8", status=1)


@pytest.mark.parametrize("kind", ["gguf", "safetensors"])
def test_plan_downloads_no_weights(user, kind):
    source = user.home / "source"
    if kind == "gguf":
        (source / "F16").mkdir(parents=True)
        synthetic.write_gguf(source / "F16/m.gguf")
    else:
        synthetic.write_folder(source)
    files = files_under(source)
    user.hub.publish("org/m", files)
    remote = snug("plan", "org/m", "--mem", "1G", "--json").json()
    assert user.hub.sent_bytes(kind) < sum(map(len, files.values())) / 20
    run = ["--tokens", "1,2", "-n", 4, "--temp", 0, "--json"]
    first = snug("run", "org/m", *run).json()
    assert first["tokens"] == snug("run", user.pull("org/m"), *run).json()["tokens"]
    local = snug("plan", "org/m", "--mem", "1G", "--json").json()
    assert all(remote[key] == local[key] for key in ("fits", "context", "weight_bytes"))


@pytest.mark.skipif(SANITIZED, reason="sanitizers add memory of their own")
def test_the_plan_counts_a_download(user):
    synthetic.write_gguf(user.home / "m.gguf")
    user.hub.publish("org/m", {"m.gguf": (user.home / "m.gguf").read_bytes()})
    result = snug("run", "org/m", "--tokens", "1,2", "-n", 30, "-c", 32, "--json")
    assert result.peak_bytes <= result.json()["planned_peak_bytes"]


def test_libcurl_is_not_loaded_at_start():
    assert "curl" not in subprocess.check_output(["ldd", SNUG], text=True)
