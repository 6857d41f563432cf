from concurrent.futures import ThreadPoolExecutor

import pytest

from puna.errors import BadRequestError, NotFoundError, PunaError, UpstreamError
from puna.store.manifests import WEIGHTS, Layer, Recipe
from puna.store.names import ModelName
from tests.support.fake_registry import Cut, Reply, digest_of
from tests.support.harness import eventually


@pytest.fixture
def store_as(puna, weights):
    def store_as(name, parent=""):
        layer = Layer(WEIGHTS, puna.store.blobs.add(weights), len(weights), parent)
        puna.store.write(ModelName.parse(name), Recipe([layer], system="Mine."))
        return name

    return store_as


@pytest.fixture
def mine(registry, store_as):
    return store_as(f"{registry.host}/me/Mine:v1")


@pytest.mark.parametrize("redirects", [False, True])
def test_a_push_sends_each_blob_in_parts_and_then_the_very_manifest(
    puna, registry, mine, weights, redirects
):
    registry.tokens, registry.redirects_uploads = set(), redirects
    lines = puna.push(mine.lower())
    statuses = [line.status for line in lines if not line.digest]
    assert statuses == ["retrieving manifest", "pushing manifest", "success"]
    assert registry.manifests["me/Mine", "v1"] == puna.store.read_manifest(ModelName.parse(mine))
    assert registry.blobs[digest_of(weights)] == weights
    assert [len(parts) for parts in registry.uploads.values()] == [6, 1, 1]
    assert {each.headers["Authorization"] for each in registry.requests("part")} <= {None}
    registry.seen.clear()
    puna.push(mine)
    assert registry.requests("start") == []


@pytest.mark.parametrize("has_own_realm", [False, True])
def test_the_host_of_an_upload_gets_a_token_of_its_own(puna, registry, mine, has_own_realm):
    registry.tokens, registry.upload_url = set(), registry.storage_url
    realm = f"{registry.upload_url}/token" if has_own_realm else registry.realm
    registry.faults["upload"] = [Reply(401, {"WWW-Authenticate": f'Bearer realm="{realm}"'})]
    assert puna.push(mine)[-1].status == "success"
    first, *later = (each.headers["Authorization"] for each in registry.requests("upload"))
    assert first is None
    assert len(set(later) - {registry.requests("start")[0].headers["Authorization"]}) == 1


@pytest.mark.parametrize(("setting", "at_once"), [("", 6), ("2", 2)])
def test_parts_go_to_the_storage_host_in_parallel(
    puna, registry, mine, weights, monkeypatch, setting, at_once
):
    monkeypatch.setenv("OLLAMA_MAX_TRANSFER_STREAMS", setting)
    registry.redirects_uploads = True
    registry.faults["part"] = [registry.stall(500) for _ in range(at_once)]
    with ThreadPoolExecutor() as threads:
        pushed = threads.submit(puna.push, mine)
        eventually(lambda: not registry.faults["part"])
        stalled = len(registry.requests("upload")), len(registry.requests("part"))
        registry.release()
        lines = pushed.result()
    assert stalled == (at_once, at_once)
    assert registry.blobs[digest_of(weights)] == weights
    assert all(line.completed <= line.total for line in lines if line.digest)


def test_an_inherited_layer_is_mounted_and_not_sent(puna, registry, name, store_as, weights):
    puna.push(store_as(f"{registry.host}/me/child:v1", parent=name))
    assert ("me/child", digest_of(weights)) in registry.owned
    assert [len(parts) for parts in registry.uploads.values()] == [1, 1]


@pytest.mark.parametrize("route", ["blob", "start", "upload", "part", "manifest"])
def test_a_busy_registry_is_tried_again_at_every_step(puna, registry, mine, route):
    registry.redirects_uploads, registry.faults[route] = True, [503, 429]
    assert puna.push(mine)[-1].status == "success"
    assert registry.faults[route] == []


@pytest.mark.parametrize("stalls", [False, True])
def test_an_upload_that_breaks_off_in_a_part_is_mended(
    puna, registry, mine, weights, monkeypatch, stalls
):
    monkeypatch.setenv("PUNA_STALL_TIMEOUT", "1")
    monkeypatch.setattr("puna.registry.upload._TIMEOUT_FACTOR", 0.3)
    registry.faults["upload"] = [None, registry.stall(500) if stalls else Cut(500)]
    assert any("afresh" in line.status for line in puna.push(mine))
    assert registry.blobs[digest_of(weights)] == weights


@pytest.mark.parametrize(
    ("fault", "complaint"), [(403, "unauthorized"), (400, "cannot send"), (500, "gave up")]
)
def test_a_refused_push_leaves_no_manifest(puna, registry, mine, fault, complaint):
    registry.faults["upload"] = [fault] * 3
    with pytest.raises(UpstreamError, match=complaint):
        puna.push(mine)
    assert registry.manifests == {}


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda path: path.write_bytes(b"x" * 550_000), "does not match its digest"),
        (lambda path: path.write_bytes(b"x"), "cut short"),
        (lambda path: path.unlink(), "No such file"),
    ],
)
def test_a_damaged_blob_is_blamed_on_the_store(puna, registry, mine, weights, damage, complaint):
    damage(puna.store.blobs.path(digest_of(weights)))
    with pytest.raises(PunaError, match=f"{complaint}.*pull or create the model again"):
        puna.push(mine)
    assert registry.manifests == {}


def test_a_push_with_nothing_to_send_or_nowhere_to_go_says_so(puna, registry, store_as):
    with pytest.raises(NotFoundError):
        puna.push(f"{registry.host}/me/absent")
    with pytest.raises(BadRequestError, match="takes no pushes"):
        puna.push(store_as("hf.co/me/mine"))
