"""A registry on loopback that Ollama can use too, with its storage host, and faults to order.

with fake_registry() as registry:
    name = registry.publish("team/tiny:v1", model=gguf_bytes)
    registry.faults["storage"] = [503, Cut(1000)]
"""

import base64
import hashlib
import json
import re
import ssl
import threading
import uuid
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.serialization import load_ssh_public_key

MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"
CONFIG = b'{"model_format":"gguf","model_family":"llama","model_type":"63K","file_type":"F32"}'
_ROUTES = {
    "token": "/token",
    "storage": "/storage/(?P<key>.+)",
    "part": "/part/(?P<key>[^/]+)/(?P<offset>.+)",
    "start": "/v2/(?P<repo>.+)/blobs/uploads/",
    "upload": "/v2/(?P<repo>.+)/blobs/uploads/(?P<key>.+)",
    "blob": "/v2/(?P<repo>.+)/blobs/(?P<key>.+)",
    "manifest": "/v2/(?P<repo>.+)/manifests/(?P<key>.+)",
    "other": ".*",
}


def digest_of(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


@dataclass
class Cut:
    """Hang up after this many bytes of the body; with `until`, stall there first."""

    after: int
    until: threading.Event | None = None


@dataclass
class Reply:
    status: int
    headers: dict = field(default_factory=dict)
    body: bytes = b""


@dataclass
class Seen:
    route: str
    method: str
    path: str
    headers: Message
    sent: int = 0


class FakeRegistry:
    """Change any field while it serves."""

    def __init__(self):
        self.host = self.url = self.storage_url = self.realm = ""
        self.upload_url = ""  # where upload sessions are, if not at the registry
        self.manifests, self.blobs, self.uploads = {}, {}, {}
        self.owned = set()  # (repo, digest)
        self.tokens = None  # if a set, a request needs one of them, which /token adds to
        self.keys = []  # that have signed for a token
        self.redirects = self.honours_ranges = True
        self.redirects_uploads = False
        self.faults = {}  # by route, for its next requests: None, a status, a Reply or a Cut
        self.seen = []
        self.stalls = []

    def publish(self, path, config=CONFIG, **layers):
        """`layers` are keyed by the last word of their media type. Gives the model's name."""
        repo, tag = path.split(":")

        def describe(media_type, data):
            self.blobs[digest_of(data)] = data
            self.owned.add((repo, digest_of(data)))
            return {"mediaType": media_type, "digest": digest_of(data), "size": len(data)}

        manifest = {
            "schemaVersion": 2,
            "mediaType": MANIFEST,
            "config": describe("application/vnd.docker.container.image.v1+json", config),
            "layers": [describe(f"application/vnd.ollama.image.{k}", v) for k, v in layers.items()],
            "annotations": {"kept": "only if the bytes are"},
        }
        self.manifests[repo, tag] = json.dumps(manifest, indent=3).encode()
        return f"{self.host}/{path}"

    def requests(self, route):
        return [each for each in self.seen if each.route == route]

    def ranges(self, data):
        """Where each download of this blob started."""
        found = [each for each in self.requests("storage") if each.path.endswith(digest_of(data))]
        return [int(re.search(r"\d+", each.headers["Range"])[0]) for each in found]

    def stall(self, after):
        self.stalls.append(threading.Event())
        return Cut(after, self.stalls[-1])

    def release(self):
        for stall in self.stalls:
            stall.set()


@contextmanager
def fake_registry(certificate=None):
    """With the path of a certificate and its key, it speaks https."""
    registry = FakeRegistry()
    scheme = "https" if certificate else "http"
    with ExitStack() as stack:
        ports = [stack.enter_context(_serving(registry, certificate)) for _ in range(2)]
        stack.callback(registry.release)
        registry.host = f"127.0.0.1:{ports[0]}"
        registry.url = f"{scheme}://{registry.host}"
        registry.storage_url = f"{scheme}://localhost:{ports[1]}"
        registry.realm = f"{registry.url}/token"
        yield registry


class _Server(ThreadingHTTPServer):
    def handle_error(self, *_):
        """Clients that hang up, or speak the wrong protocol, are part of the tests."""


@contextmanager
def _serving(registry, certificate):
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.registry = registry
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        thread = threading.Thread(target=server.serve_forever, args=(0.005,))
        thread.start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
            thread.join()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        self.registry = registry = self.server.registry
        url = urlsplit(self.path)  # a whole URL, when the registry is used as a proxy
        self.query = dict(parse_qsl(url.query))
        route, match = next((r, m) for r, p in _ROUTES.items() if (m := re.fullmatch(p, url.path)))
        seen = Seen(route, self.command, self.path, self.headers)
        registry.seen.append(seen)
        fault = (registry.faults.get(route) or [None]).pop(0)
        cut = fault if isinstance(fault, Cut) else None
        length = int(self.headers["Content-Length"] or 0)
        self.body = self.rfile.read(min(cut.after, length) if cut else length)
        if fault and not cut:
            reply = fault if isinstance(fault, Reply) else Reply(fault)
        elif url.path.startswith("/v2/") and not self._has_token():
            challenge = f'Bearer realm="{registry.realm}",service="fake",scope="a:pull,push b:pull"'
            reply = Reply(401, {"WWW-Authenticate": challenge})
        else:
            reply = getattr(self, f"_{route}")(**match.groupdict())
        if not (cut and length):
            self.send_response(reply.status)
            for name, value in ({"Content-Length": len(reply.body)} | reply.headers).items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command != "HEAD":
                body = reply.body[: cut and cut.after]
                seen.sent = len(body)
                self.wfile.write(body)
        if cut:
            self.close_connection = True
            if cut.until:
                cut.until.wait()

    do_GET = do_HEAD = do_POST = do_PATCH = do_PUT = do_CONNECT = serve  # noqa: N815

    def log_message(self, *_):
        pass

    def _has_token(self):
        token = (self.headers["Authorization"] or "").removeprefix("Bearer ")
        return self.registry.tokens is None or token in self.registry.tokens

    def _token(self):
        key, _, signature = (self.headers["Authorization"] or "").partition(":")
        nothing = base64.b64encode(hashlib.sha256().hexdigest().encode()).decode()
        scheme = self.registry.url.partition(":")[0]
        signed = f"GET,{scheme}://{self.headers['Host']}{self.path},{nothing}".encode()
        try:
            public = load_ssh_public_key(f"ssh-ed25519 {key}".encode())
            public.verify(base64.b64decode(signature), signed)
        except (ValueError, InvalidSignature):
            return Reply(401)
        self.registry.keys.append(key)
        self.registry.tokens.add(token := uuid.uuid4().hex)
        return Reply(200, body=json.dumps({"token": token}).encode())

    def _manifest(self, repo, key):
        if self.command == "PUT":
            manifest = json.loads(self.body)
            layers = manifest.get("manifests") or [manifest["config"], *manifest["layers"]]
            is_whole = all((repo, layer["digest"]) in self.registry.owned for layer in layers)
            if not is_whole or self.headers["Content-Type"] != manifest["mediaType"]:
                return Reply(400)
            self.registry.manifests[repo, key] = self.body
            return Reply(201)
        if (repo, key) not in self.registry.manifests:
            return Reply(404, body=b'{"errors":[{"code":"MANIFEST_UNKNOWN","message":"unknown"}]}')
        return Reply(200, {"Content-Type": MANIFEST}, self.registry.manifests[repo, key])

    def _blob(self, repo, key):
        if (repo, key) not in self.registry.owned:
            return Reply(404)
        if self.command == "HEAD" or not self.registry.redirects:
            return self._storage(key)
        return Reply(307, {"Location": f"{self.registry.storage_url}/storage/{key}"})

    def _storage(self, key):
        data = self.registry.blobs[key]
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        if not (asked and self.registry.honours_ranges):
            return Reply(200, body=data)
        first, last = int(asked[1]), min(int(asked[2]), len(data) - 1)
        return Reply(
            206, {"Content-Range": f"bytes {first}-{last}/{len(data)}"}, data[first : last + 1]
        )

    def _start(self, repo):
        if (self.query.get("from"), self.query.get("mount")) in self.registry.owned:
            self.registry.owned.add((repo, self.query["mount"]))
            return Reply(201)
        self.registry.uploads[key := uuid.uuid4().hex] = {}
        return Reply(202, {"Location": self._session_url(repo, key)})

    def _upload(self, repo, key):
        parts, onward = self.registry.uploads[key], self._session_url(repo, key)
        if self.query.get("state") != "a/b":
            return Reply(404)
        if self.command == "PUT":
            return self._commit(repo, [parts[offset] for offset in sorted(parts)])
        offset = int(self.headers["Content-Range"].split("-")[0])
        if self.registry.redirects_uploads:
            there = f"{self.registry.storage_url}/part/{key}/{offset}"
            return Reply(307, {"Location": there, "Docker-Upload-Location": onward})
        if offset != sum(map(len, parts.values())):
            return Reply(416)
        parts[offset] = self.body
        return Reply(202, {"Location": onward})

    def _part(self, key, offset):
        self.registry.uploads[key][int(offset)] = self.body
        return Reply(200)

    def _commit(self, repo, parts):
        data = b"".join(parts)
        etag = hashlib.md5(b"".join(hashlib.md5(part).digest() for part in parts)).hexdigest()
        if (self.query["digest"], self.query["etag"]) != (digest_of(data), f"{etag}-{len(parts)}"):
            return Reply(400)
        self.registry.blobs[digest_of(data)] = data
        self.registry.owned.add((repo, digest_of(data)))
        return Reply(201)

    def _session_url(self, repo, key):
        host = self.registry.upload_url or self.registry.url
        return f"{host}/v2/{repo}/blobs/uploads/{key}?state=a%2Fb"

    def _other(self):
        return Reply(404)
