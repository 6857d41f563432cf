"""Tokens, redirects, TLS and proxies."""

import datetime
import ipaddress
import time
from email.utils import formatdate
from urllib.parse import parse_qs, urlsplit

import httpx
import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from hypothesis import given
from hypothesis import strategies as st

from puna.errors import PunaError, UpstreamError
from puna.registry import client
from puna.registry.auth import Challenge
from puna.registry.client import registry_origin
from puna.registry.retries import parse_retry_after
from tests.support.fake_registry import Reply, digest_of, fake_registry
from tests.support.harness import running


@pytest.fixture
def certificate(tmp_path):
    key, today = Ed25519PrivateKey.generate(), datetime.datetime.now(datetime.UTC)
    own = x509.Name.from_rfc4514_string("CN=test")
    hosts = [x509.IPAddress(ipaddress.ip_address("127.0.0.1")), x509.DNSName("localhost")]
    day = datetime.timedelta(1)
    builder = x509.CertificateBuilder(own, own, key.public_key(), 1, today - day, today + day)
    signed = builder.add_extension(x509.SubjectAlternativeName(hosts), False).sign(key, None)
    secret = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    (tmp_path / "test.pem").write_bytes(signed.public_bytes(Encoding.PEM) + secret)
    return tmp_path / "test.pem"


@pytest.fixture
def secure(certificate):
    with fake_registry(certificate) as registry:
        yield registry


