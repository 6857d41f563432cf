import asyncio
import errno
import json
import os
import shutil
import time
from contextlib import aclosing
from types import SimpleNamespace

import pytest

from puna.errors import BadRequestError, ModelFileError, NotFoundError, PunaError, UpstreamError
from puna.store.names import ModelName
from tests.support.fake_registry import Cut, Reply, digest_of
from tests.support.scripted_gguf import finish_gguf, start_gguf, vocabulary


def sent(registry):
    return sum(request.sent for request in registry.requests("storage"))


def warnings(lines):
    return " ".join(line.status for line in lines if line.status.startswith("warning"))


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.005)


async def drain(lines):
    return [line async for line in lines]


def interrupt(puna, registry, name):
    """Leaves the first 50,000 bytes of the weights."""
    registry.faults["storage"] = [None, Cut(30_000), 404]
    with pytest.raises(UpstreamError, match="status 404"):
        puna.pull(name)
    registry.seen.clear()


def test_a_pull_has_ollamas_statuses_and_the_registrys_very_manifest(puna, registry, name, weights):
    lines = puna.pull(name)
    assert [line.status for line in lines if not line.digest] == [
        "pulling manifest",
        "verifying sha256 digest",
        "writing manifest",
        "success",
    ]
    last = {line.digest: (line.completed, line.total) for line in lines if line.digest}
    assert last == {digest: (len(data), len(data)) for digest, data in registry.blobs.items()}
    assert puna.store.read_manifest(ModelName.parse(name)) == registry.manifests["team/tiny", "v1"]
    assert puna.weights(name) == weights
    assert sent(registry) == sum(map(len, registry.blobs.values()))
    assert puna.unfinished() == []


def test_a_second_pull_in_any_case_fetches_only_a_blob_that_was_cut_short(puna, registry, name):
    puna.pull(name)
    puna.store.blobs.path(digest_of(b"Be brief.")).write_bytes(b"Be")
    registry.seen.clear()
    puna.pull(name.upper())
    assert sent(registry) == len(b"Be brief.")
    assert puna.store.read(ModelName.parse(name)).recipe.system == "Be brief."


@pytest.mark.parametrize("redirects", [True, False])
def test_a_server_without_ranges_is_read_once(puna, registry, name, weights, redirects):
    registry.redirects, registry.honours_ranges = redirects, False
    puna.pull(name)
    assert puna.weights(name) == weights
    assert len(registry.requests("blob")) == len(registry.blobs)


def test_an_empty_and_a_repeated_layer_are_pulled(puna, registry, weights):
    name = registry.publish("a/b:c", model=weights, template=b"", system=b"x", license=b"x")
    puna.pull(name)
    assert puna.store.read(ModelName.parse(name)).recipe.licenses == ["x"]


@pytest.mark.parametrize(("setting", "streams"), [("", 4), ("2", 2), ("0", 1)])
def test_ranges_run_side_by_side_up_to_the_limit(
    puna, registry, name, weights, monkeypatch, setting, streams
):
    monkeypatch.setenv("OLLAMA_MAX_TRANSFER_STREAMS", setting)
    registry.faults["storage"] = [None, *(registry.stall(10) for _ in range(6))]

    async def scenario():
        pull = asyncio.create_task(drain(puna.pulling(name)))
        await until(lambda: len(registry.ranges(weights)) > streams)
        await asyncio.sleep(0.1)
        assert len(registry.ranges(weights)) == 1 + streams
        registry.release()
        await pull

    asyncio.run(scenario())
    assert puna.weights(name) == weights


def test_dropped_connections_cost_no_byte_however_many_they_are(puna, registry, name, weights):
    registry.faults["storage"] = [Cut(1000)] * 12
    assert "broke off; trying again" in warnings(puna.pull(name))
    assert registry.ranges(weights)[:13] == list(range(0, 13_000, 1000))
    assert sent(registry) == sum(map(len, registry.blobs.values()))


def test_a_stalled_connection_is_replaced(puna, registry, name, weights, monkeypatch):
    monkeypatch.setenv("PUNA_STALL_TIMEOUT", "300ms")
    registry.faults = {"manifest": [registry.stall(5)], "storage": [registry.stall(5000)]}
    assert "stalled" in warnings(puna.pull(name))
    assert registry.ranges(weights)[:2] == [0, 5000]


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_the_next_pull_carries_on_from_a_failed_one(puna, registry, name, weights, honours_ranges):
    registry.faults["storage"] = [Cut(7000), 404]
    with pytest.raises(UpstreamError, match="cannot get the blob"):
        puna.pull(name)
    assert puna.names() == []
    registry.seen.clear()
    registry.honours_ranges = honours_ranges
    puna.pull(name)
    assert registry.ranges(weights)[0] == 7000
    assert (puna.weights(name), puna.unfinished()) == (weights, [])


