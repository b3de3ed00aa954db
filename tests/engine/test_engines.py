"""Several models under one engine's budget, through snug.h alone and measured from outside.

Each answer is compared with that of the same model alone in a process, and each process's peak with
its budget.
"""

import contextlib
import functools
import json
import os
import random
import shutil
import subprocess
import tempfile
from dataclasses import replace

import pytest
from support import packing, powerinfer, synthetic
from support.devices import MODULE, needs_module
from support.memory import GIB, LAYER_TOKEN_BYTES, MIB, write_cache_heavy
from support.program import BUILD, SANITIZED, probe, snug

FAILED, BAD_USAGE, NO_FIT, BAD_MODEL = range(1, 5)
USABLE, CHANGED, REPLACED = 0, 2, 3
THREADS = 2
SHAPE = synthetic.Shape(4, 512, 1536, 8, 4, 1000, 8192)
PLAN = {"context": 256, "batch": 32}
JOB = {"tokens": 5, "seed": 0, "new": 3}
LONG_JOB = {"tokens": 70, "seed": 1, "new": 2}
TEXT_BYTES = MIB // 4
HEAVY_LAYERS = 12
HOST_BYTES = MIB  # covers the text that the probe tokenizes


def write_packed(folder):
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 128}
    packer = functools.partial(packing.gptq, shuffled=True)
    config = packing.llama_config(SHAPE) | {"quantization_config": settings}
    return packing.write_folder(folder, config, packing.llama_tensors(lambda _: packer, SHAPE)[0])


def gguf_writer(shape, mix, seed=0):
    return lambda folder: synthetic.write_gguf(folder / "model.gguf", shape, mix, seed)


