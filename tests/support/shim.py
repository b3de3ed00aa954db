"""Fixtures for a program that has tests/server/shim.c preloaded."""

import os

import pytest

from support.program import probe


@pytest.fixture(scope="session")
def shim():
    """The variables that preload shim.c."""
    library = probe("libserver_shim.so")
    assert library.exists()
    return {"LD_PRELOAD": str(library), "ASAN_OPTIONS": "verify_asan_link_order=0"}


class Clock:
    """Lets time pass at once for a server that has `env`."""

    def __init__(self, shim, path):
        self.path = path
        self.path.touch()
        self.env = {**shim, "CLOCK_FILE": str(path)}

    def advance(self, seconds):
        os.truncate(self.path, self.path.stat().st_size + seconds)


@pytest.fixture
def clock(shim, tmp_path):
    return Clock(shim, tmp_path / "clock")
