"""From a name to the right files: on the hub, in its cache and in Ollama's store."""

import hashlib
import json

import pytest
from support.mock_hub import files_under

SETTINGS = ["config.json", "generation_config.json", "tokenizer.json", "chat_template.jinja"]
CLUTTER = ["README.md", "onnx/model.onnx", "original/consolidated.00.pth", "training_args.bin"]
CLUTTER += ["consolidated.safetensors", "adapter_model.safetensors", "old/model.safetensors"]
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
BIN_SHARDS = ["pytorch_model-00001-of-00002.bin", "pytorch_model-00002-of-00002.bin"]
INDEXES = {"model.safetensors.index.json": SHARDS, "pytorch_model.bin.index.json": BIN_SHARDS}
SHARDED = ["model.safetensors.index.json", *SHARDS]
BIN_SHARDED = ["pytorch_model.bin.index.json", *BIN_SHARDS]
SPLIT = [f"Q8_0/m-Q8_0-0000{part}-of-00003.gguf" for part in (1, 2, 3)]
GGUFS = ["m-Q4_K_M.gguf", "m-Q4_K_S.gguf", "m.q4_0.GGUF", "m-Q4_0_4_4.gguf", "m-BF16.gguf", *SPLIT]
GGUFS += ["mmproj-F16.gguf", "a-Q2_K.gguf", "b-Q2_K.gguf", "my model+#1-IQ4_XS.gguf", "config.json"]
GGUFS += ["mtp-m-Q4_K_M.gguf", "MTP/mtp-m-BF16.gguf", "eagle3-m-Q8_0.gguf"]
GGUFS += ["m-q6_k.gguf", "m-q6_k-00001-of-00002.gguf", "m-q6_k-00002-of-00002.gguf"]


def made_up(names):
    def content(name):
        if name in INDEXES:
            return json.dumps({"weight_map": {f"w{i}": INDEXES[name][i % 2] for i in range(5)}})
        return f"the content of {name}"

    return {name: content(name).encode() for name in names}


@pytest.mark.parametrize(
    ("needed", "others"),
    [
        ([*SETTINGS, "model.safetensors"], ["pytorch_model.bin", "vocab.json", "m-Q4_K_M.gguf"]),
        ([*SETTINGS, *SHARDED], [*BIN_SHARDED, "model-00001-of-00003.safetensors"]),
        (["config.json", "tokenizer.model", *BIN_SHARDED], []),
        (["config.json", "vocab.json", "merges.txt", "pytorch_model.bin"], ["tf_model.h5"]),
        ([*SETTINGS, "quantize_config.json", "gptq_model-4bit-128g.safetensors"], []),
    ],
)
def test_only_the_needed_files_are_fetched(user, needed, others):
    user.hub.publish("org/m", made_up(needed + others + CLUTTER))
    assert files_under(user.pull("org/m")) == made_up(needed)


@pytest.mark.parametrize(
    ("name", "chosen"),
    [
        ("org/m", ["m-Q4_K_M.gguf"]),
        ("hf.co/org/m:latest", ["m-Q4_K_M.gguf"]),
        ("org/m:q4_k_s", ["m-Q4_K_S.gguf"]),
        ("https://huggingface.co/org/m:Q4_0", ["m.q4_0.GGUF"]),
        ("org/m:Q8_0", SPLIT),
        ("org/m:Q6_K", ["m-q6_k.gguf"]),
        ("org/m:b-Q2_K.gguf", ["b-Q2_K.gguf"]),
        ("org/m@main:IQ4_XS", ["my model+#1-IQ4_XS.gguf"]),
        ("https://huggingface.co/org/m/resolve/main/m-BF16.gguf?download=true", ["m-BF16.gguf"]),
        ("https://huggingface.co/org/m/tree/main/Q8_0", SPLIT),
    ],
)
def test_a_tag_picks_one_gguf(user, name, chosen):
    commit = user.hub.publish("org/m", made_up(GGUFS))
    snapshot = user.cache / "models--org--m/snapshots" / commit
    assert user.pull(name) == snapshot / chosen[0]
    head = {"m-BF16.gguf": "MTP/mtp-m-BF16.gguf", "m-Q4_K_M.gguf": "mtp-m-Q4_K_M.gguf"}.get(
        chosen[0]
    )
    is_related = chosen[0].startswith(("m-", "m.", "Q8_0/m-"))
    head = head or ("mtp-m-Q4_K_M.gguf" if is_related else "MTP/mtp-m-BF16.gguf")
    assert files_under(snapshot) == made_up([*chosen, head])


NO_MODELS = ["m.imatrix.gguf", "m-imatrix.gguf", "m-BF16-imatrix.gguf", "imatrix_unsloth.gguf"]
NO_MODELS += ["MTP/m-Q4_K_M.gguf", "MTP/m-Q8_0-MTP.gguf", "m-Q8_0-MTP.gguf", "m-MTP-Q4_K_M.gguf"]
NO_MODELS += ["m-F16-LoRA.gguf", "lora/m-Q4_K_M.gguf", "m.mmproj-Q8_0.gguf"]


