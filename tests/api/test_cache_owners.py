"""What each route that generates tells the service about its client, and about cutting."""

import asyncio
import json
import socket
from ipaddress import ip_network
from types import SimpleNamespace

import httpx
import psutil
import pytest

from puna.api.app import create_app
from puna.api.http import responses
from puna.config import Address
from puna.errors import BadRequestError
from puna.messages.generate import Delta
from puna.service.inference.request import Done
from puna.util import machine

HI = [{"role": "user", "content": "Hi"}]
BODIES = {
    "/api/generate": {"prompt": "Hi"},
    "/api/chat": {"messages": HI},
    "/v1/chat/completions": {"messages": HI, "n": 2},
    "/v1/completions": {"prompt": ["Hi", "Ho"]},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": HI, "max_tokens": 9},
}
USER = "X-OpenWebUI-User-Id"
container_networks = machine.container_networks.__wrapped__


@pytest.fixture(autouse=True)
def _in_a_container(monkeypatch):
    monkeypatch.setattr(machine, "container_networks", lambda: (ip_network("172.18.0.0/16"),))


def post(reply, path, *, client="127.0.0.1", headers=None, by_address=True, **fields):
    settings = SimpleNamespace(
        origins=[], address=Address("0.0.0.0"), api_key="", slots=2, cache_by_address=by_address
    )
    service = SimpleNamespace(settings=settings, generator=SimpleNamespace(generate=reply))

    async def ask():
        app = create_app(service, responses.OpenReplies())
        transport = httpx.ASGITransport(app, client=(client, 1))
        async with httpx.AsyncClient(transport=transport, base_url="http://puna") as http:
            body = {"model": "m"} | BODIES[path] | fields
            return await http.post(path, json=body, headers=headers)

    return asyncio.run(ask())


def requests_of(path, **sent):
    requests = []

    async def reply(request):
        requests.append(request)
        raise BadRequestError("that will do")
        yield

    assert "that will do" in post(reply, path, **sent).text
    return requests


def owner(path="/api/chat", **sent):
    (only,) = {request.cache_owner for request in requests_of(path, **sent)}
    return only


@pytest.mark.parametrize(
    "sent",
    [
        {"client": "192.0.2.7"},
        {"cache_salt": "a"},
        {"options": {"cache_salt": "a"}},
        {"headers": {USER: "a"}},
    ],
    ids=str,
)
def test_a_client_has_one_cache_of_its_own_on_every_route(sent):
    assert {owner(path, **sent) for path in BODIES} == {owner(**sent)} != {""}


def test_loopback_and_the_containers_network_are_one_address():
    local = ("127.0.0.1", "127.9.9.9", "::1", "::ffff:127.0.0.1", "172.18.0.5", "::ffff:172.18.3.1")
    assert {owner(client=each) for each in local} == {owner(cache_salt="")} == {""}
    assert len({owner(client=each, cache_salt="a") for each in local}) == 1


def test_ipv4_counts_by_address_and_ipv6_by_its_64():
    classes = [
        ("192.0.2.7", "::ffff:192.0.2.7"),
        ("192.0.2.8", "::ffff:192.0.2.8"),
        ("172.19.0.5",),
        ("2001:db8:0:1::1", "2001:db8:0:1:ffff::2"),
        ("2001:db8:0:2::1",),
        ("fe80::1%eth0", "fe80::2"),
    ]
    owners = [{owner(client=each) for each in addresses} for addresses in classes]
    assert [len(each) for each in owners] == [1] * len(classes)
    assert len(set().union(*owners) - {""}) == len(classes)


