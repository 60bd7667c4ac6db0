"""As much of the Hub's HTTP interface as a download uses, on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants

COMMIT = "c0ffee" * 6 + "1234"


class LoopbackHub(ThreadingHTTPServer):
    def __init__(self, repositories):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repositories = repositories  # id to folder
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commit = COMMIT  # of every repository's main branch
        self.downloads = []
        self.stalled = False
        self.xet = False  # whether weights are offered over xet, whose store then is this server too
        self.trouble = None  # for the weights' bytes: "503", "dropped" or "stalled"
        self.in_trouble = threading.Event()
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.closing.set()
        self.shutdown()
        self.server_close()


def serve(repositories, tmp_path, monkeypatch):
    """The body of a fixture: a Hub with these repositories, and an empty cache."""
    server = LoopbackHub(repositories)
    # huggingface_hub reads its environment once, on import.
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    yield server
    server.stop()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.server.stalled:
            self.server.closing.wait(30)
            return
        path = self.path.partition("?")[0]
        if path == "/xet-token":
            access = {"Cas-Url": self.server.url + "/cas", "Access-Token": "none", "Token-Expiration": 2**32}
            self.answer(200, b"{}", **{f"X-Xet-{name}": value for name, value in access.items()})
            return
        if path.startswith("/cas/"):
            self.make_trouble()
            return
        repo, action, revision, name = re.fullmatch(
            r"(?:/api/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?", path
        ).groups()
        if (folder := self.server.repositories.get(repo)) is None:
            self.answer(401, b"{}", **{"X-Error-Code": "RepoNotFound"})
        elif revision not in (None, "main", self.server.commit):
            self.answer(404, b"{}", **{"X-Error-Code": "RevisionNotFound"})
        elif action == "resolve":
            self.send_file(repo, folder / name)
        elif action == "tree":
            files = [
                {"type": "file", "path": str(file.relative_to(folder)), "size": file.stat().st_size, "oid": _etag(file)}
                for file in folder.rglob("*")
                if file.is_file()
            ]
            self.answer(200, json.dumps(files).encode())
        else:
            siblings = [{"rfilename": file.name} for file in folder.iterdir()]
            self.answer(200, json.dumps({"id": repo, "sha": self.server.commit, "siblings": siblings}).encode())

    do_HEAD = do_GET

    def send_file(self, repo, file):
        if "gated" in repo:
            self.answer(403, b"{}", **{"X-Error-Code": "GatedRepo"})
            return
        if asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            part = file.read_bytes()[int(asked[1]) : int(asked[2]) + 1]
            self.answer(206, part)
            return
        is_weights, headers = file.suffix in (".safetensors", ".gguf"), {"ETag": f'"{_etag(file)}"'}
        if is_weights and self.server.xet:
            headers |= {"X-Xet-Hash": "ab" * 32, "X-Xet-Refresh-Route": self.server.url + "/xet-token"}
        if self.command == "GET":
            if is_weights and self.server.trouble:
                self.make_trouble()
                return
            self.server.downloads.append(file.name)
        self.answer(200, file.read_bytes(), **headers)

    def make_trouble(self):
        """A connection is dropped by returning with no answer."""
        self.server.in_trouble.set()
        if self.server.trouble == "503":
            self.answer(503, b"")
        elif self.server.trouble == "stalled":
            self.server.closing.wait(300)

    def answer(self, status, body, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "X-Repo-Commit": self.server.commit, **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _etag(file):
    content = file.read_bytes()
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
