import pytest
from hypothesis import given
from hypothesis import strategies as st

from puna.errors import BadRequestError, NotFoundError
from puna.store.manifests import WEIGHTS, Layer, Recipe
from puna.store.models import Store
from puna.store.names import ModelName
from puna.types import Message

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
    written = Recipe(
        files, {}, template, "Sé breve.\r\n", ["A", "B"], {"stop": ["x"]}, [Message("user", "Hi")]
    )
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
