"""Snug beside other programs that want the same memory."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.memory import MIB, prompt, run, token_ids
from support.neighbours import SimulatedMachine, capped_machine, wait_until
from support.serving import TEXT, serving

CAP = 128 * MIB
RUN = *prompt(40), "-n", 8, "-t", 1


@pytest.mark.parametrize("count", [2, 4])
@pytest.mark.parametrize("kind", ["large", "large-experts"])
def test_snugs_that_start_together_all_finish(hungry, kind, count):
    model = hungry(kind)
    expected = run(model, *RUN).json()["tokens"]
    with capped_machine(CAP, model) as machine, ThreadPoolExecutor(count) as pool:
        runs = [pool.submit(run, model, *RUN, wrapper=machine.wrapper) for _ in range(count)]
        assert [each.result().json()["tokens"] for each in runs] == [expected] * count


@contextlib.contextmanager
def asked_all_the_while(server):
    """Keeps the server at work, and checks that each answer is the one that it gave before."""
    body = {"prompt": token_ids(40), "max_tokens": 8, "temperature": 0, "logprobs": 1}

    def ask():
        response = server.post(TEXT, {**body, "cache_prompt": False, "ignore_eos": True})
        assert response.status == 200, response.body
        return response.json()["choices"]

    def keep_asking():
        while goes_on:
            assert ask() == expected

    expected, goes_on = ask(), True
    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(keep_asking)
        try:
            yield
        finally:
            goes_on = False
        asking.result()
    assert ask() == expected


@pytest.mark.parametrize(
    ("kind", "pace"),
    [("large", "at once"), ("large", "slowly"), ("large-experts", "as room is made")],
)
def test_a_neighbour_that_takes_half_kills_nobody_and_changes_no_token(hungry, clock, kind, pace):
    model = hungry(kind)

    def weights():
        return server.state()["use"]["weight_bytes"]

    def has_grown_back():
        clock.advance(1)
        return weights() >= 0.75 * at_first

    with (
        capped_machine(CAP, model) as machine,
        serving(model, "-to", 86400, wrapper=machine.wrapper, env=clock.env) as server,
    ):
        at_first = weights()
        assert at_first > CAP / 2
        with asked_all_the_while(server), machine.neighbour(CAP // 2, pace):
            assert "memory is short" in server.wait_for_note("Snug shrinks")
            wait_until(lambda: weights() < 0.6 * at_first, "the weights have made room")
        with asked_all_the_while(server):
            wait_until(has_grown_back, "the weights are back")
        assert "memory is free again" in server.wait_for_note("Snug grows")


def test_a_neighbour_that_creeps_is_announced_with_the_first_weights_that_go(
    hungry, clock, tmp_path
):
    machine = SimulatedMachine(tmp_path / "meminfo")
    env = clock.env | machine.env
    with serving(hungry("large"), "-to", 86400, "-t", 1, env=env) as server:
        at_first = server.state()["use"]["weight_bytes"]
        for step, size in enumerate(range(at_first + 56 * MIB, 0, -MIB // 2), 1):
            machine.leave(size)
            clock.advance(1)
            assert server.post(TEXT, {"prompt": [3] * 6 * step, "max_tokens": 1}).status == 200
            if (state := server.state())["use"]["weight_bytes"] < at_first:
                break
        assert state["use"]["shrinks_total"] > 0
        assert "memory is short" in server.wait_for_note("Snug shrinks")
