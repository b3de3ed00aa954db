"""A sampling setting comes from the request or the flag, then the checkpoint, then Snug."""

import json

import gguf
import numpy as np
import pytest
from support import synthetic
from support.program import snug
from support.serving import serving

PROMPT = ",".join(str(token) for token in range(3, 103))
SETTINGS = {
    "temperature": ({"temperature": 1.7}, ["--temp", 1.7]),
    "top_k": ({"top_k": 3}, ["--top-k", 3]),
    "top_k_off": ({"top_k": -1}, ["--top-k", 0]),
    "top_p": ({"top_p": 0.3}, ["--top-p", 0.3]),
    "min_p": ({"min_p": 0.6}, ["--min-p", 0.6]),
    "greedy": ({"do_sample": False, "temperature": 0.6}, ["--temp", 0]),
    "penalty": ({"repetition_penalty": 1.8}, ["--repeat-penalty", 1.8, "--repeat-last-n", -1]),
    "window": (
        {"penalty_repeat": 1.8, "penalty_last_n": 40},
        ["--repeat-penalty", 1.8, "--repeat-last-n", 40],
    ),
}
OURS = ["--temp", 0.8, "--top-k", 40, "--top-p", 0.95, "--min-p", 0.05, "--repeat-penalty", 1]


def folder_with(path, **settings):
    folder = synthetic.write_folder(path / "folder")
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return folder


def sample(model, *flags):
    fixed = ("--tokens", PROMPT, "-n", 48, "--seed", 5, "--ignore-eos", "--json")
    return snug("run", model, *fixed, *flags).json()["tokens"]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return folder_with(tmp_path_factory.mktemp("plain"))


@pytest.mark.parametrize("name", SETTINGS)
def test_the_checkpoints_setting_lies_between_the_flag_and_ours(plain, tmp_path, name):
    settings, flags = SETTINGS[name]
    folder = folder_with(tmp_path, **settings)
    assert sample(folder) == sample(plain, *flags) != sample(plain)
    assert sample(folder, *OURS) == sample(plain)
    snug("convert", folder, tmp_path / "once.gguf")
    snug("convert", tmp_path / "once.gguf", tmp_path / "twice.gguf")
    assert sample(tmp_path / "twice.gguf") == sample(tmp_path / "once.gguf", *OURS, *flags)


def test_convert_writes_the_keys_of_llama_cpp(tmp_path):
    settings = {"temperature": 0.6, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.1}
    snug("convert", folder_with(tmp_path, **settings), tmp_path / "out.gguf")
    fields = gguf.GGUFReader(tmp_path / "out.gguf").fields
    keys = gguf.Keys.General
    assert {key: field.contents() for key, field in fields.items() if ".sampling." in key} == {
        keys.SAMPLING_TEMP: np.float32(0.6),
        keys.SAMPLING_TOP_K: 20,
        keys.SAMPLING_TOP_P: np.float32(0.9),
        keys.SAMPLING_PENALTY_REPEAT: np.float32(1.1),
        keys.SAMPLING_PENALTY_LAST_N: -1,
    }


@pytest.mark.parametrize("setting", [{"top_p": 7}, {"temperature": "hot"}, {"top_k": 2.5}])
def test_a_value_out_of_range_is_named_and_counts_as_absent(plain, tmp_path, setting):
    folder = folder_with(tmp_path, **setting)
    assert sample(folder) == sample(plain)
    assert f"{next(iter(setting))} is out" in snug("run", folder, "--tokens", 1, "-n", 1).stderr


def test_a_request_comes_before_the_flag_and_the_gguf(tmp_path, monkeypatch):
    add_settings = synthetic.add_settings

    def add_sampling(writer, shape):
        add_settings(writer, shape)
        writer.add_sampling_temp(0.0)
        writer.add_sampling_top_k(7)
        writer.add_sampling_top_p(0.5)

    monkeypatch.setattr(synthetic, "add_settings", add_sampling)
    with serving(synthetic.write_gguf(tmp_path / "tiny.gguf"), "--top-p", 1) as server:

        def text(**fields):
            body = {"prompt": "hi", "max_tokens": 24, "ignore_eos": True, **fields}
            return server.post("/v1/completions", body).json()["choices"][0]["text"]

        defaults = server.state()["defaults"]
        assert {"temperature": 0, "top_k": 7, "top_p": 1, "min_p": 0.05}.items() <= defaults.items()
        assert text(seed=1) == text(temperature=0) != text(seed=1, temperature=2)
