import asyncio
from types import SimpleNamespace

import httpx

from puna.api.app import create_app
from puna.api.http.responses import OpenReplies
from puna.config import Address

PRIVATE = "my-diagnosis"


def answer(method, path, *, bound_to="127.0.0.1", key="", **request):
    """From an app whose catalog has a bug."""

    async def describe(name):
        raise KeyError(name)

    settings = SimpleNamespace(origins=[], address=Address(bound_to), api_key=key)
    service = SimpleNamespace(settings=settings, catalog=SimpleNamespace(describe=describe))

    async def ask():
        transport = httpx.ASGITransport(create_app(service, OpenReplies()))
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
            return await client.request(method, path, **request)

    return asyncio.run(ask())


def test_an_unforeseen_fault_is_logged_once_with_its_frames_and_without_its_words(caplog):
    response = answer("POST", "/api/show", json={"model": PRIVATE})
    assert (response.status_code, response.json()) == (500, {"error": f"KeyError: '{PRIVATE}'"})
    (record,) = caplog.records
    logged = "\n".join([caplog.text, *record.traceback])
    assert ("in describe" in logged, "KeyError" in logged, PRIVATE in logged) == (True, True, False)


def test_beyond_loopback_any_host_is_served_but_a_page_under_its_name_only_with_a_key():
    def status(key="", **headers):
        headers |= {"Host": "site.example"}
        return answer("GET", "/", bound_to="0.0.0.0", key=key, headers=headers).status_code

    own = "https://site.example"
    assert (status(), status(Origin=own), status("k", Origin=own)) == (200, 403, 200)
