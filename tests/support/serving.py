"""Runs `snug serve` on a free loopback port, and talks to it without a client library."""

import contextlib
import http.client
import json
import os
import re
import select
import signal
import socket
import subprocess
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from support.cluster import process_of
from support.program import SNUG, snug

PATIENCE_SECONDS = 120
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


@dataclass
class Response:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self):
        return json.loads(self.body)

    def chunks(self):
        *events, done, rest = self.body.decode().split("\n\n")
        assert (done, rest) == ("data: [DONE]", "")
        return [json.loads(event.removeprefix("data: ")) for event in events if event[0] != ":"]


def has_data(connection, seconds=0):
    return bool(select.select([connection], [], [], seconds)[0])


def read_response(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return Response(response.status, response.headers, response.read())


def encode_request(method, path, body=b"", headers=None):
    """A header given as None is left out."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    usual = {"Host": "localhost", "Content-Type": "application/json", "Content-Length": len(data)}
    pairs = {**usual, **(headers or {})}.items()
    lines = "".join(f"{name}: {value}\r\n" for name, value in pairs if value is not None)
    return f"{method} {path} HTTP/1.1\r\n{lines}\r\n".encode() + data


@dataclass
class Server:
    process: subprocess.Popen
    port: int
    notes: str

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def connect(self, receive_bytes=None):
        connection = socket.socket()
        if receive_bytes:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_bytes)
        connection.settimeout(PATIENCE_SECONDS)
        try:
            connection.connect(("127.0.0.1", self.port))
        except OSError:
            connection.close()
            raise
        return connection

    def begin(self, path, body, receive_bytes=None):
        """Sends a POST, and returns its connection with the response unread."""
        connection = self.connect(receive_bytes)
        connection.sendall(encode_request("POST", path, body))
        return connection

    def send(self, method, path, body=b"", headers=None):
        with self.connect() as connection:
            connection.sendall(encode_request(method, path, body, headers))
            return read_response(connection)

    def get(self, path, headers=None):
        return self.send("GET", path, b"", headers)

    def post(self, path, body, headers=None):
        return self.send("POST", path, body, headers)

    def state(self):
        return self.get("/plan").json()

    def wait_for(self, **counts):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            use = self.state()["use"]
            if counts.items() <= use.items():
                return use
            assert time.monotonic() < deadline, use
            time.sleep(0.005)

    def wait_for_note(self, words):
        watchdog = threading.Timer(PATIENCE_SECONDS, self.process.kill)
        watchdog.start()
        try:
            while words not in (line := self.process.stderr.readline()):
                assert line, self.notes
                self.notes += line
            return line
        finally:
            watchdog.cancel()

    def memory(self, field):
        """VmHWM or VmRSS, as the kernel counts it."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(rf"{field}:\s*(\d+)", status)[1]) * 1024

    def client(self, key="none"):
        import openai

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0)


def least_budget(model, *flags):
    refusal = snug("serve", model, "--port", 0, "--mem", "1M", *flags, status=3).stderr
    return int(re.search(r"--mem (\d+)M", refusal)[1]) << 20


@contextlib.contextmanager
def refusing(port):
    """Holds the port of a server that has ended, so that one of another test run cannot get it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", port))
        yield


@contextlib.contextmanager
def serving(model, *flags, env=None, program=SNUG, wrapper=(), status=0, **popen):
    """Yields a Server, and afterwards expects it to drain and to exit with `status`."""
    command = [str(part) for part in (*wrapper, program, "serve", model, "--port", 0, *flags)]
    environment = {name: text for name, text in os.environ.items() if name != "SNUG_API_KEY"}
    with subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        text=True,
        env={**environment, **(env or {})},
        **{"stdin": subprocess.DEVNULL, **popen},
    ) as process:
        try:
            notes = ""
            while not (found := re.search(r"listening on http://\S+:(\d+)\n", notes)):
                line = process.stderr.readline()
                assert line, notes
                notes += line
            yield Server(process, int(found[1]), notes)
            if "mpirun" in wrapper:  # it would give its ranks no time
                os.kill(process_of(process, 0), signal.SIGTERM)
            else:
                process.send_signal(signal.SIGTERM)
            assert process.wait(PATIENCE_SECONDS) == status
        except BaseException:
            process.kill()
            print(process.stderr.read())
            raise
