"""Real models on a mock hub: what is refused before its download, and what after damage."""

import json
import re
import shlex

import pytest
from support import synthetic
from support.mock_hub import files_under
from support.program import snug

PROMPT = ("--tokens", "1,2", "-n", 2, "--temp", 0, "--json")
WEIGHTS = {"folder": "model.safetensors", "gguf": "my models/m-Q8_0.gguf"}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("published")
    return {
        "folder": files_under(synthetic.write_folder(root / "folder")),
        "gguf": {WEIGHTS["gguf"]: synthetic.write_gguf(root / "m.gguf").read_bytes()},
    }


def with_settings(models, **settings):
    config = json.loads(models["folder"]["config.json"]) | settings
    return models["folder"] | {"config.json": json.dumps(config).encode()}


def with_header(models, kind, old, new):
    return models[kind] | {WEIGHTS[kind]: models[kind][WEIGHTS[kind]].replace(old, new)}


UNSUPPORTED = {
    "mamba": lambda m: with_settings(m, model_type="mamba", architectures=["MambaForCausalLM"]),
    "rwkv7": lambda m: with_header(m, "gguf", b"llama", b"rwkv7"),
    "E2M1": lambda m: with_header(m, "folder", b'"BF16"', b'"E2M1"'),
    "layers.2": lambda m: with_settings(m, num_hidden_layers=3),
}


@pytest.mark.parametrize("cause", UNSUPPORTED)
@pytest.mark.parametrize("command", ["run -p Hi", "chat", "serve --port 0", "convert out", "pull"])
def test_an_unsupported_model_is_refused_by_its_headers(user, models, command, cause):
    user.hub.publish("org/m", UNSUPPORTED[cause](models))
    name, *flags = command.split()
    message = snug(name, "org/m", *flags, status=4).stderr
    assert cause in message and "snug pull" not in message
    assert sum(request.sent_bytes for request in user.hub.requests) < 100_000


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("kind", WEIGHTS)
def test_a_supported_model_is_downloaded_and_then_needs_no_network(user, models, kind, ranges):
    user.hub.ranges = ranges
    user.hub.publish("org/m", models[kind])
    first = snug("run", "org/m", *PROMPT).json()["tokens"]
    assert sum(request.at_store for request in user.hub.requests) <= 3
    user.hub.requests.clear()
    assert snug("run", "org/m", *PROMPT).json()["tokens"] == first and not user.hub.requests


DAMAGE = {
    "zeros": lambda whole: whole[: len(whole) // 2].ljust(len(whole), b"\0"),
    "cut": lambda whole: whole[: len(whole) // 2],
    "header": lambda whole: bytes(16) + whole[16:],
}


@pytest.mark.parametrize("revision", ["main", "v1"])
@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(("kind", "name"), [*WEIGHTS.items(), ("folder", "config.json")])
def test_a_refusal_names_the_pull_that_repairs_it(user, models, kind, name, damage, revision):
    for branch in ("v1", "main"):
        user.hub.publish("org/m", models[kind], branch)
    model = f"org/m@{revision}"
    right = snug("run", model, *PROMPT).json()["tokens"]
    [path] = user.cache.glob(f"*/snapshots/*/{name}")
    path.write_bytes(DAMAGE[damage](models[kind][name]))
    [advice] = re.findall("`snug (pull .*)`", snug("run", model, *PROMPT, status=4).stderr)
    assert advice in snug("convert", model, "out", status=4).stderr
    snug(*shlex.split(advice))
    assert path.read_bytes() == models[kind][name]
    assert snug("run", model, *PROMPT).json()["tokens"] == right
