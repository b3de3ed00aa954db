"""snug sparsify, on small models whose sparsity is known. tests/reference checks its figures."""

import re
import resource
import signal
import subprocess
import time
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from support import powerinfer, relu_models, synthetic
from support.cli import closed_pipe, start
from support.program import SANITIZED, SNUG, snug

QUICK = ("--epochs", 1, "--chunks", 8, "-t", 1)
NAME = "new.powerinfer.gguf"


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(relu_models.text(600))
    return path


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return relu_models.write(tmp_path_factory.mktemp("models") / "tiny-opt", "opt")


@pytest.fixture(scope="module")
def usual_bytes(tmp_path_factory, source, text):
    path = tmp_path_factory.mktemp("usual") / NAME
    snug("sparsify", source, path, "-f", text, *QUICK)
    return path.read_bytes()


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / NAME


def sparsify(source, out, text, *flags, **options):
    return snug("sparsify", source, "-o", out, "-f", text, *flags, **options)


def refusal(source, out, text, *flags, status=4):
    done = sparsify(source, out, text, *flags, status=status)
    assert not list(out.parent.iterdir())
    return done.stderr


def read_counts(path):
    with zipfile.ZipFile(path) as archive:
        return np.frombuffer(archive.read("archive/data/0"), "<i4")


def assert_targets_hold(made):
    assert 0.8 < made["sparsity"] < 0.95
    assert made["recall"] >= 0.95
    assert made["perplexity_change"] < 0.02
    assert made["skipped"] > 0.75


@pytest.mark.parametrize("family", relu_models.NAMES)
def test_each_family(tmp_path, out, text, family):
    arrays = relu_models.tensors(relu_models.shape_of(family))
    source = relu_models.write(tmp_path / "source", family, arrays)
    made = sparsify(source, out, text, "--epochs", 1, "-t", 1, "--json").json()
    assert_targets_hold(made)
    assert made["dense_perplexity"] == pytest.approx(made["source_perplexity"], rel=0.002)

    keys, written = powerinfer.read(out)
    assert keys["powerinfer.sparse_threshold"] == pytest.approx(made["threshold"])
    predictors = {f"blk.{layer}.{name}.weight" for layer in (0, 1) for name in ("fc1", "fc2")}
    assert written.keys() == arrays.keys() | predictors
    for name in arrays:
        if "ffn" in name:
            assert np.array_equal(written[name], arrays[name])

    tokens = made["held_out_tokens"] * 8
    rates = [read_counts(out.parent / f"activation/activation_{i}.pt") / tokens for i in (0, 1)]
    assert np.mean(rates) == pytest.approx(1 - made["sparsity"], abs=0.01)
    assert {path.name for path in out.parent.iterdir()} == {NAME, "activation"}
    snug("run", out, "-p", "Hello", "-n", 2)


