"""A Hugging Face hub on loopback. Like the real one, it sends large files to a second server."""

import hashlib
import json
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

LARGE_FILES = (".safetensors", ".bin", ".gguf", ".model", ".onnx", ".pth")


def blob_name(name, content):
    if name.lower().endswith(LARGE_FILES):
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def files_under(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file()
    }


@dataclass
class Request:
    method: str
    path: str
    range: str | None
    authorization: str | None
    at_store: bool
    sent_bytes: int = 0


@dataclass
class Reply:
    status: int
    headers: dict
    body: bytes = b""
    cut_after: int | None = None  # bytes of the body, after which the connection drops
    hold: threading.Event | None = None  # what the server waits for before it drops it


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        hub = self.server.hub
        asked = (self.headers["Range"], self.headers["Authorization"])
        request = Request(self.command, self.path, *asked, self.server is hub.store)
        hub.requests.append(request)
        reply = hub.answer(request)
        hub.tamper(request, reply)
        self.send_response(reply.status)
        for name, text in {"Content-Length": len(reply.body), **reply.headers}.items():
            if text is not None:
                self.send_header(name, text)
        self.end_headers()
        if self.command == "GET":
            body = reply.body[: reply.cut_after]
            request.sent_bytes = len(body)
            self.wfile.write(body)
        if reply.hold:
            reply.hold.wait(60)
        self.close_connection = reply.cut_after is not None

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    def __init__(self, hub, tls):
        super().__init__(("127.0.0.1", 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.hub = hub
        self.address = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def handle_error(self, *_):
        """Clients hang up on replies that they refuse."""


class MockHub:
    def __init__(self, tls=None):
        self.revisions = {}
        self.requests = []
        self.token = None  # that every file needs
        self.expired_token = None  # that fails every request, even for a public file
        self.largest_body = None  # beyond which the store answers 400
        self.redirects = True  # a mirror serves files itself
        self.ranges = True
        self.tamper = lambda request, reply: None
        self.front, self.store = Server(self, tls), Server(self, None)

    def close(self):
        for server in (self.front, self.store):
            server.shutdown()
            server.server_close()

    def publish(self, repository, files, branch="main"):
        commit = hashlib.sha1(f"{repository} {len(self.revisions)}".encode()).hexdigest()
        self.revisions[repository, branch] = self.revisions[repository, commit] = (commit, files)
        return commit

    def sent_bytes(self, name):
        return sum(request.sent_bytes for request in self.requests if request.path.endswith(name))

    def answer(self, request):
        parts = [unquote(part) for part in request.path.split("?")[0].split("/")[1:]]
        is_listing = parts[:2] == ["api", "models"]
        is_redirected = parts[0] == "moved"
        owner, name, _, revision, *path = parts[2 if is_listing else is_redirected :]
        is_expired = self.expired_token and request.authorization == f"Bearer {self.expired_token}"
        if is_expired or (f"{owner}/{name}", "main") not in self.revisions:
            return Reply(401, {})
        if (f"{owner}/{name}", revision) not in self.revisions:
            return Reply(404, {"X-Error-Code": "RevisionNotFound"})
        commit, files = self.revisions[f"{owner}/{name}", revision]
        if is_listing:
            siblings = [{"rfilename": file} for file in files]
            return Reply(200, {}, json.dumps({"sha": commit, "siblings": siblings}).encode())
        if self.token and not request.at_store and request.authorization != f"Bearer {self.token}":
            return Reply(403 if request.authorization else 401, {"X-Error-Code": "GatedRepo"})
        file = "/".join(path)
        if file not in files:
            return Reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        etag = f'"{blob_name(file, files[file])}"'
        if self.redirects and not is_redirected:
            target = quote(f"/moved/{owner}/{name}/resolve/{commit}/{file}")
            headers = {"X-Repo-Commit": commit, "X-Linked-Etag": etag, "Location": target}
            if not file.lower().endswith(LARGE_FILES):
                return Reply(307, headers, b"Temporary Redirect")
            headers |= {"X-Linked-Size": len(files[file]), "Location": self.store.address + target}
            return Reply(302, headers, b"Found")
        headers = {"ETag": f'"{"e" * 64}"' if request.at_store else etag, "X-Repo-Commit": commit}
        reply = self.content(request, headers, files[file])
        too_large = request.at_store and self.largest_body and len(reply.body) > self.largest_body
        return Reply(400, {}) if too_large else reply

    def content(self, request, headers, content):
        if not (request.range and self.ranges):
            return Reply(200, headers, content)
        first, last = request.range.removeprefix("bytes=").split("-")
        first, last = int(first), int(last or len(content) - 1)
        headers["Content-Range"] = f"bytes {first}-{last}/{len(content)}"
        return Reply(206, headers, content[first : last + 1])
