"""Whatever a device or its driver does, Snug ends with one message and a status."""

import os
import signal
import time
from pathlib import Path

import pytest
from support.cli import start
from support.devices import GIB, MIB, ON_GGML, ON_TWO_CARDS, needs_module, run, shim
from support.program import SANITIZED, snug

ON_ONE_CARD = ("--device", "Card0", "-b", 16)


def failure(model, *flags, status=1, **options):
    result = run(model, *flags, status=status, **options)
    lines = [line for line in result.stderr.splitlines() if not line.startswith("snug: plan:")]
    assert len(lines) == 1 and result.json()["error"]["message"] in lines[0]
    return lines[0]


@pytest.mark.parametrize("flags", ["--device CUDA0", "-ngl 99", "--vram-budget 8", "-ts 1,1"])
def test_without_the_module_a_device_is_refused_with_the_way_to_get_it(model, flags):
    without = {"SNUG_GGML": ""}
    assert "make ggml" in failure(model, *flags.split(), status=2, env=without)
    assert "make ggml" in snug("devices", env=without).stdout
    assert run(model, env=without).json()["devices"] == []


@pytest.mark.parametrize(
    ("script", "words"),
    [
        (None, "No such file"),
        ("echo libggml-base.so.0: cannot open it >&2; exit 127", "libggml-base.so.0: cannot"),
        ("printf 'from the future' >&3", "another version of Snug"),
    ],
)
def test_a_module_that_does_not_start(model, tmp_path, script, words):
    module = tmp_path / "module"
    if script:
        module.write_text(f"#!/bin/sh\n{script}\n")
        module.chmod(0o755)
    message = failure(model, "-ngl", 1, env={"SNUG_GGML": module})
    assert words in message and "make ggml" in message
    assert words in run(model, env={"SNUG_GGML": module}).stderr, "unasked, it is only a note"


@needs_module
def test_a_module_that_cannot_be_killed_is_left_behind(model, tmp_path):
    module, note = tmp_path / "module", tmp_path / "process"
    module.write_text(f"#!/bin/sh\necho $$ >{note}\nprintf 'from the future' >&3\nexec sleep 300\n")
    module.chmod(0o755)
    message = failure(model, "-ngl", 1, env=shim(fault="unkillable") | {"SNUG_GGML": module})
    stuck = int(note.read_text())
    assert is_running(stuck)
    os.kill(stuck, signal.SIGKILL)
    assert "another version of Snug" in message


@needs_module
def test_the_module_loads_no_library_from_the_working_folder(model, tmp_path, monkeypatch):
    (tmp_path / "libm.so.6").write_text("not a library")
    (tmp_path / "libutf8proc.so.2").write_text("not a library")
    monkeypatch.chdir(tmp_path)
    assert run(model, *ON_GGML).json()["devices"][0]["layers"] == 6


@needs_module
def test_a_wrong_ggml_version(model):
    message = failure(model, *ON_GGML, env=shim(cards=(), fault="version"))
    assert "built for ggml" in message and "0ddba11" in message and "make ggml" in message


@needs_module
def test_a_back_end_that_aborts_when_it_is_asked(model):
    broken = shim(cards=(), fault="probe")
    assert "does not match the kernel" in failure(model, *ON_GGML, env=broken)
    assert "cpu back end failed" in snug("devices", env=broken).stdout


@needs_module
@pytest.mark.parametrize(("after", "when"), [(2, "loading"), (6, "running")])
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("compute", "a computation failed"),
        ("abort", "the device was lost"),
        ("abort beside a fork", "the device was lost"),
        ("segfault", "crashed (Segmentation fault)"),
        ("kill", "was killed"),
        ("exit", "ended with status 7"),
    ],
)
def test_a_fault_while_computing(model, fault, words, after, when):
    message = failure(model, "--device", "Card0", env=shim(fault=fault, after=after))
    assert f"Card0 failed while {when}" in message and words in message


@needs_module
def test_a_copy_that_gives_zeros_is_caught_at_the_start(model):
    message = failure(model, *ON_TWO_CARDS, env=shim(fault="zeroing copy"))
    assert "Card1 failed while loading" in message and "gave back 0 in place of 2" in message


@needs_module
def test_what_a_driver_prints_stays_out_of_the_output(model):
    result = run(model, *ON_ONE_CARD, env=shim(fault="chatter"))
    assert len(result.json()["tokens"]) == 4 and "remark" not in result.stderr


@needs_module
def test_too_small_a_budget_is_refused_before_anything_is_allocated(model, tmp_path):
    logging = shim(log=tmp_path / "log")
    message = failure(model, *ON_ONE_CARD, "-ngl", 6, "--vram-budget", "4M", status=3, env=logging)
    assert "This would work: -ngl" in message and not (tmp_path / "log").exists()


SHORTAGES = {
    "allocation": ({"capacity": 8 * MIB}, [], "it refused"),
    "pool": ({"capacity": 10 * MIB, "pool": 2 * MIB}, [], "out of memory"),
    "overdraft": ({"pool": 4 * MIB}, ["--vram-budget", "12M"], "its budget is 12.0 MiB"),
}


@needs_module
@pytest.mark.parametrize("name", SHORTAGES)
def test_a_shortage_shows_at_load_and_an_automatic_placement_plans_again(model, name):
    settings, flags, words = SHORTAGES[name]
    result = run(model, *ON_ONE_CARD, *flags, env=shim(**settings))
    report = result.json()
    assert 0 < report["devices"][0]["layers"] < 6 and result.stderr.count("snug: plan:") == 2
    assert "planned again" in report["device_note"] and words in report["device_note"]
    assert report["tokens"] == run(model, "--device", "none").json()["tokens"]

    forced = failure(model, *ON_ONE_CARD, *flags, "-ngl", 99, env=shim(**settings))
    assert "Card0 failed while loading" in forced and words in forced


@needs_module
def test_it_plans_again_only_once(model):
    message = failure(model, *ON_ONE_CARD, env=shim(capacity=MIB))
    assert "it refused" in message and "Lower --vram-budget" in message


@needs_module
@pytest.mark.skipif(SANITIZED, reason="a sanitizer takes memory of its own")
def test_a_driver_that_takes_more_of_the_host_than_the_budget_has(model):
    greedy = shim(cards=(GIB,), host_pool=100 * MIB)
    assert "more than --mem leaves" in failure(model, *ON_ONE_CARD, "--mem", "100M", env=greedy)
    assert run(model, *ON_ONE_CARD, "--mem", "400M", env=greedy).json()["measured_peak_bytes"] > 1e8


def is_running(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().split()[2] != "Z"
    except OSError:
        return False


@needs_module
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_the_module_ends_with_snug(model, number):
    flags = ["--tokens", 1, "--ignore-eos", "-c", 8192, "-b", 16, *ON_GGML]
    with start("run", model, *flags, stdout=-1) as running:
        running.stdout.read(1)
        (module,) = Path(f"/proc/{running.pid}/task/{running.pid}/children").read_text().split()
        running.send_signal(number)
        assert b"failed" not in running.communicate()[1]
    for _ in range(1200):
        if is_running(module):
            time.sleep(0.1)
    assert not is_running(module)
