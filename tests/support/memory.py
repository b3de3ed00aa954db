"""Helpers for the tests of the memory promise."""

import contextlib
import random
import subprocess

import cgroup
import pytest

from support import synthetic
from support.program import SANITIZED, probe, snug

MIB = 1 << 20
GIB = 1 << 30
KINDS = ["gguf", "safetensors", "gpt2", "gptq", "window"]
FILTERS_UNAVAILABLE = 77
LAYER_TOKEN_BYTES = 4096  # of write_cache_heavy
NO_SPILL = ("--spill", "none")

measures_memory = pytest.mark.skipif(SANITIZED, reason="a sanitizer takes memory of its own")


def token_ids(count, seed=0):
    return random.Random(seed).choices(range(3, 256), k=count)


def prompt(count, seed=0):
    return "--tokens", ",".join(map(str, token_ids(count, seed)))


def write_cache_heavy(path, layers, seed=0):
    """A model with few weights, of whose layers each takes 4 KiB of KV cache for a token."""
    shape = synthetic.Shape(layers, 32, 32, 8, 8, vocabulary=288, context=4096, head=128)
    return synthetic.write_gguf(path, shape, "Q8_0", seed)


def budget(size):
    return "--mem", f"{int(size)}B"


def plan(model, *flags, **options):
    return snug("plan", model, "--json", *flags, **options).json()


def run(model, *flags, **options):
    return snug("run", model, "--temp", 0, "--ignore-eos", "--json", *flags, **options)


def budget_between(model, share, *flags):
    """From the least that runs, at a share of 0, to the least that streams nothing, at 1."""
    bounds = plan(model, *flags)
    least, resident = bounds["minimum_bytes"], bounds["resident_bytes"]
    # A sanitizer's own memory can move the planner's count of the program by one step.
    return budget(least + share * (resident - least) + (4 * MIB if SANITIZED else 0))


def assert_promise_kept(result):
    """Sanitized builds skip the tests that exist for this; the others check what they can."""
    report = result.json()
    assert report["planned_peak_bytes"] <= report["budget_bytes"]
    assert SANITIZED or result.peak_bytes <= report["planned_peak_bytes"]
    return report


def faulty_disk(fault, number=0):
    wrapper = [str(probe("faulty_disk")), fault, str(number)]
    if subprocess.run([*wrapper, "true"], check=False).returncode == FILTERS_UNAVAILABLE:
        pytest.skip("this system cannot filter system calls")
    return wrapper


def ulimit(flag, size):
    return ["sh", "-c", f'ulimit {flag} {size // 1024} && exec "$@"', "sh"]


@contextlib.contextmanager
def capped_group(*sizes):
    """The innermost of nested cgroups with these limits, the outermost first."""
    with contextlib.ExitStack() as cleanup:
        try:
            group = cleanup.enter_context(cgroup.nested_groups(*sizes))
        except OSError as cause:
            pytest.skip(f"cannot create a cgroup: {cause}")
        yield group


@contextlib.contextmanager
def capped(*sizes):
    """The wrapper for a command in such a group."""
    with capped_group(*sizes) as group:
        yield cgroup.entering(group)
