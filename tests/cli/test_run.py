import json
import os
import signal
import subprocess
import time

import numpy as np
import pytest
from support import synthetic
from support.cli import GREEDY, byte_tokens, in_terminal, start
from support.cluster import stat_of
from support.program import BUILD, SANITIZED, snug

ROW_BYTES = 4 * synthetic.TINY.vocabulary


@pytest.fixture
def run(model):
    return lambda *flags, **options: snug("run", model, "-p", "hello", *flags, **options)


def test_standard_output_is_the_text_alone(run):
    plain = run("-n", 24, *GREEDY)
    result = run("-n", 24, *GREEDY, "--json").json()
    assert plain.stdout == result["text"] != ""
    assert "plan: " in plain.stderr and "generated 24 at" in plain.stderr
    assert "\x1b" not in plain.stderr
    assert len(result["tokens"]) == 24
    assert result["prompt_tokens"] == len(byte_tokens("hello"))
    assert (result["finish_reason"], result["finish_detail"]) == ("length", "max_tokens")
    assert result["disk_read_bytes"] == 0
    for figure in ("load_seconds", "prompt_tokens_per_second", "tokens_per_second"):
        assert result[figure] > 0
    assert SANITIZED or result["measured_peak_bytes"] <= result["planned_peak_bytes"]


def test_no_new_tokens(run, tmp_path):
    result = run("-n", 0, "--json", "--logits", tmp_path / "logits").json()
    assert (result["tokens"], result["text"], result["finish_reason"]) == ([], "", "length")
    assert (tmp_path / "logits").read_bytes() == b""


def test_a_full_context_is_announced(run):
    result = run("-c", 32, *GREEDY, "--json")
    assert result.json()["finish_reason"] == "length"
    assert result.json()["finish_detail"] == "context_full"
    assert "context of 32 tokens is full" in run("-c", 32, *GREEDY).stderr


def test_a_context_beyond_the_trained_one_gets_a_warning(run):
    trained = synthetic.TINY.context
    assert "warning" not in run("-c", trained, "-n", 1).stderr
    assert f"trained on {trained} tokens" in run("-c", trained + 1, "-n", 1).stderr


def test_json_stays_whole_when_the_streams_are_merged(model):
    merged = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with start("run", model, "-p", "hello", "-n", 3, *GREEDY, "--json", **merged) as child:
        last_line = child.stdout.read().splitlines()[-1]
    assert len(json.loads(last_line)["tokens"]) == 3


def test_a_stop_string_ends_the_text(run):
    sampled = ("-n", 40, "--seed", 1, "--temp", 2, "--ignore-eos", "--json")
    text = run(*sampled).json()["text"]
    stop = text[text.index(" w", 5) :][:4]
    result = run(*sampled, "--stop", "never said", "--stop", stop).json()
    assert result["text"] == text[: text.index(stop)]
    assert (result["finish_reason"], result["finish_detail"]) == ("stop", "stop_string")


def test_the_reported_seed_repeats_a_run(run):
    sampled = ("-n", 24, "--temp", 2, "--ignore-eos", "--json")
    first, second = run(*sampled).json(), run(*sampled).json()
    assert first["seed"] != second["seed"] and first["tokens"] != second["tokens"]
    assert run(*sampled, "--seed", first["seed"]).json()["tokens"] == first["tokens"]


@pytest.mark.parametrize("narrowing", [("--top-k", 1), ("--top-p", 0), ("--min-p", 1)])
def test_each_filter_can_narrow_sampling_to_greedy(run, narrowing):
    narrowed = run("-n", 16, "--temp", 5, "--ignore-eos", *narrowing)
    assert narrowed.stdout == run("-n", 16, *GREEDY).stdout


def test_speculation_leaves_the_text_as_it_is(run, model):
    flags = ("-n", 32, *GREEDY, "--json")
    plain, drafted = run(*flags, "--draft", 0).json(), run(*flags, "-md", model).json()
    assert plain["drafted_tokens"] == 0 < drafted["accepted_tokens"] <= drafted["drafted_tokens"]
    assert plain["tokens"] == drafted["tokens"] == run(*flags, "--draft", 4).json()["tokens"]


def test_ids_need_no_tokenizer(folder):
    flags = ("run", folder, "--tokens", "1,2,3", "-n", 4, *GREEDY)
    tokens = snug(*flags, "--json").json()["tokens"]
    assert len(tokens) == 4
    assert snug(*flags).stdout == ",".join(map(str, tokens))


