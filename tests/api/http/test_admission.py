import asyncio
import gzip
from types import SimpleNamespace

import httpx
import pytest

from puna.api.app import create_app
from puna.api.http.responses import OpenReplies
from puna.config import Address
from puna.errors import NotFoundError

KIB = 2**10
LARGE = {"json": {"junk": "x" * 400 * KIB}}
GZIP = {"Content-Encoding": "gzip"}


class Crowd:
    """Asks an app whose catalog keeps every request waiting until `go` is set."""

    def __init__(self):
        self.go, self.arrivals = asyncio.Event(), asyncio.Queue()
        settings = SimpleNamespace(origins=[], address=Address("127.0.0.1"), api_key="")
        service = SimpleNamespace(settings=settings, catalog=self)
        transport = httpx.ASGITransport(create_app(service, OpenReplies()))
        self.client = httpx.AsyncClient(transport=transport, base_url="http://localhost")

    async def describe(self, name):
        self.arrivals.put_nowait(name)
        await self.go.wait()
        raise NotFoundError(name)

    def ask(self, **request):
        return asyncio.create_task(self.client.post("/api/show", **request))

    async def waiting(self, **request):
        task = self.ask(**request)
        await self.arrivals.get()
        return task


@pytest.mark.parametrize(
    "third",
    [
        LARGE,
        {"json": {"junk": [[]] * 20 * KIB + ["x" * 8 * KIB]}},  # small as text
        {"content": gzip.compress(b"{%b}" % (b" " * 400 * KIB)), "headers": GZIP},
    ],
    ids=["long", "many values", "compressed"],
)
def test_large_bodies_share_a_limit_that_keeps_no_small_one_out(monkeypatch, third):
    monkeypatch.setattr("puna.api.http.admission.MAX_TOTAL_BODY_BYTES", 900 * KIB)
    monkeypatch.setattr("puna.api.http.admission.MAX_USUAL_BODY_BYTES", 200 * KIB)

    async def run():
        crowd = Crowd()
        held = [await crowd.waiting(**LARGE) for _ in range(2)]
        refusal = await crowd.ask(**third)
        assert (refusal.status_code, refusal.headers["Retry-After"]) == (503, "1")
        held.append(await crowd.waiting(json={"junk": "x" * 150 * KIB}))
        crowd.go.set()
        replies = [*await asyncio.gather(*held), await crowd.ask(**third)]
        assert [reply.status_code for reply in replies] == [404] * 4

    asyncio.run(run())


def test_a_status_request_passes_a_burst():
    async def run():
        crowd = Crowd()
        burst = [crowd.ask(json={}) for _ in range(100)]
        await asyncio.create_task(crowd.client.get("/api/version"))
        assert crowd.arrivals.qsize() < 50
        crowd.go.set()
        assert {reply.status_code for reply in await asyncio.gather(*burst)} == {404}

    asyncio.run(run())
