"""The store: models by name, and the removal of blobs that no manifest can need. Every method may
block on the disk.
"""

import logging
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from filelock import FileLock

from puna.errors import BadRequestError, NotFoundError, PunaError
from puna.gguf.splits import parts_of
from puna.store.blobs import Blobs, Claims, parse_digest
from puna.store.manifest_dirs import ManifestDirs, remove_entry
from puna.store.manifest_lists import choose_variant, needed_by, parse_list, stand_in, variants_of
from puna.store.manifests import (
    UNREADABLE,
    WEIGHTS_PATH,
    Manifest,
    Recipe,
    StoredModel,
    read_recipe,
    read_small,
    write_recipe,
)
from puna.store.model_dirs import ModelDirs
from puna.store.names import ModelName
from puna.util.disk import AtomicFile, remove_abandoned_files, writing_in
from puna.util.stamps import Stamp, Stamped, digest_in_place

log = logging.getLogger(__name__)

_MAX_FILE_NAME = 255
_DELETE_SECONDS = 0.25  # Ollama may take this long to remove a blob that it found unused.


class Store:
    """Looks a name up among the manifests first, and then among the files in `model_dirs`."""

    def __init__(self, root: Path, model_dirs: ModelDirs | None = None) -> None:
        self.blobs = Blobs(root / "blobs")
        self._trees = ManifestDirs(root)
        self._model_dirs = model_dirs
        self._root = root
        self._claims = Claims()
        self._pruner = Pruner(self._trees, self.blobs, self._claims)
        self._listed: dict[Path, Stamped[StoredModel]] = {}

    def read(self, name: ModelName) -> StoredModel:
        # A new manifest would override a file in `model_dirs`, so watch where one could appear.
        # Puna's own writes touch the root, which covers every spelling of the name.
        watched = tuple(map(Stamp.of, (self._trees.old.root, *self._trees.paths_for(name))))
        while path := self._find(name):
            with suppress(NotFoundError):  # It was just deleted, or moved to the other tree.
                return self._read(path)
        if self._model_dirs and (model := self._model_dirs.find(name)):
            return replace(model, stamps=model.stamps + watched)
        raise _not_found(name)

    def list(self) -> list[StoredModel]:
        """Returns the newest first. An unreadable model is logged and left out."""
        listed, names = {}, self._trees.names()
        for path in (path for name, path in names.items() if not name.is_hidden):
            try:
                listed[path] = self._read_cached(path)
            except NotFoundError:
                pass  # It was deleted a moment ago.
            except PunaError as error:
                log.warning("%s", error)
        self._listed = listed
        models = [each.value for each in listed.values()]
        if self._model_dirs:
            models += self._model_dirs.list(taken={name.folded for name in names})
        return sorted(models, key=lambda model: -model.modified_at)

    def takes_lists(self) -> bool:
        """Lists need the new tree. Puna never creates it, as it overrides what 0.24 writes."""
        return self._trees.has_new

    def is_whole(self) -> bool:
        """Whether every folder and manifest can be read, so that a name not found is gone."""
        try:
            self._pruner.needs()
        except PunaError:
            return False
        return not self._model_dirs or self._model_dirs.can_be_listed()

    def write(self, name: ModelName, recipe: Recipe) -> None:
        with self._locked():
            self._require((layer.digest for layer in recipe.files), "upload it again")
            manifest = write_recipe(recipe, self.blobs)
            self._replace(name, manifest.serialize(), "create the model again")
            self._claims.release(manifest.digests)

    def read_manifest(self, name: ModelName) -> bytes:
        """Returns a manifest or a list. Raises NotFoundError if the weights are in place."""
        path = self._find(name)
        if path and WEIGHTS_PATH.encode() not in (data := read_small(path)):
            return data
        raise NotFoundError(
            f"the weights of '{name}' were not found in the store: they are served in place, from "
            f"{self.read(name).recipe.in_place}. Create a model FROM that file to bring them in"
        )

    def write_manifest(self, name: ModelName, data: bytes) -> None:
        """Install a pulled manifest byte for byte. Its blobs, or one variant's, must be here."""
        try:
            digests = choose_variant(variants_of(data, self.blobs), self.blobs).manifest.digests
        except UNREADABLE as error:
            raise BadRequestError(f"the manifest of '{name}' is invalid ({error!r})") from error
        with self._locked():
            self._replace(name, data, "pull the model again", is_pulled=True)
            self._claims.release(digests)

    def copy(self, source: ModelName, destination: ModelName) -> None:
        with self._locked():
            model = self.read(source)
            if model.path == model.recipe.in_place:
                data = write_recipe(model.recipe, self.blobs).serialize()
            else:
                try:
                    data = read_small(model.path)
                except FileNotFoundError:
                    raise _not_found(source) from None
            self._replace(destination, data, f"pull or create '{source}' again")

    def delete(self, name: ModelName) -> None:
        if not self._find(name):
            raise BadRequestError(
                f"'{name}' is the file {self.read(name).path} in PUNA_MODEL_DIRS, where Puna "
                "deletes nothing; remove the file yourself"
            )
        with self._locked():
            if not (entries := self._trees.entries(name)):
                raise _not_found(name)
            with self._pruner.pruning_after(entries):
                for path in reversed(
                    entries
                ):  # In this order, a kill cannot revive an older model.
                    remove_entry(path)

    def claim(self, digest: str) -> bool:
        """Keep a blob from deletes until a model is written with it. False if it is missing."""
        with self._locked():
            if is_here := self.blobs.has(digest):
                self._claims.add(digest)
                self.blobs.strays.postpone(digest)
            return is_here

    def publish(self, atomic_file: AtomicFile) -> None:
        """Make a blob of an upload, and claim it."""
        with self._locked():
            self._claims.add(atomic_file.digest)
        self.blobs.publish(atomic_file)

    def adopt(self, path: Path, digest: str) -> None:
        """Make a blob of a file by moving it, and claim it."""
        with self._locked():
            self._claims.add(digest)
        self.blobs.adopt(path, digest)

    def prune_uploads(self, digests: Iterable[str]) -> None:
        """Remove uploads that have been converted, once a second create can no longer want them."""
        with self._locked():
            self._pruner.prune(set(map(parse_digest, digests)))

    def tidy(self) -> None:
        """Remove what killed writers left, and the uploads that no model was made of."""
        for folder in (self.blobs.folder, self._trees.old.root, self._trees.new.root):
            remove_abandoned_files(folder)
        if self.blobs.strays.expired():
            with self._locked():
                self._pruner.prune(self.blobs.strays.expired())

    def _find(self, name: ModelName) -> Path | None:
        try:
            return next(iter(self._trees.entries(name)), None)
        except OSError as error:
            raise PunaError(
                f"model '{name}' cannot be looked up: {error.filename} cannot be read "
                f"({error.strerror})"
            ) from None

    def _read_cached(self, path: Path) -> Stamped[StoredModel]:
        if (known := self._listed.get(path)) and known.is_current():
            return known
        read_at = time.time()
        model = self._read(path)
        small_layers = self._pruner.needs_of([path]) - {each.digest for each in model.recipe.files}
        paths = filter(Path.exists, map(self.blobs.path, small_layers))
        return Stamped(model, (*model.stamps, *map(Stamp.of, paths)), read_at)

    def _read(self, path: Path) -> StoredModel:
        name = self._trees.name_of(path)
        while True:
            stamp, watched = Stamp.of(path), list(map(Stamp.of, self._trees.overriding_paths(path)))
            for other in watched:
                if other.exists and other.path.is_file():  # It appeared after the lookup.
                    return self._read(other.path)
            try:
                variants = variants_of(read_small(path), self.blobs)
                variant = choose_variant(variants, self.blobs)
                manifest = variant.manifest.runnable
                recipe = read_recipe(manifest, self.blobs)
                break
            except UNREADABLE as error:
                if isinstance(error, FileNotFoundError) and not os.path.lexists(path):
                    raise _not_found(name) from None
                if stamp.is_current():  # Otherwise it was replaced meanwhile, so read it again.
                    raise PunaError(
                        f"model '{name}' cannot be read ({type(error).__name__}: {error}); "
                        "pull or create it again"
                    ) from error
        # Ollama may fetch a better variant, or prune this one, and leave the list as it is.
        for each in variants[: variants.index(variant) + 1] if len(variants) > 1 else ():
            watched.append(Stamp.of(self.blobs.path(each.digest)))
        digest = variant.digest.removeprefix("sha256:")
        model = StoredModel(name, path, (stamp, *watched), digest, manifest.size, recipe)
        return self._with_files_in_place(model, recipe.in_place) if recipe.in_place else model

    def _with_files_in_place(self, model: StoredModel, first: Path) -> StoredModel:
        # A manifest may come from a registry, and must not open just any file of this machine.
        if not (self._model_dirs and self._model_dirs.holds(first)):
            raise PunaError(
                f"model '{model.name}' is made of {first}, which is outside PUNA_MODEL_DIRS; "
                "add its folder there"
            )
        parts = tuple(map(Stamp.of, parts_of(first)))
        digest = digest_in_place((model.stamps[0], *parts))
        size = model.size + sum(part.size for part in parts)
        return replace(model, stamps=model.stamps + parts, digest=digest, size=size)

    def _require(self, digests: Iterable[str], remedy: str) -> None:
        for digest in digests:
            if not self.blobs.has(digest):
                raise NotFoundError(f"blob {digest} not found; {remedy}")

    def _replace(
        self, name: ModelName, data: bytes, remedy: str, *, is_pulled: bool = False
    ) -> None:
        """Writes a manifest to the old tree, or a list to the new with a stand-in in the old."""
        if len(name.host) > _MAX_FILE_NAME:
            raise BadRequestError(
                f"invalid model name: its host has over {_MAX_FILE_NAME} characters"
            )
        try:
            variant = choose_variant(variants_of(data, self.blobs), self.blobs)
            digests = variant.manifest.runnable.digests
            self._require(sorted(digests), remedy)
            list_blob = self.blobs.add(data) if parse_list(data) else None
            plain = stand_in(data, self.blobs) if list_blob else data
        except (ValueError, FileNotFoundError) as error:
            raise NotFoundError(f"the manifest cannot be stored ({error}); {remedy}") from None
        entries = self._trees.entries(name)
        new, old = self._trees.paths_for(self._trees.spelling_of(name))
        kept = needed_by(data, self.blobs) if list_blob else Manifest.parse(data).digests
        with self._pruner.pruning_after(entries):
            before = read_small(old) if old.is_file() else None
            self._trees.old.put(old, plain)
            try:
                if not is_pulled and self._at_risk(digests, old):
                    time.sleep(_DELETE_SECONDS)
                self._require(sorted(digests), f"another program has just deleted it, so {remedy}")
            except NotFoundError:
                remove_entry(old) if before is None else self._trees.old.put(old, before)
                raise
            if list_blob:
                self._trees.new.link(new, self.blobs.path(list_blob))
            for path in entries:
                if not _is_among(path, (old, new) if list_blob else (old,)):
                    remove_entry(path)
            self.blobs.strays.forget(kept)

    def _at_risk(self, digests: set[str], written: Path) -> set[str]:
        """Returns the blobs that Ollama's delete, which takes no lock, may be about to remove.

        It removes a manifest, and then the blobs that no other manifest names. So a blob is at risk
        only if it was here before, and no manifest names it now but the one just `written`.
        """
        found = {digest for digest in digests if not self.blobs.strays.has(digest)}
        if not found:
            return found
        files = (*self._trees.old.files(), *self._trees.new.files())
        others = (path for path in files if not _is_among(path, [written]))
        return found - self._pruner.needs_of(others)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with writing_in(self._root):
            self._root.mkdir(parents=True, exist_ok=True)
            with FileLock(self._root / ".puna.lock"):
                yield


