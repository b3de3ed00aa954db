"""plan, inspect and devices."""

import os
import re
import shutil

import gguf
import pytest
from support import synthetic
from support.cli import GREEDY, in_terminal
from support.program import SANITIZED, snug

PARTS = ["weight", "stream_buffer", "cache", "scratch", "overhead"]


def test_plan_is_the_plan_that_run_carries_out(model, tmp_path):
    flags = ("-p", "hello", "-n", 5, "--mem", "64M", *GREEDY, "--logits", tmp_path / "l", "--json")
    plan = snug("plan", model, *flags).json()
    assert not (tmp_path / "l").exists()
    run = snug("run", model, *flags).json()
    assert plan["fits"] and plan["devices"] == [] and plan["expected_tokens_per_second"] > 0
    assert plan["peak_bytes"] == run["planned_peak_bytes"]
    assert plan["peak_bytes"] == sum(plan[f"{part}_bytes"] for part in PARTS)
    assert (plan["context"], plan["batch"]) == (run["context"], run["batch"])


def test_the_minimum_without_a_prompt_runs_a_short_one(model):
    least = snug("plan", model, "--json").json()["minimum_bytes"]
    result = snug("run", model, "-p", "hello", *GREEDY, "--mem", f"{least}B", "--json")
    assert result.json()["finish_detail"] == "context_full"
    assert SANITIZED or result.peak_bytes <= least


def test_the_bar_is_in_proportion(large_model):
    flags = ("plan", large_model, "--mem", "2G", "-c", 8192)
    plan, text = snug(*flags, "--json").json(), snug(*flags).stdout
    bar = re.search(r"^\[(#+)(=+)\++\*+\.+\]$", text, re.MULTILINE)
    cell_bytes = plan["budget_bytes"] / (len(bar[0]) - 2)
    assert len(bar[1]) == pytest.approx(plan["weight_bytes"] / cell_bytes, abs=3)
    assert len(bar[2]) == pytest.approx(plan["cache_bytes"] / cell_bytes, abs=3)
    assert text.isascii() and "\x1b" not in text
    assert f"-c {plan['largest_context']}" in text


def test_colour_is_for_terminals_that_want_it(model):
    assert "\x1b[34;44m#" in in_terminal("plan", model)[0]
    assert "\x1b" not in in_terminal("plan", model, NO_COLOR="1")[0]


def test_streaming_is_announced_with_its_speed(large_model):
    flags = (large_model, "--mem", "256M", "-c", 512)
    assert re.search(r"Streamed +[\d.]+ MiB from disk", snug("plan", *flags).stdout)
    announced = snug("run", *flags, "--tokens", 1, "-n", 0).stderr
    assert re.search(r"a token from disk, expect [\d.]+ (tokens/s|s a token)", announced)


def test_a_plan_for_another_machine_says_so(tmp_path):
    huge = synthetic.Shape(80, 8192, 28672, 64, 8, 512, 1 << 24)
    path = synthetic.write_gguf(tmp_path / "huge.gguf", huge, "Q4_0", hollow=True)
    assert "another machine" in snug("plan", path, "--mem", "16T").stdout
    snug("run", path, "--mem", "16T", "--tokens", 1, status=3)


def test_a_refusal_still_shows_the_plan(large_model):
    result = snug("plan", large_model, "--mem", "1M", "--json", status=3)
    assert not result.json()["fits"]
    assert "--mem" in result.json()["error"]["message"]
    text = snug("plan", large_model, "--mem", "1M", status=3).stdout
    assert "does not fit" in text
    snug("plan", large_model, "--mem", re.search(r"Least memory +--mem (\d+M)", text)[1])


def test_inspect_agrees_with_the_gguf_package(model):
    described = snug("inspect", model, "--tensors", "--json").json()
    tensors = gguf.GGUFReader(model).tensors
    assert {
        t["name"]: (t["type"].upper(), t["shape"], t["bytes"]) for t in described["tensors"]
    } == {t.name: (t.tensor_type.name, t.shape[::-1].tolist(), t.n_bytes) for t in tensors}
    assert described["parameters"] == sum(t.n_elements for t in tensors)
    assert sum(kind["bytes"] for kind in described["types"]) == sum(t.n_bytes for t in tensors)
    assert (described["architecture"], described["layers"]) == ("llama", 2)
    assert re.search(
        r"256 x 512 +136 KiB +blk.1.ffn_down", snug("inspect", model, "--tensors").stdout
    )


@pytest.mark.parametrize("command", ["inspect", "plan"])
def test_tables_spell_out_control_codes(model, tmp_path, command):
    path = shutil.copy(model, tmp_path / "a\x1b[2Jb.gguf")
    text = snug(command, path).stdout
    assert r"a\x1b[2Jb.gguf" in text and "\x1b" not in text


def test_devices_follows_the_affinity_mask():
    one_core = ["taskset", "--cpu-list", min(os.sched_getaffinity(0))]
    machine = snug("devices", "--json", wrapper=one_core).json()
    assert machine["threads"] == 1
    assert 0 < machine["budget_bytes"] <= machine["available_bytes"] <= machine["total_bytes"]
    assert machine["kernels"] in snug("devices").stdout
