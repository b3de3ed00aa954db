"""A cache on tmpfs is memory, so a cap leaves it little room."""

import tempfile
from pathlib import Path

import pytest
from support.memory import MIB, capped, measures_memory
from support.program import snug

pytestmark = measures_memory
WEIGHTS = b"w" * (48 * MIB)


@pytest.fixture
def cache(user):
    if "/dev/shm tmpfs" not in Path("/proc/mounts").read_text():
        pytest.skip("/dev/shm is no tmpfs")
    user.hub.publish("org/m", {"m.gguf": WEIGHTS})
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield {"HF_HUB_CACHE": folder}


def test_a_download_is_refused_rather_than_killed(cache):
    with capped(40 * MIB) as wrapper:
        assert "is on tmpfs" in snug("pull", "org/m", env=cache, wrapper=wrapper, status=3).stderr


def test_a_damaged_file_makes_room_for_its_replacement(cache):
    with capped(104 * MIB) as wrapper:
        path = Path(snug("pull", "org/m", env=cache, wrapper=wrapper).stdout.strip())
        with path.open("r+b") as file:
            file.write(b"damage")
        snug("pull", "org/m", env=cache, wrapper=wrapper)
        assert path.read_bytes() == WEIGHTS
