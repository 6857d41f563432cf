import asyncio
import os
import shutil
from dataclasses import replace

import pytest

from puna.catalog.catalog import Catalog
from puna.config import Settings
from puna.errors import BadRequestError, ModelFileError, NotFoundError, PunaError
from puna.store.manifests import Recipe
from puna.store.model_dirs import ModelDirs
from puna.store.names import ModelName
from puna.store.store import Store
from puna.util.stamps import Stamp
from tests.support.ollama_ggufs import write_header
from tests.support.scripted_gguf import write_model
from tests.support.splitting import write_split

name = ModelName.parse


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("whole") / "m.gguf", ["Hi"])


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "ggufs").mkdir()
    return tmp_path / "ggufs"


@pytest.fixture
def store(tmp_path, folder):
    return Store(tmp_path / "store", ModelDirs([folder, tmp_path / "absent", folder]))


def names(store):
    return sorted(str(model.name) for model in store.list())


def test_every_gguf_gets_a_name_of_its_own_that_finds_it(store, folder, whole):
    files = ["A.Q4_0.gguf", "My Modèle (2).GGUF", "x/a.q4_0.gguf", "y/x/A.Q4_0.gguf", "模型.gguf"]
    for file in [*files, "._A.gguf", ".cache/b.gguf", "c.gguf.part"]:
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(whole, folder / file)
    (folder / "x/loop").symlink_to(folder)
    assert {"A.Q4_0:latest", "My-Modele-2:latest", "a.q4_0:x"} < set(names(store))
    found = [store.read(name(text.upper())).path for text in names(store)]
    assert sorted(found) == sorted(folder / file for file in files)


def test_a_file_that_is_no_model_hides_only_itself_and_says_why(store, folder, whole, caplog):
    shutil.copy(whole, folder / "good.gguf")
    (folder / "cut.gguf").write_bytes(whole.read_bytes()[:-9])
    (folder / "old.gguf").write_bytes(b"tjgg" * 9)
    (folder / "link.gguf").symlink_to(folder / "nowhere")
    os.mkfifo(folder / "pipe.gguf")
    write_header(folder / "mmproj.gguf", "clip", tensors=["v.x"])
    assert names(store) == names(store) == ["good:latest"]
    errors = {
        "cut": "is truncated",
        "old": "is in the old GGML format",
        "link": "is missing",
        "pipe": "is not a GGUF",
        "mmproj": "is a projector",
    }
    for stem, error in errors.items():
        assert caplog.text.count(f"{stem}.gguf {error}") == 1
        with pytest.raises(ModelFileError, match=f"{stem}.gguf {error}"):
            store.read(name(stem))
    assert caplog.text.count("absent cannot be read") == 1


def test_a_split_is_one_model_and_only_with_all_its_parts_in_order(store, folder, whole):
    parts = write_split(whole, folder / "big.gguf")
    (model,) = store.list()
    assert (str(model.name), model.size) == ("big:latest", sum(p.stat().st_size for p in parts))
    parts[2].replace(parts[1])
    with pytest.raises(ModelFileError, match=f"{parts[2].name} is missing"):
        store.read(name("big"))
    shutil.copy(parts[1], parts[2])
    with pytest.raises(ModelFileError, match=f"{parts[1].name} is not part 2 of 3"):
        store.read(name("big"))
    parts[0].rename(folder / "renamed.gguf")
    with pytest.raises(ModelFileError, match="has 3 part"):
        store.read(name("renamed"))
    assert names(store) == []


@pytest.mark.parametrize("model", ["big", "copy"])
def test_the_identity_of_weights_changes_with_any_part(store, folder, whole, tmp_path, model):
    parts = write_split(whole, folder / "big.gguf")
    store.copy(name("big"), name("copy"))
    catalog = Catalog(store, Settings(PUNA_HOME=tmp_path))

    def identity(text=model):
        return asyncio.run(catalog.get(text)).weights.identity

    seen = {identity("big"), identity("copy")}
    assert len(seen) == 1
    for part in parts:
        os.utime(part, ns=(0, part.stat().st_mtime_ns + 10**9))
        seen.add(identity())
    assert len(seen) == 1 + len(parts)


@pytest.mark.parametrize("has_change_times", [True, False])
def test_after_a_restart_other_weights_of_one_size_and_time_have_another_identity(
    folder, whole, tmp_path, monkeypatch, has_change_times
):
    if not has_change_times:
        stamp_of = Stamp.of
        monkeypatch.setattr(Stamp, "of", lambda path: replace(stamp_of(path), changed_ns=0))

    def identity():
        catalog = Catalog(Store(tmp_path / "s", ModelDirs([folder])), Settings(PUNA_HOME=tmp_path))
        return asyncio.run(catalog.get("m")).weights.identity

    def install(data):
        (folder / "temporary").write_bytes(data)
        os.utime(folder / "temporary", (1000, 1000))
        (folder / "temporary").replace(folder / "m.gguf")

    install(whole.read_bytes())
    before = identity()
    assert identity() == before
    install(whole.read_bytes()[:-1] + b"\x7f")
    assert identity() != before


def test_a_burst_of_requests_shares_one_reading_of_a_model(store, folder, whole, tmp_path):
    shutil.copy(whole, folder / "m.gguf")
    catalog = Catalog(store, Settings(PUNA_HOME=tmp_path))

    async def burst():
        return await asyncio.gather(*(catalog.describe("m") for _ in range(20)))

    assert len(set(map(id, asyncio.run(burst())))) == 1


def test_a_stored_model_takes_the_name_of_a_file_until_it_is_deleted(store, folder, whole):
    path = shutil.copy(whole, folder / "m.gguf")
    before = store.read(name("m"))
    store.write(name("M"), Recipe(system="Hi", in_place=path))
    assert (names(store), before.is_current()) == (["M:latest"], False)
    store.delete(name("m"))
    with pytest.raises(BadRequestError, match="remove the file yourself"):
        store.delete(name("m"))
    assert (names(store), path.read_bytes()) == (["m:latest"], whole.read_bytes())


def test_a_manifest_cannot_lead_to_a_file_outside_the_folders(store, folder, whole):
    for path in (whole, folder / os.path.relpath(whole, folder)):
        store.write(name("m"), Recipe(in_place=path))
        with pytest.raises(PunaError, match="outside PUNA_MODEL_DIRS"):
            store.read(name("m"))


def test_weights_in_place_have_no_manifest_to_push(store, folder, whole):
    shutil.copy(whole, folder / "m.gguf")
    store.copy(name("m"), name("copy"))
    for model in ("m", "copy"):
        with pytest.raises(NotFoundError, match=r"served in place, from .*m\.gguf"):
            store.read_manifest(name(model))