def leave_as_ollama_does(puna, weights, content, *records):
    path = puna.store.blobs.path(digest_of(weights))
    path.parent.mkdir(parents=True)
    path.with_name(f"{path.name}-partial").write_bytes(content.ljust(len(weights), b"\0"))
    for number, record in enumerate(records):
        path.with_name(f"{path.name}-partial-{number}").write_text(record)


def record(completed, size=550_000):
    return json.dumps({"N": 0, "Offset": 0, "Size": size, "Completed": completed})


def test_a_download_that_ollama_began_is_finished(puna, registry, name, weights):
    leave_as_ollama_does(puna, weights, weights[:300_000], record(300_000))
    puna.pull(name)
    assert (registry.ranges(weights), puna.weights(name)) == ([300_000], weights)


@pytest.mark.parametrize("text", ["", "[]", record(-1), record(10, 20), record(550_000)])
def test_a_damaged_unfinished_download_is_begun_afresh(puna, name, weights, text):
    leave_as_ollama_does(puna, weights, b"lost in a power cut", text)
    puna.pull(name)
    assert (puna.weights(name), puna.unfinished()) == (weights, [])


@pytest.mark.parametrize("route", ["manifest", "token", "blob", "storage"])
def test_a_busy_server_is_tried_again_but_not_for_ever(puna, registry, name, route):
    registry.tokens = set()
    registry.faults[route] = [503] * 3
    with pytest.raises(UpstreamError, match="status 503; gave up after 3 tries"):
        puna.pull(name)
    assert puna.unfinished() == []
    registry.faults[route] = [429, 500]
    assert puna.pull(name)[-1].status == "success"


def test_retry_after_is_obeyed_unless_it_is_very_long(puna, registry, name):
    registry.faults["manifest"] = [Reply(429, {"Retry-After": wait}) for wait in ("1", "3600")]
    start = time.monotonic()
    with pytest.raises(UpstreamError, match="again in 3600 s"):
        puna.pull(name)
    assert time.monotonic() - start >= 1


def test_an_expired_link_is_asked_for_again(puna, registry, name, weights):
    registry.faults["storage"] = [403]
    puna.pull(name)
    assert puna.weights(name) == weights


@pytest.mark.parametrize("ending", [b"!", b"", b"longer"])
def test_a_blob_that_is_not_its_digest_is_not_kept(puna, registry, name, weights, ending):
    registry.blobs[digest_of(weights)] = weights[:-1] + ending
    with pytest.raises(UpstreamError, match="digest"):
        puna.pull(name)
    assert list(puna.folder.glob("models/blobs/*")) == []


def test_a_server_that_sends_the_wrong_range_is_given_up_on(puna, registry, name):
    wrong = Reply(206, {"Content-Range": "bytes 5-9/550000"}, b"wrong")
    registry.faults["storage"] = [wrong] * 3
    with pytest.raises(UpstreamError, match="none of the range"):
        puna.pull(name)


def test_a_pull_needs_room_for_what_is_missing_and_no_more(puna, registry, name, monkeypatch):
    monkeypatch.setenv("OLLAMA_MAX_TRANSFER_STREAMS", "1")
    interrupt(puna, registry, name)
    missing = sum(map(len, registry.blobs.values())) - 50_000
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=missing - 1))
    with pytest.raises(PunaError, match="not enough disk space"):
        puna.pull(name)
    assert registry.requests("blob") == []
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=missing))
    assert puna.pull(name)[-1].status == "success"


def test_a_disk_that_fills_meanwhile_is_named(puna, name, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "pwrite", full)
    with pytest.raises(PunaError, match=r"cannot download into .*blobs: No space left"):
        puna.pull(name)