def test_inputs_with_no_steady_direction_to_make_a_bias_of(tmp_path, out, text):
    arrays = relu_models.tensors(relu_models.shape_of("opt"))
    for name, array in arrays.items():
        if name.endswith("ffn_up.weight"):
            arrays[name.replace("weight", "bias")][:] = array[:, : powerinfer.BLOCK].sum(axis=1)
            array[:, : powerinfer.BLOCK] = 0
        elif re.search(r"attn_output|ffn_down_t", name):
            array *= 0.01
    table = arrays["token_embd.weight"]
    table[:, : powerinfer.BLOCK] = np.random.default_rng(0).normal(size=(len(table), 32))
    arrays["position_embd.weight"] *= 5
    source = relu_models.write(tmp_path / "source", "opt", arrays)
    made = sparsify(source, out, text, "--epochs", 1, "-t", 1, "--json").json()
    assert_targets_hold(made)
    fc1 = powerinfer.read(out)[1]["blk.0.fc1.weight"]
    assert np.corrcoef(fc1[0], fc1[len(fc1) // 2])[0, 1] < -0.9


def test_odd_sizes_and_a_tied_head(tmp_path, out, text):
    shape = relu_models.shape_of("llama", ffn=203)
    arrays = relu_models.tensors(shape)
    del arrays["output.weight"]
    source = relu_models.write(
        tmp_path / "source", "llama", arrays, shape, tie_word_embeddings=True
    )
    made = sparsify(source, out, text, *QUICK, "--type", "q4_0", "--json").json()
    assert (made["type"], "1000 neurons" in made["caveat"]) == ("Q4_0", True)
    written = powerinfer.read(out)[1]
    assert np.array_equal(written["output.weight"], written["token_embd.weight"])
    down = "blk.1.ffn_down_t.weight"
    assert np.linalg.norm(written[down] - arrays[down]) < 0.12 * np.linalg.norm(arrays[down])


def test_a_gguf_source_and_the_usual_name(tmp_path, source, text, monkeypatch):
    monkeypatch.chdir(tmp_path)
    snug("convert", source, "small.gguf", "--type", "Q4_0")
    done = snug("sparsify", "small.gguf", "-f", text, *QUICK)
    assert re.search(r"Sparsity.*%.*Recall.*%.*Perplexity.*%", done.stdout, re.DOTALL)
    assert "small.powerinfer.gguf: Q4_0" in done.stderr
    assert done.stderr.count("fitting layer 2 of 2") == 1
    assert "figures are rough" in done.stderr
    assert powerinfer.read("small.powerinfer.gguf")[0]["opt.context_length"] == 2050


def test_tighter_targets_keep_more_neurons(tmp_path, source, text):
    def made(name, *flags):
        return sparsify(source, tmp_path / name, text, *QUICK, "--json", *flags).json()

    loose = made("a", "--recall", 0.6, "--max-perplexity-change", 100)
    for tight in (
        made("b", "--recall", 0.99, "--max-perplexity-change", 100),
        made("c", "--recall", 0.6, "--max-perplexity-change", 0.001),
    ):
        assert tight["threshold"] < loose["threshold"]
        assert tight["recall"] > loose["recall"]
        assert tight["skipped"] < loose["skipped"]


@pytest.mark.parametrize(
    "saved",
    [
        lambda plain: plain.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda plain: plain.replace("\n", "\r").encode("utf-16"),
    ],
)
def test_how_the_text_was_saved_changes_nothing(source, text, out, usual_bytes, saved):
    snug("sparsify", source, out, *QUICK, stdin=saved(text.read_text()))
    assert out.read_bytes() == usual_bytes


@pytest.mark.skipif(SANITIZED, reason="sanitizers take memory of their own")
def test_the_smallest_budget_is_kept_and_changes_no_byte(tmp_path, out, text):
    shape = relu_models.shape_of("llama", layers=1, width=512, ffn=4096, vocabulary=8192)
    source = relu_models.write(tmp_path / "source", "llama", shape=shape)
    flags = ("--epochs", 1, "--chunks", 8)
    message = refusal(source, out, text, *flags, "-t", 2, "--mem", "20M", status=3)
    least = int(re.search(r"use --mem (\d+)M", message)[1])
    tight = sparsify(source, out, text, *flags, "-t", 2, "--mem", f"{least}M")
    ample = sparsify(source, tmp_path / NAME, text, *flags, "-t", 1)
    assert tight.peak_bytes <= least << 20
    assert tight.peak_bytes < ample.peak_bytes
    assert out.read_bytes() == (tmp_path / NAME).read_bytes()


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("llama", {"hidden_act": "silu"}, "SiLU, not ReLU"),
        ("falcon", {"activation": "gelu"}, "GELU, not ReLU"),
        ("llama", {"model_type": "granite"}, "is a granite"),
        ("opt", {"do_layer_norm_before": False}, "final_layer_norm|do_layer_norm_before"),
    ],
)
def test_other_models_are_refused(tmp_path, out, text, family, settings, reason):
    source = relu_models.write(tmp_path / "source", family, **settings)
    assert re.search(reason, refusal(source, out, text))


