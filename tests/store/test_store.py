import errno
import json
import operator
import os
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from puna.errors import BadRequestError, NotFoundError, PunaError
from puna.messages.conversation import Message, ToolCall
from puna.store import blobs
from puna.store.manifests import WEIGHTS, Layer, Manifest, Recipe
from puna.store.names import ModelName
from puna.store.store import Store
from tests.support.fake_registry import digest_of

name = ModelName.parse


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path)


def weights(store, data=b"weights"):
    return Layer(WEIGHTS, store.blobs.add(data), len(data))


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("llama3", "llama3:latest"),
        ("library/llama3:8b", "llama3:8b"),
        ("registry.ollama.ai/me/x", "me/x:latest"),
        ("https://hf.co/Me/Repo-1.5B:Q4_K_M", "hf.co/Me/Repo-1.5B:Q4_K_M"),
        ("localhost:5000/me/x", "localhost:5000/me/x:latest"),
    ],
)
def test_a_name_is_shown_without_its_defaults(text, shown):
    assert str(name(text)) == shown


@given(st.text("a.:/-_\\ \n", max_size=12))
def test_any_text_is_refused_or_names_a_file_four_folders_into_the_store(text):
    try:
        parsed = name(text)
    except BadRequestError:
        return
    assert all(part[0] not in ".-" and not set(part) & set("/\\ \n") for part in parsed.parts)
    assert name(str(parsed)) == parsed


@pytest.mark.parametrize("template", ["{{ .Prompt }}", "{% for m in messages %}{% endfor %}"])
def test_a_recipe_comes_back_whole(store, template):
    files = [weights(store), Layer("application/x-unknown", store.blobs.add(b"?"), 1)]
    messages = [
        Message("user", "Hi", images=(b"\x89PNG",)),
        Message("assistant", "", "Hm", (ToolCall("look", {"at": [1]}, "call_1", 1),)),
        Message("tool", "A cat", tool_name="look", tool_call_id="call_1"),
    ]
    written = Recipe(files, {}, template, "Sé breve.\r\n", ["A", "B"], {"stop": ["x"]}, messages)
    store.write(name("m"), written)
    read = store.read(name("M:Latest"))
    read.recipe.config = {}
    assert read.recipe == written
    is_for_ollama = "vnd.ollama.image.template" in read.path.read_text()
    assert is_for_ollama == ("{%" not in template)


def test_a_blob_goes_with_the_last_model_that_uses_it(store):
    layer = weights(store)
    for model in ("a", "b"):
        store.write(name(model), Recipe([layer]))
    store.delete(name("a"))
    assert store.blobs.has(layer.digest)
    store.write(name("b"), Recipe([weights(store, b"other")]))
    assert not store.blobs.has(layer.digest)


def test_an_unreadable_manifest_hides_only_itself_and_protects_every_blob(store):
    layer = weights(store)
    for model in ("good", "bad"):
        store.write(name(model), Recipe([layer]))
    store.read(name("bad")).path.write_text("{")
    assert [str(model.name) for model in store.list()] == ["good:latest"]
    store.delete(name("good"))
    assert store.blobs.has(layer.digest)


def test_a_list_reads_only_what_has_changed_and_sees_it_at_once(store, monkeypatch):
    def systems():
        return sorted(model.recipe.system for model in store.list())

    for model in "abcd":
        store.write(name(model), Recipe([weights(store)], system=model))
    a, b, c, _ = (store.read(name(model)).path for model in "abcd")
    assert systems() == ["a", "b", "c", "d"]
    written = a.stat()
    a.write_bytes(b.read_bytes())  # in place, as Ollama writes, and within the clock's tick
    os.utime(a, ns=(written.st_atime_ns, written.st_mtime_ns))
    later = time.time() + 10
    monkeypatch.setattr(time, "time", lambda: later)
    assert systems() == ["b", "b", "c", "d"]
    assert all(map(operator.is_, store.list(), store.list()))
    b.write_bytes(c.read_bytes())
    os.utime(b, (1, 1))
    c.unlink()
    store.blobs.path(digest_of(b"d")).unlink()
    assert systems() == ["b", "c"]


