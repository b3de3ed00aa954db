"""snug convert, read back with the gguf package."""

import json
import resource
import shutil
import signal
import subprocess
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import gguf
import numpy as np
import pytest
from support import packing, synthetic, torch_files, vocabularies
from support.program import SANITIZED, SNUG, snug

SHAPE = synthetic.TINY
LARGE = replace(SHAPE, layers=1, width=1024, ffn=4096, vocabulary=16000)


def convert(source, out, kind, *flags):
    snug("convert", source, "-o", out, "--type", kind, *flags)
    return gguf.GGUFReader(out)


def values_of(tensor):
    return gguf.dequantize(tensor.data, tensor.tensor_type)


def as_gguf(plain, shape=SHAPE):
    """A Llama's arrays under GGUF's names, with the two halves of each head interleaved."""
    arrays = {}
    for ours, theirs, size in synthetic.tensors(shape):
        array = plain[f"{theirs}.weight"]
        if ours.endswith(("attn_q", "attn_k")):
            half = shape.width // shape.heads // 2
            array = array.reshape(-1, 2, half, size[1]).swapaxes(1, 2)
        arrays[f"{ours}.weight"] = array.reshape(size)
    return arrays


def assert_values(written, arrays, tolerance):
    assert {tensor.name for tensor in written.tensors} == arrays.keys()
    for tensor in written.tensors:
        wanted = arrays[tensor.name]
        assert np.linalg.norm(values_of(tensor) - wanted) <= tolerance * np.linalg.norm(wanted)


@pytest.fixture
def plain():
    return packing.llama_tensors(lambda _: None)[1]


@pytest.fixture
def source(tmp_path, plain):
    return packing.write_folder(tmp_path / "source", packing.llama_config(), plain)


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "model.gguf"


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", "Q8_0"])
def test_bytes_are_those_of_the_gguf_package(source, plain, out, kind):
    written, arrays = convert(source, out, kind.lower()), as_gguf(plain)
    assert len(written.tensors) == len(arrays)
    for tensor in written.tensors:
        array = arrays[tensor.name]
        stored = gguf.GGMLQuantizationType[kind if array.ndim == 2 else "F32"]
        assert tensor.tensor_type == stored
        assert tensor.data.tobytes() == gguf.quantize(array, stored).tobytes()


@pytest.mark.parametrize(("kind", "file_type"), [("Q4_0", 2), ("Q4_K_M", 15)])
def test_four_bit_values(source, plain, out, kind, file_type):
    written = convert(source, out, kind)
    assert written.fields["general.file_type"].contents() == file_type
    assert_values(written, as_gguf(plain), 0.1)


@pytest.mark.parametrize(
    ("width", "kinds"),
    [(256, ["Q4_K", "Q6_K"]), (96, ["Q5_0", "Q8_0"]), (48, ["F16", "F16"])],
)
def test_rows_without_whole_blocks_fall_back(tmp_path, out, width, kinds):
    source = synthetic.write_folder(tmp_path / "source", replace(SHAPE, width=width))
    found = {t.name: t.tensor_type.name for t in convert(source, out, "Q4_K_M").tensors}
    assert [found["blk.0.attn_q.weight"], found["output.weight"]] == kinds


@pytest.mark.parametrize(
    ("packer", "settings"),
    [
        (
            partial(packing.gptq, group=32, shuffled=True),
            {"quant_method": "gptq", "group_size": 32},
        ),
        (partial(packing.gptq, bits=3), {"quant_method": "gptq", "bits": 3, "group_size": 128}),
        (packing.early_gptq, None),
        (packing.awq, {"quant_method": "awq", "version": "gemm", "group_size": 128}),
        (packing.compressed, {"quant_method": "compressed-tensors", "format": "pack-quantized"}),
        (packing.fp8, {"quant_method": "fp8", "weight_block_size": [128, 128]}),
    ],
)
def test_packed_sources(tmp_path, out, packer, settings):
    packed, plain = packing.llama_tensors(lambda _: packer)
    config = packing.llama_config() | {"quantization_config": settings}
    source = packing.write_folder(tmp_path / "source", config, packed)
    assert_values(convert(source, out, "F32"), as_gguf(plain), 1e-6)
    again = snug("convert", source, tmp_path / "again.gguf", "--outtype", "Q4_0")
    assert "already quantised" in again.stderr


def test_the_4bit_pt_of_march_2023(tmp_path, out):
    packed, plain = packing.llama_tensors(lambda _: packing.early_gptq)
    (tmp_path / "llama-7b").mkdir()
    (tmp_path / "llama-7b" / "config.json").write_text(json.dumps(packing.llama_config()))
    weights = torch_files.save(packed, tmp_path / "llama-7b-4bit.pt")
    assert_values(convert(weights, out, "F32"), as_gguf(plain), 1e-6)
    packed["model.layers.1.mlp.up_proj.bias"][5] = 1
    torch_files.save(packed, weights)
    assert "up_proj.bias" in snug("convert", weights, tmp_path / "biased.gguf", status=4).stderr


def test_a_gguf_keeps_its_metadata_and_matching_tensors(tmp_path, out):
    source = gguf.GGUFReader(synthetic.write_gguf(tmp_path / "source.gguf", mix="Q4_0"))
    written = convert(tmp_path / "source.gguf", out, "Q4_0")
    for key, field in source.fields.items():
        if key != "GGUF.kv_count":
            copy = written.fields[key]
            assert (copy.types, copy.contents()) == (field.types, field.contents())
    before = {tensor.name: tensor.data.tobytes() for tensor in source.tensors}
    changed = [t.name for t in written.tensors if t.data.tobytes() != before[t.name]]
    assert changed == ["output.weight"]