@pytest.mark.parametrize("first_leaves", [False, True])
def test_two_pulls_share_a_download(puna, registry, name, weights, first_leaves):
    other = registry.publish("team/other:v1", model=weights, system=b"Be brief.")
    registry.faults["storage"] = [registry.stall(5000)]

    async def reach_the_stall(lines):
        while (await anext(lines)).completed != 5000:
            pass

    async def scenario():
        async with aclosing(puna.pulling(name)) as first, aclosing(puna.pulling(other)) as second:
            await reach_the_stall(first)
            await reach_the_stall(second)
            await first.aclose() if first_leaves else registry.release()
            await asyncio.gather(drain(first), drain(second))

    asyncio.run(scenario())
    assert set(puna.names()) == ({other} if first_leaves else {name, other})
    assert sent(registry) == sum(map(len, registry.blobs.values()))
    assert (puna.weights(other), puna.unfinished()) == (weights, [])


@pytest.mark.parametrize("by_another_program", [False, True])
def test_a_delete_during_a_pull_loses_no_blob(puna, registry, name, weights, by_another_program):
    puna.pull(name)
    other = registry.publish("team/other:v1", model=weights, system=b"Another.")
    registry.seen.clear()
    registry.faults["storage"] = [registry.stall(2)]
    store = type(puna.store)(puna.folder / "models") if by_another_program else puna.store

    async def scenario():
        pull = asyncio.create_task(drain(puna.pulling(other)))
        await until(lambda: registry.requests("storage"))
        store.delete(ModelName.parse(name))
        registry.release()
        await pull

    asyncio.run(scenario())
    assert puna.weights(other) == weights
    assert bool(registry.ranges(weights)) == by_another_program
    puna.store.delete(ModelName.parse(other))
    assert list(puna.folder.glob("models/blobs/*")) == []


def test_a_layout_that_cannot_run_is_refused_from_its_first_bytes(puna, registry, tmp_path):
    start = finish_gguf(start_gguf(tmp_path / "m.gguf", "mllama", vocabulary())).read_bytes()
    name = registry.publish("team/vision:v1", license=b"Long.", model=start.ljust(550_000, b"\0"))
    with pytest.raises(ModelFileError, match=r"cannot pull .*vision:v1: Ollama publishes.*instead"):
        puna.pull(name)
    assert sent(registry) == 20_000
    assert list(puna.folder.glob("models/blobs/*")) == []


def test_a_model_without_gguf_weights_is_refused_before_any_download(puna, registry):
    with pytest.raises(ModelFileError, match="no GGUF weights"):
        puna.pull(registry.publish("team/mlx:v1", tensor=b"..."))
    assert registry.requests("blob") == []


def test_a_missing_model_is_named_in_ollamas_words(puna, registry):
    with pytest.raises(NotFoundError, match=r"file does not exist: model '.*a/b:latest' not found"):
        puna.pull(f"{registry.host}/a/b")


def test_a_registrys_own_reason_is_shown_as_one_plain_line(puna, registry, name):
    reason = json.dumps({"errors": [{"message": "needs a\nnewer \x1b version"}]}).encode()
    registry.faults["manifest"] = [Reply(412, body=reason)]
    with pytest.raises(UpstreamError, match=r"status 412 \(needs a newer version\)"):
        puna.pull(name)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda _: b"<html>Sign in</html>",
        lambda _: b"[" * 100_000,
        lambda _: b" " * 5 * 2**20,
        lambda data: data.replace(b"sha256:", b"../../"),
        lambda data: data.replace(b"550000", b"-1"),
    ],
)
def test_a_bad_manifest_leaves_the_stored_model(puna, registry, name, weights, spoil):
    puna.pull(name)
    registry.manifests["team/tiny", "v1"] = spoil(registry.manifests["team/tiny", "v1"])
    with pytest.raises(UpstreamError, match=r"not send a model's manifest|over 4 MiB"):
        puna.pull(name)
    assert puna.weights(name) == weights


def test_unreadable_parameters_leave_the_stored_model(puna, registry, name, weights):
    puna.pull(name)
    registry.publish("team/tiny:v1", model=weights, params=b"{")
    with pytest.raises(ModelFileError, match="cannot be read"):
        puna.pull(name)
    assert puna.store.read(ModelName.parse(name)).recipe.system == "Be brief."


@pytest.mark.parametrize("host", ["127.0.0.1:99999", "127.0.0.1:port", "127.0.0.1:1:2"])
def test_a_host_that_is_no_address_is_a_bad_request(puna, host):
    with pytest.raises(BadRequestError, match="invalid model name"):
        puna.pull(f"{host}/a/b")