@pytest.mark.parametrize("other", NO_MODELS)
def test_what_comes_with_a_model_is_no_choice(user, other):
    user.hub.publish("org/one", made_up(["m-Q5_0.gguf", other]))
    user.hub.publish("org/two", made_up(["m-Q5_0.gguf", "m-Q4_K_M.gguf", other]))
    assert user.pull("org/one").name == "m-Q5_0.gguf"
    for name in ("org/two", "org/two:Q4_K_M"):
        assert user.pull(name).read_text() == "the content of m-Q4_K_M.gguf"
    for tag in ("Q8_0", "F16", "BF16"):
        assert user.refusal(f"org/two:{tag}", 2).strip().endswith("one of: Q4_K_M, Q5_0")


@pytest.mark.parametrize(
    ("files", "tag"),
    [
        (["m-MTP-Q4_K_M.gguf", "m-MTP-Q8_0.gguf", "mtp-m-Q4_K_M.gguf"], ""),
        (["m-Q8_0-mtp.gguf", "m-Q4_K_M-mtp.gguf"], ":Q8_0"),
        (["m-MTP-Q8_0.gguf", "m-Q4_K_M.gguf"], ":Q8_0"),
        (["m-MTP-Q8_0.gguf", "m-Q8_0.gguf"], ":MTP-Q8_0"),
        (["m-IQ2XXS-chat-imatrix.gguf", "m-imatrix.gguf"], ""),
        (["imatrix/m-imatrix-Q4_K_M.gguf", "m-Q8_0.gguf"], ""),
        (["m-lora.Q4_K_M.gguf", "m-lora.Q8_0.gguf"], ""),
        (["flora-smtp-Q4_K_M.gguf", "m-Q8_0.gguf"], ""),
    ],
)
def test_a_whole_model_may_have_such_a_word_in_its_name(user, files, tag):
    user.hub.publish("org/m", made_up(files))
    assert user.pull(f"org/m{tag}").read_text() == f"the content of {files[0]}"


@pytest.mark.parametrize(
    ("needed", "others"),
    [
        (["m-Q4_K_M.gguf", "mtp-m-Q8_0.gguf"], ["mtp-m-BF16.gguf", "mtp-other-Q4_K_M.gguf"]),
        (["m-Q4_K_M.gguf", "MTP/m-Q8_0-MTP.gguf"], ["MTP/old/m-Q4_K_M.gguf", "dflash-m.gguf"]),
        ([*SETTINGS, "model.safetensors", "mtp-m.gguf"], []),
    ],
)
def test_a_model_comes_with_its_drafting_head(user, needed, others):
    commit = user.hub.publish("org/m", made_up(needed + others))
    user.find("org/m")
    assert files_under(user.cache / "models--org--m/snapshots" / commit) == made_up(needed)


def test_only_pull_fails_for_a_head_that_does_not_arrive(user):
    files = made_up(["m-Q4_K_M.gguf", "mtp-m.gguf"])
    user.hub.publish("org/m", files)

    def withhold(request, reply):
        if request.path.endswith("mtp-m.gguf"):
            reply.status = 404

    user.hub.tamper = withhold
    model = user.find("org/m")
    assert list(files_under(model.parent)) == ["m-Q4_K_M.gguf"]
    assert user.find("org/m", HF_HUB_OFFLINE="1") == model
    assert "the model is in the cache, but its drafting head is not" in user.refusal("org/m", 4)
    user.hub.tamper = lambda request, reply: None
    assert files_under(user.pull("org/m").parent) == files


def test_a_powerinfer_file_comes_with_its_statistics(user):
    needed = ["prosparse-7b.gguf", "activation/activation_0.pt", "activation/activation_1.pt"]
    user.hub.publish("org/m", made_up([*needed, "config.json", "README.md"]))
    assert files_under(user.pull("org/m").parent) == made_up(needed)


@pytest.mark.parametrize(
    ("files", "name", "status", "words"),
    [
        (GGUFS, "org/m:Q4_K", 2, "Q4_K_M, Q4_K_S"),
        (GGUFS, "org/m:F16", 2, "no GGUF file has the tag F16"),
        (GGUFS, "org/m:Q2_K", 2, "a-Q2_K.gguf, b-Q2_K.gguf"),
        (["m-Q8_0.gguf", "m-Q5_0.gguf"], "org/m", 2, "one of: Q5_0, Q8_0"),
        (SPLIT[:2], "org/m", 4, "00003-of-00003.gguf is missing"),
        ([*SETTINGS, "model.safetensors"], "org/m:Q4_0", 2, 'leave out ":Q4_0"'),
        ([*SETTINGS, *SHARDED[:2]], "org/m", 4, SHARDS[1]),
        ([*SETTINGS, "a.safetensors", "b.safetensors"], "org/m", 4, "several sets"),
        (SETTINGS + CLUTTER, "org/m", 4, "no GGUF file"),
        (SETTINGS, "org/typo", 4, "no such repository (HTTP 401)"),
        (SETTINGS, "org/m@v9", 4, '"v9"'),
    ],
)
def test_a_wrong_name_is_explained_before_any_weight_is_fetched(user, files, name, status, words):
    user.hub.publish("org/m", made_up(files))
    assert words in user.refusal(name, status)
    assert not any(request.at_store for request in user.hub.requests)