def test_the_tokenizer_comes_along(tmp_path, out):
    reference = vocabularies.style("gpt-2")
    shape = replace(SHAPE, vocabulary=reference.get_vocab_size() + 9)
    source = synthetic.write_folder(tmp_path / "source", shape)
    reference.save(str(source / "tokenizer.json"))
    assert snug("convert", source, "--outfile", out, "--json").json()["type"] == "BF16"
    text = "It's a test, naïve as it is."
    assert (
        snug("tokenize", out, "-p", text, "--json").json()["tokens"] == reference.encode(text).ids
    )


@pytest.mark.skipif(SANITIZED, reason="a sanitizer's own memory is not in the budget")
def test_the_budget_is_kept_and_changes_no_byte(tmp_path, out):
    source = synthetic.write_folder(tmp_path / "source", LARGE)
    command = ["convert", source, out, "--type", "Q8_0", "-t", 3]
    for megabytes in range(1, 64):
        done = snug(*command, "--mem", f"{megabytes}M", status=None)
        if done.status != 3:
            break
        assert "--mem" in done.stderr
        assert not list(out.parent.iterdir())
    assert done.status == 0
    assert done.peak_bytes <= megabytes << 20 < 32 << 20
    snug("convert", source, tmp_path / "ample.gguf", "--type", "Q8_0", "-t", 1)
    assert out.read_bytes() == (tmp_path / "ample.gguf").read_bytes()


@pytest.mark.parametrize(("kind", "bad"), [("F16", 1e6), ("Q8_0", np.nan), ("Q4_K_M", np.inf)])
def test_values_that_the_type_cannot_hold(source, plain, out, kind, bad):
    plain["lm_head.weight"][300, 7] = bad
    packing.write_folder(source, packing.llama_config(), plain)
    done = snug("convert", source, out, "--type", kind, status=4)
    assert "row 300 of tensor lm_head.weight" in done.stderr
    assert not list(out.parent.iterdir())


def test_nothing_is_overwritten(source, out):
    out.write_text("precious")
    assert "already exists" in snug("convert", source, out, status=2).stderr
    assert out.read_text() == "precious"
    dangling = out.with_name("link.gguf")
    dangling.symlink_to("elsewhere")
    assert "already exists" in snug("convert", source, dangling, status=2).stderr


def test_wrong_usage(source, out):
    assert "-o" in snug("convert", source, status=2).stderr
    assert "Q4_K_M" in snug("convert", source, out, "--type", "Q3", status=2).stderr
    assert "check its folder" in snug("convert", source, out / "a.gguf", status=1).stderr


def test_a_disk_that_is_too_small(tmp_path, out):
    layers = shutil.disk_usage(tmp_path).free // 3_000_000_000 + 2
    if layers > 1000:
        pytest.skip("this disk has room for any model")
    shape = replace(synthetic.SHAPES["70b"], layers=layers, vocabulary=512)
    source = synthetic.write_gguf(tmp_path / "hollow.gguf", shape, "Q4_0", hollow=True)
    assert "space free" in snug("convert", source, out, "--type", "F32", status=1).stderr
    assert not list(out.parent.iterdir())


def test_a_failed_write_leaves_nothing(source, out):
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (200_000, 200_000))
    done = subprocess.run(
        [SNUG, "convert", source, out],
        preexec_fn=limit,
        capture_output=True,
        text=True,
        check=False,
    )
    assert (done.returncode, list(out.parent.iterdir())) == (1, [])
    assert "cannot write" in done.stderr


def start_converting(tmp_path, out, shape):
    """Returns the process once it has written a part of its file."""
    source = synthetic.write_gguf(tmp_path / "hollow.gguf", shape, hollow=True)
    command = [SNUG, "convert", source, out, "--type", "Q4_K_M", "-t", "1"]
    # A shell's background jobs inherit an ignored SIGINT, which snug would respect.
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    child = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=heed)
    while child.poll() is None:
        for link in Path(f"/proc/{child.pid}/fd").iterdir():
            try:
                if link.readlink().parent == out.parent and link.stat().st_size > 0:
                    return child
            except FileNotFoundError:
                continue
        time.sleep(0.002)
    pytest.fail(f"it ended first: {child.stderr.read()}")


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_run_leaves_nothing(tmp_path, out, ending):
    with start_converting(tmp_path, out, synthetic.SHAPES["1b"]) as child:
        named_draft = list(out.parent.glob("*.partial"))
        child.send_signal(ending)
    assert child.returncode in (128 + ending, -ending)
    assert list(out.parent.iterdir()) == (named_draft if ending == signal.SIGKILL else [])


def test_a_name_that_is_taken_meanwhile_is_left_alone(tmp_path, out):
    slow_enough = replace(LARGE, vocabulary=2000) if SANITIZED else replace(LARGE, layers=4)
    with start_converting(tmp_path, out, slow_enough) as child:
        child.send_signal(signal.SIGSTOP)
        out.write_text("precious")
        child.send_signal(signal.SIGCONT)
        assert "exists" in child.stderr.read()
    assert (child.returncode, out.read_text()) == (1, "precious")
