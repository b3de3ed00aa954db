"""`--prompt-cache` keeps prompts across processes, and changes no logit."""

import json
import os
import random
import shutil
import signal
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest
from support import synthetic, tiny_families
from support.cluster import needs_mpi, ranks
from support.memory import assert_promise_kept, budget, measures_memory, plan, ulimit
from support.program import SNUG, snug
from support.serving import bearer, serving

PAGE = 64
CONTEXT = 2048
FAMILIES = {"window": ("gemma4", 4), "hybrid": ("qwen35moe", 2)}
KINDS = ["dense", "all-windows", *FAMILIES]


def write_model(folder, kind):
    shape = synthetic.Shape(context=CONTEXT)
    if kind in FAMILIES:
        family, layers = FAMILIES[kind]
        return tiny_families.write(
            folder / "tiny.gguf", family, layers=layers, experts=4, window=100, context=CONTEXT
        )
    if kind == "dense":
        synthetic.write_gguf(folder / "tiny.gguf", shape)
        return folder / "tiny.gguf"
    synthetic.write_folder(folder, shape, "F32")
    changes = {"model_type": "mistral", "architectures": None, "sliding_window": 100}
    (folder / "config.json").write_text(json.dumps(synthetic.config(shape) | changes))
    return folder


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {kind: write_model(tmp_path_factory.mktemp(kind), kind) for kind in KINDS}


def text(seed, count):
    return random.Random(seed).choices(range(3, 200), k=count)


def run_arguments(model, prompt, *flags):
    tokens = ",".join(map(str, prompt))
    return ["run", model, "--tokens", tokens, "-n", 3, "--temp", 0, "--ignore-eos", *flags]


@dataclass
class Cache:
    folder: Path
    notes: str = ""

    def run(self, model, prompt, *flags, **options):
        """Returns how many tokens were cached, and the logits."""
        path = self.folder.with_name("logits")
        arguments = run_arguments(model, prompt, "-b", PAGE, "--json", "--logits", path, *flags)
        result = snug(*arguments, **options)
        self.notes = result.stderr
        return result.json()["cached_tokens"], path.read_bytes()

    def hits(self, model, prompt, *flags, **options):
        return self.run(model, prompt, "--prompt-cache", self.folder, *flags, **options)[0]

    def exact_hits(self, model, prompt, *flags):
        """Also checks the logits against a run without the cache."""
        _, cold = self.run(model, prompt, *flags)
        cached, logits = self.run(model, prompt, "--prompt-cache", self.folder, *flags)
        assert logits == cold
        return cached

    def files(self):
        """From the first page of a prompt to its last."""
        return sorted(self.folder.glob("*.snugkv"), key=lambda path: -path.stat().st_mtime_ns)

    def size(self):
        return sum(path.stat().st_size for path in self.files())


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path / "prompts")


def flip_byte(path, offset):
    with path.open("r+b") as file:
        file.seek(offset, os.SEEK_END)
        byte = file.read(1)[0]
        file.seek(offset, os.SEEK_END)
        file.write(bytes([byte ^ 1]))


@pytest.mark.parametrize(
    ("kind", "flags"),
    [(kind, ()) for kind in KINDS] + [("dense", ("-ctk", "q8_0", "-ctv", "q8_0"))],
)
def test_a_later_process_evaluates_only_what_is_new(models, cache, kind, flags):
    model, prompt = models[kind], text(0, 400)
    assert cache.exact_hits(model, prompt, *flags) == 0
    written = {path: path.stat().st_ino for path in cache.files()}
    assert cache.exact_hits(model, prompt, *flags, "-t", 1, "-b", 40) == 399
    assert {path: path.stat().st_ino for path in cache.files()} == written
    assert cache.exact_hits(model, prompt + text(1, 49), *flags) == 399
    assert cache.exact_hits(model, prompt + text(1, 49), *flags) == 448
    # A recurrent state is saved at a branch once a prompt has shown where that is.
    at_first = 0 if kind == "hybrid" else 4 * PAGE
    assert cache.exact_hits(model, prompt[:300] + text(2, 50), *flags) == at_first
    assert cache.exact_hits(model, prompt[:300] + text(3, 50), *flags) == 4 * PAGE