def test_revisions(user):
    first = user.hub.publish("org/m", {"m.gguf": b"first"})
    user.hub.publish("org/m", {"m.gguf": b"second"})
    user.hub.publish("org/m", {"m.gguf": b"proposed"}, "refs/pr/1")
    assert user.pull(f"org/m@{first}").read_bytes() == b"first"
    assert user.pull("org/m@refs/pr/1").read_bytes() == b"proposed"
    assert user.pull("org/m").read_bytes() == b"second"
    assert set(files_under(user.cache / "models--org--m/refs")) == {"main", "refs/pr/1"}


def test_a_cached_file_does_not_stand_in_for_the_default(user):
    user.hub.publish("org/m", made_up(GGUFS))
    user.pull("org/m:BF16")
    assert user.find("org/m").name == "m-Q4_K_M.gguf"


def test_the_tokenizer_comes_without_weights(user):
    user.hub.publish("org/m", made_up(SETTINGS + SHARDED))
    assert files_under(user.find("org/m", "tokenizer")) == made_up(SETTINGS)
    assert files_under(user.find("org/m")) == made_up(SETTINGS + SHARDED)


@pytest.mark.parametrize(
    "name",
    ["/no/such", "./org/m", "../m", "~/m", "a/b/c", "m.gguf", "org/m.gguf", "models/m", "org/m/"]
    + ["C:\\m", "a--b/m", "org/m@../x", "hf.co/org/m/tree/../x", "x" * 5000],
    ids=lambda name: name[:20],
)
def test_a_mistyped_path_never_reaches_the_network(user, name):
    (user.home / "models").mkdir()
    assert "no such file" in user.refusal(name, 4)
    assert not user.hub.requests


def test_a_name_that_could_be_either_mentions_both(user):
    message = user.refusal("modles/llama", 4)
    assert "no such file" in message and "no such repository" in message


def test_a_folder_of_the_cache_is_a_model(user):
    user.hub.publish("org/m", made_up([*SETTINGS, "model.safetensors"]))
    user.hub.publish("org/g", made_up(GGUFS))
    for name, path in [("m", user.pull("org/m")), ("g", user.pull("org/g:Q8_0"))]:
        folder = user.cache / f"models--org--{name}"
        assert user.find(folder) == path
        (folder / "refs/main").unlink()
        assert user.find(folder) == path
    (folder / "snapshots" / ("0" * 40)).mkdir()
    assert "several revisions" in user.locate("weights", folder, status=2)


def add_to_ollama(store, manifest, kinds=("template", "model"), digest=None):
    digest = digest or hashlib.sha256(manifest.encode()).hexdigest()
    layers = [
        {
            "mediaType": f"application/vnd.ollama.image.{kind}",
            "digest": "sha256:" + (digest if kind == "model" else "0" * 64),
        }
        for kind in kinds
    ]
    path, blob = store / "manifests" / manifest, store / "blobs" / f"sha256-{digest[-64:]}"
    for file, content in [(path, json.dumps({"layers": layers})), (blob, "GGUF")]:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(content)
    return blob


@pytest.mark.parametrize(
    ("name", "manifest"),
    [
        ("tiny3.2", "registry.ollama.ai/library/tiny3.2/latest"),
        ("Tiny3.2:1b-q4_k_m", "registry.ollama.ai/library/tiny3.2/1b-q4_K_M"),
        ("someone/tiny:v2", "registry.ollama.ai/someone/tiny/v2"),
        ("hf.co/org/m:Q8_0", "hf.co/org/m/Q8_0"),
    ],
)
def test_ollama_models_open_by_name(user, name, manifest):
    own = add_to_ollama(user.home / ".ollama/models", manifest)
    moved = add_to_ollama(user.home / "moved", manifest)
    assert user.find(name) == own
    assert user.find(name, OLLAMA_MODELS=str(user.home / "moved")) == moved
    assert not user.hub.requests


def test_ollama_refusals(user):
    store, library = user.home / ".ollama/models", "registry.ollama.ai/library"
    add_to_ollama(store, f"{library}/tiny/1b").unlink()
    add_to_ollama(store, f"{library}/tuned/latest", kinds=("model", "adapter"))
    add_to_ollama(store, f"{library}/odd/latest", digest="../../" + "a" * 64)
    assert "only with the tags 1b" in user.refusal("tiny", 4)
    assert "is missing" in user.refusal("tiny:1b", 4)
    assert "LoRA adapter" in user.refusal("tuned", 4)
    assert "names no GGUF file" in user.refusal("odd", 4)