def test_a_model_is_never_written_without_its_weights(store):
    with pytest.raises(NotFoundError, match="upload it again"):
        store.write(name("m"), Recipe([Layer(WEIGHTS, f"sha256:{'0' * 64}", 1)]))
    assert store.list() == []


def test_a_manifest_is_installed_byte_for_byte_and_only_with_its_blobs(store):
    layer = weights(store)
    store.write(name("a"), Recipe([layer]))
    spaced = store.read_manifest(name("a")) + b"\n "
    store.write_manifest(name("b"), spaced)
    assert store.read_manifest(name("B")) == spaced
    store.blobs.path(layer.digest).unlink()
    with pytest.raises(NotFoundError, match=layer.digest):
        store.write_manifest(name("c"), spaced)
    with pytest.raises(BadRequestError, match="manifest of 'c:latest' is invalid"):
        store.write_manifest(name("c"), b"[]")


def upload(store, data):
    with store.blobs.atomic_file() as atomic_file:
        atomic_file.write(data)
        if not store.claim(atomic_file.digest):
            store.publish(atomic_file)
        return Layer(WEIGHTS, atomic_file.digest, len(data))


def test_a_delete_between_an_upload_and_its_create_leaves_the_blob(store):
    first, second = upload(store, b"shared"), upload(store, b"shared")
    store.write(name("a"), Recipe([first]))
    store.delete(name("a"))
    store.write(name("b"), Recipe([second]))
    store.delete(name("b"))
    assert not store.blobs.has(first.digest)


def test_a_blob_that_was_left_for_a_create_that_never_came_goes_later(store, monkeypatch):
    store.write(name("a"), Recipe([upload(store, b"shared")]))
    monkeypatch.setattr(blobs, "_CLAIM_SECONDS", 0.5)
    layer = upload(store, b"shared")
    store.delete(name("a"))
    time.sleep(0.5)
    store.tidy()
    assert not store.blobs.has(layer.digest)


def test_only_punas_own_unused_blobs_go_and_only_after_their_day(store, tmp_path, monkeypatch):
    unused, used = upload(store, b"unused"), upload(store, b"used")
    store.write(name("m"), Recipe([used]))
    foreign = store.blobs.path(f"sha256:{'0' * 64}")
    foreign.touch()
    restarted, now = Store(tmp_path), time.time()
    for hours, is_kept in ((23, True), (25, False)):
        monkeypatch.setattr(time, "time", lambda hours=hours: now + hours * 3600)
        restarted.tidy()
        assert store.blobs.has(unused.digest) == is_kept
    assert (store.blobs.has(used.digest), foreign.exists()) == (True, True)
    assert list(tmp_path.glob(".puna-stray*")) == []


def test_creates_deletes_and_reads_at_once_see_only_whole_models(store):
    def churn(model):
        for turn in range(15):
            store.write(name(model), Recipe([upload(store, b"shared")], system=f"{model}{turn}"))
            assert store.blobs.has(store.read(name(model)).recipe.files[0].digest)
            if turn % 2 == 0:
                store.delete(name(model))

    with ThreadPoolExecutor() as threads:
        writers = [threads.submit(churn, model) for model in "abc"]
        while not all(writer.done() for writer in writers):
            with suppress(NotFoundError):
                assert store.read(name("a")).recipe.system.startswith("a")
        for writer in writers:
            writer.result()
    assert list(store.blobs.path(f"sha256:{'0' * 64}").parent.iterdir()) == []


KILLED_WRITER = """
import os, sys
from pathlib import Path
from puna.store.manifests import WEIGHTS, Layer, Recipe
from puna.store.store import Store
from puna.store.names import ModelName

os.fsync = lambda _: None  # a kill, unlike a power cut, loses nothing that was written

def work(store):
    for text in ("old", "new"):
        layer = Layer(WEIGHTS, store.blobs.add(text.encode()), 3)
        store.write(ModelName.parse("m"), Recipe([layer], system=text))
    store.copy(ModelName.parse("m"), ModelName.parse("other/m"))
    store.delete(ModelName.parse("m"))

def die_at(step):
    changes = iter(range(step))
    def hook(event, _):
        if event in ("os.rename", "os.remove", "os.rmdir") and next(changes, None) is None:
            os._exit(1)
    sys.addaudithook(hook)

for step in range(100):
    if not os.fork():
        die_at(step)
        work(Store(Path(sys.argv[1], str(step))))
        os._exit(0)
    if os.wait()[1] == 0:
        break
"""


