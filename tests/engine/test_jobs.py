"""Jobs share passes and pages, and each gets what it would have got alone."""

import json
import random

import pytest
from support import synthetic, tiny_families
from support.jobs import CANCELLED, CONTEXT_FULL, MAX_TOKENS, Session
from support.program import SANITIZED


def dense(folder):
    synthetic.write_folder(folder, synthetic.Shape(layers=2, context=1024), "F32")
    return folder


def windowed(folder):
    config = json.loads((dense(folder) / "config.json").read_text())
    changes = {"model_type": "mistral", "architectures": None, "sliding_window": 20}
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


def switching(folder):
    """LongRoPE changes its angles after 384 tokens."""
    config = json.loads((dense(folder) / "config.json").read_text())
    scaling = {"type": "longrope", "short_factor": [1] * 32, "long_factor": [3] * 32}
    changes = {"rope_scaling": scaling, "original_max_position_embeddings": 384}
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


# Recurrent layers with experts, borrowed rings, and sinks with experts.
FAMILIES = {"qwen35moe": 2, "gemma4": 4, "gpt-oss": 2}


@pytest.fixture(scope="module", params=[dense, windowed, *FAMILIES])
def model(request, tmp_path_factory):
    folder, kind = tmp_path_factory.mktemp("model"), request.param
    if kind not in FAMILIES:
        return kind(folder)
    return tiny_families.write(folder / "tiny.gguf", kind, layers=FAMILIES[kind], experts=4)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return dense(tmp_path_factory.mktemp("plain"))


def text(seed, count):
    return random.Random(seed).choices(range(3, 200), k=count)


def related_prompts(dice, count):
    prompts = [text(0, 200)]
    while len(prompts) < count:
        stem = dice.choice(prompts)
        kept = dice.choice([0, 64, 128, len(stem), dice.randrange(len(stem))])
        prompts.append((stem[:kept] + text(dice.random(), dice.choice([0, 1, 5, 70])))[:300] or [7])
    return prompts


def assert_cache_is_bounded(state, tokens, spills):
    assert state["in_memory"] <= state["room"]
    assert spills or state["reserved"] + state["cached"] <= tokens


DRAFTING_CROWDS = [(2, 704, 3, False), (4, 512, 3, True)]
CROWDS = DRAFTING_CROWDS + ([] if SANITIZED else [(1, 512, 0, False), (3, 2048, 0, True)])


@pytest.mark.parametrize(
    ("model", "seed", "cache", "draft", "spills"),
    [(kind, *crowd) for kind in (dense, windowed) for crowd in CROWDS]
    + [(family, *crowd) for family in FAMILIES for crowd in DRAFTING_CROWDS],
    indirect=["model"],
)
def test_a_crowd_of_jobs_gets_the_logits_of_lone_cold_runs(model, seed, cache, draft, spills):
    dice = random.Random(seed)
    waiting = [(prompt, dice.choice([1, 6, 70])) for prompt in related_prompts(dice, 30)]
    running, ended = {}, []
    with Session(model, 4, cache, draft, spills=spills) as session:
        while waiting or running:
            name = len(waiting)
            if waiting and session.start(name, *waiting[-1], temperature=1):
                running[name] = waiting.pop()
                continue
            state = session.step()
            assert state["worked"]
            assert_cache_is_bounded(state, cache, spills)
            for name, _, done in state["jobs"]:
                if done or dice.random() < 0.01:
                    ended.append((running.pop(name), session.end(name)))
    with Session(model) as alone:
        for (prompt, most), result in ended:
            assert result["finish"] == CANCELLED or len(result["tokens"]) == most
            expected = alone.cold(prompt, len(result["tokens"]), temperature=1)
            assert (result["tokens"], result["digest"]) == (expected["tokens"], expected["digest"])
    assert any(result["reused"] > 0 for _, result in ended)
    assert cache > 512 or (state["read_back"] > 0) == spills


def test_a_second_turn_evaluates_only_what_is_new_and_equals_a_cold_run(model):
    first = text(1, 150)
    with Session(model, 2) as session, Session(model) as alone:
        answer = session.generate(first, 200)["tokens"]
        session.generate(text(2, 100))
        second = first + answer + text(3, 20)
        warm, cold = session.generate(second, temperature=1), alone.cold(second, temperature=1)
    assert warm["reused"] == len(first + answer) - 1
    assert warm["digest"] == cold["digest"]


def test_a_turn_that_rewrites_a_long_answer_goes_back_to_the_end_of_the_prompt(model):
    first = text(1, 150)
    second = first[:-1] + text(3, 20)
    with Session(model) as session, Session(model) as alone:
        session.generate(first, 300)
        warm, cold = session.generate(second), alone.cold(second)
    assert (warm["reused"], warm["digest"]) == (len(first) - 1, cold["digest"])


def test_a_repeated_prompt_gets_the_same_logits_from_the_cache(model):
    with Session(model) as session:
        first, again = (session.generate(text(1, 100)) for _ in range(2))
    assert (again["reused"], again["digest"]) == (99, first["digest"])


def test_guesses_that_miss_are_taken_back(model):
    cue = text(1, 12) * 6
    with Session(model, draft=4) as guessing, Session(model) as plainly:
        # After the same cue, the model starts to say the same again.
        prompt = cue + plainly.generate(cue, 20)["tokens"] + cue
        runs = [session.cold(prompt, 300) for session in (guessing, plainly)]
    assert runs[0]["digest"] == runs[1]["digest"]
    assert 0 < runs[0]["accepted"] < runs[0]["drafted"]


