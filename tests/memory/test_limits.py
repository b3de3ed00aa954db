"""The default budget under real cgroups and rlimits."""

import re
import subprocess
import sys

import cgroup
import pytest
from support.memory import (
    MIB,
    assert_promise_kept,
    capped,
    faulty_disk,
    measures_memory,
    plan,
    prompt,
    run,
    ulimit,
)

pytestmark = measures_memory
SHORT_RUN = (*prompt(5), "-n", 3)


def assert_bound(model, wrapper, words, size):
    described = plan(model, wrapper=wrapper)
    assert described["budget_bound_by"] == words
    assert 0.99 * size - 16 * MIB <= described["budget_bytes"] < size
    cgroup.drop_page_cache(model)
    result = run(model, *SHORT_RUN, wrapper=wrapper)
    assert f"({words})" in result.stderr
    assert len(assert_promise_kept(result)["tokens"]) == 3


@pytest.mark.parametrize("caps", [[48], [200], [512], [128, 1024], [1024, 128]], ids=str)
def test_the_tightest_cgroup_binds(large_model, caps):
    with capped(*(size * MIB for size in caps)) as wrapper:
        assert_bound(large_model, wrapper, "the cgroup limit", min(caps) * MIB)


@pytest.mark.parametrize("size", [48, 200, 512])
@pytest.mark.parametrize("flag", ["-v", "-d"])
def test_an_rlimit_binds(large_model, flag, size):
    assert_bound(large_model, ulimit(flag, size * MIB), f"ulimit {flag}", size * MIB)


@pytest.mark.parametrize("threads", [2, 64])
def test_a_full_context_stays_inside_the_limits(model, threads):
    flags = ("-t", threads, "-c", 1024, *prompt(1020))
    size = (plan(model, *flags)["minimum_bytes"] // MIB + 19) * MIB  # the program maps about 17 MiB
    assert_promise_kept(run(model, *flags, wrapper=ulimit("-v", size)))
    with capped(size) as wrapper:
        assert_promise_kept(run(model, *flags, wrapper=wrapper))


def test_what_others_in_the_group_hold_is_left_to_them(large_model):
    hold = "held = b'x' * (100 << 20); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        capped(256 * MIB) as wrapper,
        subprocess.Popen([*wrapper, sys.executable, "-c", hold], **pipes) as neighbour,
    ):
        neighbour.stdout.readline()
        report = assert_promise_kept(run(large_model, *SHORT_RUN, wrapper=wrapper))
        neighbour.communicate(b"\n")
    assert 120 * MIB < report["budget_bytes"] < 156 * MIB
    assert neighbour.returncode == 0


def test_page_cache_in_the_group_counts_as_free(large_model):
    cgroup.drop_page_cache(large_model)
    with capped(128 * MIB) as wrapper:
        subprocess.run([*wrapper, "cat", large_model], stdout=subprocess.DEVNULL, check=True)
        assert_bound(large_model, wrapper, "the cgroup limit", 128 * MIB)


def test_buffered_streaming_stays_inside_a_cgroup(large_model):
    with capped(64 * MIB) as wrapper:
        wrapper += faulty_disk("direct-opens")
        assert_bound(large_model, wrapper, "the cgroup limit", 64 * MIB)


def test_a_budget_equal_to_the_limit_means_all_of_it(large_model):
    with capped(128 * MIB) as wrapper:
        result = run(large_model, *SHORT_RUN, "--mem", "128M", wrapper=wrapper)
    assert assert_promise_kept(result)["planned_peak_bytes"] <= 120 * MIB


def test_a_budget_that_cannot_be_honoured_is_refused(large_model):
    wrapper = ulimit("-v", 128 * MIB)
    assert not plan(large_model, "--mem", "1G", wrapper=wrapper)["fits_this_machine"]
    message = run(large_model, *SHORT_RUN, "--mem", "1G", wrapper=wrapper, status=3).stderr
    assert "ulimit -v" in message
    run(large_model, *SHORT_RUN, *re.search(r"--mem \d+M", message)[0].split(), wrapper=wrapper)