def test_a_kill_before_any_change_on_disk_leaves_whole_models_and_no_lock(tmp_path, monkeypatch):
    subprocess.run([sys.executable, "-c", KILLED_WRITER, tmp_path], check=True)
    assert 20 < len(list(tmp_path.iterdir())) < 100
    tomorrow = time.time() + 25 * 3600
    monkeypatch.setattr(time, "time", lambda: tomorrow)
    for root in tmp_path.iterdir():
        store = Store(root)
        assert len(store.list()) == len(list(root.glob("manifests/*/*/*/*")))
        for recipe in (model.recipe for model in store.list()):
            assert store.blobs.path(recipe.files[0].digest).read_text() == recipe.system
        store.tidy()
        assert list(root.rglob("*partial")) == []
        manifests = [Manifest.parse(model.path.read_bytes()) for model in store.list()]
        needed = {store.blobs.path(digest) for each in manifests for digest in each.digests}
        assert set(root.glob("blobs/*")) == needed
        store.write(name("next"), Recipe([weights(store)]))


def test_tidying_leaves_an_upload_that_is_under_way(store):
    with store.blobs.atomic_file() as atomic_file:
        atomic_file.write(b"slow")
        store.tidy()
        store.publish(atomic_file)
    assert store.blobs.path(atomic_file.digest).read_bytes() == b"slow"


def test_a_file_for_another_disk_also_appears_by_a_rename_there(store, tmp_path, monkeypatch):
    rename, renamed = Path.replace, []

    def within_a_folder(source, destination):
        if source.parent != destination.parent:
            raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))
        renamed.append(rename(source, destination))

    monkeypatch.setattr(Path, "replace", within_a_folder)
    store.write(name("m"), Recipe([weights(store)], system="Hi"))
    model = store.read(name("m"))
    assert (model.recipe.system, renamed[-1]) == ("Hi", model.path)
    assert list(tmp_path.rglob("*partial")) == []


def test_each_part_of_a_new_name_is_spelt_as_the_store_already_spells_it(store):
    for model in ("Team/Tiny:Q4", "team/tiny:v2", "TEAM/other:q4"):
        store.write(name(model), Recipe([weights(store)]))
    names = {str(model.name) for model in store.list()}
    assert names == {"Team/Tiny:Q4", "Team/Tiny:v2", "Team/other:Q4"}


def test_a_stray_file_among_the_manifests_is_not_listed_but_keeps_its_blobs(store):
    layer = weights(store)
    store.write(name("m"), Recipe([layer]))
    path = store.read(name("m")).path
    path.with_name("latest (copy)").write_bytes(path.read_bytes())
    path.with_name("circle").symlink_to("circle")
    path.with_name(".DS_Store").write_bytes(b"\0")
    assert len(store.list()) == 1
    store.delete(name("m"))
    assert (store.list(), store.blobs.has(layer.digest)) == ([], True)


def test_no_damage_to_a_manifest_hides_another_model_or_stops_its_own_delete(store):
    for model in ("good", "bad"):
        store.write(name(model), Recipe([weights(store)], system="Hi"))
    path, dice = store.read(name("bad")).path, random.Random(0)
    whole = path.read_text()
    junk = [None, 1, -1, float("inf"), "", "../x", [], [[]], {}, {"digest": 1}]
    for _ in range(100):
        manifest = json.loads(whole)
        entry = dice.choice([manifest, manifest["config"], *manifest["layers"]])
        entry[dice.choice(list(entry))] = dice.choice(junk)
        path.write_text(json.dumps(manifest))
        assert "good:latest" in [str(model.name) for model in store.list()]
    path.write_text("[" * 100_000)
    with pytest.raises(PunaError, match="'bad:latest' cannot be read"):
        store.read(name("bad"))
    store.delete(name("bad"))
    assert not path.exists()
