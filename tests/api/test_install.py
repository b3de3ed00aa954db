"""What `make install` leaves, used from outside the checkout."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from support import synthetic
from support.program import BUILD, ROOT, SANITIZED, snug

RELEASE = "1d9b8d7"
pytestmark = pytest.mark.skipif(SANITIZED, reason="only a sanitized program can load this library")


def call(*command, **variables):
    environment = {**os.environ, "MAKEFLAGS": "", **variables}
    done = subprocess.run(
        command, capture_output=True, text=True, cwd="/", timeout=300, env=environment
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(prefix, **variables):
    call("cmake", "--install", BUILD, "--component", "core", "--prefix", prefix, **variables)


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """Moved after installing, as an unpacked tarball is."""
    folder = tmp_path_factory.mktemp("install")
    install(folder / "first")
    return (folder / "first").rename(folder / "moved here")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return synthetic.write_gguf(tmp_path_factory.mktemp("model") / "tiny.gguf", mix="Q8_0")


@pytest.fixture(scope="module")
def answer(model):
    return snug("run", model, "-p", "Hi", "-n", 32, "--temp", 0).stdout


def test_the_program_runs(prefix, model, answer):
    assert call(prefix / "bin/snug", "run", model, "-p", "Hi", "-n", "32", "--temp", "0") == answer


def test_the_example_builds_with_pkg_config(prefix, model, answer, tmp_path):
    query = ("pkg-config", "--cflags", "--libs", "snug")
    flags = shlex.split(call(*query, PKG_CONFIG_PATH=prefix / "lib/pkgconfig"))
    call("cc", prefix / "share/doc/snug/examples/generate.c", *flags, "-o", tmp_path / "generate")
    assert call(tmp_path / "generate", model, "Hi", LD_LIBRARY_PATH=prefix / "lib") == answer + "\n"


def test_a_program_built_with_the_released_header_runs(prefix, model, answer, tmp_path):
    for path in ("include/snug.h", "examples/generate.c"):
        shown = subprocess.run(["git", "show", f"{RELEASE}:{path}"], cwd=ROOT, capture_output=True)
        if shown.returncode != 0:
            pytest.skip("this checkout lacks the history of the last release")
        (tmp_path / Path(path).name).write_bytes(shown.stdout)
    program = tmp_path / "generate"
    call("cc", f"{program}.c", f"-I{tmp_path}", f"-L{prefix}/lib", "-lsnug", "-o", program)
    assert call(program, model, "Hi", LD_LIBRARY_PATH=prefix / "lib") == answer + "\n"


def test_the_example_builds_with_cmake(prefix, model, answer, tmp_path):
    source = prefix / "share/doc/snug/examples"
    call("cmake", "-S", source, "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}")
    call("cmake", "--build", tmp_path)
    assert call(tmp_path / "generate", model, "Hi") == answer + "\n"


def test_the_library_exports_its_header_and_nothing_else(prefix):
    listing = call("nm", "--dynamic", "--defined-only", prefix / "lib/libsnug.so")
    code = call("cc", "-E", "-P", prefix / "include/snug.h")
    declared = set(re.findall(r"\b(snug_\w+)\(", code))
    assert {line.split()[-1] for line in listing.splitlines()} == declared


def test_an_installed_module_is_found(prefix, tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    program = shutil.copy(prefix / "bin/snug", tmp_path / "bin")
    module = tmp_path / "lib/snug/snug-ggml"
    module.parent.mkdir(parents=True)
    module.write_text('#!/bin/sh\ntouch "$0.started"\n')
    module.chmod(0o755)
    monkeypatch.delenv("SNUG_GGML")
    subprocess.run([program, "devices"], capture_output=True, timeout=300)
    assert module.with_suffix(".started").exists()


def test_uninstall_removes_every_file_and_no_other(tmp_path):
    install("/opt/my tools", DESTDIR=tmp_path)
    neighbour = tmp_path / "opt/my tools/lib/libother.so"
    neighbour.touch()
    assert (tmp_path / "opt/my tools/bin/snug").exists()
    call("make", "-C", ROOT, "uninstall", "PREFIX=/opt/my tools", f"DESTDIR={tmp_path}")
    assert [path for path in tmp_path.rglob("*") if not path.is_dir()] == [neighbour]
