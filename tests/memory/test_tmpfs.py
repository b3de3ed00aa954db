"""A file on tmpfs is memory: counted once when it is read, and at all when it is written."""

import contextlib
import subprocess
import tempfile
from pathlib import Path

import pytest
from support import synthetic
from support.memory import MIB, assert_promise_kept, capped, measures_memory, prompt, run, ulimit
from support.program import snug

pytestmark = measures_memory
SHORT_RUN = (*prompt(5), "-n", 3)


@contextlib.contextmanager
def tmpfs_under_cap(size):
    """Yields a folder on tmpfs, and the wrapper for a command under the cap."""
    kind = subprocess.run(["stat", "-fc", "%T", "/dev/shm"], capture_output=True, text=True)
    if kind.stdout.strip() != "tmpfs":
        pytest.skip("/dev/shm is no tmpfs")
    with capped(size) as wrapper, tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder), wrapper


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """About 52 MiB, which a container's /dev/shm can hold."""
    shape = synthetic.Shape(8, 512, 1536, 8, 4, 2000, 8192)
    return synthetic.write_gguf(tmp_path_factory.mktemp("tmpfs") / "model.gguf", shape, "F16")


def copy_within(wrapper, source, folder):
    subprocess.run([*wrapper, "cp", source, folder], check=True)
    return folder / source.name


@pytest.mark.parametrize("flags", [(), ("--mem", "104M")])
def test_a_model_on_tmpfs_is_counted_once(source, flags):
    with tmpfs_under_cap(104 * MIB) as (folder, wrapper):
        model = copy_within(wrapper, source, folder)
        report = assert_promise_kept(run(model, *SHORT_RUN, *flags, wrapper=wrapper))
    assert report["streamed_bytes_per_token"] == 0
    assert report["tokens"] == run(source, *SHORT_RUN).json()["tokens"]


def test_weights_that_are_copied_from_tmpfs_do_count_twice(tmp_path, models):
    source = models("gpt2")
    size = sum(path.stat().st_size for path in source.iterdir())
    with tmpfs_under_cap(size + 44 * MIB) as (folder, wrapper):
        for path in source.iterdir():
            copy_within(wrapper, path, folder)
        report = assert_promise_kept(run(folder, *prompt(1000), "-n", 1, wrapper=wrapper))
    assert report["streamed_bytes_per_token"] > 0


def test_a_mapping_from_tmpfs_still_takes_address_space(source):
    with tmpfs_under_cap(512 * MIB) as (folder, wrapper):
        model = copy_within(wrapper, source, folder)
        result = run(model, *SHORT_RUN, wrapper=[*wrapper, *ulimit("-v", 48 * MIB)])
    assert assert_promise_kept(result)["streamed_bytes_per_token"] > 0


def test_converting_onto_tmpfs_is_refused_and_never_killed(source):
    statuses = []
    for cap in range(40, 104, 12):
        with tmpfs_under_cap(cap * MIB) as (folder, wrapper):
            result = snug("convert", source, folder / "out.gguf", wrapper=wrapper, status=None)
            assert (folder / "out.gguf").exists() == (result.status == 0)
        assert result.status == 0 or (result.status == 3 and "is on tmpfs" in result.stderr)
        statuses.append(result.status)
    assert statuses[0] == 3 and statuses[-1] == 0