def test_a_hybrid_keeps_the_place_where_prompts_branch(tmp_path):
    model = tiny_families.write(tmp_path / "tiny.gguf", "qwen35", layers=2)
    prompts = [text(1, 150) + text(seed, 30) for seed in (2, 3, 4, 5)]
    with Session(model) as session, Session(model) as alone:
        runs = [session.generate(prompt) for prompt in prompts]
        assert runs[-1]["digest"] == alone.cold(prompts[-1])["digest"]
    assert [run["reused"] for run in runs] == [0, 0, 128, 128]


def test_pages_outlive_the_sequence_of_their_job(plain):
    """Five conversations take turns on two sequences, and reuse all that they evaluated."""
    prompts = [[200 + seed, *text(seed, 140)] for seed in range(5)]
    with Session(plain, 2) as session, Session(plain) as alone:
        assert [session.generate(prompt)["reused"] for prompt in prompts] == [0] * 5
        for prompt in prompts:
            longer = prompt + text(9, 10)
            warm = session.generate(longer)
            assert (warm["reused"], warm["digest"]) == (
                len(prompt) - 1,
                alone.cold(longer)["digest"],
            )


def test_a_sampled_prompt_that_is_repeated_from_cached_pages_gets_the_same_logits(plain):
    with Session(plain) as session:
        first = session.generate(text(1, 131), temperature=1)
        session.generate([201] * 20)
        again = session.generate(text(1, 131), temperature=1)
    assert (again["reused"], again["digest"]) == (130, first["digest"])


def test_cached_pages_are_evicted_oldest_first_and_from_their_end(plain):
    old, newer = text(1, 257), text(2, 129)
    with Session(plain, spills=False) as session:
        for prompt in (old, newer, text(3, 128)):
            session.generate(prompt, 1)
        assert session.generate(newer, 1)["reused"] == 128
        assert session.generate(old, 1)["reused"] == 128


def test_cached_pages_are_not_found_from_another_scope(plain):
    with Session(plain) as session:
        session.generate(text(1, 140), scope=1)
        session.generate(text(2, 20), scope=1)
        assert session.generate(text(1, 140), scope=2)["reused"] == 0
        assert session.generate(text(1, 140), scope=1)["reused"] == 139


def test_a_branch_inside_a_cached_page_leaves_that_page_whole(plain):
    first = text(1, 200)
    with Session(plain) as session, Session(plain) as alone:
        session.generate(first)
        assert session.generate(first[:100] + text(2, 20))["reused"] == 100
        again = session.generate(first)
        assert (again["reused"], again["digest"]) == (199, alone.cold(first)["digest"])


def test_a_job_waits_for_pages_and_an_ended_one_frees_them(plain):
    with Session(plain, 4, 512, spills=False) as session:
        assert session.start(0, text(1, 200), 121)
        assert not session.start(1, text(2, 100), 94)
        assert session.start(1, text(2, 100), 93)
        assert session.step()["reserved"] == 512
        assert not session.start(2, [5], 1)
        assert session.end(0)["finish"] == CANCELLED
        assert session.start(2, text(3, 300), 10)


def test_a_shared_opening_is_reserved_and_evaluated_once(plain):
    opening = text(1, 320)
    with Session(plain, 4, 576, spills=False) as session:
        session.generate(opening)
        for name in range(4):
            assert session.start(name, opening + [200 + name] * 30, 20)
        session.finish()
        assert [session.end(name)["reused"] for name in range(4)] == [320] * 4


def test_jobs_that_arrive_together_share_their_opening(plain):
    with Session(plain, 3) as session:
        for name in range(3):
            assert session.start(name, text(1, 200) + [200 + name] * 30)
        session.finish()
        assert [session.end(name)["reused"] for name in range(3)] == [0, 200, 200]


def test_a_long_prompt_holds_up_neither_answers_nor_short_prompts(plain):
    with Session(plain, 3) as session:
        session.start(0, text(1, 20), 50)
        session.step()
        session.start(1, text(2, 400))
        session.start(2, text(3, 14))
        counts = [[count for _, count, _ in session.step()["jobs"]] for _ in range(3)]
    assert counts == [[2, 0, 1], [3, 0, 2], [4, 0, 3]]


def test_an_answer_without_a_limit_takes_pages_while_there_are_some(plain):
    with Session(plain, 2, 512, spills=False) as session:
        assert len(session.generate(text(1, 12), -1)["tokens"]) == 500
        assert session.start(0, text(2, 12), -1)
        assert session.start(1, text(3, 12), 180)
        session.finish()
        unlimited, limited = session.end(0), session.end(1)
    assert (unlimited["finish"], len(unlimited["tokens"])) == (CONTEXT_FULL, 320 - 12 + 1)
    assert (limited["finish"], len(limited["tokens"])) == (MAX_TOKENS, 180)


@pytest.mark.parametrize("spills", [False, True])
@pytest.mark.parametrize("model", [switching, windowed, "qwen35moe"], indirect=True)
def test_answers_that_outgrow_the_cache_together_lose_nothing(model, spills):
    waiting = [(text(1, 70) + text(seed, 9 * seed), -1) for seed in range(2)]
    waiting.insert(0, (text(9, 5), 100))
    running, ended = {}, []
    with Session(model, 4, 768, spills=spills) as session:
        while waiting or running:
            name = len(waiting)
            if waiting and session.start(name, *waiting[-1], temperature=1):
                running[name] = waiting.pop()
                continue
            state = session.step()
            assert state["worked"]
            assert_cache_is_bounded(state, 768, spills)
            ended += [
                (running.pop(one), session.end(one)) for one, _, done in state["jobs"] if done
            ]
    with Session(model) as alone:
        for asked, result in ended:
            expected = alone.cold(*asked, temperature=1)
            assert (result["tokens"], result["digest"]) == (expected["tokens"], expected["digest"])
