"""Manifest lists, with which Ollama 0.40 gives one name a variant for each of its runners."""

import json
from dataclasses import dataclass, replace
from typing import Any

from puna.store.blobs import Blobs, parse_digest
from puna.store.manifests import (
    KEPT,
    LIST_TYPE,
    MANIFEST_TYPE,
    Layer,
    Manifest,
    compact_json,
    read_small,
)
from puna.util.disk import digest_of

_RUNNERS = ("llamacpp", "ggml", "mlx")  # Puna prefers them in this order.
_OLD_RUNNER = "ggml"


@dataclass(frozen=True, slots=True)
class ManifestVariant:
    runner: str
    digest: str
    data: bytes | None  # It is None if the manifest is a blob that is unread or missing.

    @property
    def manifest(self) -> Manifest:
        return Manifest.parse(self.data or b"")


def parse_list(data: bytes) -> list[ManifestVariant] | None:
    """Returns the variants, best first, or None if `data` is a plain manifest."""
    document = json.loads(data)
    if document.get("mediaType") != LIST_TYPE:
        return None
    if document["schemaVersion"] != 2:
        raise ValueError("it is a kind of manifest list that Puna does not know")
    variants = map(_variant, document["manifests"])
    return sorted(variants, key=lambda each: (*_RUNNERS, each.runner).index(each.runner))


def variants_of(data: bytes, blobs: Blobs) -> list[ManifestVariant]:
    """Returns the variants, best first. A plain manifest counts as a list of one."""
    if (listed := parse_list(data)) is None:
        return [ManifestVariant("", digest_of(data), data)]
    return [replace(each, data=each.data or _read(each.digest, blobs)) for each in listed]


def choose_variant(variants: list[ManifestVariant], blobs: Blobs) -> ManifestVariant:
    """Prefers a variant whose blobs are all here, because a pull fetches only one variant."""
    known = [each for each in variants if each.data]
    if not known:
        raise ValueError("none of the manifests in its list is in the store")
    whole = (each for each in known if len(known) == 1 or is_whole(each, blobs))
    return next(whole, known[0])


def is_whole(variant: ManifestVariant, blobs: Blobs) -> bool:
    return bool(variant.data) and all(map(blobs.has, variant.manifest.runnable.digests))


def needed_by(data: bytes, blobs: Blobs) -> set[str]:
    """Returns the digests of a manifest and all that it refers to. Raises if it may miss any."""
    needed = {digest_of(data)}
    for variant in variants_of(data, blobs):
        needed.add(variant.digest)
        if not variant.data:
            continue
        if not (manifest := variant.manifest).is_of_known_kind:
            raise ValueError("it is a kind of manifest that Puna does not know")
        needed |= manifest.digests
        for layer in manifest.layers:
            is_manifest = layer.media_type in (MANIFEST_TYPE, LIST_TYPE)
            if is_manifest and (named := _read(layer.digest, blobs)):
                needed |= needed_by(named, blobs)
    return needed


def stand_in(data: bytes, blobs: Blobs) -> bytes:
    """Makes a list's manifest for Ollama 0.24: one variant, and layers that keep the rest."""
    variants = variants_of(data, blobs)
    oldest_first = sorted(variants, key=lambda each: each.runner != _OLD_RUNNER)
    manifest = choose_variant(oldest_first, blobs).manifest.runnable
    kinds = {digest_of(data): LIST_TYPE} | {each.digest: MANIFEST_TYPE for each in variants}
    kept = [
        Layer(kinds.get(digest, KEPT), digest, blobs.path(digest).stat().st_size)
        for digest in sorted(needed_by(data, blobs) - manifest.digests)
        if blobs.has(digest)
    ]
    return replace(manifest, layers=manifest.layers + kept).serialize()


def _variant(entry: dict[str, Any]) -> ManifestVariant:
    runner = str(entry.get("runner") or "").strip().lower()
    if entry.get("digest") and not entry.get("layers"):
        return ManifestVariant(runner, parse_digest(entry["digest"]), None)
    data = compact_json(entry)
    return ManifestVariant(runner, digest_of(data), data)


def _read(digest: str, blobs: Blobs) -> bytes | None:
    try:
        data = read_small(blobs.path(digest))
    except FileNotFoundError:
        return None
    if digest_of(data) != digest:
        raise ValueError(f"the manifest {digest} is damaged")
    return data
