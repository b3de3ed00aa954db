"""The default number of threads, against the kernel's own account of which CPUs share a core."""

import os
from pathlib import Path

import pytest
from support.program import snug


def core_of(cpu):
    return Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()


@pytest.fixture
def cpus():
    allowed = os.sched_getaffinity(0)
    yield sorted(allowed)
    os.sched_setaffinity(0, allowed)


def threads():
    return snug("devices", "--json").json()["threads"]


def test_one_thread_for_each_core_in_the_affinity_mask(cpus, monkeypatch):
    os.sched_setaffinity(0, cpus[:1])
    assert threads() == 1
    os.sched_setaffinity(0, cpus[:2])
    counted = threads()
    # On a made-up machine whose CPUs are all cores, only the cgroup's quota lowers the count.
    monkeypatch.setenv("HWLOC_SYNTHETIC", f"core:{cpus[-1] + 1} pu:1")
    assert counted == min(len({core_of(cpu) for cpu in cpus[:2]}), threads())
    monkeypatch.setenv("HWLOC_SYNTHETIC", f"core:1 pu:{cpus[-1] + 1}")
    assert threads() == 1
