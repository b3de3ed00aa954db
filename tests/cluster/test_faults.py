"""Whatever goes wrong on one rank ends the whole job, with a message that names the host."""

import contextlib
import os
import shutil
import signal
import socket
import time

import pytest
from gguf import GGUFReader
from support import cluster
from support.cluster import each_rank, launch, needs_mpi, outcome, process_of, running
from support.program import SNUG, snug
from support.serving import TEXT, Server

pytestmark = needs_mpi

HOST = socket.gethostname()
SHORT = "-p", "a", "-n", 2, "-c", 64, "-t", 1
ENDLESS = "-p", "a", "--ignore-eos", "-c", 1 << 16, "-t", 1


def test_missing_file(model_of, tmp_path):
    for missing in (0, 2):
        paths = [tmp_path / "gone.gguf" if i == missing else model_of("dense") for i in range(3)]
        result = launch(*(["run", path, *SHORT] for path in paths))
        assert result.status == snug("run", paths[missing], *SHORT, status=None).status != 0
        assert result.stdout == "" and result.stderr.count("snug: ") == 1
        assert f"rank {missing} on {HOST}" in result.stderr and "gone.gguf" in result.stderr


@pytest.mark.parametrize(
    ("other", "cause"), [(("dense", 1), "its weights differ"), (("qwen3moe",), "other names")]
)
def test_different_file(other, cause, model_of):
    result = launch(["run", model_of("dense"), *SHORT], ["run", model_of(*other), *SHORT])
    assert (result.status, result.stdout) == (4, "")
    assert f"rank 1 on {HOST} has another checkpoint" in result.stderr and cause in result.stderr


@pytest.mark.parametrize(
    ("share", "flags"), [(1, ["--no-rank-verify"]), (0.3, []), (0.3, ["--rank-verify"])]
)
def test_one_changed_byte(share, flags, model_of, tmp_path):
    """Samples cover a tensor's end, and the default all of it."""
    model = model_of("dense")
    largest = max(GGUFReader(model).tensors, key=lambda tensor: tensor.n_bytes)
    content = bytearray(model.read_bytes())
    content[largest.data_offset + int(share * (largest.n_bytes - 1))] ^= 1
    (tmp_path / "other.gguf").write_bytes(content)
    result = launch(["run", model, *SHORT, *flags], ["run", tmp_path / "other.gguf", *SHORT])
    assert result.status == 4 and "its weights differ" in result.stderr


def test_a_copy_elsewhere_is_the_same_file(model_of, tmp_path):
    copy = shutil.copy(model_of("dense"), tmp_path / "copy.gguf")
    assert launch(["run", model_of("dense"), *SHORT], ["run", copy, *SHORT]).status == 0


def test_different_version(model_of, tmp_path):
    version = snug("--version").stdout.split()[-1]
    other = tmp_path / "snug"
    other.write_bytes(SNUG.read_bytes().replace(version.encode(), b"9" * len(version)))
    other.chmod(0o755)
    shutil.copy(SNUG.with_name("libsnug-mpi.so"), tmp_path)
    command = ["run", model_of("dense"), *SHORT]
    with running(each_rank(command) + [":", "-n", "1", *map(str, [other, *command])]) as job:
        result = outcome(job)
    assert result.status == 2 and f"rank 1 on {HOST} runs Snug 9" in result.stderr


def test_one_refusal_is_a_refusal_on_all(model_of):
    command = ["run", model_of("dense"), *SHORT, "--json"]
    result = launch(command, [*command, "--mem", "4M"])
    assert result.status == result.json()["error"]["status"] == 3
    assert result.json()["error"]["message"].startswith(f"rank 1 on {HOST}")


@pytest.mark.parametrize(
    ("rank", "number"), [(0, signal.SIGKILL), (1, signal.SIGKILL), (1, signal.SIGTERM)]
)
def test_killed_rank(rank, number, model_of):
    with running(each_rank(*[["run", model_of("dense"), *ENDLESS]] * 3)) as job:
        job.stdout.read(1)
        processes = [process_of(job, each) for each in range(3)]
        os.kill(processes[rank], number)
        result = outcome(job)
        assert result.status != 0 and f"rank {rank}" in result.stderr and HOST in result.stderr
        for process in processes:
            cluster.wait_until_gone(process)


def test_a_rank_that_never_joins(model_of):
    command = each_rank(["run", model_of("dense"), *SHORT, "--rank-timeout", 1])
    with running([*command, ":", "-n", "1", "sleep", "600"]) as job:
        result = outcome(job)
    assert result.status == 1
    assert f"rank 0 on {HOST} has waited 11 seconds for the other ranks" in result.stderr


@pytest.mark.parametrize("rank", [0, 1])
def test_a_file_that_shrinks_under_a_server(rank, model_of, tmp_path):
    """The job ends with the real cause, and no token comes of the missing weights."""
    paths = [shutil.copy(model_of("dense"), tmp_path / f"{each}.gguf") for each in range(2)]
    commands = (["serve", path, "--port", 0, "-c", 64, "-t", 1] for path in paths)
    with running(each_rank(*commands)) as job:
        port = next(line for line in job.stderr if "listening on" in line).rpartition(":")[2]
        os.truncate(paths[rank], os.path.getsize(paths[rank]) // 4)
        with contextlib.suppress(ConnectionError):
            with Server(job, int(port), "").begin(TEXT, {"prompt": "a", "max_tokens": 1}) as link:
                assert b" 200 " not in link.recv(64)
        result = outcome(job)
    assert result.status != 0 and f"{rank}.gguf" in result.stderr
    assert f"rank {rank} on {HOST}" in result.stderr


def test_frozen_rank(model_of):
    with running(
        each_rank(*[["run", model_of("dense"), *ENDLESS, "--rank-timeout", 2]] * 2)
    ) as job:
        job.stdout.read(1)
        os.kill(process_of(job, 1), signal.SIGSTOP)
        result = outcome(job)
    assert result.status == 1
    assert f"nothing from rank 1 on {HOST} for 2 seconds" in result.stderr


def test_unplugged_host(model_of, tmp_path):
    commands = [["run", model_of("dense"), *ENDLESS, "--rank-timeout", 2]] * 2
    with (
        cluster.network(2, tmp_path) as hosts,
        running(each_rank(*commands, launcher=hosts.launcher)) as job,
    ):
        job.stdout.read(1)
        processes = [process_of(job, 0), process_of(job, 1)]
        hosts.unplug(1)
        assert job.wait(cluster.PATIENCE_SECONDS) != 0
        for process in processes:
            cluster.wait_until_gone(process)
        hosts.shut_down(1)
        assert "nothing from rank 1 on host1" in outcome(job).stderr


def test_waiting_ranks_sleep(model_of, template):
    # A sampled answer can be empty, and then no line comes.
    command = ["chat", model_of("dense"), *template, "-n", 2, "--temp", 0, "-c", 64, "-t", 2]
    with running(each_rank(command, command)) as job:
        job.stdin.write("Hi\n")
        job.stdin.flush()
        job.stdout.readline()
        processes = [process_of(job, 0), process_of(job, 1)]
        before = sum(map(cluster.cpu_seconds, processes))
        time.sleep(1)
        assert sum(map(cluster.cpu_seconds, processes)) - before < 0.2
        assert outcome(job).status == 0
