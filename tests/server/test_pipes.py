"""Small files that the user names may be pipes."""

import os
import socket
import threading

import pytest
from support.program import snug
from support.serving import CHAT, bearer, serving


@pytest.mark.parametrize("kind", [os.pipe, socket.socketpair])
def test_keys_and_templates_come_through_pipes(model, template, tmp_path, kind):
    fifo = tmp_path / "template"
    os.mkfifo(fifo)
    threading.Thread(target=fifo.write_bytes, args=[template[1].read_bytes()], daemon=True).start()
    near, far = (end if isinstance(end, int) else end.detach() for end in kind())
    os.write(far, "piped\n".encode("utf-16"))
    os.close(far)
    flags = "-c", 64, "--api-key-file", "/dev/stdin", template[0], fifo
    with open(near) as keys, serving(model, *flags, stdin=keys) as server:
        body = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
        assert server.post(CHAT, body).status == 401
        assert server.post(CHAT, body, bearer("piped")).status == 200


def test_a_record_of_devices_comes_through_a_pipe(model):
    record = snug("devices", "--record").stdout
    assert snug("plan", model, "--device-record", "/dev/stdin", "--json", stdin=record).json()[
        "fits"
    ]


@pytest.mark.parametrize("flag", ["--api-key-file", "--chat-template-file", "--device-record"])
def test_a_stream_without_an_end_is_refused(model, flag):
    command = ["serve", "--port", 0] if flag == "--api-key-file" else ["plan", "--for", "serve"]
    assert "is larger than" in snug(*command, model, flag, "/dev/zero", status=2).stderr
