"""Answers a registry's token challenge with Ollama's key, which is how ollama.com knows a user."""

import base64
import hashlib
import logging
import re
import secrets
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

import httpx

from puna.errors import PunaError

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

log = logging.getLogger(__name__)

KEY_FILE = "~/.ollama/id_ed25519"
_BEARER = re.compile(r"(?:^|,)\s?bearer\s", re.IGNORECASE)
_PARAMETER = re.compile(r'\b(\w+) ?= ?(?:"((?:[^"\\]|\\.)*)"|([^\s,]*))')
_EMPTY_BODY = base64.b64encode(hashlib.sha256().hexdigest().encode()).decode()


@dataclass(frozen=True, slots=True)
class Challenge:
    realm: httpx.URL
    service: str
    scope: str

    @classmethod
    def parse(cls, header: str) -> Self | None:
        """Returns None unless this WWW-Authenticate header says where to get a token."""
        # Bearer is preferred, but any scheme may name the realm: Hugging Face uses Basic.
        bearer = _BEARER.search(header)
        fields: dict[str, str] = {}
        for name, in_quotes, bare in _PARAMETER.findall(header, bearer.end() if bearer else 0):
            fields.setdefault(name.lower(), re.sub(r"\\(.)", r"\1", in_quotes) or bare)
        with suppress(httpx.InvalidURL, UnicodeError):
            if (realm := httpx.URL(fields.get("realm", ""))).is_absolute_url:
                return cls(realm, fields.get("service", ""), fields.get("scope", ""))
        return None

    def token_url(self) -> httpx.URL:
        query = [
            *self.realm.params.multi_items(),
            ("service", self.service),
            *(("scope", scope) for scope in self.scope.split(" ")),
            ("ts", str(int(time.time()))),
            ("nonce", secrets.token_urlsafe(16)),
        ]
        return self.realm.copy_with(params=tuple(sorted(query, key=lambda pair: pair[0])))


def sign(url: httpx.URL) -> str:
    """Returns the Authorization header for a token request. Blocks on the disk."""
    key = _load_key(Path(KEY_FILE).expanduser())
    signature = key.sign(f"GET,{url},{_EMPTY_BODY}".encode())
    return f"{_public_line(key).split()[1]}:{base64.b64encode(signature).decode()}"


def _load_key(path: Path) -> "Ed25519PrivateKey":
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
    from cryptography.hazmat.primitives.serialization import load_ssh_private_key

    try:
        if not path.exists():
            _save_key(Ed25519PrivateKey.generate(), path)
        key = load_ssh_private_key(path.read_bytes(), None)
    except OSError as error:
        raise PunaError(f"cannot use the key {path}: {error.strerror}") from None
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise PunaError(
            f"{path} is not an OpenSSH Ed25519 key without a passphrase; "
            "move it away, and Puna will make one"
        )
    return key


def _save_key(key: "Ed25519PrivateKey", path: Path) -> None:
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent) as temporary:  # Only its owner can read it.
        temporary.write(key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption()))
        temporary.flush()
        try:
            path.hardlink_to(temporary.name)  # Unlike a rename, this never replaces a key.
        except FileExistsError:
            return
    path.with_suffix(".pub").write_text(f"{_public_line(key)}\n")
    log.info("made the key %s, whose public half is %s", path, _public_line(key))


def _public_line(key: "Ed25519PrivateKey") -> str:
    from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

    return key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).decode()
