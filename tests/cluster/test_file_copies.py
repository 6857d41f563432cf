from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from puna.cluster.file_copies import FileCopies, describe_file, remove_copies, with_paths
from puna.errors import PunaError
from puna.messages.generate import Adapter, Generation
from puna.store.blobs import Blobs


class Front:
    def __init__(self, folder):
        self.blobs, self.reads = Blobs(folder), 0

    def blob(self, data):
        return self.blobs.path(self.blobs.add(data))

    def read(self, part):
        self.reads += 1
        data = part.path.read_bytes()
        return [data[:3], data[3:]]


@pytest.fixture
def front(tmp_path):
    return Front(tmp_path / "front")


@pytest.fixture
def fetch(tmp_path, front):
    copies = FileCopies(tmp_path / "home", Blobs(tmp_path / "store"))
    return lambda path: copies.get(describe_file(path), front.read)


def test_replicas_that_start_together_fetch_a_blob_once(front, fetch):
    with ThreadPoolExecutor(4) as replicas:
        (copy,) = set(replicas.map(fetch, [front.blob(b"weights")] * 4))
    assert (copy.read_bytes(), front.reads) == (b"weights", 1)


def test_a_blob_in_the_nodes_own_store_is_not_fetched(front, fetch, tmp_path):
    own = Front(tmp_path / "store").blob(b"weights")
    assert (fetch(front.blob(b"weights")), front.reads) == (own, 0)


@pytest.mark.parametrize("damaged", [b"weighty", b"wei", b""])
def test_a_copy_that_does_not_match_its_digest_is_discarded(front, fetch, tmp_path, damaged):
    blob = front.blob(b"weights")
    blob.write_bytes(damaged)
    with pytest.raises(PunaError, match=f"not {blob.name.replace('-', ':')}"):
        fetch(blob)
    assert {path.name for path in (tmp_path / "home").glob("copies/v1/*/*")} <= {".lock"}
    blob.write_bytes(b"weights")
    assert fetch(blob).read_bytes() == b"weights"


def test_a_split_model_keeps_its_names_and_is_fetched_anew_when_a_part_changes(fetch, tmp_path):
    first, second = (tmp_path / f"m-0000{number}-of-00002.gguf" for number in (1, 2))
    first.write_bytes(b"first")
    for contents in (b"second", b"another second"):
        second.write_bytes(contents)
        copy = fetch(first)
        assert (copy.name, copy.with_name(second.name).read_bytes()) == (first.name, contents)


def test_only_the_named_copies_are_removed(front, fetch, tmp_path):
    gone, kept = fetch(front.blob(b"gone")), fetch(front.blob(b"kept"))
    remove_copies({gone.name}, tmp_path / "home")
    assert (gone.exists(), kept.exists()) == (False, True)


def test_every_path_in_a_message_is_moved_and_the_rest_is_left():
    def move(path):
        return Path("/node", path.name)

    plain = Generation([1, 2], 3, stop=("/front/x",))
    assert with_paths(plain, move) is plain
    adapted = Generation([1, 2], 3, adapters=(Adapter(Path("/front/a"), "d"),))
    assert with_paths(adapted, move).adapters == (Adapter(Path("/node/a"), "d"),)


def test_a_translation_uses_the_nodes_own_blob_and_replaces_an_old_copy(front, fetch, tmp_path):
    whole, first, second = (
        tmp_path / f"{'a' * 32}{end}.gguf" for end in ("", "-00001-of-00002", "-00002-of-00002")
    )
    whole.write_bytes(b"a whole copy")
    old = fetch(whole)
    first.write_bytes(b"keys")
    second.symlink_to(front.blob(b"weights"))
    own = Front(tmp_path / "store").blob(b"weights")
    assert fetch(first).with_name(second.name).resolve() == own
    assert (old.exists(), front.reads) == (False, 2)
