import json

import pytest

from puna.errors import UpstreamError
from puna.store.names import ModelName
from tests.store.new_ollama import LIST, NewOllama, encoded
from tests.support.fake_registry import MANIFEST, digest_of


@pytest.fixture
def listed(registry, weights):
    """The name of a list. Its variant for llama.cpp is the tag `llamacpp`."""
    entries = []
    for runner, data in (("ggml", weights + b"old"), ("llamacpp", weights)):
        registry.publish(f"team/tiny:{runner}", model=data)
        digest = digest_of(manifest := registry.manifests["team/tiny", runner])
        registry.blobs[digest] = manifest
        registry.owned.add(("team/tiny", digest))
        entries.append({"mediaType": MANIFEST, "digest": digest, "runner": runner})
    listing = {"schemaVersion": 2, "mediaType": LIST, "manifests": entries}
    registry.manifests["team/tiny", "v1"] = encoded(listing)
    return f"{registry.host}/team/tiny:v1"


@pytest.mark.parametrize("has_new_tree", [False, True])
def test_a_pull_of_a_list_fetches_one_variant_which_both_ollamas_see(
    puna, registry, listed, weights, has_new_tree
):
    ollama, path = NewOllama(puna.folder / "models"), f"{registry.host}/team/tiny/v1"
    if not has_new_tree:
        (ollama.root / "manifests-v2").rmdir()
    puna.pull(listed)
    ollama.start_old_version()
    assert puna.weights(listed) == ollama.runs(path) == ollama.old_version_runs(path) == weights
    assert registry.ranges(weights + b"old") == []
    stored = puna.store.read_manifest(ModelName.parse(listed))
    assert stored == registry.manifests["team/tiny", "v1" if has_new_tree else "llamacpp"]
    assert (ollama.root / "manifests-v2").exists() == has_new_tree


def test_a_pull_replaces_a_name_in_the_new_tree(puna, registry, name, weights):
    ollama, path = NewOllama(puna.folder / "models"), f"{registry.host}/team/tiny/v1"
    ollama.pull(path, ollama.manifest(b"stale"))
    puna.pull(name)
    assert ollama.runs(path) == ollama.old_version_runs(path) == weights
    assert not ollama.has(b"stale")


def test_a_variant_that_is_not_the_one_listed_is_refused(puna, registry, listed):
    registry.blobs[digest_of(registry.manifests["team/tiny", "llamacpp"])] += b" "
    with pytest.raises(UpstreamError, match="does not match"):
        puna.pull(listed)
    assert puna.names() == []


@pytest.mark.parametrize("is_whole", [False, True])
def test_a_list_is_pushed_whole_or_else_as_its_best_variant(puna, registry, is_whole):
    ollama = NewOllama(puna.folder / "models")
    old, new = ollama.manifest(b"ggml", runner="ggml"), ollama.manifest(b"llamacpp")
    listing = ollama.listing(old, new)
    del listing["manifests"][:is_whole]
    ollama.create(f"{registry.host}/me/m/v1", listing)
    lines = puna.push(f"{registry.host}/me/m:v1")
    assert json.loads(registry.manifests["me/m", "v1"]) == (listing if is_whole else new)
    assert [digest_of(data) in registry.blobs for data in (b"llamacpp", b"ggml")] == [
        True,
        is_whole,
    ]
    assert any("only that for llamacpp" in line.status for line in lines) != is_whole