@pytest.fixture
def _trusted(certificate, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    client._ssl_context.cache_clear()
    yield
    client._ssl_context.cache_clear()


def test_a_challenge_is_signed_with_a_key_that_is_made_once(puna, registry, name, tmp_path):
    registry.tokens = set()
    puna.pull(name)
    key = tmp_path / ".ollama/id_ed25519"
    assert key.stat().st_mode & 0o777 == 0o600
    key.write_bytes(key.read_bytes().replace(b"\n", b"\r\n"))
    puna.pull(name)
    assert registry.keys == [key.with_suffix(".pub").read_text().split()[1]] * 2
    query = parse_qs(urlsplit(registry.requests("token")[0].path).query)
    assert list(query) == ["nonce", "scope", "service", "ts"]
    assert (query["service"], query["scope"]) == (["fake"], ["a:pull,push", "b:pull"])


def test_a_basic_challenge_is_answered_if_it_names_a_realm(puna, registry, name):
    registry.tokens = set()
    challenge = f'Basic realm="{registry.realm}",service="hub",scope="a:pull"'
    registry.faults["manifest"] = [Reply(401, {"WWW-Authenticate": challenge})]
    puna.pull(name)
    assert ["service=hub" in each.path for each in registry.requests("token")] == [True]


def test_a_tag_that_needs_a_newer_ollama_says_what_to_do(puna, registry, name):
    registry.faults["manifest"] = [Reply(412, body=b"Requires a newer version of Ollama.")]
    with pytest.raises(
        UpstreamError, match=r"Ollama 0\.33\.0.*Upgrade Puna.*hf\.co.*412 \(Requires"
    ):
        puna.pull(name)
    assert registry.seen[0].headers["User-Agent"].startswith("ollama/0.33.0 (")


@pytest.mark.parametrize("points_to_itself", [False, True])
def test_a_200_with_a_location_leads_to_the_blob(puna, registry, name, weights, points_to_itself):
    there = f"{registry.storage_url}/storage/{digest_of(weights)}"
    pointer = Reply(200, {"Location": there})
    if points_to_itself:
        pointer = Reply(200, {"Location": f"/v2/team/tiny/blobs/{digest_of(weights)}"}, weights)
    registry.faults["blob"] = [pointer]
    lines = puna.pull(name)
    assert puna.weights(name) == weights
    assert not any(line.status.startswith("warning") for line in lines)


def test_a_key_that_cannot_be_read_is_named_and_left(puna, registry, name, tmp_path):
    registry.tokens = set()
    (tmp_path / ".ollama").mkdir()
    (tmp_path / ".ollama/id_ed25519").write_text("precious")
    with pytest.raises(PunaError, match="id_ed25519 is not an OpenSSH Ed25519 key"):
        puna.pull(name)
    assert (tmp_path / ".ollama/id_ed25519").read_text() == "precious"


def test_a_token_that_expires_in_a_pull_is_renewed(puna, registry, name, weights):
    registry.tokens = set()
    expired = Reply(401, {"WWW-Authenticate": f'Bearer realm="{registry.realm}"'})
    registry.faults["blob"] = [None, expired]
    puna.pull(name)
    assert (len(registry.tokens), puna.weights(name)) == (2, weights)


@pytest.mark.parametrize(
    ("answer", "complaint"),
    [
        (Reply(403), "unauthorized"),
        (Reply(200, body=b'{"access_token": "not-accepted"}'), "unauthorized"),
        (Reply(200, body=b'{"token": "two\\r\\nlines"}'), "no usable token"),
        (Reply(200, body=b"[]"), "no usable token"),
    ],
)
def test_a_token_that_does_not_work_is_asked_for_once(puna, registry, name, answer, complaint):
    registry.tokens, registry.faults["token"] = set(), [answer]
    with pytest.raises(UpstreamError, match=complaint):
        puna.pull(name)
    assert len(registry.requests("token")) == 1


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1"])
def test_neither_another_host_nor_another_port_sees_the_token(puna, registry, name, host):
    registry.tokens = set()
    registry.storage_url = registry.storage_url.replace("localhost", host)
    puna.pull(name)
    assert {each.headers["Authorization"] for each in registry.requests("storage")} == {None}


def test_nothing_is_signed_for_another_host(puna, registry, name):
    registry.tokens, registry.realm = set(), f"{registry.storage_url}/token"
    with pytest.raises(UpstreamError, match="only its own address"):
        puna.pull(name)
    assert registry.requests("token") == []


@pytest.mark.parametrize(
    ("location", "complaint"),
    [("/v2/team/tiny/manifests/v1", "more than 10 times"), ("file:///tiny", "unusable location")],
)
def test_a_redirect_to_nowhere_is_named(puna, registry, name, location, complaint):
    registry.faults["manifest"] = [Reply(302, {"Location": location})] * 11
    with pytest.raises(UpstreamError, match=complaint):
        puna.pull(name)


def test_a_registry_that_is_down_is_named_at_once(puna):
    with fake_registry() as stopped:
        pass
    with pytest.raises(UpstreamError, match=f"^cannot connect to {stopped.host}(?!.*gave up)"):
        puna.pull(f"{stopped.host}/a/b")


@pytest.mark.usefixtures("_trusted")
def test_https_works_with_an_authority_of_ones_own(puna, secure, weights):
    secure.tokens = set()
    name = secure.publish("a/b:c", model=weights)
    puna.pull(name, insecure=False)
    assert puna.weights(name) == weights


@pytest.mark.usefixtures("_trusted")
def test_https_is_never_redirected_to_plain_http(puna, secure, registry, weights):
    secure.storage_url = registry.url
    with pytest.raises(UpstreamError, match="over plain http"):
        puna.pull(secure.publish("a/b:c", model=weights), insecure=False)
    assert registry.seen == []


def test_insecure_weakens_no_check_of_a_certificate(puna, secure, registry, name):
    registry.storage_url = secure.url
    for model in (name, f"{secure.url}/a/b"):
        with pytest.raises(UpstreamError, match=f"certificate of {secure.host} is not trusted"):
            puna.pull(model, insecure=True)
    assert secure.seen == []


@pytest.mark.parametrize(
    ("model", "insecure", "origin"),
    [
        ("tiny", True, "https://registry.ollama.ai"),
        ("lan.test/a/b", True, "http://lan.test"),
        ("http://lan.test/a/b", False, "https://lan.test"),
    ],
)
def test_plain_http_is_only_for_other_registries_and_on_request(model, insecure, origin):
    assert registry_origin(model, insecure=insecure) == origin


def test_a_pull_goes_through_the_proxy(puna, registry, name, weights, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", f"me:secret@{registry.host}")
    puna.pull("registry.test/team/tiny:v1")
    first = registry.seen[0]
    assert first.path == "http://registry.test/v2/team/tiny/manifests/v1"
    assert first.headers["Proxy-Authorization"] == "Basic bWU6c2VjcmV0"
    assert puna.weights("registry.test/team/tiny:v1") == weights


def test_a_proxy_that_refuses_a_tunnel_is_named(puna, registry, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", registry.url)
    with pytest.raises(UpstreamError, match=r"registry\.test through the proxy: 404"):
        puna.pull("registry.test/a/b", insecure=False)
    assert [(each.method, each.path) for each in registry.seen] == [
        ("CONNECT", "registry.test:443")
    ]


@pytest.mark.parametrize(
    ("host", "exceptions", "is_direct"),
    [
        ("a.test", "", False),
        ("a.test", "b.test,fd00::/8", False),
        ("x.a.test:5000", "b.test, .A.test", True),
        ("x.a.test", "*.a.test", True),
        ("a.test", "b.test,*", True),
        ("192.0.2.7", "192.0.2.0/24", True),
        ("127.0.0.1:5000", "", True),
        ("localhost", "", True),
    ],
)
def test_no_proxy_is_read_as_go_reads_it(monkeypatch, host, exceptions, is_direct):
    monkeypatch.setenv("HTTPS_PROXY", "proxy.test:3128")
    monkeypatch.setenv("NO_PROXY", exceptions)
    expected = None if is_direct else "http://proxy.test:3128"
    assert client.proxy_for(httpx.URL(f"https://{host}")) == expected


@given(st.text(st.characters(min_codepoint=32, max_codepoint=126)), st.randoms())
def test_a_challenge_is_read_whatever_its_order_and_quoting(scope, random):
    escaped = scope.replace("\\", "\\\\").replace('"', '\\"')
    fields = ['Realm="https://a.test/t?x=1"', "service=a.test", f'scope="{escaped}"']
    random.shuffle(fields)
    challenge = Challenge.parse('Basic realm="no", bearer ' + ", ".join(fields))
    assert challenge == Challenge(httpx.URL("https://a.test/t?x=1"), "a.test", scope)


@given(st.text())
def test_any_header_is_read_without_a_crash(text):
    challenge = Challenge.parse(f'Bearer realm="{text}"')
    assert challenge is None or challenge.realm.host
    assert parse_retry_after(text) >= 0


def test_retry_after_may_be_a_date():
    assert 50 < parse_retry_after(formatdate(time.time() + 60, usegmt=True)) <= 60


def test_create_pulls_a_base_that_is_absent_or_names_its_line(
    tmp_path, secure, certificate, weights
):
    name, modelfile = secure.publish("team/tiny:v1", model=weights), tmp_path / "Modelfile"
    with running(tmp_path, SSL_CERT_FILE=str(certificate)) as server:
        lines = server.stream("/api/create", model="mine", **{"from": name})
        assert [line["status"] for line in lines].index("success") == len(lines) - 1
        assert sorted(server.names()) == [name, "mine:latest"]
        assert server.generate("mine")["response"] == "Hello"
        modelfile.write_text(f"# Mine\nFROM {name}0")
        error = server.puna("create", "bad", "-f", modelfile).stderr
        assert "line 2" in error
        assert f"{name}0' not found here, and it could not be pulled" in error
