"""A store that Ollama 0.40 has written, and that Ollama 0.24 may still read."""

import random
import threading
import time
from pathlib import Path

import pytest

from puna.errors import NotFoundError, PunaError
from puna.store.manifests import WEIGHTS, Layer, Recipe
from puna.store.names import ModelName
from puna.store.store import Store
from tests.store.new_ollama import LIST, NewOllama, encoded
from tests.support.fake_registry import digest_of

name = ModelName.parse


@pytest.fixture(autouse=True)
def _no_syncs(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path)


@pytest.fixture
def ollama(tmp_path):
    return NewOllama(tmp_path)


def create(store, text, data):
    store.write(name(text), Recipe([Layer(WEIGHTS, store.blobs.add(data), len(data))]))


def runs(store, text):
    (layer,) = store.read(name(text)).recipe.files
    return store.blobs.path(layer.digest).read_bytes()


def names(store):
    return sorted(str(model.name) for model in store.list())


def test_each_name_of_either_tree_is_listed_once_and_the_new_tree_wins(store, ollama):
    ollama.create("made/latest", ollama.manifest(b"made"))
    ollama.put_old("Made/latest", ollama.manifest(b"stale"))
    ollama.pull("pulled/8b", pulled := ollama.manifest(b"pulled"))
    ollama.pull("lan:5000/team/m/v1", ollama.manifest(b"lan"))
    ollama.convert("converted/latest", b"ggml", b"llamacpp")
    ollama.create("cloud/latest", ollama.manifest())
    ollama.new_path("cloud/copied").write_bytes(encoded(ollama.manifest(b"on Windows")))
    assert names(store) == [
        "cloud:copied", "cloud:latest", "converted:latest", "lan:5000/team/m:v1", "made:latest",
        "pulled:8b",
    ]  # fmt: skip
    asked = ["MADE", "ollama.com/library/made", "lan:5000/team/m:v1", "converted", "cloud:copied"]
    expected = [b"made", b"made", b"lan", b"llamacpp", b"on Windows"]
    assert [runs(store, text) for text in asked] == expected
    assert store.read(name("pulled:8b")).digest == digest_of(encoded(pulled))[7:]


@pytest.mark.parametrize("inline", [False, True])
def test_a_list_runs_its_best_variant_that_is_in_the_store(store, ollama, inline):
    old, new = ollama.manifest(b"ggml", runner="ggml"), ollama.manifest(b"llamacpp")
    ollama.create("m/latest", ollama.listing(old, new, inline=inline))
    assert runs(store, "m") == b"llamacpp"
    ollama.blob(digest_of(b"llamacpp")).unlink()
    assert runs(store, "m") == b"ggml"


def test_what_ollama_writes_in_the_new_tree_shows_at_once(store, ollama):
    create(store, "m", b"first")
    for data in (b"second", b"third"):
        known = store.read(name("m"))
        assert known.is_current()
        assert len(known.stamps) <= 2
        ollama.create("m/latest", ollama.manifest(data))
        assert (known.is_current(), runs(store, "m")) == (False, data)


@pytest.mark.parametrize("form", ["plain", "list", "inline"])
def test_a_delete_leaves_the_weights_of_a_name_in_the_new_tree(store, ollama, form):
    create(store, "mine", b"shared")
    manifest = ollama.manifest(b"shared")
    listing = ollama.listing(manifest, inline=form == "inline")
    ollama.create("theirs/latest", manifest if form == "plain" else listing)
    store.delete(name("mine"))
    assert ollama.runs("theirs/latest") == b"shared"


def test_an_upload_that_ollama_has_since_used_outlasts_its_day(store, ollama, monkeypatch):
    store.blobs.add(b"uploaded")
    ollama.create("m/latest", ollama.manifest(b"uploaded"))
    tomorrow = time.time() + 25 * 3600
    monkeypatch.setattr(time, "time", lambda: tomorrow)
    store.tidy()
    assert ollama.runs("m/latest") == b"uploaded"


def test_a_converted_model_goes_whole_with_its_last_name(store, ollama, tmp_path):
    ollama.convert("m/latest", b"ggml", b"llamacpp")
    store.copy(name("m"), name("lan:5000/me/copy"))
    store.delete(name("m"))
    ollama.start_old_version()
    copy = "lan:5000/me/copy/latest"
    assert (ollama.runs(copy), ollama.old_version_runs(copy)) == (b"llamacpp", b"ggml")
    assert ollama.new_path(copy).readlink().parent == Path("../../../../blobs")
    store.delete(name("lan:5000/me/copy"))
    assert [*tmp_path.glob("blobs/*"), *tmp_path.glob("manifests*/*")] == []


def test_a_stand_in_whose_link_was_broken_still_runs_without_its_extra_layers(store, ollama):
    ollama.pull("m/latest", manifest := ollama.manifest(b"weights"))
    ollama.blob(digest_of(encoded(manifest))).unlink()
    assert (names(store), runs(store, "m")) == (["m:latest"], b"weights")


