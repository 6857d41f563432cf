"""Writes and reads a store as Ollama 0.40 does, which cannot be run here."""

import json
import os

from tests.support.fake_registry import CONFIG, MANIFEST, digest_of

LIST = "application/vnd.ollama.manifest.list.v2+json"
MODEL = "application/vnd.ollama.image.model"


class NewOllama:
    """A name is a path below a tree, without the default host and namespace if it has two parts."""

    def __init__(self, root):
        self.root = root
        (root / "manifests-v2").mkdir(parents=True, exist_ok=True)
        (root / "metadata").mkdir(exist_ok=True)

    def blob(self, digest):
        return self.root / "blobs" / digest.replace(":", "-")

    def has(self, data):
        return self.blob(digest_of(data)).exists()

    def layer(self, media_type, data):
        (self.root / "blobs").mkdir(exist_ok=True)
        self.blob(digest_of(data)).write_bytes(data)
        return {"mediaType": media_type, "digest": digest_of(data), "size": len(data)}

    def manifest(self, *weights, runner="llamacpp"):
        return {
            "schemaVersion": 2,
            "mediaType": MANIFEST,
            "config": self.layer("application/vnd.docker.container.image.v1+json", CONFIG),
            "layers": [self.layer(MODEL, data) for data in weights] or None,
            "runner": runner,
            "format": "gguf",
        }

    def listing(self, *manifests, inline=False):
        """The list also has a variant that was not pulled."""
        entries = [
            each if inline else self.layer(MANIFEST, encoded(each)) | {"runner": each["runner"]}
            for each in manifests
        ]
        absent = {"mediaType": MANIFEST, "digest": digest_of(b"absent"), "runner": "mlx"}
        return {"schemaVersion": 2, "mediaType": LIST, "manifests": [absent, *entries]}

    def new_path(self, name):
        return self.root / "manifests-v2" / _whole(name, "ollama.com").replace(":", "%3A")

    def old_path(self, name):
        return self.root / "manifests" / _whole(name, "registry.ollama.ai")

    def create(self, name, manifest):
        blob = self.blob(self.layer(MANIFEST, encoded(manifest))["digest"])
        path = self.new_path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        path.symlink_to(os.path.relpath(blob, path.parent))

    def put_old(self, name, manifest):
        self.old_path(name).parent.mkdir(parents=True, exist_ok=True)
        self.old_path(name).write_bytes(encoded(manifest))

    def pull(self, name, manifest):
        self.create(name, manifest)
        extra = self.layer(MANIFEST, encoded(manifest))
        self.put_old(name, manifest | {"layers": [*manifest["layers"], extra]})

    def convert(self, name, old, new):
        """Does what Ollama does at the first load of a model in one of its old layouts."""
        old, new = self.manifest(old, runner="ggml"), self.manifest(new)
        self.put_old(f"llamacpp/{digest_of(encoded(new))[7:]}", new)
        self.put_old(name, old)
        self.create(name, self.listing(old, new))

    def runs(self, name):
        """The weights that Ollama 0.40 would load."""
        path = self.new_path(name)
        return self._weights(path if os.path.lexists(path) else self.old_path(name))

    def old_version_runs(self, name):
        return self._weights(self.old_path(name))

    def start_old_version(self):
        """Removes every blob that the old tree does not name."""
        manifests = [json.loads(path.read_bytes()) for path in self.root.glob("manifests/*/*/*/*")]
        layers = [layer for each in manifests for layer in (each["config"], *each["layers"])]
        for path in set(self.root.glob("blobs/*")) - {self.blob(each["digest"]) for each in layers}:
            path.unlink()

    def _weights(self, path):
        if not os.path.lexists(path):
            return None
        manifest = json.loads(path.read_bytes())
        if manifest["mediaType"] == LIST:
            assert path.is_relative_to(self.root / "manifests-v2")
            manifest = next(each for each in manifest["manifests"] if each["runner"] == "llamacpp")
            if "layers" not in manifest:
                manifest = json.loads(self.blob(manifest["digest"]).read_bytes())
        layer = next(each for each in manifest["layers"] if each["mediaType"] == MODEL)
        return self.blob(layer["digest"]).read_bytes()


def encoded(manifest):
    return json.dumps(manifest, separators=(",", ":")).encode()


def _whole(name, default_host):
    return name if name.count("/") == 3 else f"{default_host}/library/{name}"
