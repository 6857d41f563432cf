"""When saved prompts go, and that pins do not."""

import shutil

import pytest

from tests.support.harness import BRACKETS, eventually, system, user
from tests.support.random_gguf import write_random_model

DOCUMENT = " ".join(f"note {number}," for number in range(40))
OTHER = f"Other {DOCUMENT}"


def create(server, name, architecture="llama", context_length=8192):
    """Each `context_length` makes another set of weights."""
    path = server.folder / "random.gguf"
    return server.create_from(
        write_random_model(path, architecture, context_length=context_length), name
    )


def warm(server, name, text=DOCUMENT, *, pin=True):
    return server.call("/api/cache/warm", model=name, text=text, pin=pin)["total"]


def cached(server, name, text=DOCUMENT):
    options = {"num_predict": 1, "prompt_cache": "read-only"}
    return server.chat(name, system(text), user("Why?"), options=options)[
        "prompt_eval_cached_count"
    ]


def listed(server):
    prompts = server.get("/api/cache")["prompts"]
    return sorted((each["model"].removesuffix(":latest"), each["pinned"]) for each in prompts)


def files(server, pattern="*.kv"):
    return set(server.folder.glob(f"home/cache/*/*/{pattern}"))


def stop(server):
    server.process.terminate()
    server.process.wait()


def remove_as_ollama_does(server, name):
    (folder,) = server.folder.glob(f"models/manifests/*/*/{name}")
    shutil.rmtree(folder)


def test_a_pin_is_computed_again_under_a_new_key_without_any_request(new_server):
    server = new_server()
    length = warm(server, create(server, "tiny"))
    stop(server)
    before = files(server, "*.pin")
    (server.folder / "home/pins/v1/torn.json").write_text('{"text": "secret')
    server = new_server(OLLAMA_KV_CACHE_TYPE="q8_0")
    assert ("tiny", True) in listed(server)
    assert "torn.json cannot be read" in server.log
    assert eventually(lambda: "unloading tiny" in server.log)
    assert len(files(server, "*.pin") - before) == len(files(server, "*.pin")) == 1
    assert cached(server, "tiny") == length
    assert server.log.count("computing a pinned prompt") == 1
    assert server.log.count("saved with other settings or another version") == 1


def test_a_pin_follows_its_name_to_other_weights_and_templates_and_goes_with_it(server):
    length = warm(server, create(server, "tiny"))
    warm(server, "tiny", OTHER, pin=False)
    before = files(server)
    create(server, "tiny", context_length=4096)
    assert not files(server) & before
    assert listed(server) == [("tiny", True)]
    assert cached(server, "tiny") == length

    server.call("/api/create", model="tiny", template=BRACKETS, **{"from": "tiny"})
    assert cached(server, "tiny") == len(f"^[system]{DOCUMENT}[user]")
    assert len(files(server, "*.pin")) == 1

    before = files(server)
    create(server, "short", context_length=64)
    server.http.post("/api/copy", json={"source": "short", "destination": "tiny"})
    assert not files(server) & before
    server.generate("tiny", "")
    assert eventually(lambda: "a pin is kept, but cannot be computed" in server.log)
    assert listed(server) == [("tiny", True)]

    server.delete("tiny")
    assert listed(server) == []
    assert not list(server.folder.glob("home/pins/*/*"))


def test_clearing_one_name_leaves_the_pin_of_its_twin(server):
    length = warm(server, create(server, "first"), OTHER)
    server.call("/api/create", model="second", **{"from": "first"})
    warm(server, "second")
    server.call("/api/cache/clear", model="second")
    assert listed(server) == [("first", True)]
    assert cached(server, "first", OTHER) == length
    assert cached(server, "second") < 50
    server.call("/api/cache/clear")
    assert listed(server) == []


@pytest.mark.parametrize("architecture", ["gemma2", "mamba"])
def test_a_warmed_file_is_found_however_a_client_trims_it(server, architecture, tmp_path):
    name, plain = create(server, architecture, architecture), f"\nRules:\n{DOCUMENT}\n\n"
    windows = plain.replace("\n", "\r\n")
    warm(server, name, windows, pin=False)
    server.generate(name, "", keep_alive=0)
    for text in (plain, windows):
        for sent in (text, text.rstrip(), text.strip(), text.rstrip() + "\n"):
            assert cached(server, name, sent) > len(sent.strip()), repr(sent[:10] + sent[-5:])
    server.delete(name)


def test_prompts_go_with_a_model_that_ollama_removes_but_not_with_an_absent_store(new_server):
    server = new_server()
    warm(server, create(server, "first"))
    first = files(server)
    warm(server, create(server, "second", context_length=4096))
    second = files(server) - first
    remove_as_ollama_does(server, "first")
    assert eventually(lambda: files(server) == second)

    store = server.folder / "models"
    store.rename(server.folder / "unmounted")
    for name in ("blobs", "manifests"):  # Ollama makes them in a bare mount point.
        (store / name).mkdir(parents=True)
    assert (listed(server), files(server)) == ([("second", True)], second)
    stop(server)
    shutil.rmtree(store)
    (server.folder / "unmounted").rename(store)

    remove_as_ollama_does(server, "second")
    server = new_server()
    assert eventually(lambda: not files(server))
    assert listed(server) == []


def test_prompts_go_with_a_gguf_that_leaves_its_folder_but_not_with_the_folder(
    new_server, tmp_path
):
    folder, away = tmp_path / "ggufs", tmp_path / "unmounted"
    folder.mkdir()
    write_random_model(folder / "tiny.gguf")
    server = new_server(PUNA_MODEL_DIRS=str(folder))
    warm(server, "tiny")
    before = files(server)
    folder.rename(away)
    assert listed(server) == [("tiny", True)]
    folder.mkdir()
    assert (listed(server), files(server)) == ([("tiny", True)], before)
    away.replace(folder)
    (folder / "tiny.gguf").unlink()
    assert (listed(server), files(server)) == ([], set())


def test_an_unpinned_prompt_expires_while_its_model_stays_loaded(new_server):
    server = new_server(PUNA_CACHE_EXPIRY="1s", OLLAMA_NUM_PARALLEL="1")
    warm(server, create(server, "tiny"), OTHER, pin=False)
    unpinned = files(server)
    length = warm(server, "tiny")
    assert eventually(lambda: not files(server) & unpinned)
    assert listed(server) == [("tiny", True)]
    assert cached(server, "tiny", OTHER) < 50
    assert cached(server, "tiny") == length


def test_a_store_that_goes_just_after_a_request_costs_no_saved_prompt(new_server):
    server = new_server()
    warm(server, create(server, "tiny"))
    assert listed(server) == [("tiny", True)]
    saved = files(server)
    cached(server, "tiny")  # The server notes where this model came from a moment later.
    store = server.folder / "models"
    store.rename(server.folder / "unmounted")
    for name in ("blobs", "manifests"):
        (store / name).mkdir(parents=True)
    assert (listed(server), files(server)) == ([("tiny", True)], saved)
