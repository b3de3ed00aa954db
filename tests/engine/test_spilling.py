"""A KV cache that is larger than the budget. SNUG_SLOW_TESTS=1 makes the prompts longer."""

import contextlib
import functools
import os
import stat
import subprocess
import tempfile
from pathlib import Path

import pytest
from support.cli import GREEDY, start
from support.hungry import CONTEXT, TOKEN_BYTES
from support.memory import (
    MIB,
    assert_promise_kept,
    budget,
    measures_memory,
    plan,
    prompt,
    run,
    token_ids,
    ulimit,
)
from support.neighbours import wait_until
from support.program import SANITIZED, snug
from support.serving import TEXT, least_budget, read_response, serving

IS_SLOW = "SNUG_SLOW_TESTS" in os.environ
# The first is over a segment of 512 tokens, and ends within a page, where the answer goes on.
TOKENS, MOST_TOKENS = (4030, 8000) if IS_SLOW else (570, 2000)
QUANTISED = "-ctk", "q8_0", "-ctv", "q4_0"
CASES = {kind: (kind, ()) for kind in ("dense", "window", "hybrid", "shared", "experts")}
CASES["quantised"] = "dense", QUANTISED


@functools.cache
def floor_of(model, *flags):
    # A sanitizer's own memory can move the planner's count of the program by one step.
    return plan(model, *flags)["minimum_bytes"] + (4 * MIB if SANITIZED else 0)


def answer(model, tokens, *flags):
    """The report of a run that kept its budget, and the logits of six new tokens."""
    with tempfile.NamedTemporaryFile() as logits:
        result = run(model, *prompt(tokens), "-n", 6, "--logits", logits.name, *flags)
        return assert_promise_kept(result), Path(logits.name).read_bytes()


@pytest.mark.parametrize("case", CASES)
def test_a_spilled_cache_gives_the_logits_of_an_ample_budget(hungry, tmp_path, case):
    kind, flags = CASES[case]
    model = hungry(kind)
    ample, expected = answer(model, TOKENS, *flags)
    assert expected and ample["spill_written_bytes"] == 0
    floor = floor_of(model, *flags)
    for size in (floor, floor + (1 if flags else 6) * MIB):
        report, logits = answer(model, TOKENS, *flags, *budget(size), "--spill", tmp_path)
        assert logits == expected
        assert report["context"] == ample["context"] == CONTEXT
        assert SANITIZED or report["spill_read_bytes"] > 0


@measures_memory
def test_a_cache_of_several_budgets_is_written_once(hungry, tmp_path):
    model, flags = hungry("dense"), ("-b", 64, "-t", 2)
    floor, cache_bytes = floor_of(model, *flags), MOST_TOKENS * TOKEN_BYTES
    assert cache_bytes > 3 * floor
    report, logits = answer(model, MOST_TOKENS, *flags, *budget(floor), "--spill", tmp_path)
    assert logits == answer(model, MOST_TOKENS)[1]
    assert cache_bytes - floor < report["spill_written_bytes"] <= cache_bytes
    assert report["spill_read_bytes"] > 6 * (cache_bytes - floor)


@pytest.mark.parametrize("command", ["run", "serve"])
def test_every_budget_offers_the_trained_context(hungry, tmp_path, command):
    model, flags = hungry("hybrid"), ("--for", command, "--spill", tmp_path)
    if command == "serve":
        flags += ("-np", 2)
    floor = floor_of(model, *flags)
    for size in (floor, floor + 5 * MIB, 3 * floor, 30 * floor):
        planned = plan(model, *flags, *budget(size))
        assert planned["context"] == CONTEXT and planned["peak_bytes"] <= size


def test_without_a_disk_the_context_is_what_fits(hungry):
    model = hungry("dense")
    flags = "--spill", "none", *budget(floor_of(model) + 12 * MIB)
    context = plan(model, *flags)["context"]
    assert 512 <= context <= 1024
    report, logits = answer(model, context - 6, *flags)
    assert logits == answer(model, context - 6)[1] and report["spill_written_bytes"] == 0
    refusal = run(model, *prompt(3), *flags, "-c", CONTEXT, status=3)
    assert "--mem" in refusal.stderr


# The spill file


def nameless_files(process):
    """The links in /proc to the open files that have no name."""
    found = []
    for link in Path(f"/proc/{process.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            facts = link.stat()
            if int(link.name) > 2 and stat.S_ISREG(facts.st_mode) and facts.st_nlink == 0:
                found.append(link)
    return found


@contextlib.contextmanager
def spill_file(model, *flags, **options):
    """Yields the link to the file of a run that is spilling, and then kills that run."""
    flags = *prompt(CONTEXT - 1), *GREEDY, *budget(floor_of(model)), *flags
    with start("run", model, *flags, stdout=subprocess.DEVNULL, **options) as process:
        try:
            wait_until(lambda: process.poll() is not None or nameless_files(process), "it spills")
            assert process.poll() is None, process.stderr.read()
            (link,) = nameless_files(process)
            yield link
        finally:
            process.kill()


def test_the_spill_file_is_private_and_does_not_outlive_a_kill(hungry, tmp_path):
    folder = tmp_path / "new" / "folder"
    with spill_file(hungry("dense"), "--spill", folder, umask=0) as link:
        assert link.readlink().parent == folder
        assert stat.S_IMODE(link.stat().st_mode) == 0o600
        assert not any(folder.iterdir())
    assert not any(folder.iterdir())


def is_tmpfs(path):
    return subprocess.run(["stat", "-fLc", "%T", path], capture_output=True).stdout == b"tmpfs\n"


def test_the_default_folder_is_the_cache_folder_unless_that_is_in_memory(hungry, tmp_path):
    if not is_tmpfs("/dev/shm") or is_tmpfs("/var/tmp") or is_tmpfs(tmp_path):
        pytest.skip("this needs /dev/shm in memory, and /var/tmp and pytest's folder on a disk")
    model = hungry("dense")
    with spill_file(model, env={**os.environ, "XDG_CACHE_HOME": str(tmp_path)}) as link:
        assert link.readlink().parent == tmp_path / "snug"
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        places = dict.fromkeys(("XDG_CACHE_HOME", "HOME", "TMPDIR"), folder)
        with spill_file(model, env={**os.environ, **places}) as link:
            assert not is_tmpfs(link)
        assert not any(Path(folder).iterdir())


# A full disk


def small_disk(folder, size):
    """The wrapper for a command that alone sees a file system of this size at `folder`."""
    mount = f'mount -t tmpfs -o size={size} small "$0" && exec "$@"'
    wrapper = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, str(folder)]
    if subprocess.run([*wrapper, "true"], capture_output=True).returncode != 0:
        pytest.skip("this user cannot mount a file system")
    return wrapper


