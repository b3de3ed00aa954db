"""The model's files change, or its disk fails, under a running server."""

import json
import os
import shutil
import subprocess
import time
from dataclasses import replace

import gguf
import numpy as np
import pytest
from support import synthetic
from support.serving import PATIENCE_SECONDS, TEXT, has_data, read_response, serving

SHAPE = synthetic.Shape(layers=1, width=64, ffn=64, heads=2, kv_heads=1, context=1 << 17)
SHAPES = {"first": SHAPE, "same layout": SHAPE, "wider": replace(SHAPE, width=128, vocabulary=600)}
FLAGS = "-c", 1 << 17, "-t", 1
BODY = {"prompt": "Hello there", "max_tokens": 8, "temperature": 0, "logprobs": 1}


def answer_of(server):
    response = server.post(TEXT, BODY)
    assert response.status == 200, response.body
    return response.json()["choices"][0]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """For each name, a file and its answer."""
    folder, found = tmp_path_factory.mktemp("recovery"), {}
    for seed, (name, shape) in enumerate(SHAPES.items()):
        path = synthetic.write_gguf(folder / f"{seed}.gguf", shape, "Q8_0", seed)
        with serving(path, *FLAGS) as server:
            found[name] = path, answer_of(server)
    return found


@pytest.fixture
def path(models, tmp_path):
    return shutil.copy(models["first"][0], tmp_path / "model.gguf")


def wait_for_health(server, status):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while server.get("/health").status != status:
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_touch_leaves_the_answers_right(models, path):
    expected = models["first"][1]
    with serving(path, *FLAGS) as server:
        assert answer_of(server) == expected
        os.utime(path)
        assert server.get("/health").status == 200 and answer_of(server) == expected
        assert str(path) in server.wait_for_note("was touched or rewritten")


@pytest.mark.parametrize("event", ["deleted", "moved", "renamed over"])
def test_a_file_that_loses_its_name_is_logged_once_and_not_loaded_again(models, path, event):
    with serving(path, *FLAGS) as server:
        if event == "deleted":
            path.unlink()
        elif event == "moved":
            path.rename(path.with_name("moved.gguf"))
        else:
            os.replace(shutil.copy(models["wider"][0], path.with_name("new.gguf")), path)
        assert server.get("/health").status == 200
        assert answer_of(server) == answer_of(server) == models["first"][1]
        server.process.terminate()
        notes = server.process.stderr.read()
        server.process.wait(PATIENCE_SECONDS)
    assert notes.count(f"renamed over: {path}") == 1 and "loaded again" not in notes


@pytest.mark.parametrize("other", ["same layout", "wider"])
def test_after_a_copy_over_the_file_the_new_model_answers(models, path, other):
    with serving(path, *FLAGS) as server:
        answer_of(server)
        shutil.copyfile(models[other][0], path)
        assert answer_of(server) == models[other][1] != models["first"][1]
        assert server.get("/health").status == 200
        server.wait_for_note("the model is loaded again")
        shutil.copyfile(models["first"][0], path)
        assert answer_of(server) == models["first"][1]


def test_a_rewrite_that_puts_the_time_back_is_noticed(models, path):
    before = path.stat()
    with serving(path, *FLAGS) as server:
        answer_of(server)
        shutil.copyfile(models["same layout"][0], path)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert answer_of(server) == models["same layout"][1]


def test_a_touched_draft_model_is_loaded_again(models, path):
    with serving(models["first"][0], "-md", path, *FLAGS) as server:
        os.utime(path)
        assert answer_of(server) == models["first"][1]


def test_new_weights_do_not_run_with_the_old_settings(tmp_path):
    folder = synthetic.write_folder(tmp_path / "model", SHAPE)
    vocabulary = {f"t{i}": i for i in range(SHAPE.vocabulary)}
    tokenizer = {"model": {"type": "BPE", "vocab": vocabulary, "merges": []}}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    body = {**BODY, "prompt": list(range(5, 50))}
    with serving(folder, *FLAGS) as server:
        before = server.post(TEXT, body).json()["choices"]
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"rope_theta": 50.0}))
        os.utime(next(folder.glob("*.safetensors")))
        after = server.post(TEXT, body).json()["choices"]
    with serving(folder, *FLAGS) as fresh:
        assert after == fresh.post(TEXT, body).json()["choices"] != before


