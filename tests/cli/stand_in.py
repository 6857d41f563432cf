"""A scripted server, for replies that a tiny model cannot give: thinking, transfers, errors."""

import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DROP = "drop the connection"


class StandIn(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.host = f"127.0.0.1:{self.server_port}"
        self.blobs = {}
        self.requests = []
        self._replies = {}
        self.answer("/api/show", {"capabilities": ["completion"]})
        self.answer("/api/generate", {"response": "Fine"}, {"done": True})
        self.answer("/api/create", {"status": "success"})

    def answer(self, path, *lines, status=200):
        self._replies[path] = [(status, lines)]

    def answer_first(self, path, *lines, status=200):
        """For one request, before the usual answer."""
        self._replies[path].insert(0, (status, lines))

    def sent(self, path):
        return [body for seen, body in self.requests if seen == path]

    def next_reply(self, path):
        replies = self._replies[path]
        return replies.pop(0) if len(replies) > 1 else replies[0]


class _Handler(BaseHTTPRequestHandler):
    def respond(self):
        body = self._body()
        if self.path.startswith("/api/blobs/"):
            digest = self.path.rpartition("/")[2]
            if self.command == "POST":
                self.server.blobs[digest] = body
                self.server.requests.append(("/api/blobs", digest))
            status, lines = 200 if digest in self.server.blobs else 404, []
        else:
            self.server.requests.append((self.path, json.loads(body or "{}")))
            status, lines = self.server.next_reply(self.path)
        self.send_response(status)
        if DROP in lines:
            self.send_header("Content-Length", 2**20)
        self.end_headers()
        for line in lines:
            if line != DROP:
                self.wfile.write(json.dumps(line, ensure_ascii=False).encode() + b"\n")

    do_GET = do_HEAD = do_POST = do_DELETE = respond  # noqa: N815

    def _body(self):
        if not self.headers["Transfer-Encoding"]:
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def log_message(self, *_):
        pass