# Each has room for one segment of the dense model's pages, which is 16 MiB.
FULL_DISKS = {
    "mount": lambda folder: small_disk(folder, 20 * MIB),
    "ulimit": lambda _: ulimit("-f", 2 * 20 * MIB),  # this limit counts halves of a KiB
}


@pytest.mark.parametrize("disk", FULL_DISKS)
def test_a_full_disk_ends_a_run_with_a_message(hungry, tmp_path, disk):
    model = hungry("dense")
    flags = *prompt(2000), *budget(floor_of(model)), "--spill", tmp_path
    result = run(model, *flags, wrapper=FULL_DISKS[disk](tmp_path), status=1)
    assert f"the disk of {tmp_path} is full" in result.stderr and "--spill" in result.stderr
    assert ("ulimit -f" in result.stderr) == (disk == "ulimit")


def request_of(tokens, new_tokens=4):
    greedy = {"temperature": 0, "logprobs": 1, "ignore_eos": True}
    return {"prompt": token_ids(tokens, seed=tokens), "max_tokens": new_tokens, **greedy}


def choices_of(response):
    assert response.status == 200, response.body
    return response.json()["choices"]


def test_a_full_disk_ends_one_request_while_the_others_go_on(hungry, tmp_path):
    model, flags = hungry("dense"), ("-np", 2, "-b", 128, "--spill", tmp_path)
    size = least_budget(model, *flags) + (4 * MIB if SANITIZED else 0)
    wrapper = FULL_DISKS["mount"](tmp_path)
    with serving(model, *flags, *budget(size), wrapper=wrapper) as server:
        short = {**request_of(20, 30), "cache_prompt": False}
        expected = choices_of(server.post(TEXT, short))
        with server.begin(TEXT, request_of(2000)) as long:
            assert choices_of(server.post(TEXT, short)) == expected
            refusal = read_response(long)
        assert (refusal.status, refusal.json()["error"]["code"]) == (507, "insufficient_storage")
        assert str(tmp_path) in server.wait_for_note("is full")
        assert choices_of(server.post(TEXT, short)) == expected
        assert SANITIZED or server.memory("VmHWM") <= size


# Weights and other commands


@measures_memory
def test_weights_lend_their_room_to_a_long_request_and_take_it_back(hungry, tmp_path):
    model, flags = hungry("large"), ("-np", 1, "-b", 64, "--spill", tmp_path)
    size = plan(model, "--for", "serve", *flags)["resident_bytes"] + MIB
    with serving(model, *flags, *budget(size)) as server:
        expected = choices_of(server.post(TEXT, request_of(20)))
        assert server.state()["use"]["streamed_bytes_per_token"] == 0
        choices_of(server.post(TEXT, request_of(1200)))
        assert server.state()["use"]["disk_read_bytes_total"] > 0
        choices_of(server.post(TEXT, request_of(21, 40)))
        before = server.state()["use"]
        assert before["streamed_bytes_per_token"] == 0 and before["spilled_bytes"] > 0
        assert choices_of(server.post(TEXT, request_of(20))) == expected
        assert server.state()["use"]["disk_read_bytes_total"] == before["disk_read_bytes_total"]
        assert server.memory("VmHWM") <= size


def test_perplexity_is_the_same_with_a_spilled_cache(hungry, tmp_path):
    model, chunk = hungry("window"), 320
    command = "perplexity", model, *prompt(2 * chunk), "-c", chunk, "--json"
    ample = snug(*command).json()
    floor = snug(*command, "--mem", "1M", status=3).json()["minimum_bytes"]
    size = floor + (4 * MIB if SANITIZED else 0)
    report = assert_promise_kept(snug(*command, *budget(size), "--spill", tmp_path))
    assert (report["perplexity"], report["chunks"]) == (ample["perplexity"], 2)
    assert SANITIZED or report["spill_read_bytes"] > 0


def test_bench_measures_at_a_depth_that_is_spilled(hungry, tmp_path):
    model = hungry("hybrid")
    flags = "-d", 200, "-p", 16, "-n", 2, "-r", 2, *budget(floor_of(model)), "--spill", tmp_path
    report = assert_promise_kept(snug("bench", model, "--json", *flags))
    assert [len(test["samples"]) for test in report["tests"]] == [2, 2]
    assert SANITIZED or report["spill_read_bytes"] > 0
