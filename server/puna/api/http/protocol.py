"""uvicorn's HTTP/1.1, with a limit on a request's head, no upgrades, and a lingering close."""

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from puna.limits import MAX_HEAD_BYTES


class HttpProtocol(HttpToolsProtocol):
    """Java's client and `curl --http2` offer HTTP/2 with every request. httptools then takes the
    body for the new protocol's first bytes, so such a request is read again without its offer.

    Closing while a body is still arriving resets the connection, and a client such as urllib then
    never reads why it was refused. So the rest of the body is read first, and discarded.
    """

    _head_size: int | None = None  # It is None unless a request's head is being read.
    _closes_after_body = False

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        if self._head_size is not None:
            self._head_size += len(data)
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError:
            self._refuse("the request is not valid HTTP")
        except httptools.HttpParserUpgrade as upgrade:
            if self._offers_upgrade():
                self._read_again(data[upgrade.args[0] :])
        if self._head_size is not None and self._head_size > MAX_HEAD_BYTES:
            self._refuse(f"the request's headers are over the limit of {MAX_HEAD_BYTES >> 20} MiB")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head_size = 0

    def on_headers_complete(self) -> None:
        self._head_size = None
        if not self._offers_upgrade():
            super().on_headers_complete()
            self._closes_after_body, self.cycle.keep_alive = not self.cycle.keep_alive, True

    def on_message_complete(self) -> None:
        if not self._offers_upgrade():
            super().on_message_complete()
        if self._closes_after_body:
            self._closes_after_body = self.cycle.keep_alive = False
            if self.cycle.response_complete:
                self.transport.close()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        is_early = self._closes_after_body and self.cycle.response_complete
        if is_early and not self.transport.is_closing():
            self.transport.write_eof()  # Some clients stop sending, and read until the end of file.

    def _offers_upgrade(self) -> bool:
        return self.parser.should_upgrade() and any(name == b"upgrade" for name, _ in self.headers)

    def _read_again(self, rest: bytes) -> None:
        version = self.parser.get_http_version().encode()
        lines = [b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)]
        lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self.data_received(b"\r\n".join([*lines, b"", rest]))

    def _refuse(self, reason: str) -> None:
        self._head_size = None
        self.logger.warning(reason)
        self.send_400_response(reason)