def test_a_long_prefill_saves_recurrent_states_on_its_way(models, cache):
    prompt = text(0, 1200)
    cache.hits(models["hybrid"], prompt)
    assert 512 <= cache.exact_hits(models["hybrid"], prompt[:1100] + text(1, 20)) < 1100


def test_decoded_pages_give_the_logits_of_a_prefill(models, cache):
    model, prompt = models["dense"], text(0, 100)
    flags = ["-n", 100, "--json", "--prompt-cache", cache.folder, "-b", PAGE]
    longer = prompt + snug(*run_arguments(model, prompt, *flags)).json()["tokens"]
    assert cache.exact_hits(model, [*longer, 5], "-b", 8) == 3 * PAGE


def test_other_arithmetic_gets_no_hit(models, cache):
    model, prompt = models["dense"], text(0, 70)
    changes = [(), ("-ctk", "q8_0"), ("-ctv", "q8_0")]
    if plan(model)["kernels"] != "scalar":
        changes.append(("--kernels", "scalar"))
    assert [cache.hits(model, prompt, *flags) for flags in changes] == [0] * len(changes)
    assert [cache.hits(model, prompt, *flags) for flags in changes] == [69] * len(changes)


def test_a_model_that_was_edited_in_place_gets_no_hit(models, cache, tmp_path):
    model, prompt = Path(shutil.copy(models["dense"], tmp_path)), text(0, 70)
    assert [cache.hits(model, prompt) for _ in range(2)] == [0, 69]
    before = model.stat()
    flip_byte(model, -20000)  # between the samples of a tensor
    os.utime(model, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert cache.hits(model, prompt) == 0


@pytest.mark.parametrize("kind", ["dense", *FAMILIES])
def test_damage_costs_only_what_depends_on_it(models, cache, kind):
    model, prompt = models[kind], text(0, 400)
    cache.hits(model, prompt[:200])
    earlier = set(cache.files())
    cache.hits(model, prompt)
    for path in set(cache.files()) - earlier:
        flip_byte(path, -1)
    assert cache.exact_hits(model, prompt) == 199
    assert cache.exact_hits(model, prompt) == 399
    for path in cache.folder.iterdir():
        flip_byte(path, -1)
    assert cache.exact_hits(model, prompt) == 0
    assert cache.exact_hits(model, prompt) == 399


def test_a_killed_run_leaves_what_it_had_saved(models, cache):
    """Whenever the kill lands, each file that has its name is whole."""
    model, prompt = models["dense"], text(0, 2000)
    arguments = run_arguments(model, prompt, "-b", PAGE, "--prompt-cache", cache.folder)
    with subprocess.Popen([SNUG, *map(str, arguments)], stderr=subprocess.DEVNULL) as child:
        while child.poll() is None and len(list(cache.folder.glob("*.snugkv"))) < 3:
            pass
        child.send_signal(signal.SIGKILL)
    saved = len(cache.files())
    assert saved >= 3
    assert cache.exact_hits(model, prompt) == min(saved * PAGE, 1999)
    assert {path.suffix for path in cache.folder.iterdir()} == {".snugkv", ".lock"}


def test_a_prompt_beyond_the_limit_keeps_its_beginning(models, cache):
    model, prompt = models["dense"], text(0, 400)
    cache.hits(model, prompt)
    limit = 4 * cache.files()[0].stat().st_size
    flags = ["--prompt-cache-size", f"{limit}B"]
    assert cache.hits(model, prompt, *flags) in (2 * PAGE, 3 * PAGE)
    assert cache.notes.count("exceed its size limit") == 1
    assert cache.hits(model, prompt, *flags) == 3 * PAGE
    assert cache.size() <= limit


def test_a_failed_write_is_one_notice(models, cache):
    assert cache.hits(models["dense"], text(0, 400), wrapper=ulimit("-f", 32768)) == 0
    assert cache.notes.count("not saved to the prompt cache") == 1
    assert cache.files() == []


def test_a_bad_folder_stops_a_run_and_a_plan_creates_none(models, cache):
    plan(models["dense"], "--prompt-cache", cache.folder)
    assert not cache.folder.exists()
    cache.folder.write_text("")
    arguments = run_arguments(models["dense"], [5], "--prompt-cache", cache.folder / "inside")
    assert "Not a directory" in snug(*arguments, status=2).stderr


@measures_memory
def test_a_prefix_larger_than_the_budget_loads_through_the_spill_file(tmp_path, cache):
    model, prompt = tmp_path / "wide.gguf", text(0, 2000)
    synthetic.write_gguf(
        model, synthetic.Shape(layers=8, width=64, ffn=64, head=128, context=CONTEXT)
    )
    _, cold = cache.run(model, prompt, "--prompt-cache", cache.folder)
    flags = ["-b", PAGE, "--spill", tmp_path, "--prompt-cache", cache.folder]
    least = plan(model, *flags)["minimum_bytes"]
    logits = tmp_path / "tight"
    result = snug(
        *run_arguments(model, prompt, *flags, *budget(least), "--json", "--logits", logits)
    )
    report = assert_promise_kept(result)
    assert report["cached_tokens"] == 1999
    assert logits.read_bytes() == cold
    assert plan(model, *flags, *budget(least))["cache_bytes"] < cache.size() / 2


def complete(server, prompt, key, **more):
    body = {"prompt": prompt, "max_tokens": 3, "temperature": 0, "logprobs": 5, **more}
    answer = server.post("/v1/completions", body, bearer(key)).json()
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"], answer["choices"]


@pytest.mark.parametrize("kind", ["dense", *FAMILIES])
def test_a_server_finds_each_keys_own_prompts_after_a_restart(models, cache, kind):
    prompt, flags = text(0, 400), ["-b", PAGE, "--prompt-cache", cache.folder]
    with serving(models[kind], *flags, "--api-key", "ann") as server:
        assert complete(server, text(1, 400), "ann", cache_prompt=False)[0] == 0
        assert cache.files() == []
        cached, cold = complete(server, prompt, "ann")
        assert cached == 0
    with serving(models[kind], *flags, "--api-key", "bob,ann") as server:
        assert complete(server, prompt, "bob") == (0, cold)
        assert complete(server, prompt, "ann", cache_prompt=False) == (0, cold)
        assert complete(server, prompt, "ann") == (399, cold)


def test_a_hybrids_conversation_and_system_prompt_survive_a_restart(models, cache, tmp_path):
    """The generation prompt is not repeated by the next turn, so no state at its end would do."""
    template = tmp_path / "chat.jinja"
    template.write_text(
        "{% for m in messages %}{{ bos_token }}[{{ m.role }}]{{ m.content }}{% endfor %}"
        "{% if add_generation_prompt %}{{ bos_token }}[assistant]<think>{% endif %}"
    )

    def uncached(*contents):
        roles = ["system", "user", "assistant", "user"]
        messages = [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]
        flags = ["--chat-template-file", template, "--prompt-cache", cache.folder]
        with serving(models["hybrid"], *flags) as server:
            body = {"messages": messages, "max_tokens": 1, "temperature": 0}
            usage = server.post("/v1/chat/completions", body).json()["usage"]
        return usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]

    system, question = "s" * 200, "q" * 200
    assert uncached(system, question) > 400
    assert uncached(system, question) < 30
    assert uncached(system, question, "answer", "more") < 60
    assert uncached(system, "another") < 50


def test_nothing_of_a_private_request_reaches_the_files(models, tmp_path):
    contents = []
    for seed in (1, 2):
        cache = Cache(tmp_path / str(seed))
        with serving(models["dense"], "--prompt-cache", cache.folder) as server:
            complete(server, text(seed, 400), "", cache_prompt=False)
            complete(server, text(0, 20), "")
        contents.append([path.read_bytes() for path in cache.files()])
    assert contents[0] == contents[1] != []


@needs_mpi
def test_a_cluster_says_that_it_keeps_no_prompts(models, cache):
    arguments = run_arguments(models["dense"], text(0, 70), "--prompt-cache", cache.folder)
    result = snug(*arguments, wrapper=ranks(2))
    assert result.stderr.count("the prompt cache is off") == 1
    assert not cache.folder.exists()