@pytest.mark.parametrize("seed", range(8))
def test_both_ollamas_see_whatever_puna_did(store, ollama, tmp_path, seed):
    dice, expected = random.Random(seed), {}
    for model in "abc":
        new, old = model.encode(), dice.choice([b"ggml", model.encode()])
        expected[model] = (new, old)
        if old == new:
            ollama.pull(f"{model}/latest", ollama.manifest(new))
        else:
            ollama.convert(f"{model}/latest", old, new)
    for _ in range(10):
        source, target = dice.choice(sorted(expected)), dice.choice("abcd")
        if (roll := dice.random()) < 0.25:
            expected[target] = (dice.choice([b"a", b"x"]),) * 2
            create(store, target, expected[target][0])
        elif roll < 0.7 or len(expected) == 1:
            store.copy(name(source), name(target))
            expected[target] = expected[source]
        else:
            store.delete(name(source))
            del expected[source]
        for model in "abcd":
            seen = ollama.runs(f"{model}/latest"), ollama.old_version_runs(f"{model}/latest")
            assert seen == expected.get(model, (None, None))
        assert {each: runs(store, each) for each in expected} == {
            each: new for each, (new, _) in expected.items()
        }
    for model in expected:
        store.delete(name(model))
    assert [*tmp_path.glob("blobs/*"), *tmp_path.glob("manifests*/*")] == []


def test_a_store_without_the_new_tree_is_not_given_one(store, tmp_path):
    create(store, "a", b"weights")
    store.copy(name("a"), name("b"))
    assert sorted(path.name for path in tmp_path.glob("[!.]*")) == ["blobs", "manifests"]


UNKNOWN = {
    "manifests-v3/index": b"anything",
    "tags/host/team/model/latest": encoded({"parts": [{"digest": digest_of(b"weights")}]}),
    "manifests-v2/host/team/model/tag/deeper": b"{}",
    "manifests-v2/host/team/model/index": encoded({"mediaType": "x", "manifests": []}),
    "manifests-v2/host/team/model/v3": encoded({"mediaType": LIST, "schemaVersion": 3}),
    "manifests/host/team/model/kind": encoded({
        "mediaType": "application/vnd.ollama.manifest.v3+json",
        "config": {"mediaType": "c", "digest": digest_of(b""), "size": 0},
        "layers": [],
    }),
}  # fmt: skip


@pytest.mark.parametrize("path", UNKNOWN)
def test_no_blob_goes_while_the_store_has_what_puna_does_not_know(store, tmp_path, caplog, path):
    create(store, "m", b"weights")
    (tmp_path / path).parent.mkdir(parents=True)
    (tmp_path / path).write_bytes(UNKNOWN[path])
    blobs = set(tmp_path.glob("blobs/*"))
    store.delete(name("m"))
    store.tidy()
    assert (set(tmp_path.glob("blobs/*")), store.is_whole()) == (blobs, False)
    assert f"no blob was removed, as {tmp_path / Path(path).parts[0]}" in caplog.text


def test_cloud_entries_and_other_folders_keep_no_weights(store, ollama, tmp_path):
    ollama.create("cloud/latest", ollama.manifest())
    (tmp_path / "notes/a/b/c").mkdir(parents=True)
    (tmp_path / "notes/a/b/c/config.json").write_text("{}")
    create(store, "m", b"weights")
    store.delete(name("m"))
    assert (ollama.has(b"weights"), store.is_whole()) == (False, True)


def test_a_link_whose_manifest_is_gone_is_unreadable_and_can_be_deleted(store, ollama):
    ollama.create("m/latest", ollama.manifest(b"weights"))
    ollama.start_old_version()
    with pytest.raises(PunaError, match="'m:latest' cannot be read"):
        store.read(name("m"))
    store.delete(name("m"))
    assert ollama.runs("m/latest") is None


@pytest.mark.parametrize("delay", [0, 0.02])
@pytest.mark.parametrize("existed", [False, True])
def test_a_create_whose_weights_another_program_deletes_fails_and_changes_nothing(
    store, ollama, monkeypatch, existed, delay
):
    if existed:
        create(store, "m", b"before")
    ollama.layer(WEIGHTS, b"base")  # its manifest is gone, and the blob was found to be unused
    rename, delete = Path.replace, threading.Timer(delay, ollama.blob(digest_of(b"base")).unlink)

    def racing(source, destination):
        if destination.name == "latest" and not delete.ident:
            delete.start()
            delete.join(None if delay == 0 else 0)
        return rename(source, destination)

    monkeypatch.setattr(Path, "replace", racing)
    with pytest.raises(NotFoundError, match="another program has just deleted it"):
        store.write(name("m"), Recipe([Layer(WEIGHTS, digest_of(b"base"), 4)]))
    assert ollama.runs("m/latest") == (b"before" if existed else None)


def test_a_create_fails_if_its_base_is_deleted_just_as_it_is_written(store, ollama, monkeypatch):
    ollama.create("base/latest", ollama.manifest(b"base"))
    rename, delete = Path.replace, threading.Timer(0.05, ollama.blob(digest_of(b"base")).unlink)

    def racing(source, destination):
        if destination.name == "latest" and not delete.ident:
            ollama.new_path("base/latest").unlink()
            delete.start()
        return rename(source, destination)

    monkeypatch.setattr(Path, "replace", racing)
    with pytest.raises(NotFoundError, match="another program has just deleted it"):
        store.write(name("m"), Recipe([Layer(WEIGHTS, digest_of(b"base"), 4)]))
    assert names(store) == []


def test_a_create_outlasts_a_delete_that_removes_its_empty_folder(store, monkeypatch):
    rename, removed = Path.replace, []

    def racing(source, destination):
        if destination.name == "latest" and not removed:
            removed.append(destination.parent.rmdir())
        return rename(source, destination)

    monkeypatch.setattr(Path, "replace", racing)
    create(store, "m", b"weights")
    assert runs(store, "m") == b"weights"
