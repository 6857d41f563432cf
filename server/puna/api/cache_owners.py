"""Whose cached prompts a request may reuse: those of clients with its address and its salt."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from ipaddress import IPv6Address, IPv6Network, ip_address
from typing import TypeVar

from fastapi import Request

from puna.api.http.request_body import offload_if_large, service_of
from puna.api.ollama.bodies import OllamaBody
from puna.api.shared.fields import CompatBody
from puna.service.inference.request import GenerateRequest
from puna.util import machine

BodyT = TypeVar("BodyT", bound=CompatBody | OllamaBody)

_USER_HEADER = "x-openwebui-user-id"
_LOCAL = ""


async def owned_request(
    http: Request, body: BodyT, translate: Callable[[BodyT], GenerateRequest]
) -> GenerateRequest:
    """Translate the body to a request, and set its `cache_owner`."""
    return await offload_if_large(
        http, lambda: replace(translate(body), cache_owner=cache_owner(http, body))
    )


def cache_owner(http: Request, body: CompatBody | OllamaBody) -> str:
    constraints, _ = body.split_options(body.options)
    return client_owner(http, constraints.cache_salt)


def client_owner(http: Request, salt: str = "") -> str:
    """The address is the socket's. Any client can write X-Forwarded-For, so that is never read."""
    address = _LOCAL
    if http.client and service_of(http).settings.cache_by_address:
        address = address_class(http.client.host, machine.container_networks())
    return owner_digest(address, [*http.headers.getlist(_USER_HEADER), salt])


def owner_digest(address: str, salts: Sequence[str]) -> str:
    """Saved prompts are filed under this, so a change here puts them out of reach."""
    given = [salt for salt in salts if salt]
    if address == _LOCAL and not given:
        return ""
    return hashlib.sha256(json.dumps([address, *given]).encode()).hexdigest()


@lru_cache(maxsize=1024)
def address_class(host: str, own_networks: tuple[machine.Network, ...]) -> str:
    """Return one name for all the addresses that a single client may have."""
    address = ip_address(host)
    if isinstance(address, IPv6Address) and address.ipv4_mapped:
        address = address.ipv4_mapped
    if address.is_loopback or any(address in network for network in own_networks):
        return _LOCAL
    if isinstance(address, IPv6Address):  # A host picks new addresses within its /64 every day.
        return str(IPv6Network((int(address), 64), strict=False))
    return str(address)
