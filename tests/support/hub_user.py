"""A user with a home folder of their own, whose only hub is a mock."""

import os
import subprocess
from pathlib import Path

import pytest

from support.mock_hub import MockHub
from support.program import probe, snug

OUTSIDE_SETTINGS = (
    "HF_",
    "HUGGING",
    "TRANSFORMERS_",
    "XDG_",
    "OLLAMA_",
    "CURL_",
    "SSL_",
    "REQUESTS_",
)


class User:
    def __init__(self, hub, home):
        self.hub, self.home = hub, home
        self.cache = home / ".cache/huggingface/hub"

    def pull(self, name, **env):
        return Path(snug("pull", name, env=env).stdout.strip())

    def refusal(self, name, status, **env):
        return snug("pull", name, env=env, status=status).stderr

    def locate(self, need, *arguments, status=0, **env):
        """What the `locate` probe prints, or else its message."""
        command = [probe("locate"), need, *map(str, arguments)]
        done = subprocess.run(command, env=os.environ | env, capture_output=True, check=False)
        assert done.returncode == status, done.stderr
        return done.stderr.decode() if status else done.stdout

    def find(self, name, need="weights", **env):
        return Path(self.locate(need, name, **env).decode())


@pytest.fixture
def user(tmp_path, monkeypatch):
    hub = MockHub()
    for name in list(os.environ):
        if name.startswith(OUTSIDE_SETTINGS) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("HF_ENDPOINT", hub.front.address)
    monkeypatch.chdir(tmp_path)
    yield User(hub, tmp_path)
    hub.close()