class Pruner:
    def __init__(self, trees: ManifestDirs, blobs: Blobs, claims: Claims) -> None:
        self._trees = trees
        self._blobs = blobs
        self._claims = claims

    def needs(self) -> dict[Path, set[str]]:
        """Returns the blobs that each manifest needs. Raises PunaError if it may miss any."""
        needs = {}
        path = None
        try:
            for path in self._trees.every_file():
                try:
                    needs[path] = needed_by(read_small(path), self._blobs)
                except FileNotFoundError:
                    if path.is_symlink():  # A plain file was just deleted by another program.
                        raise
        except UNREADABLE as error:
            culprit = getattr(error, "filename", None) or path
            reason = getattr(error, "strerror", None) or error
            raise PunaError(f"{culprit} cannot be read and may need one ({reason})") from None
        return needs

    def needs_of(self, paths: Iterable[Path]) -> set[str]:
        """Returns the blobs that these manifests need, skipping any that cannot be read."""
        digests = set()
        for path in paths:
            with suppress(*UNREADABLE):
                digests |= needed_by(read_small(path), self._blobs)
        return digests

    @contextmanager
    def pruning_after(self, paths: Iterable[Path]) -> Iterator[None]:
        """Wraps a block that removes or replaces these manifests, and prunes their blobs."""
        digests = set(filter(self._blobs.has, self.needs_of(paths)))
        for digest in digests:
            self._blobs.strays.record(digest, 0)  # After a kill, `tidy` finishes the job.
        try:
            yield
        finally:
            self.prune(digests)

    def prune(self, digests: set[str]) -> None:
        """Remove the blobs that are provably unused. A claimed one expires with its claim."""
        if not digests:
            return
        try:
            needs = self.needs()
        except PunaError as error:
            log.warning("no blob was removed, as %s", error)
            return
        for path in self._orphaned_conversions(needs, digests):
            remove_entry(path)
            digests = digests | needs.pop(path)
        unused = digests.difference(*needs.values())
        claimed = self._claims.seconds_left()
        for digest in unused:
            if digest in claimed:
                self._blobs.strays.record(digest, claimed[digest])
            else:
                self._blobs.path(digest).unlink(missing_ok=True)
        self._blobs.strays.forget(digests - (unused & claimed.keys()))

    def _orphaned_conversions(self, needs: dict[Path, set[str]], freed: set[str]) -> list[Path]:
        """A hidden name only stops Ollama 0.24 pruning a variant, so it goes with its list."""
        names = {path: self._trees.name_of(path) for path in needs}
        hidden = {path: f"sha256:{name.tag}" for path, name in names.items() if name.is_hidden}
        orphans = freed.difference(*(needs[path] for path in needs.keys() - hidden.keys()))
        return [path for path, digest in hidden.items() if digest in orphans]


def _not_found(name: ModelName) -> NotFoundError:
    return NotFoundError(f"model '{name}' not found")


def _is_among(path: Path, others: Iterable[Path]) -> bool:
    """On some file systems, two spellings are one file."""
    with suppress(FileNotFoundError):
        return any(os.path.samestat(path.lstat(), other.lstat()) for other in others)
    return False
