"""A Hugging Face Hub on loopback that serves folders as repositories.

with fake_hub({"me/tiny": folder}) as hub:
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
"""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

_INFO = re.compile(r"/api/models/(?P<repo>[^/]+/[^/]+)")
_FILE = re.compile(r"/(?P<repo>[^/]+/[^/]+)/resolve/[^/]+/(?P<name>.+)")
_RANGE = re.compile(r"bytes=(\d+)-\d*")


@dataclass
class FakeHub:
    """Change any field while it serves. Folders are read afresh for each request."""

    repos: dict[str, Path]
    url: str = ""
    token: str | None = None  # if set, every repository is gated behind it
    # The next requests get these statuses, or pairs of a status and its headers.
    failures: list = field(default_factory=list)
    cut_at: dict[str, int] = field(default_factory=dict)  # by file: hang up at this offset
    corrupted: set[str] = field(default_factory=set)  # files served with a wrong last byte
    honours_ranges: bool = True
    redirects: bool = False  # as the real one does, and a mirror may not
    extra_names: list[str] = field(default_factory=list)  # listed, but not there
    downloads: list[tuple[str, int]] = field(default_factory=list)  # (file, first byte) so far

    def files(self, repo):
        folder = self.repos[repo]
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}

    def revision(self, repo):
        commit = hashlib.sha1()
        for name, content in self.files(repo).items():
            commit.update(name.encode() + content)
        return commit.hexdigest()


@contextmanager
def fake_hub(repos):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.hub = FakeHub(dict(repos), f"http://127.0.0.1:{server.server_port}")
        thread = threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01})
        thread.start()
        try:
            yield server.hub
        finally:
            server.shutdown()
            thread.join()


def _etag(name, content):
    if name.endswith((".safetensors", ".gguf")):
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server.hub
        path = unquote(urlsplit(self.path).path)
        route = _FILE.fullmatch(path) or _INFO.fullmatch(path)
        if hub.failures:
            failure = hub.failures.pop(0)
            self._send(*(failure if isinstance(failure, tuple) else [failure]))
        elif not route or route["repo"] not in hub.repos:
            self._send(401, {"X-Error-Code": "RepoNotFound"})
        elif route.re is _INFO:
            self._send_listing(hub, route["repo"])
        elif hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            self._send(401, {"X-Error-Code": "GatedRepo"})
        else:
            self._send_file(hub, route["repo"], route["name"])

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass

    def _send_listing(self, hub, repo):
        siblings = [{"rfilename": name} for name in (*hub.files(repo), *hub.extra_names)]
        listing = {"id": repo, "sha": hub.revision(repo), "siblings": siblings}
        self._send(200, {"Content-Type": "application/json"}, json.dumps(listing).encode())

    def _send_file(self, hub, repo, name):
        content = hub.files(repo).get(name)
        if content is None:
            self._send(404, {"X-Error-Code": "EntryNotFound"})
            return
        headers = {"ETag": f'"{_etag(name, content)}"', "X-Repo-Commit": hub.revision(repo)}
        if hub.redirects and "?" not in self.path:
            linked = {"Location": f"{self.path}?there", "X-Linked-ETag": headers["ETag"]}
            if name.endswith(".safetensors"):
                linked["X-Linked-Size"] = len(content)
            self._send(307, linked, b"Temporary Redirect")
            return
        asked = _RANGE.fullmatch(self.headers["Range"] or "") if hub.honours_ranges else None
        start = int(asked[1]) if asked else 0
        if asked:
            headers["Content-Range"] = f"bytes {start}-{len(content) - 1}/{len(content)}"
        if self.command == "GET":
            hub.downloads.append((name, start))
        if name in hub.corrupted:
            content = content[:-1] + bytes([content[-1] ^ 1])
        headers["Content-Length"] = len(content) - start
        self._send(206 if asked else 200, headers, content[start : hub.cut_at.get(name)])

    def _send(self, status, headers=None, body=b""):
        with suppress(ConnectionError):  # a client may leave at any moment
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)
