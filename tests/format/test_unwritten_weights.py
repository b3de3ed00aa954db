"""Downloads that have their full size but not their content, and valid models with zeros."""

import json
import os
import random
from dataclasses import replace

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file
from support import checkpoints, packing, relu_models, synthetic, torch_files
from support.program import snug
from support.reciter import END, write_reciter

KIB = 1024
SHAPE = synthetic.TINY
PROMPT = ("--tokens", "1,2", "-n", 1, "--json")
CAUSE = "unfinished download"


def arrays_of(shape=SHAPE):
    rng = np.random.default_rng(0)
    return {
        f"{name}.weight": (rng.standard_normal(size) / 16).astype("f2")
        for _, name, size in synthetic.tensors(shape)
    }


def write(folder, kind, arrays=None):
    """Returns the model, and its largest file."""
    if kind in ("F16", "Q8_0", "Q4_K_M"):
        path = synthetic.write_gguf(folder / "m.gguf", mix=kind)
        return path, path
    folder, arrays = folder / "model", arrays or arrays_of()
    checkpoints.configure(folder, **synthetic.config(SHAPE))
    if kind == "safetensors":
        packing.write_folder(folder, synthetic.config(SHAPE), arrays)
    elif kind == "shards":
        checkpoints.write_shards(folder, arrays)
    else:
        torch_files.save(arrays, folder / "pytorch_model.bin", kind == "legacy")
    return folder, max(sorted(folder.iterdir()), key=lambda path: path.stat().st_size)


def with_zeros(content, start, end):
    return content[:start] + bytes(end - start) + content[end:]


def refusal(model):
    return snug("run", model, *PROMPT, status=4).stderr


