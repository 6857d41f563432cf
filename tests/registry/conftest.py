import asyncio
import os
import random

import pytest

from puna.config import load_settings
from puna.service.manage.transfers import Puller, push_model
from puna.store.names import ModelName
from puna.store.store import Store
from tests.support.fake_registry import fake_registry
from tests.support.scripted_gguf import write_model


class Puna:
    """Pulls and pushes in this process, with the settings of the moment."""

    def __init__(self, folder):
        self.folder = folder
        self.store = Store(folder / "models")

    def pulling(self, name, insecure=True):
        return Puller(self.store, load_settings()).pull(name, insecure=insecure)

    def pull(self, name, insecure=True):
        return self._lines(self.pulling(name, insecure))

    def push(self, name):
        return self._lines(push_model(self.store, load_settings(), name, insecure=True))

    def names(self):
        return [str(model.name) for model in self.store.list()]

    def weights(self, name):
        layer = self.store.read(ModelName.parse(name)).recipe.files[0]
        return self.store.blobs.path(layer.digest).read_bytes()

    def unfinished(self):
        return sorted(self.folder.glob("models/blobs/*partial*"))

    def _lines(self, lines):
        async def collect():
            return [line async for line in lines]

        return asyncio.run(collect())


@pytest.fixture(autouse=True)
def _own_environment(tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.startswith(
            ("OLLAMA_", "PUNA_", "HF_", "HUGGING_FACE_", "XDG_")
        ) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("puna.registry.retries.RETRY_PAUSES_SECONDS", (0, 0))
    monkeypatch.setattr("puna.registry.partial.MIN_PART_BYTES", 100_000)
    monkeypatch.setattr("puna.registry.upload.MIN_PART_BYTES", 100_000)
    monkeypatch.setattr("puna.registry.download.START_BYTES", 20_000)


@pytest.fixture
def puna(tmp_path):
    return Puna(tmp_path)


@pytest.fixture
def registry():
    with fake_registry() as registry:
        yield registry


@pytest.fixture(scope="session")
def weights(tmp_path_factory):
    """A model that says "Hello", padded to six parts."""
    data = write_model(tmp_path_factory.mktemp("weights") / "hello.gguf", ["Hello"]).read_bytes()
    return data + random.Random(0).randbytes(550_000 - len(data))


@pytest.fixture
def name(registry, weights):
    return registry.publish("team/tiny:v1", model=weights, system=b"Be brief.")
