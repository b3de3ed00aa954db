"""The default number of threads, against the kernel's own account of which CPUs share a core, and
the answers on made-up machines whose cores differ."""

import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import pytest
from support import synthetic
from support.memory import budget_between
from support.program import HANG_SECONDS, SNUG, logits, snug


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


def two_cpus(folder, cpus, nodes, capacities):
    """A /sys tree for hwloc, which gives each of two real CPUs a node and a capacity."""
    for cpu, node, capacity in zip(cpus, nodes, capacities, strict=True):
        on_node = [other for other, its in zip(cpus, nodes, strict=True) if its == node]
        for name, text in {
            f"cpu/cpu{cpu}/topology/thread_siblings": mask([cpu]),
            f"cpu/cpu{cpu}/topology/core_siblings": mask(cpus),
            f"cpu/cpu{cpu}/cpu_capacity": capacity,
            f"node/node{node}/cpumap": mask(on_node),
        }.items():
            path = folder / "sys/devices/system" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{text}\n")
    return str(folder)


def mask(cpus):
    bits = sum(1 << cpu for cpu in cpus)
    return ",".join(f"{bits >> at & 0xFFFFFFFF:08x}" for at in range(max(cpus) // 32 * 32, -1, -32))


@pytest.mark.parametrize("experts", [0, 8])
@pytest.mark.parametrize(
    ("nodes", "capacities"), [((0, 1), (1024, 1024)), ((0, 0), (1024, 700))], ids=["nodes", "kinds"]
)
def test_unequal_cores_change_no_logit(cpus, tmp_path, monkeypatch, nodes, capacities, experts):
    if len(cpus) < 2:
        pytest.skip("this needs two CPUs")
    os.sched_setaffinity(0, cpus[:2])
    shape = synthetic.Shape(
        layers=3, width=512, ffn=1536, vocabulary=288, experts=experts, experts_used=experts // 4
    )
    model = synthetic.write_gguf(tmp_path / "model.gguf", shape, "Q8_0")
    tokens, flags = list(range(3, 123)), ("-c", 128, "-b", 128)
    expected, _ = logits(model, tokens, *flags, "-t", 1, n=4)
    monkeypatch.setenv("HWLOC_FSROOT", two_cpus(tmp_path, cpus[:2], nodes, capacities))
    flags += ("-t", 3)
    for budget in ((), budget_between(model, 0.5, *flags)):
        assert logits(model, tokens, *flags, *budget, n=4)[0].tobytes() == expected.tobytes()


def test_a_worker_avoids_the_callers_cpu_but_obeys_a_mask_set_from_outside(cpus, tmp_path):
    if len(cpus) < 2:
        pytest.skip("needs two CPUs")
    os.sched_setaffinity(0, cpus[:2])
    model = synthetic.write_gguf(tmp_path / "model.gguf", mix="Q4_0")
    command = [SNUG, "bench", model, "-t", "2", "-p", "64", "-n", "0", "-r", "1000", "-d", "400"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        tasks = Path(f"/proc/{process.pid}/task")

        def masks():
            found = {}
            for thread in (int(task.name) for task in tasks.iterdir()):
                with suppress(ProcessLookupError):
                    found[thread] = os.sched_getaffinity(thread)
            return found

        try:
            deadline = time.monotonic() + HANG_SECONDS
            while not (
                narrow := [m for t, m in masks().items() if t != process.pid and len(m) == 1]
            ):
                assert process.poll() is None and time.monotonic() < deadline
                time.sleep(0.001)
            process.send_signal(signal.SIGSTOP)
            os.waitid(os.P_PID, process.pid, os.WSTOPPED)
            for thread in masks():
                os.sched_setaffinity(thread, narrow[0])
            process.send_signal(signal.SIGCONT)
            time.sleep(0.2)
            assert all(mask == narrow[0] for mask in masks().values())
        finally:
            process.kill()