WRITERS = {
    "dense": gguf_writer(SHAPE, "Q8_0"),
    "twin": gguf_writer(SHAPE, "Q8_0", seed=1),
    "small": gguf_writer(synthetic.TINY, "F16"),
    "experts": gguf_writer(replace(SHAPE, layers=2, ffn=256, experts=16, experts_used=2), "Q8_0"),
    "recurrent": gguf_writer(replace(SHAPE, head=64, delta_heads=2), "Q8_0"),
    "packed": write_packed,
    "cache-heavy": lambda folder: write_cache_heavy(folder / "model.gguf", HEAVY_LAYERS),
    "sparse": lambda folder: powerinfer.write(
        folder / "model.gguf", powerinfer.Shape(layers=4, ffn=2048), statistics=True
    ),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return functools.cache(lambda kind: WRITERS[kind](tmp_path_factory.mktemp(kind)))


class Probe:
    """Talks to tests/probes/engines.c. Its commands are methods here: `probe.plan(0, batch=32)`."""

    def __init__(self, child):
        self.child = child

    def __getattr__(self, command):
        return functools.partial(self.ask, command)

    def ask(self, command, slot=0, status=0, **settings):
        words = [f"{key}={value}" for key, value in settings.items()]
        print(command, slot, *words, file=self.child.stdin, flush=True)
        answer = json.loads(self.child.stdout.readline())
        assert status is None or answer["status"] == status, f"{command} {slot}: {answer}"
        return answer

    def finish(self, slot, **expected):
        while self.step(slot)["worked"]:
            pass
        return self.end(slot, **expected)

    def generate(self, slot, job=JOB):
        assert self.start(slot, **job)["admitted"]
        return self.finish(slot)

    def leased(self, slot):
        return self.inspect(slot)["leased"]


@contextlib.contextmanager
def process(budget=None):
    """A probe. With a budget it has an engine, and its peak is checked when it ends."""
    with tempfile.NamedTemporaryFile("r") as report:
        with subprocess.Popen(
            [probe("peak_of"), report.name, probe("engines")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"SNUG_GGML": str(MODULE)},
        ) as child:
            started = Probe(child)
            if budget is not None:
                started.engine(memory=budget, host=HOST_BYTES, threads=THREADS)
            yield started
        assert child.returncode == 0
        assert budget is None or SANITIZED or int(report.read()) <= budget


@contextlib.contextmanager
def engine(budget, *paths, plans=None):
    """A probe with a session for each model. `plans` has further plan options by slot."""
    with process(budget) as running:
        for slot, path in enumerate(paths):
            running.open(slot, path=path)
        for slot in range(len(paths)):
            assert running.plan(slot, **PLAN | (plans or {}).get(slot, {}))["fits"]
            running.session(slot)
        yield running


def bounds(*paths, plans=None):
    """The budgets at which the neediest of these models just runs, and is just resident."""
    with engine(GIB, *paths, plans=plans) as running:
        answers = []
        for slot in range(len(paths)):
            running.free(slot)
            answers.append(running.plan(slot, **PLAN | (plans or {}).get(slot, {})))
            running.session(slot)
    return max(each["minimum"] for each in answers), max(each["resident"] for each in answers)


def budget_for(*paths, share=1, plans=None):
    """At a share of 0 the neediest model just runs, and at 1 it is resident while others idle."""
    least, resident = bounds(*paths, plans=plans)
    # A sanitizer's own memory can move the engine's count of the process by one step.
    return int(least + share * (resident - least)) + (4 * MIB if SANITIZED else 0)


@functools.cache
def ask_alone(path, command, settings, plan):
    with process() as running:
        running.open(path=path)
        running.plan(threads=1, **PLAN | dict(plan))
        running.session()
        if command == "generate":
            return running.generate(0, dict(settings))["digest"]
        return running.ask(command, **dict(settings))["digest"]


def alone(path, settings=JOB, command="generate", **plan):
    """The digest of a model's answer without an engine, with all its weights resident."""
    return ask_alone(path, command, tuple(settings.items()), tuple(plan.items()))


def check(running, slot, path, job=JOB, **plan):
    result = running.generate(slot, job)
    assert result["digest"] == alone(path, job, **plan)
    return result


@pytest.fixture(scope="module")
def pair(models):
    return models("dense"), models("twin")


@pytest.fixture(scope="module")
def room_for_one(pair):
    """A budget for either model resident, beside the other's KV cache."""
    return budget_for(*pair) + 3 * MIB


@pytest.fixture(scope="module")
def least(pair):
    """A budget at which either model just runs, also from a longer path."""
    return budget_for(*pair, share=0) + 4096


needs_exact_budget = pytest.mark.skipif(SANITIZED, reason="a sanitizer's budgets have slack")


@pytest.mark.parametrize("share", [0, 0.5, 1])
@pytest.mark.parametrize("kinds", ["dense twin small", "experts packed", "sparse recurrent"])
def test_models_that_exceed_the_budget_together_take_turns(models, kinds, share):
    paths = [models(kind) for kind in kinds.split()]
    budget = budget_for(*paths, share=share)
    with engine(budget, *paths) as running:
        for job in [JOB, LONG_JOB, JOB]:
            for slot, path in enumerate(paths):
                check(running, slot, path, job)
                assert sum(map(running.leased, range(len(paths)))) < budget


def test_a_model_whose_turn_comes_gets_all_of_its_weights_back(pair, room_for_one):
    with engine(room_for_one, *pair) as running:
        for slot in [0, 1] * 10:
            assert check(running, slot, pair[slot])["read"] == 0
            assert running.leased(slot) > pair[slot].stat().st_size > running.leased(1 - slot)


def test_nothing_is_evicted_while_all_fits(pair):
    with engine(GIB, *pair) as running:
        weights = [running.inspect(slot)["weights"] for slot in range(2)]
        for slot in [0, 1, 0]:
            assert running.start(slot, **JOB)["reports"] == 0, "nothing loads"
            running.finish(slot)
        assert [running.inspect(slot)["weights"] for slot in range(2)] == weights
        assert [running.inspect(slot)["spilled"] for slot in range(2)] == [0, 0]


def test_the_least_recently_used_model_gives_way(models, pair):
    paths = [*pair, models("dense")]
    with engine(budget_for(*paths) + pair[0].stat().st_size + 4 * MIB, *paths) as running:
        for slot in [1, 0, 2]:
            check(running, slot, paths[slot])
        assert running.leased(0) == running.leased(2) > running.leased(1)


def test_prefixes_survive_when_only_the_weights_are_evicted(pair, room_for_one):
    with engine(room_for_one, *pair) as running:
        check(running, 0, pair[0], LONG_JOB)
        check(running, 1, pair[1])
        assert 0 < running.leased(0) < 4 * MIB and running.inspect(0)["cached"] > 0
        assert check(running, 0, pair[0], LONG_JOB)["reused"] == LONG_JOB["tokens"] - 1


def test_caches_that_each_exceed_the_budget_spill(models):
    paths = [models("cache-heavy")] * 2
    job = {"tokens": 880, "seed": 0, "new": 4}
    plans = dict.fromkeys(range(2), {"context": 1024})
    budget = budget_for(*paths, share=0, plans=plans) + 14 * MIB
    assert SANITIZED or budget < HEAVY_LAYERS * job["tokens"] * LAYER_TOKEN_BYTES
    with engine(budget, *paths, plans=plans) as running:
        for slot in range(2):
            assert running.start(slot, **job)["admitted"]
        while sum(running.step(slot)["worked"] for slot in range(2)):
            pass
        for slot in range(2):
            assert running.end(slot)["digest"] == alone(paths[slot], job, context=1024)
            assert running.inspect(slot)["read_back"] > 0
        for slot in [0, 1, 0]:
            again = check(running, slot, paths[slot], job, context=1024)
            assert again["reused"] == job["tokens"] - 1
            idle = running.inspect(1 - slot)
            assert idle["leased"] < MIB < idle["spilled"], "an idle model keeps only its tables"


@needs_exact_budget
def test_prefixes_go_when_the_cache_is_evicted_too(pair, least):
    with engine(least, *pair) as running:
        check(running, 0, pair[0], LONG_JOB)
        before = running.inspect(0)
        check(running, 1, pair[1])
        after = running.inspect(0)
        assert (after["leased"], after["cached"], after["state"]) == (0, 0, USABLE)
        assert after["read"] == before["read"] > 0
        assert not running.step(0)["worked"]
        assert check(running, 0, pair[0], LONG_JOB)["reused"] == 0


@pytest.mark.parametrize("kind", ["dense", "experts", "packed", "sparse", "recurrent"])
def test_jobs_of_two_sessions_interleave_step_by_step(models, kind):
    paths = [models(kind)] * 2
    job = {"tokens": 40, "seed": 2, "new": 4}
    with engine(budget_for(*paths), *paths) as running:
        assert running.start(0, **job)["admitted"] and running.step(0)["worked"]
        whole = running.leased(0)
        assert running.start(1, **job)["admitted"]
        assert SANITIZED or running.leased(0) < whole, "the running model gave up weights"
        while sum(running.step(slot)["worked"] for slot in range(2)):
            pass
        for slot, path in enumerate(paths):
            assert running.end(slot)["digest"] == alone(path, job)


def test_a_token_callback_may_run_another_model(pair):
    with engine(budget_for(*pair), *pair) as running:
        assert running.generate(0, JOB | {"nested": 1})["digest"] == alone(pair[0])
        assert running.inspect(1)["cached"] > 0


@needs_exact_budget
def test_a_job_waits_for_the_memory_of_another_models_job(pair, least):
    with engine(least, *pair) as running:
        running.start(0, **JOB)
        held = running.leased(0)
        assert not running.start(1, **JOB)["admitted"]
        assert "End their jobs" in running.bench(1, status=NO_FIT)["message"]
        assert running.leased(0) == held
        assert running.finish(0)["digest"] == alone(pair[0])
        check(running, 1, pair[1])


@needs_exact_budget
def test_a_job_that_must_wait_takes_nothing_for_its_draft_model(models, pair):
    paths = [pair[0], models("small"), pair[1]]
    plans = {0: {"draft": 1}}
    with engine(budget_for(*paths, share=0.05, plans=plans), *paths, plans=plans) as running:
        running.start(2, **JOB)
        held = running.leased(2)
        assert not running.start(0, **JOB)["admitted"]
        assert running.leased(2) == held
        running.finish(2)
        check(running, 0, paths[0])


@needs_module
def test_a_plan_says_that_jobs_leave_no_room_to_look_for_devices(pair):
    with engine(600 * MIB, *pair, plans={0: {"context": 100_000, "no_spill": 1}}) as running:
        running.start(0, **JOB)
        running.free(1)
        assert "running jobs" in running.plan(1, probe=1, **PLAN)["note"]


@needs_exact_budget
def test_a_reload_that_finds_no_room_can_be_repeated(pair, least):
    with engine(least, *pair) as running:
        running.start(0, **JOB)
        running.reload(1, status=NO_FIT)
        running.finish(0)
        running.reload(1)
        check(running, 1, pair[1])


@pytest.mark.parametrize("share", [0, 1])
def test_a_session_with_a_draft_model_is_evicted_and_comes_back(models, share):
    """The model in slot 1 is the same as that in slot 0, so its drafts are right."""
    paths = [models("small"), models("small"), models("dense")]
    plans = {0: {"draft": 1}}
    job = JOB | {"new": 8}
    with engine(budget_for(*paths, share=share, plans=plans), *paths, plans=plans) as running:
        for _ in range(3):
            assert check(running, 0, paths[0], job)["accepted"] > 0
            both = running.leased(0)
            check(running, 2, paths[2])
            assert SANITIZED or running.leased(0) < both
            check(running, 1, paths[1])


@pytest.mark.parametrize("has_job", [False, True])
def test_a_full_budget_makes_room_for_other_calls(models, pair, has_job):
    with engine(budget_for(pair[0]), pair[0]) as running:
        whole = running.inspect(0)["weights"]
        if has_job:
            running.start(0, **JOB)
            running.step(0)
        running.open(1, path=pair[1])
        assert running.plan(1, **PLAN)["fits"]
        assert running.estimate(1)["has_speed"]
        text = {"bytes": TEXT_BYTES}
        assert running.tokenize(1, **text)["digest"] == alone(pair[1], text, "tokenize")
        running.open(2, status=BAD_MODEL, path=__file__)
        assert running.inspect(0)["weights"] < whole
        running.close(1)
        if has_job:
            assert running.finish(0)["digest"] == alone(pair[0])
        check(running, 0, pair[0])
        assert running.inspect(0)["weights"] == whole


def test_a_text_that_the_budget_cannot_hold_is_refused(pair, least):
    with engine(least, *pair) as running:
        assert "memory" in running.tokenize(0, status=NO_FIT, bytes=HOST_BYTES)["message"]
        check(running, 1, pair[1])


@pytest.mark.parametrize("share", [0.5, 1])
def test_a_cancelled_load_leaves_the_engine_usable(pair, share):
    with engine(budget_for(*pair, share=share), *pair) as running:
        assert "cancel" in running.start(0, status=FAILED, cancel=1, **JOB)["message"]
        check(running, 0, pair[0])
        running.free(1)
        running.session(1, status=FAILED, cancel=1)
        running.session(1)
        for slot in [1, 0]:
            check(running, slot, pair[slot])


def overwrite(path, source):
    """Keeps the inode, as a program that writes in place does."""
    with open(path, "r+b") as out:
        out.write(source.read_bytes())
        out.truncate()


@pytest.mark.parametrize("keeps_cache", [True, False])
def test_a_file_that_changes_while_its_model_is_evicted(
    models, pair, tmp_path, room_for_one, least, keeps_cache
):
    path = tmp_path / "model.gguf"
    shutil.copy(pair[0], path)
    with engine(room_for_one if keeps_cache else least, path, pair[1]) as running:
        assert running.inspect(0)["state"] == USABLE
        check(running, 0, pair[0], LONG_JOB)
        check(running, 1, pair[1])
        overwrite(path, pair[1])
        assert str(path) in running.start(0, status=FAILED, **LONG_JOB)["message"]
        assert running.inspect(0)["state"] == CHANGED
        running.reload(0)
        assert check(running, 0, pair[1], LONG_JOB)["reused"] == 0

        check(running, 1, pair[1])
        overwrite(path, models("small"))
        running.start(0, status=FAILED, **JOB)
        assert running.inspect(0)["state"] == REPLACED
        running.reload(0, status=FAILED)
        check(running, 1, pair[1])


def test_a_running_model_whose_file_changed_fails_alone_when_it_must_shrink(pair, tmp_path):
    path = tmp_path / "model.gguf"
    shutil.copy(pair[0], path)
    with engine(budget_for(*pair), path, pair[1]) as running:
        running.inspect(0)
        running.start(0, **JOB)
        running.step(0)
        overwrite(path, pair[1])
        check(running, 1, pair[1])
        assert str(path) in running.finish(0, status=FAILED)["message"]
        running.reload(0)
        check(running, 0, pair[1])


@pytest.mark.parametrize("share", [0, 1])
def test_scoring_and_benchmarks_load_an_evicted_model(pair, share):
    plans = {0: {"all_logits": 1}}
    text = {"tokens": 40, "seed": 3}
    with engine(budget_for(*pair, share=share, plans=plans), *pair, plans=plans) as running:
        for _ in range(2):
            check(running, 1, pair[1])
            assert running.score(0, **text)["digest"] == alone(pair[0], text, "score", all_logits=1)
            check(running, 1, pair[1])
            running.bench(0, depth=40)
        check(running, 0, pair[0])


@needs_module
def test_a_session_on_a_device_is_unloaded_whole(pair):
    plans = {0: {"device_layers": 2}}
    with process(GIB) as running:
        running.open(0, path=pair[0])
        budget = running.plan(0, **PLAN | plans[0])["resident"] + 8 * MIB
    with engine(budget, *pair, plans=plans) as running:
        for _ in range(2):
            check(running, 0, pair[0], **plans[0])
            assert SANITIZED or running.inspect(0)["peak"] <= budget
            check(running, 1, pair[1])
            assert running.leased(0) == 0


@needs_module
def test_a_device_session_that_streams_leaves_room_for_a_later_session(pair):
    """Its lease cannot shrink, so its plan must not take the last byte of the budget."""
    plans = {0: {"device_layers": 1}}
    with process(GIB) as running:
        for slot in range(2):
            running.open(slot, path=pair[slot])
        ample = running.plan(0, **PLAN | plans[0])
    with engine((ample["minimum"] + ample["resident"]) // 2, *pair, plans=plans) as running:
        check(running, 1, pair[1])
        check(running, 0, pair[0], **plans[0])


@pytest.mark.parametrize("option", [{"memory": GIB}, {"threads": 1}, {"ranks": 1}])
def test_a_plan_cannot_override_its_engine(pair, option):
    with process(GIB) as running:
        running.open(path=pair[0])
        assert "engine's budget and threads" in running.plan(status=BAD_USAGE, **option)["message"]
        plan = running.plan()
        assert (plan["budget"], plan["threads"], plan["context"]) == (GIB, THREADS, SHAPE.context)
        assert running.plan(no_spill=1)["context"] == 4096, "it leaves room for other models"


@pytest.mark.parametrize("outsider", [0, 1])
def test_a_draft_model_must_be_in_the_same_engine(pair, outsider):
    with process(GIB) as running:
        for slot in range(2):
            running.open(slot, alone=int(slot == outsider), path=pair[slot])
        assert "same engine" in running.plan(0, status=BAD_USAGE, draft=1)["message"]


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        ({"memory": MIB}, NO_FIT, "Raise the budget"),
        ({"memory": GIB, "host": GIB}, NO_FIT, "Raise the budget"),
        ({"memory": GIB, "host": 2**64 - 1}, NO_FIT, "Raise the budget"),
        ({"memory": 2**60}, NO_FIT, "Ask for less"),
        ({"threads": 100_000}, BAD_USAGE, "the limit is"),
    ],
)
def test_an_impossible_engine_is_refused(options, status, words):
    with process() as running:
        assert words in running.engine(status=status, **options)["message"]


