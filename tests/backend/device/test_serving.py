"""A server outlives its device's process."""

import os
import signal
from pathlib import Path

from support.devices import ON_GGML, needs_module
from support.serving import TEXT, serving


@needs_module
def test_a_server_starts_a_lost_device_again(model):
    body = {"prompt": "Hello", "max_tokens": 4, "temperature": 0}
    with serving(model, "-c", 256, "-b", 16, "-np", 1, *ON_GGML) as server:
        expected = server.post(TEXT, body).json()["choices"]
        for _ in range(2):
            lists = Path(f"/proc/{server.process.pid}/task").glob("*/children")
            (module,) = "".join(each.read_text() for each in lists).split()
            os.kill(int(module), signal.SIGKILL)
            assert server.post(TEXT, body).json()["choices"] == expected
            assert "failed while" in server.wait_for_note("has to be loaded again")