@pytest.mark.parametrize(
    "kind", ["F16", "Q8_0", "Q4_K_M", "safetensors", "shards", "pytorch", "legacy"]
)
def test_zeros_at_the_end_or_in_the_middle_are_refused(tmp_path, kind):
    model, path = write(tmp_path, kind)
    snug("run", model, *PROMPT)
    whole, rng = path.read_bytes(), random.Random(kind)
    size = len(whole)
    gaps = [(size // 2, size), (size // 8, size), (size - 20_000, size)]
    for length in (32 * KIB, 64 * KIB, 128 * KIB):
        start = rng.randrange(32 * KIB, size - length, 16 * KIB)
        gaps.append((start, start + length))
    for start, end in gaps:
        path.write_bytes(with_zeros(whole, start, end))
        message = refusal(model)
        assert path.name in message and "download it again" in message


@pytest.mark.parametrize("first", ["token_embd", "blk.1.ffn_down", "output_norm", "output"])
@pytest.mark.parametrize("rows", [0, 128])
def test_zeros_that_start_with_a_row_are_refused(tmp_path, first, rows):
    path, _ = write(tmp_path, "F16")
    [tensor] = [t for t in gguf.GGUFReader(path).tensors if t.name == f"{first}.weight"]
    start, whole = tensor.data_offset + rows * 2 * SHAPE.width, path.read_bytes()
    path.write_bytes(with_zeros(whole, start, len(whole)))
    assert CAUSE in refusal(path)


def write_two_shards(folder, arrays, config, apart):
    """Returns the second shard, which holds the tensors whose names contain `apart`."""
    checkpoints.configure(folder, **config)
    files = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    places = {name: files[apart in name] for name in arrays}
    for file in files:
        save_file({name: arrays[name] for name in arrays if places[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder / files[1]


def zero_the_data(path, share):
    """The last `share` of what follows a safetensors file's header."""
    whole = path.read_bytes()
    data = len(whole) - 8 - int.from_bytes(whole[:8], "little")
    path.write_bytes(with_zeros(whole, len(whole) - int(data * share), len(whole)))


@pytest.mark.parametrize(
    ("apart", "share"),
    [
        ("1.mlp", 1),
        ("1.mlp", 1 / 2),
        ("o_proj", 1),
        ("o_proj", 1 / 2),
        ("1.mlp.down", 1 / 2),
        ("1.mlp.up", 1),
    ],
)
def test_a_shard_without_a_norm_is_refused(tmp_path, apart, share):
    zero_the_data(write_two_shards(tmp_path, arrays_of(), synthetic.config(SHAPE), apart), share)
    assert "00002-of-00002.safetensors has zeros" in refusal(tmp_path)


def test_a_shard_of_experts_is_refused(tmp_path):
    arrays = {name: values for name, values in arrays_of().items() if "mlp" not in name}
    rng, width = np.random.default_rng(1), SHAPE.width
    for layer in range(SHAPE.layers):
        experts = [f"experts.{i}.w{part}" for i in range(2) for part in (1, 2, 3)]
        for part, rows in {"gate": 2, **dict.fromkeys(experts, width)}.items():
            values = rng.standard_normal((rows, width)) / 16
            arrays[f"model.layers.{layer}.block_sparse_moe.{part}.weight"] = values.astype("f2")
    config = {"model_type": "mixtral", "num_local_experts": 2, "intermediate_size": width}
    shard = write_two_shards(tmp_path, arrays, synthetic.config(SHAPE) | config, "experts")
    snug("run", tmp_path, *PROMPT)
    zero_the_data(shard, 1 / 2)
    assert CAUSE in refusal(tmp_path)


def test_one_missing_piece_between_the_samples_is_refused(tmp_path):
    path = synthetic.write_gguf(tmp_path / "m.gguf", replace(SHAPE, vocabulary=65536), "Q8_0")
    whole, piece = path.read_bytes(), 16 * KIB
    for start in range(200 * piece, 204 * piece, piece):
        with path.open("wb") as out:
            out.write(whole[:start])
            out.seek(piece, os.SEEK_CUR)
            out.write(whole[start + piece :])
            if out.seek(0, os.SEEK_HOLE) != start:
                pytest.skip("this file system does not report small holes")
        assert CAUSE in refusal(path)


@pytest.mark.parametrize(
    "command",
    [
        "chat {bad} -p Hi -st --chat-template-file {template}",
        "serve {bad} --port 0",
        "perplexity {bad} -f {text} -c 32",
        "run {good} -md {bad} -p Hi -n 1",
        "convert {bad} {out}",
    ],
    ids=lambda command: command.split()[0],
)
def test_every_use_of_the_weights_is_refused(tmp_path, command):
    paths = {name: tmp_path / name for name in ("good", "bad", "template", "text", "out")}
    whole = synthetic.write_gguf(paths["good"]).read_bytes()
    paths["bad"].write_bytes(with_zeros(whole, len(whole) // 2, len(whole)))
    paths["template"].write_text("{{ messages[0].content }}")
    paths["text"].write_text("Some text. " * 20)
    done = snug(*command.format(**paths).split(), wrapper=("timeout", 30), status=4)
    assert f"{paths['bad']} has zeros" in done.stderr and "warning" not in done.stderr
    assert not done.stdout and not paths["out"].exists()


def test_sparsify_refuses_it(tmp_path):
    folder = relu_models.write(tmp_path / "opt", "opt")
    path, text = folder / "model.safetensors", tmp_path / "text"
    whole = path.read_bytes()
    path.write_bytes(with_zeros(whole, len(whole) // 2, len(whole)))
    text.write_text(relu_models.text(600))
    flags = ("-o", tmp_path / "out.gguf", "-f", text, "--epochs", 1, "--chunks", 8)
    assert f"{path} has zeros" in snug("sparsify", folder, *flags, status=4).stderr


VALID_ZEROS = {
    "a padded vocabulary": {"embed_tokens": np.s_[300:], "lm_head": np.s_[300:]},
    "reserved tokens": {"embed_tokens": np.s_[3:200]},
    "an added layer": {"1.self_attn.o_proj": np.s_[:], "1.mlp.down_proj": np.s_[:]},
    "no layer at all": {"_proj": np.s_[:]},
    "a norm that starts at zero": {"post_attention_layernorm": np.s_[:]},
    "pruned heads": {"q_proj": np.s_[64:128], "o_proj": np.s_[:, 64:128]},
    "padding on both axes": {"up_proj": np.s_[400:], "mlp.up": np.s_[:, 200:]},
    "padding before both axes": {"up_proj": np.s_[:100], "mlp.up": np.s_[:, :50]},
}


# With a shard for each tensor, "no layer at all" is what a download of only the headers leaves.
@pytest.mark.parametrize(
    ("case", "kind"),
    [(case, "safetensors") for case in VALID_ZEROS]
    + [(case, "shards") for case in VALID_ZEROS if case != "no layer at all"],
)
def test_valid_zeros_run_and_convert(tmp_path, case, kind):
    arrays = arrays_of()
    for part, where in VALID_ZEROS[case].items():
        for name in [name for name in arrays if part in name]:
            arrays[name][where] = 0
    model, _ = write(tmp_path, kind, arrays)
    snug("convert", model, tmp_path / "out.gguf", "--type", "Q8_0")
    for path in (model, tmp_path / "out.gguf"):
        assert "warning" not in snug("run", path, *PROMPT).stderr


@pytest.mark.parametrize(("block", "share"), [(4, 0.05), (32, 0.3)])
def test_pruned_rows_among_sparse_ones_are_valid(tmp_path, block, share):
    arrays, rng = arrays_of(), np.random.default_rng(2)
    for name in [name for name in arrays if "_proj" in name]:
        rows, columns = arrays[name].shape
        arrays[name][np.arange(rows) // 48 % 2 == 1] = 0
        arrays[name][np.repeat(rng.random((rows, columns // block)) < share, block, 1)] = 0
    snug("run", write(tmp_path, "safetensors", arrays)[0], *PROMPT)


def test_norms_that_scale_by_one_plus_zero_are_valid(tmp_path):
    arrays = {name: values for name, values in arrays_of().items() if "lm_head" not in name}
    for name in list(arrays):
        if "norm" in name or "down_proj" in name:
            arrays[name][:] = 0
        if "post_attention" in name:
            for norm in ("pre_feedforward", "post_feedforward"):
                arrays[name.replace("post_attention", norm)] = arrays[name]
    settings = {"model_type": "gemma2", "architectures": ["Gemma2ForCausalLM"], "head_dim": 64}
    settings = synthetic.config(replace(SHAPE, tied=True)) | settings
    assert snug("run", packing.write_folder(tmp_path, settings, arrays), *PROMPT).json()["tokens"]


def test_a_model_of_hardly_anything_but_zeros_is_valid(tmp_path):
    path = write_reciter(tmp_path / "m.gguf", {"?": ["!", END]})
    assert snug("run", path, "-p", "?", "--temp", 0, "--json").json()["text"] == "!"
