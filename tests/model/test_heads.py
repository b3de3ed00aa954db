"""The drafting heads' logits against stored ones from transformers. See heads/generate.py."""

import gguf
import numpy as np
import pytest
from support import heads, packing, tiny_golden
from support.heads import ASSISTANT_CASES, MTP_CASES
from support.program import snug

TOLERANCE = 0.003  # for the rounding of the f16 KV cache


def assert_golden(case, model, head="-", batch=32):
    rows = tiny_golden.sample(heads.head_logits(model, head, batch))
    errors = tiny_golden.distances(rows, heads.golden_logits()[case])
    assert errors.max() < TOLERANCE, f"{model} with {head}: errors by guess {errors}"


@pytest.mark.parametrize("case", MTP_CASES)
def test_an_mtp_head_in_its_model(case, tmp_path):
    weights = heads.mtp_weights(case)
    folder = heads.write_model(tmp_path / "model", case, weights)
    assert_golden(case, folder, batch=7)
    assert_golden(case, folder, batch=128)
    converted = heads.convert(folder, tmp_path / "model.gguf")
    assert_golden(case, converted)
    again = heads.convert(converted, tmp_path / "again.gguf")
    assert again.read_bytes() == converted.read_bytes()
    # The logits would not show a wrong layout that the converter and the reader agree on.
    stored = {tensor.name: tensor.data for tensor in gguf.GGUFReader(converted).tensors}
    for name, expected in heads.mtp_gguf_tensors(case, weights).items():
        if "gate_up_exps" not in name:
            assert np.array_equal(stored[name].ravel(), expected.ravel()), name


def test_a_file_with_fused_projections(tmp_path):
    """llama.cpp's converter now writes two pairs of each delta net's projections as one tensor."""
    folder = heads.write_model(tmp_path / "model", "qwen3.5", heads.mtp_weights("qwen3.5"))
    reader = gguf.GGUFReader(heads.convert(folder, tmp_path / "apart.gguf"))
    keys = {k[7:]: field.contents() for k, field in reader.fields.items() if k[:7] == "qwen35."}
    tensors = {tensor.name: tensor.data for tensor in reader.tensors}
    pairs = {
        "attn_qkv_gate": ("attn_qkv", "attn_gate"),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    }
    for layer in range(3):
        for fused, parts in pairs.items():
            rows = [tensors.pop(f"blk.{layer}.{part}.weight") for part in parts]
            tensors[f"blk.{layer}.{fused}.weight"] = np.concatenate(rows)
    path = heads.write_gguf(tmp_path / "fused.gguf", "qwen35", keys, tensors)
    assert_golden("qwen3.5", path)
    assert_golden("qwen3.5", heads.convert(path, tmp_path / "again.gguf"))


def test_an_mtp_head_in_a_multimodal_folder(tmp_path):
    golden = heads.goldens()["qwen3.5"]
    weights = {k.replace("model.", "model.language_model."): w for k, w in golden.weights().items()}
    config = {"model_type": "qwen3_5", "text_config": golden.config}
    for prefix in ("", "model."):
        head = {prefix + name: weight for name, weight in heads.mtp_weights("qwen3.5").items()}
        assert_golden("qwen3.5", packing.write_folder(tmp_path, config, weights | head))


@pytest.mark.parametrize("case", MTP_CASES)
def test_an_mtp_head_in_a_file_of_its_own(case, tmp_path):
    folder = heads.write_model(tmp_path / "model", case)
    converted = heads.convert(folder, tmp_path / "tiny-F32.gguf")
    head = heads.write_mtp_gguf(tmp_path / "mtp-tiny-F32.gguf", case)
    assert_golden(case, converted)
    assert_golden(case, folder, head)


@pytest.mark.parametrize("case", ASSISTANT_CASES)
def test_an_assistant(case, tmp_path):
    folder = heads.write_model(tmp_path / "tiny", case)
    converted = heads.convert(folder, tmp_path / "tiny-F32.gguf")
    assistant = heads.write_assistant(tmp_path / "tiny-assistant", case)
    assert_golden(case, folder, batch=7)
    assert_golden(case, converted, assistant, batch=128)
    head = heads.write_assistant_gguf(tmp_path / "tiny-assistant-F32.gguf", case)
    assert_golden(case, converted)
    assert_golden(case, folder, head)


@pytest.mark.parametrize(
    ("model", "head", "others"),
    [
        ("m-9B-UD-Q4_K_XL.gguf", "mtp-m-9B.gguf", ["mtp-m-4B-Q4_K_XL.gguf", "mtp-m-9.gguf"]),
        ("m.Q4_0.gguf", "MTP/m-Q4_0-MTP.gguf", ["MTP/m-Q8_0-MTP.gguf", "mtp-m-BF16.gguf"]),
        ("m-Q5_0.gguf", "mtp-m-Q8_0.gguf", ["mtp-m-BF16.gguf", "MTP/other.gguf"]),
        ("m-tuned-F32.gguf", "MTP-M-F16.GGUF", ["m-tuned-MTP-F32.gguf"]),
        ("m.gguf", "mtp/head.gguf", ["mtp-other.gguf", "mtp/README.md"]),
    ],
)
def test_the_best_file_beside_the_model_is_its_head(model, head, others, tmp_path):
    converted = heads.convert(heads.write_model(tmp_path / "model", "qwen3.5"), tmp_path / model)
    heads.write_mtp_gguf(tmp_path / head, "qwen3.5")
    for name in others:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("not a head")
    assert_golden("qwen3.5", converted)


def test_a_folder_finds_a_head_inside_it(tmp_path):
    heads.write_mtp_gguf(tmp_path / "mtp-any.gguf", "qwen3.5")
    assert_golden("qwen3.5", heads.write_model(tmp_path, "qwen3.5"))


def test_converting_leaves_out_a_damaged_head_and_says_so(tmp_path):
    weights = heads.mtp_weights("qwen3.5")
    del weights["mtp.norm.weight"]
    folder = heads.write_model(tmp_path / "model", "qwen3.5", weights)
    result = snug("convert", folder, tmp_path / "model.gguf", "--type", "F32")
    assert "MTP head is incomplete or damaged" in result.stderr
    plain = heads.convert(heads.write_model(tmp_path / "model", "qwen3.5"), tmp_path / "plain.gguf")
    assert plain.read_bytes() == (tmp_path / "model.gguf").read_bytes()