@needs_exact_budget
def test_the_least_budget_of_a_plan_is_exact(pair):
    least, _ = bounds(pair[0])
    with engine(least, pair[0]) as running:
        check(running, 0, pair[0])
    with process(least - 1) as running:
        running.open(path=pair[0])
        assert not running.plan(**PLAN)["fits"]
        assert "needs at least" in running.session(status=NO_FIT)["message"]


@needs_exact_budget
def test_models_that_were_opened_later_can_leave_too_little(pair):
    with engine(bounds(pair[0])[0], pair[0]) as running:
        running.open(1, path=pair[1])
        assert "close one" in running.start(0, status=NO_FIT, **JOB)["message"]
        refusals = [running.open(slot, status=None, path=pair[1]) for slot in range(2, 8)]
        assert refusals[-1]["status"] == NO_FIT and "memory" in refusals[-1]["message"]
        for slot in range(1, 8):
            running.close(slot)
        check(running, 0, pair[0])


class Soak:
    """Random calls on four slots, each of which is checked against the model alone."""

    def __init__(self, running, paths, seed):
        self.running, self.paths, self.random = running, paths, random.Random(seed)
        self.jobs = {}

    def act(self):
        slot = self.random.randrange(len(self.paths))
        busy = [self.step] * 6 + [self.cancel, self.tokenize]
        idle = [self.start] * 5 + [self.cancel_load, self.reopen, self.reload, self.tokenize]
        self.random.choice(busy if slot in self.jobs else idle)(slot)

    def may_lack_room(self, command, slot, **settings):
        """Only running jobs can make a call fail. Returns the answer, or None."""
        answer = self.running.ask(command, slot, status=None, **settings)
        assert answer["status"] in ((0, NO_FIT) if self.jobs else (0,)), answer
        return answer if answer["status"] == 0 else None

    def insist(self, command, slot, **settings):
        if not self.may_lack_room(command, slot, **settings):
            self.drain()
            self.running.ask(command, slot, **settings)

    def drain(self):
        while self.jobs:
            self.step(next(iter(self.jobs)))

    def start(self, slot):
        job = self.random.choice([JOB, JOB, LONG_JOB])
        if self.running.start(slot, **job)["admitted"]:
            self.jobs[slot] = job
        assert self.jobs, "a job waits only for another"

    def step(self, slot):
        if not self.running.step(slot)["worked"]:
            assert self.running.end(slot)["digest"] == alone(self.paths[slot], self.jobs.pop(slot))

    def cancel(self, slot):
        self.running.end(slot)
        del self.jobs[slot]

    def cancel_load(self, slot):
        answer = self.running.start(slot, status=None, cancel=1, **JOB)
        assert answer["status"] == (FAILED if answer["reports"] else 0)
        if answer["admitted"]:
            self.running.end(slot)

    def reopen(self, slot):
        self.running.close(slot)
        self.insist("open", slot, path=self.paths[slot])
        self.insist("plan", slot, **PLAN)
        self.insist("session", slot)

    def reload(self, slot):
        self.insist("reload", slot)

    def tokenize(self, _):
        text = {"bytes": TEXT_BYTES // 8}
        answer = self.may_lack_room("tokenize", 0, **text)
        assert not answer or answer["digest"] == alone(self.paths[0], text, "tokenize")


@pytest.mark.parametrize("seed", range(int(os.environ.get("SNUG_SOAK_SEEDS", 3))))
def test_random_calls_keep_the_budget_and_the_answers_and_leak_nothing(models, seed):
    kinds = random.Random(seed).sample(["experts", "packed", "sparse", "recurrent", "small"], 3)
    paths = [models(kind) for kind in ["dense", *kinds]]
    with engine(budget_for(*paths, share=[0.15, 0.6, 1.5][seed % 3]), *paths) as running:

        def least_for_a_lone_model():
            for slot in range(len(paths)):
                running.close(slot)
            running.open(0, path=paths[0])
            return running.plan(0, **PLAN)["minimum"]

        soak = Soak(running, paths, seed)
        for _ in range(120):
            soak.act()
        soak.drain()
        assert least_for_a_lone_model() == bounds(paths[0])[0] or SANITIZED


def test_the_example_has_two_models_take_turns(pair, tmp_path):
    budget = budget_for(*pair) // MIB + 8
    report = tmp_path / "peak"
    command = [probe("peak_of"), report, BUILD / "several_models", str(budget), *pair, "w1 w2"]
    example = subprocess.run(command, capture_output=True, check=True)
    flags = ["-p", "w1 w2", "-n", 16, "--temp", 0, "--json"]
    texts = [snug("run", path, *flags).json()["text"] for path in pair]
    assert example.stdout.decode() == "".join(f"{text}\n" for text in texts) * 2
    assert SANITIZED or int(report.read_text()) <= budget * MIB


@pytest.mark.skipif(SANITIZED, reason="a sanitizer takes memory of its own")
def test_a_copy_gives_way_to_another_models_weights(tmp_path):
    shape = synthetic.Shape(layers=6, width=768, ffn=2048, heads=12, vocabulary=2048)
    path = synthetic.write_gguf(tmp_path / "model.gguf", shape, "BF16")
    size = path.stat().st_size
    with process(2 * size + 24 * MIB) as running:
        for slot in (0, 1):
            running.open(slot, path=path)
            running.plan(slot, **PLAN)
            running.session(slot)
            running.start(slot, **JOB | {"new": 20})
            assert slot == 1 or running.inspect(0)["weights"] > 1.2 * size, "alone, it has a copy"
        for _ in range(20):
            running.step(0)
            running.step(1)
        assert running.end(0)["read"] == running.end(1)["read"] == 0