def test_a_model_that_is_not_sparse_enough(tmp_path, out, text):
    shape = relu_models.shape_of("llama")
    arrays = relu_models.tensors(shape)
    for layer in range(shape.layers):
        arrays[f"blk.{layer}.ffn_gate.weight"][:, : powerinfer.BLOCK] = 0
    message = refusal(relu_models.write(tmp_path / "source", "llama", arrays), out, text)
    silent = re.search(r"not sparse enough: .* ([\d.]+)% of its neurons are silent", message)
    assert float(silent[1]) == pytest.approx(50, abs=2)


def test_files_that_are_refused(tmp_path, out, text):
    assert "predictors already" in refusal(powerinfer.write(tmp_path / "sparse.gguf"), out, text)
    assert "original folder" in refusal(synthetic.write_gguf(tmp_path / "dense.gguf"), out, text)


def test_damaged_weights(tmp_path, out, text):
    arrays = relu_models.tensors(relu_models.shape_of("opt"))
    arrays["blk.0.attn_output.weight"][3, 5] = np.nan
    assert "not finite" in refusal(relu_models.write(tmp_path / "a", "opt", arrays), out, text)


@pytest.mark.parametrize("content", ["", "\ufeff\r\n", "Only a few words."])
def test_a_text_that_is_too_short(tmp_path, source, out, content):
    (tmp_path / "short.txt").write_text(content)
    assert "too short" in refusal(source, out, tmp_path / "short.txt", status=2)


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--type Q8_0", "F16 or Q4_0"),
        ("--predictor-rank 33", "multiple of 32"),
        ("--predictor-rank 160", "up to 128"),
        ("--recall 95", "--recall"),
        ("--chunks 3", "--chunks"),
    ],
)
def test_wrong_usage(source, out, text, flags, reason):
    assert reason in refusal(source, out, text, *flags.split(), status=2)


def test_nothing_is_overwritten(source, out, text):
    precious = out.parent / "activation" / "activation_0.pt"
    precious.parent.mkdir()
    precious.write_text("precious")
    assert "which was kept" in sparsify(source, out, text, *QUICK).stderr
    assert (list(precious.parent.iterdir()), precious.read_text()) == ([precious], "precious")
    assert "already exists" in sparsify(source, out, text, status=2).stderr


@pytest.mark.parametrize(("share", "reason"), [(0.5, "cannot write"), (1.1, "keep the samples")])
def test_a_failed_write_leaves_nothing(tmp_path, source, out, usual_bytes, share, reason):
    (tmp_path / "long.txt").write_text(relu_models.text(4000))
    size = int(share * len(usual_bytes))
    done = subprocess.run(
        [SNUG, "sparsify", source, out, "-f", tmp_path / "long.txt", "-t", "1"],
        preexec_fn=partial(resource.setrlimit, resource.RLIMIT_FSIZE, (size, size)),
        capture_output=True,
        text=True,
        check=False,
    )
    assert (done.returncode, list(out.parent.iterdir())) == (1, [])
    assert reason in done.stderr


@pytest.mark.parametrize("flags", [(), ("--json",)], ids=["text", "json"])
def test_a_closed_pipe_is_no_failure(source, out, text, usual_bytes, flags):
    with closed_pipe() as closed:
        child = start("sparsify", source, out, "-f", text, *QUICK, *flags, stdout=closed)
    said = child.communicate()[1].decode()
    assert child.returncode == 0 and "pipe" not in said.replace(str(out), "")
    assert out.read_bytes() == usual_bytes


def open_files(child, folder):
    links = Path(f"/proc/{child.pid}/fd").iterdir()
    try:
        return sum(link.readlink().parent == folder for link in links)
    except FileNotFoundError:
        return 0


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_run_leaves_nothing(source, out, text, ending):
    command = [SNUG, "sparsify", source, out, "-f", text, "--epochs", "1000", "-t", "1"]
    # A shell's background jobs inherit an ignored SIGINT, which snug would respect.
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=heed) as child:
        while open_files(child, out.parent) < 2:
            assert child.poll() is None, child.stderr.read()
            time.sleep(0.002)
        named_drafts = set(out.parent.glob("*.partial"))
        child.send_signal(ending)
    assert child.returncode in (128 + ending, -ending)
    assert set(out.parent.iterdir()) == (named_drafts if ending == signal.SIGKILL else set())