def test_logits_reach_a_file_a_fifo_and_standard_output(run, model, tmp_path):
    tokens = run("-n", 3, *GREEDY, "--json", "--logits", tmp_path / "file").json()["tokens"]
    expected = (tmp_path / "file").read_bytes()
    assert np.frombuffer(expected, "<f4").reshape(3, -1).argmax(axis=1).tolist() == tokens
    assert os.listdir(tmp_path) == ["file"]

    command = ("run", model, "-p", "hello", "-n", 3, *GREEDY, "--logits")
    os.mkfifo(tmp_path / "fifo")
    reader = os.open(tmp_path / "fifo", os.O_RDONLY | os.O_NONBLOCK)
    snug(*command, tmp_path / "fifo")
    assert os.read(reader, 4 * ROW_BYTES) == expected
    os.close(reader)
    assert start(*command, "/dev/stdout", stdout=subprocess.PIPE).communicate()[0] == expected
    with open(tmp_path / "redirected", "wb") as out:
        start(*command, "/dev/stdout", stdout=out).communicate()
    assert (tmp_path / "redirected").read_bytes() == expected


def test_a_failed_run_leaves_the_old_logits_alone(run, tmp_path):
    path = tmp_path / "logits"
    path.write_text("old")
    run("--mem", "1M", "--logits", path, status=3)
    little_room = ["prlimit", f"--fsize={2 * ROW_BYTES}"]
    result = run("-n", 8, *GREEDY, "--logits", path, "--json", wrapper=little_room, status=1)
    assert "cannot write the logits" in result.json()["error"]["message"]
    assert os.listdir(tmp_path) == ["logits"] and path.read_text() == "old"


def test_logits_paths_that_are_refused(run, model, tmp_path):
    assert "No such file" in run("--logits", tmp_path / "no" / "folder", status=1).stderr
    assert "overwrite" in run("--logits", model, status=2).stderr
    assert "share" in run("--logits", "/dev/stdout", "--json", status=2).stderr


def test_ctrl_c_still_gives_one_json_object(tmp_path):
    """A row of logits is more than a FIFO holds, so the signal interrupts the first write."""
    shape = synthetic.Shape(layers=1, width=64, ffn=64, heads=2, kv_heads=1, vocabulary=20000)
    model = synthetic.write_gguf(tmp_path / "wide.gguf", shape, "Q8_0")
    os.mkfifo(tmp_path / "fifo")
    flags = (*GREEDY, "--json", "--logits", tmp_path / "fifo")
    child = start("run", model, "-p", "hello", *flags, stdout=subprocess.PIPE)
    with open(tmp_path / "fifo", "rb", buffering=0) as fifo:
        fifo.read(1)
        child.send_signal(signal.SIGINT)
        fifo.read()
    result = json.loads(child.communicate()[0])
    assert child.returncode == 128 + signal.SIGINT
    assert result["finish_detail"] == "cancelled"
    assert 0 < len(result["tokens"]) < 100


def test_ctrl_c_is_no_failure_while_the_logits_wait_for_their_reader(model, tmp_path):
    os.mkfifo(tmp_path / "fifo")
    flags = (*GREEDY, "--json", "--logits", tmp_path / "fifo")
    child = start("run", model, "-p", "hello", "-t", 1, *flags, stdout=subprocess.PIPE)
    with open(tmp_path / "fifo", "rb", buffering=0) as fifo:
        fifo.read(1)
        while stat_of(child.pid)[0] == "R":
            time.sleep(0.01)
        child.send_signal(signal.SIGINT)
        time.sleep(0.1)  # reading at once would let the write go through
        fifo.read()
    result = json.loads(child.communicate()[0])
    assert child.returncode == 128 + signal.SIGINT
    assert result["finish_detail"] == "cancelled"


def test_kernels_are_named_in_any_case_and_a_wrong_name_gets_the_choices(run):
    assert "scalar" in run("-n", 1, "--kernels", "Scalar").stderr
    said = run("--kernels", "sclar", status=2).stderr
    assert "no kernels named 'sclar'" in said and said.rstrip().endswith("scalar")


def test_a_refusal_is_json_with_the_minimum(large_model):
    flags = ("-p", "x", "--mem", "64M", "-c", 8192, "--spill", "none", "--json")
    result = snug("run", large_model, *flags, status=3)
    assert result.json()["minimum_bytes"] > 64 << 20
    assert result.json()["error"]["message"] in result.stderr


def test_generated_control_codes_do_not_reach_a_terminal(run, model):
    wild = ("-n", 400, "--seed", 1, "--temp", 100, "--top-k", 0, "--min-p", 0, "--ignore-eos")
    controls = {c for c in run(*wild).stdout if c < " "} - set("\t\n\r")
    shown, _ = in_terminal("run", model, "-p", "hello", *wild, TERM="dumb")
    assert controls and not controls & set(shown)
    assert all(f"\\x{ord(c):02x}" in shown for c in controls)


def test_the_embedding_example_agrees(model, run):
    example = subprocess.run([BUILD / "generate", model, "hello"], capture_output=True, check=True)
    assert example.stdout.decode() == run("-n", 32, "--temp", 0).stdout + "\n"