def test_nothing_is_answered_from_a_file_that_is_half_written(models, path, clock):
    new = models["same layout"][0].read_bytes()
    with serving(path, *FLAGS, "--timeout", 86400, env=clock.env) as server:
        with open(path, "r+b", buffering=0) as writing:
            writing.write(new[: len(new) // 2])
            assert server.get("/health").status == 503
            server.wait_for_note("open for writing")
            with server.begin(TEXT, BODY) as waiting:
                while not has_data(waiting, 0.1):
                    clock.advance(10)
                refused = read_response(waiting)
            assert refused.status == 503 and refused.headers["Retry-After"]
            assert str(path).encode() not in refused.body + server.get("/health").body
            writing.write(new[len(new) // 2 :])
        wait_for_health(server, 200)
        assert answer_of(server) == models["same layout"][1]


def test_a_file_that_is_cut_off_is_waited_for(models, path, clock):
    """As is a copy that pauses, where the server cannot see its writer."""
    with serving(path, *FLAGS, "--timeout", 86400, env=clock.env) as server:
        os.truncate(path, path.stat().st_size // 2)
        assert server.get("/health").status == server.post(TEXT, BODY).status == 503
        first_note = server.wait_for_note("waiting for a model")
        clock.advance(10)
        assert server.post(TEXT, BODY).status == server.get("/plan").status == 503
        shutil.copyfile(models["wider"][0], path)
        clock.advance(10)
        wait_for_health(server, 200)
        assert answer_of(server) == models["wider"][1]
        server.wait_for_note("the model is loaded again")
        assert "cut off" in first_note and first_note not in server.notes


def test_an_upload_that_needs_a_loan_outlasts_a_change_of_model(models, path):
    long = json.dumps(BODY).encode().ljust(2_000_000)
    with serving(path, *FLAGS) as server:
        shutil.copyfile(models["wider"][0], path)
        assert server.get("/health").status == 503
        assert server.post(TEXT, long).json()["choices"][0] == models["wider"][1]
    with serving(path, *FLAGS, "--json", status=4, stdout=subprocess.DEVNULL) as server:
        os.truncate(path, 0)
        assert server.get("/health").status == 503
        assert server.post(TEXT, long).json()["error"]["code"] == "model_unavailable"


def test_a_server_that_is_stopped_without_a_model_says_so(path):
    with serving(path, *FLAGS, "--json", status=4, stdout=subprocess.DEVNULL) as server:
        os.truncate(path, 0)
        assert server.get("/health").status == 503
        server.wait_for_note("waiting for a model")


def test_another_model_that_does_not_fit_ends_the_server(path, tmp_path):
    large = synthetic.write_gguf(tmp_path / "large.gguf", replace(SHAPE, layers=64), "Q8_0")
    with serving(path, *FLAGS, "--mem", "400M", "--spill", "none", status=3) as server:
        shutil.copyfile(large, path)
        assert server.post(TEXT, BODY).status == 503
        server.wait_for_note("lost its model")
        server.process.wait(PATIENCE_SECONDS)


def text_of(response, stream):
    parts = response.chunks() if stream else [response.json()]
    return "".join(part["choices"][0]["text"] for part in parts)


def interrupt(server, body, change):
    """Makes the change while the answer is under way."""
    before = server.state()["use"]["generated_tokens_total"]
    with server.begin(TEXT, body) as asking:
        while server.state()["use"]["generated_tokens_total"] < before + 20:
            pass
        change()
        return read_response(asking)


LENGTHY = {"prompt": "a", "max_tokens": 6000, "ignore_eos": True, "seed": 1}


@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_under_way_survives_a_touch(path, stream):
    body = {**LENGTHY, "stream": stream}
    with serving(path, *FLAGS) as server:
        touched = interrupt(server, body, lambda: os.utime(path))
        assert text_of(touched, stream) == text_of(server.post(TEXT, body), stream)


@pytest.mark.parametrize("stream", [False, True])
def test_no_answer_comes_of_two_models(models, path, stream):
    body = {**LENGTHY, "stream": stream}
    with serving(path, *FLAGS) as server:
        old = text_of(server.post(TEXT, body), stream)
        mixed = interrupt(server, body, lambda: shutil.copyfile(models["same layout"][0], path))
        new = text_of(server.post(TEXT, body), stream)
    if b'"error"' in mixed.body[-300:]:
        *events, last, _ = (event.removeprefix(b"data: ") for event in mixed.body.split(b"\n\n"))
        assert stream and json.loads(last)["error"]["code"] == "model_unavailable"
        assert old.startswith("".join(json.loads(each)["choices"][0]["text"] for each in events))
    else:
        assert text_of(mixed, stream) in (old, new)


@pytest.mark.parametrize("bad_reads", [1, 1000])
def test_a_disk_that_fails_once_is_survived_and_one_that_goes_on_ends_the_server(
    path, shim, bad_reads
):
    """A token's embedding is read when a pass needs it."""
    table = gguf.GGUFReader(path).tensors[0]
    offset = table.data_offset + 301 * table.data.shape[1]
    env = {**shim, "BAD_OFFSET": str(offset), "BAD_READS": str(bad_reads)}
    body = {**BODY, "prompt": [5, 301]}
    with serving(path, *FLAGS, env=env, status=int(bad_reads > 1)) as server:
        response = server.post(TEXT, body)
        assert "Input/output error" in server.wait_for_note("has to be loaded again")
        if bad_reads == 1:
            assert response.json()["choices"] == server.post(TEXT, body).json()["choices"]
        else:
            assert response.status == 500
            assert "Input/output error" in server.wait_for_note("lost its model")
            server.process.wait(PATIENCE_SECONDS)


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_that_fails_is_logged_and_harms_no_other(tmp_path, stream):
    path = synthetic.write_gguf(tmp_path / "model.gguf", SHAPE, "F16")
    tensors = {each.name: each for each in gguf.GGUFReader(path, "r+").tensors}
    tensors.pop("token_embd.weight").data[300] = np.nan
    del tensors
    good = {**BODY, "prompt": [5] * 20}
    with serving(path, *FLAGS, "-np", 1) as server:
        expected = server.post(TEXT, good).json()["choices"]
        for _ in range(4):
            assert server.post(TEXT, {"prompt": [5] * 30 + [300], "stream": stream}).status == 500
            assert "not finite" in server.wait_for_note("500 server_error")
        assert server.get("/health").status == 200
        assert server.post(TEXT, good).json()["choices"] == expected


def test_weights_that_come_back_as_zeros_end_the_server(path):
    size = path.stat().st_size
    with serving(path, *FLAGS, "--json", status=4, stdout=subprocess.DEVNULL) as server:
        os.truncate(path, size // 3)
        os.truncate(path, size)
        assert server.post(TEXT, BODY).status == 500
        assert "zeros" in server.wait_for_note("lost its model")
        server.process.wait(PATIENCE_SECONDS)


def test_a_signal_ends_a_server_that_waits_for_its_file(path):
    with open(path, "r+b", buffering=0) as writing, serving(path, *FLAGS) as server:
        writing.write(b"GGUF")
        assert server.get("/health").status == 503