def test_no_salt_or_header_reaches_another_clients_cache():
    clients = [
        {"client": "192.0.2.7"},
        {"client": "192.0.2.7", "cache_salt": "1"},
        {"client": "192.0.2.71"},
        {"client": "192.0.2.8", "headers": {"X-Forwarded-For": "192.0.2.7"}},
        {"cache_salt": "192.0.2.7"},
        {"cache_salt": "a"},
        {"cache_salt": "b"},
        {"cache_salt": "ab"},
        {"cache_salt": 'a", "b'},
        {"cache_salt": "b", "headers": {USER: "a"}},
        {"cache_salt": "b", "headers": {USER: "c"}},
        {"cache_salt": "a", "headers": {USER: "b"}},
    ]
    assert len({owner(**each) for each in clients} - {""}) == len(clients)


def test_a_clients_saved_prompts_are_its_own_in_every_release():
    assert owner(client="192.0.2.7", cache_salt="a") == (
        "6d828526a614f247baeb467cca0f59417d788e4bce77a1d15c26d1812fc7d61f"
    )


def test_with_the_setting_off_only_the_salt_counts():
    remote = {"client": "192.0.2.7", "by_address": False}
    assert (owner(**remote), owner(**remote, cache_salt="a")) == ("", owner(cache_salt="a"))


@pytest.mark.parametrize("path", BODIES)
def test_a_salt_that_is_not_text_is_refused(path):
    response = post(None, path, cache_salt=7)
    assert (response.status_code, "cache_salt" in response.text) == (400, True)


@pytest.mark.parametrize(
    ("path", "fields", "cuts"),
    [
        ("/api/chat", {}, (True, True)),
        ("/api/chat", {"shift": False}, (True, False)),
        ("/api/generate", {"shift": False, "truncate": False}, (False, False)),
        *((path, {}, (False, True)) for path in BODIES if path.startswith("/v1")),
        ("/v1/responses", {"truncation": "auto"}, (True, True)),
        ("/v1/chat/completions", {"truncation": "auto", "shift": False}, (True, False)),
    ],
)
def test_turns_may_go_only_where_the_client_allows_it(path, fields, cuts):
    assert {(each.truncate, each.shift) for each in requests_of(path, **fields)} == {cuts}


@pytest.mark.parametrize(
    ("path", "empty"),
    [
        ("/api/chat", {"message": {"role": "assistant", "content": ""}}),
        ("/api/generate", {"response": ""}),
    ],
)
def test_a_silent_ndjson_stream_gets_lines_without_text(monkeypatch, path, empty):
    monkeypatch.setattr(responses, "KEEP_ALIVE_SECONDS", 0.001)

    async def reply(_):
        yield Delta("Hello")
        await asyncio.sleep(0.02)
        yield Done("stop")

    first, *fillers, last = map(json.loads, post(reply, path).text.splitlines())
    assert ("Hello" in str(first), last["done"], bool(fillers)) == (True, True, True)
    for line in fillers:
        assert line == {"model": "m", "created_at": line["created_at"], "done": False} | empty


@pytest.mark.parametrize(
    ("files", "networks"),
    [
        ((), []),
        ((".dockerenv",), ["172.18.0.0/16", "fe80::/64"]),
        (("run/.containerenv",), ["172.18.0.0/16", "fe80::/64"]),
        ((".dockerenv", "sys/class/net/eth0/device"), ["172.18.0.2/32", "fe80::2/128"]),
    ],
)
def test_only_a_container_with_a_network_of_its_own_trusts_its_neighbours(
    monkeypatch, tmp_path, files, networks
):
    def address(family, text, netmask):
        return SimpleNamespace(family=family, address=text, netmask=netmask)

    interfaces = {
        "lo": [address(socket.AF_INET, "127.0.0.1", "255.0.0.0")],
        "eth0": [
            address(socket.AF_INET, "172.18.0.2", "255.255.0.0"),
            address(socket.AF_INET6, "fe80::2%eth0", "ffff:ffff:ffff:ffff::"),
            address(psutil.AF_LINK, "02:00:00:00:00:01", None),
        ],
    }
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: interfaces)
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    for name in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert list(map(str, container_networks(tmp_path))) == networks
